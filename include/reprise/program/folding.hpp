#pragma once

// A call copies its inputs into the graph's buffers, and its outputs out of them. Where only
// generated kernels use those buffers, they can be pointed at the call's own tensors instead.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "reprise/codegen/launch.hpp"
#include "reprise/program/passes.hpp"

namespace reprise::detail {

/// A parameter word that holds an address in one of the buffers.
struct Relocation {
  std::size_t word;
  std::size_t buffer;
  std::uintptr_t offset;
};

/// By the index of the group.
using Relocations = std::map<std::size_t, std::vector<Relocation>>;

/// Each kernel to point costs a call as much host time as a copy node does.
inline constexpr std::size_t most_folded_kernels = 2;

/// For the dense `buffers` of all inputs or, if they are `outputs`, of all outputs. None unless
/// each input is only read, and only by generated kernels, or each output is stored whole by a
/// generated kernel, after which nothing uses it.
inline std::optional<Relocations> fold_copies(const Program& program, const Schedule& schedule,
                                              const std::vector<Range>& buffers, bool outputs) {
  const auto unseen = [](const Operation& operation) { return operation.fence; };
  if (std::any_of(program.begin(), program.end(), unseen)) return std::nullopt;
  Relocations found;
  std::vector<bool> settled(buffers.size());
  for (std::size_t g = schedule.size(); g-- > 0;) {
    const Task task = schedule[g].task(program);
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      const Range buffer = buffers[i];
      const auto hits = [&](Range range) { return range.overlaps(buffer); };
      const bool written = std::any_of(task.writes.begin(), task.writes.end(), hits);
      if (settled[i] || (!written && std::none_of(task.reads.begin(), task.reads.end(), hits)))
        continue;
      if (!schedule[g].generated || schedule[g].library(program) || written != outputs)
        return std::nullopt;

      const FusedLaunch launch = schedule[g].launch();
      std::size_t stored = 0;
      for (const Parameters::Address& address : launch.addresses) {
        if (!hits(address.range) || (address.stored > 0) != outputs) continue;
        if (address.is_mapped || !buffer.contains(address.range)) return std::nullopt;
        found[g].push_back({address.word, i, address.range.begin - buffer.begin});
        stored += address.stored;
      }
      if ((outputs && stored != buffer.size()) || found.size() > most_folded_kernels)
        return std::nullopt;
      settled[i] = outputs;
    }
  }
  for (std::size_t i = 0; outputs && i < buffers.size(); ++i) {
    const auto shares = [&](Range other) { return other.overlaps(buffers[i]); };
    if (!buffers[i].empty() && (!settled[i] || std::ranges::count_if(buffers, shares) > 1))
      return std::nullopt;
  }
  return found;
}

}  // namespace reprise::detail
