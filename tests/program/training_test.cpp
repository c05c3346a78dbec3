// How the operators of a training step are planned. The programs come from the CPU.

#include <string>
#include <vector>

#include "program/plans.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/kernel/fused_kernels.hpp"
#endif

namespace training_plans_test {

using namespace reprise::detail;
using namespace test::fast_programs;
using at::Tensor;

/// Batch norm and its backward form over rows of 16 channels.
Plans batch_norm_of(std::int64_t rows) {
  const Tensor x = at::ones({rows, 16});
  const Tensor weight = at::ones({16});
  const Tensor running_mean = at::ones({16});
  const Tensor running_variance = at::ones({16});
  const Tensor layer = at::ones({16, 16});
  return Plans{[&] {
    const auto [y, mean, inverse] =
        at::native_batch_norm(x, weight, weight, running_mean, running_variance, true, 0.1, 1e-5);
    const auto gradients = at::native_batch_norm_backward(
        y.relu_().mm(layer), x, weight, {}, {}, mean, inverse, true, 1e-5, {true, true, false});
    Tensor result = std::get<0>(gradients) + x;
    result.mutable_grad() = std::get<1>(gradients);  // This keeps the weight's gradient alive.
    return result;
  }};
}

TEST_CASE("a batch norm finds its statistics once for all its results") {
  const Plans plans = batch_norm_of(144);
  INFO(plans.text());
  CHECK(plans.text().starts_with("[native_batch_norm clamp_min_]"));
  CHECK(plans.text().ends_with("native_batch_norm_backward add]"));
  CHECK(plans.is_right(plans.plan.schedule));
  for (const auto& [group, stores] :
       {std::pair{plans.plan.schedule.front(), 5}, {plans.plan.schedule.back(), 2}}) {
    const std::vector<Loop> loops = with_shared_folds(group.loops());
    REQUIRE_EQ(loops.size(), 1);
    CHECK_EQ(folds_of(loops[0]).size(), 2);
    CHECK_EQ(loops[0].stores.size(), stores);
  }
}

TEST_CASE("a large batch norm takes three stages if its rows divide into chunks") {
  const auto kernels_for = [](const Plans& plans, std::string_view name) {
    return std::ranges::count_if(plans.plan.schedule, [&](const Group& group) {
      return group.generated && std::ranges::count(group.names(plans.plan.program), name) > 0;
    });
  };
  const Plans large = batch_norm_of(65536);
  INFO(large.text());
  for (const char* name :
       {"aten::var_mean", "reprise::merge_statistics", "reprise::staged_batch_norm",
        "reprise::sum_chunks", "reprise::merge_gradients", "reprise::staged_batch_norm_backward"})
    CHECK_EQ(kernels_for(large, name), 1);
  CHECK_EQ(kernels_for(batch_norm_of(65537), "aten::native_batch_norm"), 1);
}

Plans cross_entropy() {
  const Tensor logits = at::ones({6, 20});
  const Tensor targets = at::ones({6}, at::kLong);
  const Tensor weights = at::ones({20});
  return Plans{[&] {
    const Tensor logs = logits.log_softmax(1);
    const auto [loss, total] =
        at::nll_loss_forward(logs, targets, weights, at::Reduction::Mean, -100);
    const Tensor grad =
        at::nll_loss_backward(loss, logs, targets, weights, at::Reduction::Mean, -100, total);
    return at::_log_softmax_backward_data(grad, logs, 1, at::kFloat);
  }};
}

TEST_CASE("the gradient of the log probabilities is never stored") {
  const Plans plans = cross_entropy();
  INFO(plans.text());
  CHECK(plans.text().ends_with("nll_loss_backward _log_softmax_backward_data]"));
  CHECK(plans.is_right(plans.plan.schedule));
}

TEST_CASE("the gradients of two slices and their sum are one kernel") {
  const Tensor x = at::ones({3, 10, 4, 8}).transpose(1, 2);
  const Plans plans{[&] {
    const auto spread = [&](const Tensor& half, std::int64_t first) {
      const Tensor whole = at::zeros(x.sizes());
      whole.narrow(3, first, 4).copy_(half);
      return whole;
    };
    const Tensor upper = spread(-x.narrow(3, 0, 4), 4);
    return upper + spread(x.narrow(3, 4, 4), 0);
  }};
  CHECK_EQ(plans.plan.schedule.size(), 1);
  CHECK(plans.is_right(plans.plan.schedule));
}

#if REPRISE_HAS_CUDA
TEST_CASE("NVRTC compiles the kernels of a training step") {
  for (const Plans& plans : {batch_norm_of(144), batch_norm_of(65536), cross_entropy()}) {
    for (const Group& group : plans.plan.schedule) {
      if (!group.folds()) continue;
      const FusedLaunch launch =
          plan_launch(group.loops(), tactics_for(group.loops(), hopper).at(0));
      CHECK_NOTHROW((void)compile_fused(launch.source, hopper.architecture));
    }
  }
}
#endif

}  // namespace training_plans_test
