// State on the host: fallback, modules and rechecks.

#include <torch/script.h>
#include <torch/torch.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "reprise/capture/backend.hpp"
#include "reprise/reprise.hpp"
#include "reprise/trial/host_state_check.hpp"
#include "reprise/trial/recorded_call.hpp"
#include "support/bodies.hpp"
#include "support/devices.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

namespace host_state_test {

using at::Tensor;
using reprise::Buckets;
using reprise::graphed;
using reprise::or_throw;
using reprise::detail::HostStateCheck;
using test::on_device;
using test::same;

/// Adds a call of `function` on a CPU tensor of `size` elements, and gives the verdict.
template <class F>
std::optional<reprise::detail::Obstacle> serve(HostStateCheck& check, const F& function,
                                               std::int64_t size) {
  reprise::detail::TypedBody<Tensor, F> body{function};
  const Tensor x =
      at::ones({size + 8}).narrow(0, static_cast<std::int64_t>(check.calls() % 8), size);
  reprise::detail::Flat flat;
  reprise::detail::flatten(x, flat);
  reprise::detail::RecordedCall call{reprise::detail::open_context(at::kCPU), false};
  call.run(body, flat, {x});
  return check.add({{size}, call.outline(), call.obstacle(/*waits=*/false), call.kept});
}

/// How many calls it takes to pass; or else the reason for failing.
template <class F>
std::string verdict(const F& function, std::int64_t growth = 0) {
  HostStateCheck check;
  for (std::int64_t size = 4; !check.passed(); size += growth) {
    if (const auto reason = serve(check, function, size)) return reason->located().message();
  }
  return std::to_string(check.calls());
}

TEST_CASE("a body without state on the host is cleared for capture in two calls") {
  const Tensor total = at::zeros({});
  const auto body = [&](const Tensor& x) {
    return total.add_(x.sum()), x.view({x.size(0), 1}) * 2;
  };
  CHECK_EQ(verdict(body), "2");
  CHECK_EQ(verdict(body, 1), "2");
  CHECK_EQ(total.item<int>(), 4 + 4 + 4 + 5);

  Tensor table;
  CHECK_EQ(verdict([&](const Tensor& x) {
             if (!table.defined()) table = at::ones({4}) * x.sum().item<float>();
             return x + table;
           }),
           "3");
}

TEST_CASE("a body with state on the host fails its check") {
  const auto fails_with = [](const std::string& found, const char* part) {
    CHECK_MESSAGE(found.find(part) != std::string::npos, found);
  };
  int position = 0;
  fails_with(verdict([&](const Tensor& x) { return x * ++position; }), "aten::mul");
  CHECK_EQ(position, 4);
  fails_with(verdict([&](const Tensor& x) { return x * ++position; }, 1), "no size has come again");
  std::vector<Tensor> past;
  fails_with(verdict([&](const Tensor& x) { return past.push_back(x), x * 2; }), "keeps a tensor");
  fails_with(verdict([&](const Tensor& x) { return past.emplace_back(x * 2); }), "keeps a tensor");
  fails_with(verdict([&](const Tensor& x) { return past.emplace_back(x * 2) + 1; }, 1),
             "keeps a tensor");
  fails_with(verdict([](const Tensor& x) { return x.nonzero(); }), "nonzero");
  const auto checks = [](const Tensor& x) {
    CHECK(reprise::check(test::affine, x).empty());
    return x * 2;
  };
  fails_with(verdict(checks), "makes a graph");
}

torch::jit::Module scripted_parent() {
  torch::jit::Module child{"child"};
  child.register_attribute("training", c10::BoolType::get(), true);
  child.register_parameter("weight", at::ones({2}), false);
  child.define("def forward(self, x):\n  return x * 2 if self.training else x * 3\n");
  torch::jit::Module parent{"parent"};
  parent.register_attribute("training", c10::BoolType::get(), true);
  parent.register_module("child", child);
  parent.define("def forward(self, x):\n  return self.child.forward(x)\n");
  return parent;
}

TEST_CASE("a ModuleRef gives the flags and tensors of either kind of module") {
  const auto modes = [](const reprise::ModuleRef& module) {
    std::string flags;
    module.for_each_mode([&](bool training) { flags += training ? 't' : 'e'; });
    return flags;
  };
  torch::nn::Sequential model{torch::nn::BatchNorm1d{2}, torch::nn::Dropout{}};
  model[1]->eval();
  CHECK_EQ(modes(model), "tte");
  CHECK_EQ(modes(*model), "tte");
  CHECK_EQ(reprise::ModuleRef{model}.tensors().size(), 5);

  const torch::jit::Module script = scripted_parent();
  const reprise::ModuleRef held{script};
  script.attr("child").toModule().eval();
  CHECK_EQ(modes(held), "te");
  CHECK_EQ(held.tensors().size(), 1);
}

TEST_CASE("bad options of a Graphed are named") {
  const auto call_with = [](reprise::GraphedOptions options) {
    return graphed<Tensor>(test::affine, std::move(options))(at::ones({2}));
  };
  CHECK_ERROR(call_with({.instances = static_cast<std::size_t>(-1)}), invalid_argument,
              "instances is -1");
  CHECK_ERROR(call_with({.max_graphs = 0}), invalid_argument, "max_graphs");
  CHECK_ERROR(call_with({.modules = {torch::nn::Linear{nullptr}}}), invalid_argument, "modules");
  const auto fails = [](std::size_t, std::size_t) { throw std::runtime_error{"full"}; };
  CHECK_ERROR(graphed<Tensor>(test::affine).prepare({at::ones({2})}, fails), invalid_argument,
              "progress", "full");
}

#if REPRISE_HAS_CUDA
Tensor row(std::int64_t size = 8) { return at::randn({size}, on_device()); }

void quiet(const reprise::Error& /*reason*/) {}

DEVICE_TEST("callbacks and pad values that fail are named") {
  const auto key = []() -> int { throw std::runtime_error{"no model"}; };
  CHECK_ERROR(graphed<Tensor>(test::affine, {.key = key})(row()), invalid_argument, "key",
              "no model");
  for (const at::ScalarType dtype : {at::kFloat, at::kHalf, at::kInt}) {
    auto net = graphed<Tensor>(test::affine, {.buckets = Buckets{.sizes = {16}, .pad = 1e300}});
    CHECK_ERROR(net(row().to(dtype)), invalid_argument, "pad");
  }
}

DEVICE_TEST("with fallback the host's state ends as in eager mode") {
  struct Decoder {
    Tensor operator()(const Tensor& x) {
      ++runs;
      if (kind == 0) return x * ++position;
      if (kind == 1) return x * x.sum().item<float>();
      past.push_back(x * 2);
      return kind == 2 ? at::cat(past).sum() + x : x + 1;
    }
    int kind;
    int runs = 0;
    int position = 0;
    std::vector<Tensor> past{};
  };
  for (int kind = 0; kind < 4; ++kind) {
    for (const auto& [buckets, recheck] :
         {std::pair{false, 0U}, {true, 0U}, {false, 1U}, {true, 1U}}) {
      INFO("kind ", kind, " with buckets ", buckets, " and recheck ", recheck);
      Decoder eager{kind};
      Decoder wrapped{kind};
      reprise::GraphedOptions options{.fallback = true, .on_fallback = quiet, .recheck = recheck};
      if (buckets) options.buckets = Buckets{.sizes = {8, 32}};
      auto net = graphed<Tensor>(std::ref(wrapped), options);
      for (int call = 1; call <= 24; ++call) {
        const Tensor x = row(buckets ? call : 8);
        REQUIRE(same(or_throw(net(x)), eager(x)));
      }
      CHECK_EQ(wrapped.runs, 24);
      CHECK_EQ(wrapped.past.size(), eager.past.size());
      if (!buckets) CHECK_EQ(net.stats().fallbacks, recheck == 0 && kind != 1 ? 24 : 0);
    }
  }
}

DEVICE_TEST("with fallback a snapshot is replayed from its third call") {
  const Tensor calls = at::zeros({}, on_device());
  const auto body = [&](const Tensor& x) { return x * calls.add_(1) + at::rand_like(x); };
  const Tensor x = row();
  const Tensor expected = test::draws(1, 6, [&] { return body(x); });
  calls.zero_();
  auto net = graphed<Tensor>(body, {.fallback = true, .recheck = 0});
  CHECK(same(test::draws(1, 6, [&] { return or_throw(net(x)); }), expected));
  CHECK_EQ(net.stats().eager_calls, 2);
  CHECK_EQ(net.stats().replays, 4);
  CHECK_EQ(net.stats().fallbacks, 0);
}

GPU_TEST("with fallback a body may make and call graphs of its own") {
  const Tensor x = row();
  auto scope = or_throw(reprise::GraphCapture<Tensor>::begin(x));
  const Tensor doubled = scope.inputs() * 2;
  auto scoped = or_throw(std::move(scope).finish(doubled));
  for (const bool makes : {false, true}) {
    int runs = 0;
    const auto body = [&](const Tensor& in) {
      ++runs;
      const Tensor y = in + 1;
      return makes ? or_throw(test::captured(test::affine, y)(y)) : or_throw(scoped(y)) + 1;
    };
    auto net = graphed<Tensor>(body, {.fallback = true, .on_fallback = quiet});
    for (int call = 0; call < 3; ++call) CHECK(same(or_throw(net(x)), test::affine(x + 1)));
    CHECK_EQ(runs, 3);
    auto snapshot = graphed<Tensor>(body, test::snapshot({.fallback = true, .on_fallback = quiet}));
    for (int call = 0; call < 3; ++call) CHECK(same(or_throw(snapshot(x)), test::affine(x + 1)));
    CHECK_EQ(runs, 6);
    CHECK_EQ(snapshot.stats().fallbacks, 3);
  }
  test::check_process_is_whole();
}

DEVICE_TEST("the flags of modules select the graph") {
  torch::nn::Sequential model{torch::nn::Dropout{1}};
  torch::jit::Module script = scripted_parent();
  const auto body = [&](const Tensor& x) {
    return model->forward(x) + script.forward({x}).toTensor();
  };
  auto net = graphed<Tensor>(body, {.modules = {model, script}, .recheck = 0});
  const Tensor x = row();
  for (int state = 0; state < 8; ++state) {
    model[0]->train(state % 2 == 0);
    script.attr("child").toModule().train(state / 2 % 2 == 0);
    CHECK(same(or_throw(net(x)), body(x)));
  }
  CHECK_EQ(net.stats().captures, 4);
}

GPU_TEST("a recheck has the effect of one call") {
  const Tensor total = at::zeros({}, on_device());
  const Tensor hidden = at::zeros({}, on_device());
  const Tensor pinned = at::zeros({1}).pin_memory();
  int runs = 0;
  const auto body = [&](const Tensor& x) {
    ++runs;
    test::raw_copy(hidden, hidden + 1);
    return x.add_(1) * total.add_(1) + at::rand({1}, on_device()) + pinned.to(x.device(), true);
  };
  const auto sequence = [&](const auto& call) {
    total.zero_();
    hidden.zero_();
    const Tensor x = at::zeros({8}, on_device());
    std::int64_t count = 0;
    const Tensor results = test::draws(2, 9, [&] {
      c10::cuda::getCurrentCUDAStream().synchronize();
      pinned.fill_(++count);
      return call(x.narrow(0, 0, 7 - (count % 2))).narrow(0, 0, 6);
    });
    return at::cat({results.flatten(), x, total.view(1), hidden.view(1)});
  };
  const Tensor expected = sequence(body);
  auto net =
      graphed<Tensor>(body, {.buckets = Buckets{.sizes = {8}}, .pad_random = true, .recheck = 3});
  or_throw(net.prepare({row(5)}));
  runs = 0;
  CHECK(same(sequence([&](const Tensor& x) { return or_throw(net(x)); }), expected));
  CHECK_EQ(runs, 3);
  CHECK_EQ(net.stats().rechecks, 3);
  CHECK_EQ(net.stats().replays, 9);
}

DEVICE_TEST("a recheck says what changed and undoes its call and the next one captures anew") {
  const Tensor predecessor = row();
  for (int kind = 0; kind < 4; ++kind) {
    INFO("kind ", kind);
    Tensor weight = predecessor;
    const Tensor table = at::randn({4, 8}, on_device());
    const Tensor calls = at::zeros({}, on_device());
    double rate = 0.5;
    std::int64_t position = 0;
    bool training = true;
    const auto body = [&](const Tensor& x) {
      calls.add_(1);
      const Tensor y = x.add_(0) * weight * rate + table[position] + at::rand_like(x);
      return training ? y.relu() : y;
    };
    auto net = graphed<Tensor>(body, {.recheck = 3});
    const Tensor x = row();
    for (int call = 0; call < 5; ++call) (void)or_throw(net(x));
    if (kind == 0) rate = 0.25;
    if (kind == 1) position = 1;
    if (kind == 2) training = false;
    if (kind == 3) weight = row();
    at::manual_seed(5);
    const std::array parts{"0.25", "index", "relu", "address"};
    CHECK_ERROR(net(x), host_value_changes, parts.at(kind), "2 earlier calls may be stale");
    CHECK_EQ(calls.item<int>(), 5);
    const Tensor next = or_throw(net(x));
    CHECK(same(next, test::draws(5, 1, [&] { return body(x); })[0]));
    CHECK_EQ(net.stats().captures, 2);
  }
}

DEVICE_TEST("after a recheck what the body keeps still follows the calls") {
  Tensor last;
  auto net = graphed<Tensor>([&](const Tensor& x) { return last = x * 2; }, {.recheck = 2});
  for (int call = 0; call < 6; ++call) {
    const Tensor x = row();
    (void)or_throw(net(x));
    CHECK(same(last, x * 2));
  }
}

GPU_TEST("a recheck gives way to another thread's capture and to a lack of memory") {
  // Without a limit, expandable segments take all the card's memory before they give up, and other
  // processes' tests fail.
  c10::cuda::CUDACachingAllocator::setMemoryFraction(0.5, c10::cuda::current_device());
  const Tensor calls = at::zeros({}, on_device());
  bool greedy = false;
  const auto body = [&](const Tensor& x) {
    calls.add_(1);
    if (greedy) (void)at::empty({std::int64_t{1} << 40}, on_device());
    return x * 2;
  };
  auto net = graphed<Tensor>(body, {.recheck = 2});
  auto followed = graphed<Tensor>(test::affine);
  const Tensor x = row();
  const auto call = [&] { CHECK(same(or_throw(net(x)), x * 2)); };
  const auto follow = [&] { CHECK(same(or_throw(followed(x)), test::affine(x))); };
  call();
  follow();
  const auto waits = [&](const Tensor& in) {
    if (test::capturing()) test::on_another_thread([&] { call(), follow(); });
    return in + 1;
  };
  (void)test::captured(waits, x, {.overlap = reprise::Overlap::off});
  greedy = true;
  call();
  CHECK_EQ(net.stats().rechecks, 0);
  greedy = false;
  call();
  call();
  CHECK_EQ(net.stats().rechecks, 1);
  CHECK_EQ(calls.item<int>(), 5);
}

GPU_TEST_WITH_ENV("REPRISE_RECHECK overrides the option", "REPRISE_RECHECK=1") {
  int rate = 2;
  auto net = graphed<Tensor>([&](const Tensor& x) { return x * rate; }, {.recheck = 0});
  for (int call = 0; call < 3; ++call) (void)or_throw(net(row()));
  rate = 3;
  const Tensor x = row();
  CHECK(same(or_throw(net(x)), x * 3));
}
#endif

}  // namespace host_state_test
