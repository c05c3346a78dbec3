// Bodies of `graphed` that make, add to and drop the gradients of their weights.

#include <torch/torch.h>

#include <string>
#include <vector>

#include "reprise/train.hpp"
#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
namespace zero_grad_test {

using at::Tensor;
using reprise::or_throw;

struct Learner {
  /// Each letter is one thing that a loop does.
  Tensor run(const std::string& script, const Tensor& x) {
    Tensor loss = x.sum();
    for (const char letter : script) {
      if (letter == 'z' || letter == 'k') optimizer.zero_grad(/*set_to_none=*/letter == 'z');
      if (letter == 'f') loss = model(x).square().mean();
      if (letter == 'b') loss.backward();
      if (letter == 'c') torch::nn::utils::clip_grad_norm_({model.first, model.second}, 0.1);
      if (letter == 's') optimizer.step();
      if (letter == '-' || letter == '+') model.first.requires_grad_(letter == '+');
    }
    return loss.detach();
  }

  test::Mlp model{at::kCUDA, /*trainable=*/true};
  reprise::SGD optimizer{{model.first, model.second}, torch::optim::SGDOptions(0.05).momentum(0.5)};
};

/// One round calls each of the `scripts` in turn, eagerly if it begins with `!`. All that a user
/// could see must be as in the eager loop.
reprise::GraphedStats check_loop(const std::vector<std::string>& scripts, std::size_t recheck = 7) {
  struct In {
    Tensor x;
    reprise::Static<int> script;
  };
  reprise::GraphedStats stats;
  const auto train = [&](bool enabled) {
    at::manual_seed(2);
    Learner learner;
    const auto net = reprise::graphed<In>(
        [&](const In& in) { return learner.run(scripts[in.script.value()], in.x); },
        {.enabled = enabled, .recheck = recheck});
    std::vector<Tensor> seen;
    for (int round = 0; round < 20; ++round) {
      for (int i = 0; i < std::ssize(scripts); ++i) {
        const Tensor x = at::randn({8, 16}, test::gpu());
        seen.push_back(scripts[i][0] == '!' ? learner.run(scripts[i], x) : or_throw(net({x, i})));
        seen.push_back(learner.model.first.grad());  // Not a copy.
        const Tensor& other = learner.model.second.grad();
        seen.push_back(other.defined() ? other.clone() : other);
      }
    }
    seen.push_back(learner.model.first);
    if (enabled) stats = net.stats();
    return seen;
  };
  const std::vector<Tensor> actual = train(true);
  const std::vector<Tensor> expected = train(false);
  int wrong = 0;
  for (std::size_t i = 0; i < actual.size() && wrong < 3; ++i) {
    INFO(c10::Join(" ", scripts), ": tensor ", i);
    const bool equal = actual[i].defined() == expected[i].defined() &&
                       (!actual[i].defined() || test::close(actual[i], expected[i], 1e-4));
    CHECK(equal);
    wrong += equal ? 0 : 1;
  }
  return stats;
}

void check_steady(const std::vector<std::string>& scripts, std::size_t captures,
                  std::size_t eager_calls = 0) {
  const reprise::GraphedStats stats = check_loop(scripts);
  INFO(c10::Join(" ", scripts));
  CHECK_EQ(stats.captures, captures);
  CHECK_EQ(stats.eager_calls, eager_calls);
  const reprise::GraphedStats followed = check_loop(scripts, 1);
  CHECK_GT(followed.replays, followed.eager_calls);
}

GPU_TEST("zero_grad may stand anywhere in a body") {
  for (const char* script : {"zfbs", "fzbs", "fbsz", "zfbsz"}) check_steady({script}, 1);
  // Clipping waits for the norm, so the body is followed, with a graph on either side of that.
  check_steady({"zfbcs"}, 2);
  check_steady({"kfbs"}, 1, 1);
  check_steady({"fbsk"}, 1, 1);
}

GPU_TEST("eager steps and zero_grad between calls cause no capture") {
  check_steady({"zfbs", "!z"}, 1);
  check_steady({"zfbs", "!zfbs"}, 1);
  check_steady({"zfbsz", "!fb"}, 1);
  check_steady({"!zfb", "fbsz"}, 1);
  check_steady({"!zfb", "fbs"}, 1);
  check_steady({"!zfb", "sz"}, 1);
  check_steady({"!z", "fb", "!s"}, 1, 1);
}

GPU_TEST("several graphs share the gradients of one model") {
  check_steady({"zfbs", "zfbcs"}, 3);
  check_steady({"zfb", "fb", "fbs"}, 3);
  check_steady({"fb", "fbsz"}, 2, 1);
}

GPU_TEST("a body may freeze and unfreeze weights") {
  CHECK_LE(check_loop({"+zfbs", "-zfbs"}).captures, 3);
}

GPU_TEST("a snapshot refuses a scheduler that is stepped inside the body") {
  Learner learner;
  torch::optim::StepLR schedule{learner.optimizer, 1, 0.9};
  const auto net = reprise::graphed<Tensor>(
      [&](const Tensor& x) {
        learner.run("zfbs", x);
        schedule.step();
      },
      test::snapshot());
  CHECK_ERROR(net(at::ones({8, 16}, test::gpu())), host_value_changes, "scheduler");
}

}  // namespace zero_grad_test
#endif
