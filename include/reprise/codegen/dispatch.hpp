#pragma once

// The code that hands each block of a kernel to one of its loops.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/codegen/folds.hpp"
#include "reprise/codegen/launch.hpp"
#include "reprise/codegen/templates/formulas.hpp"
#include "reprise/codegen/templates/memory.hpp"
#include "reprise/codegen/templates/pointwise.hpp"

namespace reprise::detail {

/// Lays out the parameters and the blocks of `loops`. The source has their structs, and a function
/// `run` that finds the loop of a block. Unless the kernel `has_fixed_blocks`, its first words say
/// where each loop but the first begins. Neighbours with the same members share their code.
inline FusedLaunch dispatched(const std::vector<PlannedLoop>& loops, bool has_fixed_blocks) {
  FusedLaunch launch;
  if (!has_fixed_blocks) launch.words.resize(loops.size() - 1);
  std::string structs;
  std::string search =
      has_fixed_blocks ? "" : c10::str("  find_loop<", loops.size(), ">(word, loop, block);\n");
  std::string calls;
  for (std::size_t i = 0, first = 0, first_word = 0; i < loops.size(); ++i) {
    const PlannedLoop& loop = loops[i];
    if (i > 0 && has_fixed_blocks) {
      search += c10::str("  if (blockIdx.x >= ", launch.blocks, ") loop = ", i,
                         ", block = blockIdx.x - ", launch.blocks, ";\n");
    } else if (i > 0) {
      launch.words[i - 1] = static_cast<std::uint64_t>(launch.blocks);
    }
    if (!loop.maps.empty()) launch.words.resize(round_up(std::ssize(launch.words), 8));
    if (i == first) first_word = launch.words.size();
    launch.append(loop);
    launch.blocks += loop.blocks;
    launch.shared_bytes =
        std::max(launch.shared_bytes, static_cast<std::size_t>(loop.shared_bytes));
    if (i + 1 < loops.size() && loops[i + 1].members == loop.members) continue;

    structs += c10::str("struct Loop", first, " {\n", loop.members, "};\n\n");
    calls += c10::str(
        "  if (loop <= ", i, ") return ", loop.function, "<Loop", first, ">(word + ", first_word,
        i > first ? c10::str(" + (loop - ", first, ") * ", loop.words.size()) : "", ", block);\n");
    first = i + 1;
  }
  launch.source = c10::str("#line 1 \"reprise\"\nnamespace reprise {\n\n", structs,
                           launch.maps.empty() ? "struct" : "struct alignas(64)",
                           " Parameters { uint64_t word[", launch.words.size(), "]; };\n\n",
                           "__forceinline__ void run(const uint64_t* word) {\n",
                           "  uint32_t loop = 0, block = blockIdx.x;\n", search, calls,
                           "}\n\n}  // namespace reprise\n\n");
  return launch;
}

inline std::string entry_point(std::string_view name, std::string_view attributes) {
  return c10::str("extern \"C\" __global__ void ", attributes, "\n", name,
                  "(const __grid_constant__ reprise::Parameters parameters) {\n",
                  "  reprise::run(parameters.word);\n}\n");
}

/// What NVRTC is given for a kernel's own `source`, whose formulas may use `helpers` too.
inline std::string with_support(std::string_view source, std::string_view helpers = {}) {
  return c10::str("#line 1 \"reprise\"", formula_support, early_start_support, memory_support,
                  helpers, source);
}

}  // namespace reprise::detail
