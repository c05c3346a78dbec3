#pragma once

// From loops with folds, and a tactic, to the CUDA source of a kernel and its parameters.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "reprise/codegen/attention_source.hpp"
#include "reprise/codegen/fold_device_code.hpp"
#include "reprise/codegen/row_source.hpp"
#include "reprise/codegen/tile_source.hpp"

namespace reprise::detail {

struct Tactic {
  std::int64_t threads = 256;
  /// As in `RowSource`.
  std::int64_t fill = 1 << 16;
  /// For the loops that are matrix products.
  std::optional<Tiling> tiling{};
};

/// Loops without any fold have no use for the tactic.
inline FusedLaunch plan_launch(const std::vector<Loop>& loops, const Tactic& tactic) {
  if (!has_folds(loops)) return plan_launch(loops);
  struct Planned {
    BlockCode code;
    std::vector<std::uint64_t> words;
    std::vector<FusedLaunch::Address> addresses;
  };
  const std::int64_t cluster = tactic.tiling ? tactic.tiling->cluster : 1;
  Formulas formulas;
  std::vector<Planned> planned;
  for (const Loop& given : loops) {
    const std::optional<Matrix> matrix = tactic.tiling ? as_matrix(given) : std::nullopt;
    const std::optional<Matrix> attention = as_attention(given);
    const Loop loop = matrix || attention ? given : oriented(given);
    LoopCode code{loop, formulas};
    BlockCode block = matrix      ? TileSource{code, *matrix, *tactic.tiling}.write()
                      : attention ? AttentionSource{code, *attention, tactic.threads / 32}.write()
                                  : RowSource{code, tactic.threads, tactic.fill}.write();
    block.body.insert(0, code.declarations);
    block.blocks = ceil_div(block.blocks, cluster) * cluster;
    planned.push_back({std::move(block), std::move(code.words), std::move(code.addresses)});
  }
  // Long blocks start first, and equal loops share their code.
  std::ranges::stable_sort(planned, std::greater{}, [](const Planned& each) {
    return std::tuple{each.code.shared_bytes, std::string_view{each.code.body}, each.code.blocks};
  });

  FusedLaunch launch{.source = {}, .threads = static_cast<int>(tactic.threads)};
  std::string functions;
  std::string dispatch;
  for (std::size_t i = 0, first = 0; i < planned.size(); ++i) {
    const auto& [code, words, addresses] = planned[i];
    for (const auto& address : addresses)
      launch.addresses.emplace_back(address).word += launch.words.size();
    launch.words.insert(launch.words.end(), words.begin(), words.end());
    launch.blocks += code.blocks;
    launch.shared_bytes =
        std::max(launch.shared_bytes, static_cast<std::size_t>(code.shared_bytes));
    // The code for a batch of tiles does not tell how large the batch is.
    if (i + 1 < planned.size() && planned[i + 1].code.body == code.body &&
        planned[i + 1].code.blocks == code.blocks)
      continue;
    const std::size_t same = i + 1 - std::exchange(first, i + 1);
    const std::string block = c10::str("(blockIdx.x - ", launch.blocks - (same * code.blocks), ")");
    functions += c10::str("__forceinline__ void loop", i,
                          "(const uint64_t* word, uint32_t block) {\n", code.body, "}\n");
    dispatch +=
        c10::str("  if (blockIdx.x < ", launch.blocks, ") return reprise::loop", i, "(p.word + ",
                 launch.words.size() - (same * words.size()),
                 same > 1 ? c10::str(" + ", block, " / ", code.blocks, " * ", words.size()) : "",
                 ", ", block, same > 1 ? c10::str(" % ", code.blocks) : "", ");\n");
  }
  launch.source =
      c10::str(fold_support, formulas.definitions(), "#line 1 \"reprise\"\nnamespace reprise {\n",
               "struct Parameters { uint64_t word[", launch.words.size(), "]; };\n", functions,
               "}\nextern \"C\" __global__ void __launch_bounds__(", tactic.threads, ") ",
               cluster > 1 ? c10::str("__cluster_dims__(", cluster, ") ") : "", fused_kernel_name,
               "(const __grid_constant__ reprise::Parameters p) {\n", dispatch, "}\n");
  return launch;
}

}  // namespace reprise::detail
