#pragma once

// Some kernels need work that the captured run did not have as an operator of its own, such as a
// copy of an operand, a sort of indices or a stage of a batch norm. The optimizer adds operations
// for that work. Their results lie in *spare memory*, which is one block that the graphs of a pool
// share.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "reprise/codegen/card.hpp"
#include "reprise/codegen/folds.hpp"
#include "reprise/program/program.hpp"
#include "reprise/program/statements.hpp"

namespace reprise::detail {

/// While kernels are planned, spare memory is said to be here, where there is no memory. The
/// storages in it have ids from this range too.
inline constexpr Range spare_addresses{std::uintptr_t{1} << 60U, std::uintptr_t{1} << 61U};

/// For each of its two operands, one operation clears the copy and another fills it.
inline constexpr Time added_for_convolution = 4;

/// The first two of its stages.
inline constexpr Time added_for_batch_norm = 2;

/// How many operations may be added before a call.
inline Time added_for(const Call& call, const Card& card) {
  if (ScatteredSum::of(call)) return 1;
  // On an H200, one kernel is faster than the stages for an image below this size.
  constexpr std::size_t large_image = std::size_t{3} << 20U;
  if (const FoldRule* rule = fold_rule(call);
      rule != nullptr && rule->name.find("batch_norm") != std::string_view::npos)
    return tensor_named(call, "input")->range().size() >= large_image ? added_for_batch_norm : 0;
  const bool may_copy = call.name == "aten::cudnn_convolution" && card.has_pipelines() &&
                        c10::isReducedFloatingType(call.arguments[0].tensors.at(0).dtype);
  return may_copy ? added_for_convolution : 0;
}

/// Puts blank operations where some may be added. The others then have the same times in every
/// plan.
inline Program with_blank_operations(Program captured, const Card& card) {
  Program program;
  for (Operation& operation : captured) {
    program.insert(program.end(), operation.call ? added_for(*operation.call, card) : 0,
                   {.name = {}, .pure = true, .is_added = true});
    program.push_back(std::move(operation));
  }
  return program;
}

/// The blank or added operations that belong to the operation at `now`.
inline c10::ArrayRef<Operation> added_before(const Program& program, Time now) {
  Time first = now;
  while (!program[now].is_added && first > 0 && program[first - 1].is_added) --first;
  return {&program[first], now - first};
}

/// Hands out spare memory, and starts again when a `capacity` is reached. So as many copies as fit
/// can be made ahead in one kernel, and later ones wait for their room.
class SpareMemory {
 public:
  explicit SpareMemory(std::size_t capacity) : capacity_(capacity) {}

  static std::size_t room_for(const Strided& tensor) {
    return static_cast<std::size_t>(
        round_up(static_cast<std::int64_t>(tensor.range().size()), 512));
  }

  /// Starts again unless so many `bytes` still fit.
  void make_room(std::size_t bytes) {
    if (used_ + bytes > capacity_) used_ = kept_;
  }

  /// A new storage for `tensor`.
  Strided take(Strided tensor) {
    tensor.storage = pointer_to(spare_addresses.begin + storages_++);
    tensor.address = spare_addresses.begin + used_;
    used_ += room_for(tensor);
    return tensor;
  }

  /// What has been taken so far is never handed out again.
  void keep() { kept_ = used_; }

 private:
  std::size_t capacity_;
  std::size_t kept_ = 0;
  std::size_t used_ = 0;
  std::size_t storages_ = 0;
};

/// The spare memory that a program uses.
inline std::size_t spare_bytes(const Program& program) {
  std::uintptr_t end = spare_addresses.begin;
  for (const Operation& operation : program) {
    for (const Range range : operation.task.writes) {
      if (spare_addresses.contains(range)) end = std::max(end, range.end);
    }
  }
  return end - spare_addresses.begin;
}

/// Has a loop use the real spare memory at `address`.
inline void move_to_spare_memory(Loop& loop, std::uintptr_t address) {
  loop.for_each_view([&](View& view) {
    const std::uintptr_t id = address_of(view.storage);
    if (spare_addresses.contains({id, id + 1})) view.move(address - spare_addresses.begin);
  });
}

}  // namespace reprise::detail
