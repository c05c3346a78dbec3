#pragma once

// A pipeline reads the operands of a convolution with their channels innermost, and in aligned
// runs. Most models have their channels first, and a picture has only three. So the optimizer adds
// operations that copy such operands into spare memory, as cuDNN does within its own call.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/codegen/tile_tactics.hpp"
#include "reprise/program/added_operations.hpp"
#include "reprise/program/restating.hpp"

namespace reprise::detail {

/// Where the copy of one operand lies.
struct OperandCopy {
  /// It has `channels` in all, and a margin round its last two dimensions.
  OperandCopy(const Strided& operand, std::int64_t channels, Window::Pair margin = {})
      : inside(operand) {
    const auto item = static_cast<std::int64_t>(c10::elementSize(operand.dtype));
    const std::int64_t row = round_up((operand.sizes[3] + (2 * margin[1])) * channels, 16 / item);
    const std::int64_t plane = (operand.sizes[2] + (2 * margin[0])) * row;
    inside.strides = {plane, 1, row, channels};
    inside.address =
        static_cast<std::uintptr_t>(((margin[0] * row) + (margin[1] * channels)) * item);
    whole = {nullptr, 0, operand.dtype, {operand.sizes[0] * plane}, {1}};
  }

  [[nodiscard]] bool has_gaps() const {
    return whole.sizes[0] > c10::multiply_integers(inside.sizes);
  }

  /// The operand's own elements, and all the memory of the copy. The latter starts at 0 until the
  /// copy has been given its place.
  Strided inside;
  Strided whole;
};

/// The copies of the image and of the weight, where those are needed.
struct ConvolutionCopies {
  std::array<std::optional<OperandCopy>, 2> of{};
  /// As in `Call`.
  std::int64_t padded_channels = 0;

  [[nodiscard]] Call applied_to(const std::shared_ptr<const Call>& original) const {
    Call call = *original;
    if (!call.captured) call.captured = original;
    call.padded_channels = padded_channels;
    for (std::size_t side = 0; side < of.size(); ++side) {
      if (of.at(side)) call.arguments[side].tensors[0] = of.at(side)->inside;
    }
    return call;
  }
};

/// The least that has to be copied for a pipeline to compute the convolution, if anything helps.
inline std::optional<ConvolutionCopies> copies_for(const Operation& convolution, bool is_exact) {
  const Loop& loop = convolution.statements[0];
  const bool wants_pipeline = is_exact ? folds_of(loop)[0]->needs_pipeline() : needs_tiles(loop);
  if (!wants_pipeline || suits_pipeline(loop) || convolution.call->habits.skips_padding)
    return std::nullopt;

  const Strided& image = convolution.call->arguments[0].tensors[0];
  const Strided& weight = convolution.call->arguments[1].tensors[0];
  const std::int64_t channels = weight.sizes[1];
  const std::int64_t groups = image.sizes[1] / channels;
  const OperandCopy plain_image{image, image.sizes[1]};
  const OperandCopy plain_weight{weight, channels};
  std::vector<ConvolutionCopies> choices{{{std::nullopt, plain_weight}}};
  // The copies of weights share a launch, and that of an image needs its own. With fast numerics,
  // a small convolution is better off in a kernel that takes any layout.
  if (is_exact || !suits_small_tiles(loop)) {
    choices.push_back({{plain_image, std::nullopt}});
    choices.push_back({{plain_image, plain_weight}});
    const Window::Pair padding = Window::pair_of(*convolution.call, "padding", {0, 0});
    for (const std::int64_t padded : {round_up(channels, 4), round_up(channels, 8)}) {
      if (groups > 1 && padded != channels) continue;
      choices.push_back(
          {{OperandCopy{image, groups * padded, padding}, OperandCopy{weight, padded}}, padded});
    }
  }

  for (const ConvolutionCopies& choice : choices) {
    Statements statements;
    quietly([&] { statements = fold_statements(choice.applied_to(convolution.call)); });
    if (!statements.empty() && is_narrow(statements[0]) && suits_pipeline(statements[0]))
      return choice;
  }
  return std::nullopt;
}

/// Gives the copies their places.
inline void place(ConvolutionCopies& copies, SpareMemory& spare) {
  std::size_t needed = 0;
  for (const auto& copy : copies.of) needed += copy ? SpareMemory::room_for(copy->whole) : 0;
  spare.make_room(needed);
  for (std::optional<OperandCopy>& copy : copies.of) {
    if (!copy) continue;
    copy->whole = spare.take(copy->whole);
    copy->inside.storage = copy->whole.storage;
    copy->inside.address += copy->whole.address;
  }
}

/// A call of `zero_`, or with a `source` of `copy_`.
inline std::shared_ptr<const Call> filling_call(const Strided& target, const Strided* source) {
  Call call{source != nullptr ? "aten::copy_" : "aten::zero_",
            {{"self", {}, {target}}},
            {{"", {}, {target}}}};
  if (source != nullptr) call.arguments.push_back({"src", {}, {*source}});
  call.run = [](std::vector<c10::IValue>& stack) {
    const at::Tensor self = stack[0].toTensor();
    stack = {stack.size() > 1 ? self.copy_(stack[1].toTensor()) : self.zero_()};
  };
  return std::make_shared<Call>(std::move(call));
}

/// Fills the blank operations of a `restated` program, and has its convolutions read the copies.
inline void add_operand_copies(Program& program, const std::vector<Means>& means, bool is_exact,
                               SpareMemory& spare) {
  for (Time now = 0; now < program.size(); ++now) {
    Operation& convolution = program[now];
    if (added_before(program, now).size() != added_for_convolution || convolution.dead ||
        convolution.library || !has_folds(convolution.statements))
      continue;
    // The kernel of a copy may have failed in an earlier plan.
    const Time first = now - added_for_convolution;
    if (std::count(&means[first], &means[now], Means::captured) > 0) continue;
    std::optional<ConvolutionCopies> copies = copies_for(convolution, is_exact);
    if (!copies) continue;

    place(*copies, spare);
    for (std::size_t side = 0; side < copies->of.size(); ++side) {
      const std::optional<OperandCopy>& copy = copies->of.at(side);
      if (!copy) continue;
      Operation* const added = &program[first + (2 * side)];
      if (copy->has_gaps()) restate(added[0], filling_call(copy->whole, nullptr));
      restate(added[1],
              filling_call(copy->inside, convolution.call->arguments[side].tensors.data()));
    }
    restate(convolution, std::make_shared<Call>(copies->applied_to(convolution.call)));
  }
}

}  // namespace reprise::detail
