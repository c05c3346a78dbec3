#pragma once

// Runs a generated kernel against the operators that it stands for.

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "reprise/kernel/fused_kernels.hpp"
#include "reprise/optimize/rehearsal.hpp"
#include "reprise/program/accuracy.hpp"

namespace reprise::detail {

/// Whether `a` and `b` have the same bits, except that a NaN may be any NaN.
inline bool same_numbers(const at::Tensor& a, const at::Tensor& b) {
  const auto bits = [](const at::Tensor& x) {
    const std::size_t size = x.element_size();
    return x.view(size == 8   ? at::kLong
                  : size == 4 ? at::kInt
                  : size == 2 ? at::kShort
                              : at::kByte);
  };
  if (at::equal(bits(a), bits(b))) return true;
  return a.is_floating_point() &&
         ((bits(a) == bits(b)) | (a.isnan() & b.isnan())).all().item<bool>();
}

inline bool has_few_elements(const std::vector<Loop>& loops) {
  return std::ranges::any_of(loops,
                             [](const Loop& loop) { return loop.elements() < few_elements; });
}

/// Few elements show little, so they take more rounds.
inline int rounds_for(const std::vector<Loop>& loops, int kinds) {
  return has_few_elements(loops) ? 12 : kinds;
}

/// Enqueues what computes the stores of these loops.
using Candidate = c10::function_ref<void(Rehearsal&)>;

/// Whether `candidate` gives the bits of the group's operations. The host waits.
[[gnu::cold]] inline bool gives_same_bits(Sampler& sampler, const Program& program,
                                          const Group& group, Candidate candidate) {
  const std::vector<Loop> loops = group.loops();
  const int kinds = can_cancel(loops) ? 4 : 3;
  bool same = true;
  for (int round = 0; same && round < rounds_for(loops, kinds); ++round) {
    Rehearsal rehearsal{sampler, program, group, static_cast<Sample>(round % kinds), round};
    candidate(rehearsal);
    same = std::ranges::equal(rehearsal.results(), rehearsal.expected(), same_numbers);
  }
  return same;
}

/// Whether a kernel could be right for all finite numbers and still put NaN elsewhere than
/// libtorch: a library's epilogue may lose one, and a mask or padding may or may not hide one.
inline bool may_misplace_nan(const Program& program, const Group& group) {
  const auto is_masked = [](const Term* fold) {
    return fold->is_dot() ? fold->operands.size() > 2
                          : fold->is_attention() && fold->operands.size() > 5;
  };
  const auto has_mask = [&](const Loop& loop) {
    return std::ranges::any_of(folds_of(loop), is_masked);
  };
  return (group.operations().size() > 1 && group.library(program)) ||
         std::ranges::any_of(group.loops(), has_mask);
}

/// What is wrong with `candidate` as a stand-in for `group`, if anything is. The host waits.
[[gnu::cold]] inline std::optional<std::string> inaccuracy(Sampler& sampler, const Program& program,
                                                           const Group& group,
                                                           Candidate candidate) {
  if (may_misplace_nan(program, group)) {
    Rehearsal rehearsal{sampler, program, group, Sample::special, 0};
    candidate(rehearsal);
    const auto alike = [](const at::Tensor& a, const at::Tensor& b) {
      return at::equal(a.isnan(), b.isnan());
    };
    if (!std::ranges::equal(rehearsal.results(), rehearsal.expected(), alike))
      return "has NaN in other places than eager";
  }

  std::vector<Errors> errors;
  int round = 0;
  const auto first_bad_after = [&](int rounds) {
    for (; round < rounds; ++round) {
      Rehearsal rehearsal{sampler, program, group, static_cast<Sample>(round % 2), round};
      candidate(rehearsal);
      const std::vector<at::Tensor> own = rehearsal.results();
      const std::vector<at::Tensor> eager = rehearsal.expected();
      const std::vector<at::Tensor> exact = rehearsal.expected(true);
      errors.resize(own.size());
      for (std::size_t i = 0; i < own.size(); ++i) errors[i].add(exact[i], eager[i], own[i]);
    }
    return std::ranges::find_if(errors, [](Errors& each) { return !each.acceptable(); });
  };
  const std::vector<Loop> loops = group.loops();
  auto bad = first_bad_after(rounds_for(loops, 2));
  // The mean of a few errors can be twice eager's by chance, so more rounds have to confirm that.
  if (bad != errors.end() && has_few_elements(loops)) bad = first_bad_after(6 * round);
  if (bad == errors.end()) return std::nullopt;
  return c10::str("had ", std::round(bad->ratio() * 10) / 10, " times eager's error");
}

/// What is wrong with the kernel that `tactic` gives for `group`, if anything is. It has to give
/// eager's bits if it `is_exact`, and otherwise to be as accurate.
[[gnu::cold]] inline std::optional<std::string> fault_of_kernel(Sampler& sampler,
                                                                const Program& program,
                                                                const Group& group,
                                                                const Tactic& tactic,
                                                                bool is_exact) {
  const auto launch = [&](Rehearsal& on) {
    BoundKernel{plan_launch(on.loops(), tactic), on.device().index()}();
  };
  if (!is_exact) return inaccuracy(sampler, program, group, launch);
  if (gives_same_bits(sampler, program, group, launch)) return std::nullopt;
  return "did not give libtorch's bits";
}

}  // namespace reprise::detail
