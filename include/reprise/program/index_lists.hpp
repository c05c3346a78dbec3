#pragma once

// Adds the operations that sort indices into lists, for the sums of list_rules.hpp. The layers of a
// graph network all have the same edges, so one sort serves them all.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/sort.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/codegen/sorting.hpp"
#include "reprise/program/added_operations.hpp"
#include "reprise/program/restating.hpp"

namespace reprise::detail {

/// The lists for `index` as libtorch's operators give them, which is what checks compare with.
[[gnu::cold]] inline at::Tensor sorted_lists(const at::Tensor& index, std::int64_t places) {
  const auto [keys, positions] =
      at::sort(index.flatten().remainder(places), /*stable=*/std::optional{true}, /*dim=*/0);
  const at::Tensor all = at::arange(places + 1, index.options());
  return at::cat({at::searchsorted(keys, all) + (places + 1) - all, positions}).to(at::kInt);
}

inline std::shared_ptr<const Call> sorting_call(const ScatteredSum& sum, const Strided& lists) {
  const auto run = [](std::vector<c10::IValue>& stack) {
    stack = {sorted_lists(stack[0].toTensor(), stack[1].toInt())};
  };
  return std::make_shared<Call>(
      Call{sorting_name,
           {{"index", {}, {sum.index}}, {"places", sum.places}, {"wraps", sum.wraps}},
           {{"", {}, {lists}}},
           run});
}

/// `call` with the further argument "lists", which libtorch is not given.
inline std::shared_ptr<const Call> with_lists(Call call, const Strided& lists) {
  call.arguments.push_back({"lists", {}, {lists}});
  call.run = [run = std::move(call.run)](std::vector<c10::IValue>& stack) {
    stack.pop_back();
    run(stack);
  };
  return std::make_shared<Call>(std::move(call));
}

/// Gives lists to the sums that `restated` can then give statements.
inline void add_index_lists(Program& program, const std::vector<Means>& means, const Restating& how,
                            SpareMemory& spare) {
  // The lists that are still valid.
  std::vector<std::pair<ScatteredSum, Strided>> known;
  for (Time now = 0; now < program.size(); ++now) {
    Operation& operation = program[now];
    const std::optional<ScatteredSum> sum =
        operation.call ? ScatteredSum::of(*operation.call) : std::nullopt;
    if (sum && !operation.ahead && means[now] == Means::generated &&
        means[now - 1] == Means::generated && suits_sorting(sum->places, sum->indices())) {
      const auto same = std::ranges::find_if(known, [&](const auto& each) {
        const auto& [index, dim, places, wraps] = each.first;
        return index.address == sum->index.address && index.dtype == sum->index.dtype &&
               index.sizes == sum->index.sizes && index.strides == sum->index.strides &&
               places == sum->places && wraps == sum->wraps;
      });
      SpareMemory after = spare;
      const Strided lists = same != known.end()
                                ? same->second
                                : after.take({.dtype = at::kInt,
                                              .sizes = {sum->places + 1 + sum->indices()},
                                              .strides = {1}});
      const auto captured = std::exchange(operation.call, with_lists(*operation.call, lists));
      if (!with_folds(program, now, Means::generated, how)) {
        operation.call = captured;
      } else if (same == known.end()) {
        restate(program[now - 1], sorting_call(*sum, lists));
        known.emplace_back(*sum, lists);
        spare = after;
      }
    }
    std::erase_if(known, [&](const auto& each) {
      const auto hits = [&](Range range) { return range.overlaps(each.first.index.range()); };
      return operation.fence || operation.task.barrier ||
             std::ranges::any_of(operation.task.writes, hits);
    });
  }
  spare.keep();
}

}  // namespace reprise::detail
