#pragma once

// The program of a body that runs on the CPU, restated and fused as for Hopper.

#include <torch/library.h>

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "program/lifted.hpp"
#include "reprise/codegen/tactics.hpp"
#include "reprise/program/operand_copies.hpp"
#include "support/folds.hpp"

namespace test::fast_programs {

using namespace reprise::detail;
using at::Tensor;

inline constexpr Card t4{75, 40, 64 << 10, false, 32};
inline constexpr Card a100{80, 108, 163 << 10, false, 2};
inline constexpr Card rtx_4090{89, 128, 99 << 10, false, 64};
inline constexpr Card hopper{90, 132, 227 << 10, true, 2};
inline constexpr Card b200{100, 148, 227 << 10, true, 2};
inline constexpr Card rtx_5090{120, 170, 99 << 10, true, 64};

inline Tensor convolve_on_cpu(const Tensor& x, const Tensor& weight, at::IntArrayRef padding,
                              at::IntArrayRef stride, at::IntArrayRef dilation, std::int64_t groups,
                              bool /*benchmark*/, bool /*deterministic*/, bool /*tf32*/) {
  return at::conv2d(x, weight, {}, stride, padding, dilation, groups);
}

/// Only its description is of use.
inline void attend_on_cpu(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const Tensor query = stack->front().toTensor();
  *stack = {query.clone(), at::empty({0}), at::empty({0}), at::empty({0}), 0, 0};
}

inline Tensor attend(const Tensor& x, const Tensor& keys, const std::optional<Tensor>& bias = {},
                     bool causal = false, double dropout = 0) {
  return std::get<0>(at::_efficient_attention_forward(x, keys, keys, bias, {}, {}, {}, {}, dropout,
                                                      causal ? 1 : 0));
}

struct Fast {
  /// With a capacity for `copies`, the operands of convolutions may be copied.
  explicit Fast(
      const std::function<Tensor()>& body, const Repack& repack = {},
      Means means = Means::generated, const std::function<void(Program&)>& settle = [](Program&) {},
      bool is_exact = false, std::optional<std::size_t> copies = {}) {
    torch::Library library{torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__};
    library.impl("cudnn_convolution", convolve_on_cpu);
    library.impl("_efficient_attention_forward",
                 torch::CppFunction::makeFromBoxedFunction<attend_on_cpu>());
    const test::Distinct distinct;
    program = test::Lifter::program_of(body);
    settle(program);
    if (copies) program = with_blank_operations(std::move(program), hopper);
    const std::vector<Means> all(program.size(), means);
    program = restated(program, all, {hopper, is_exact, repack});
    SpareMemory spare{copies.value_or(0)};
    add_operand_copies(program, all, is_exact, spare);
    find_last_uses(program);
    find_constants(program);
    schedule = fuse(program);
  }
  Fast(const test::FoldUse& use, at::ScalarType dtype)
      : Fast([&, tensors = use.tensors(dtype)] { return use.body(tensors); }) {}

  [[nodiscard]] std::string text() const { return test::outline(program, schedule); }

  Program program;
  Schedule schedule;
};

/// Gives every operator of a program these habits.
inline auto with_habits(Habits habits) {
  return [habits](Program& program) {
    for (Operation& operation : program) {
      if (!operation.call) continue;
      const auto call = std::make_shared<Call>(*operation.call);
      call->habits = habits;
      operation.call = call;
    }
  };
}

inline const test::FoldUse& use_named(std::string_view name) {
  static const std::vector<test::FoldUse> uses = [] {
    std::vector<test::FoldUse> all = test::fold_uses();
    std::ranges::copy(test::pipeline_uses(), std::back_inserter(all));
    return all;
  }();
  return *std::ranges::find(uses, name, &test::FoldUse::name);
}

}  // namespace test::fast_programs
