// Fusion as a user meets it.

#include <torch/script.h>
#include <torch/torch.h>

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "reprise/kernel.hpp"
#include "reprise/state/compare.hpp"
#include "reprise/train.hpp"
#include "support/random_program.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/optimize/optimizer.hpp"
#include "support/fast.hpp"
#endif

#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
namespace fusion_test {

using at::Tensor;
using reprise::or_throw;
using reprise::Overlap;
using reprise::Report;
using reprise::detail::same_bits;
using test::gpu;
using Tensors = std::vector<Tensor>;
using Names = std::vector<std::string>;

/// On a busy GPU the times could speak against fusion.
template <class Body, class In>
auto captured(Body body, const In& example, reprise::CaptureOptions options = {}) {
  const test::Forced forced;
  return test::captured(std::move(body), example, std::move(options));
}

Tensor chain(const Tensor& x) { return (x * 1.5 + x).tanh().mul(x); }

bool fuses(const Report& report, const std::string& name) {
  return std::ranges::any_of(report.fusions, [&](const reprise::Fusion& fusion) {
    return std::ranges::count(fusion.operators, name) > 0;
  });
}

GPU_TEST("a chain is one kernel by default and the report and the drawing say so") {
  const Tensor x = at::randn({33, 7}, gpu());
  auto exec = captured(chain, at::zeros_like(x));
  CHECK(same_bits(or_throw(exec(x)), chain(x)));
  const Report& report = exec.report();
  REQUIRE_EQ(report.fusions.size(), 1);
  CHECK(report.fusions[0].operators == Names{"aten::mul", "aten::add", "aten::tanh", "aten::mul"});
  CHECK((report.verified && report.fused_us && report.unfused_us));
  CHECK_NE(c10::str(report).find("4 operators in 1 kernels"), std::string::npos);
  CHECK_NE(exec.dot().find(R"(fused:\naten::mul\naten::add)"), std::string::npos);

  auto plain = captured(chain, x, {.fuse = false});
  CHECK(plain.report().fusions.empty());
  CHECK_GE(plain.report().nodes, report.nodes + 3);

  exec.inputs().copy_(x * 2);
  or_throw(exec.replay());
  CHECK(same_bits(exec.outputs(), chain(x * 2)));
}

GPU_TEST_WITH_ENV("without NVRTC the captured nodes stay and the report says why",
                  "REPRISE_NVRTC=/nowhere/libnvrtc.so") {
  const Tensor x = at::randn({8}, gpu());
  auto exec = captured(chain, x);
  CHECK(same_bits(or_throw(exec(x)), chain(x)));
  CHECK(exec.report().fusions.empty());
  CHECK_NE(c10::str(exec.report()).find("not fused: NVRTC"), std::string::npos);
}

GPU_TEST(
    "an operator whose kernel differs from its rule is left alone even on an example of zeros") {
  const test::ExpectFailedChecks expected{"aten::frac"};
  torch::Library library{torch::Library::IMPL, "aten", c10::DispatchKey::AutogradCUDA, __FILE__,
                         __LINE__};
  const reprise::detail::Muted overriding;
  library.impl("frac", [](const Tensor& x) {
    const Tensor out = at::empty_like(x);
    test::raw_copy(out, x);
    return out;
  });
  const auto body = [](const Tensor& x) { return chain(chain(x).mul(9).frac()); };
  const Tensor x = at::randn({64}, gpu());
  auto exec = captured(body, at::zeros_like(x));
  CHECK(same_bits(or_throw(exec(x)), body(x)));
  CHECK((fuses(exec.report(), "aten::tanh") && !fuses(exec.report(), "aten::frac")));
  CHECK_NE(c10::str(exec.report()).find("no rule gives libtorch's bits for aten::frac"),
           std::string::npos);
}

GPU_TEST("unread work is dropped and what a raw launch or another stream reads is not") {
  const Tensor w = at::randn({16, 16}, gpu());
  auto dropping = captured(
      [&](const Tensor& x) {
        (void)x.mm(w).softmax(1).sin();
        return x + 1;
      },
      w);
  CHECK_EQ(dropping.report().dropped_operators, 3);
  CHECK(same_bits(or_throw(dropping(w * 2)), w * 2 + 1));

  const reprise::Stream side = or_throw(reprise::Stream::create());
  const auto body = [&](const Tensor& x) {
    const Tensor raw = at::empty_like(x);
    Tensor forked;
    const Tensor first = (x * 2).sin();
    test::raw_copy(raw, first);
    const Tensor second = (first + 1).cos();
    {
      const reprise::StreamScope scope{side};
      forked = (second * 3).exp();
    }
    return raw + forked + second;
  };
  auto exec = captured(body, w);
  CHECK(same_bits(or_throw(exec(w * 3)), body(w * 3)));
  CHECK((fuses(exec.report(), "aten::sin") && fuses(exec.report(), "aten::exp")));
}

GPU_TEST("independent operators share a kernel in a chain") {
  const Tensors in{at::randn({8}, gpu()), at::randn({3, 5}, gpu()), at::randn({9}, gpu(at::kHalf))};
  const auto body = [](const Tensors& x) {
    return Tensors{x[0].sum().sin(), x[1].sum(0).exp(), x[2].sum() * 2};
  };
  auto exec = captured(body, in, {.overlap = Overlap::off});
  REQUIRE_EQ(exec.report().fusions.size(), 1);
  const Tensors replayed = or_throw(exec(in));
  for (std::size_t i = 0; i < in.size(); ++i) CHECK(same_bits(replayed[i], body(in)[i]));
}

GPU_TEST("an Elementwise fuses with its neighbours in both directions of autograd") {
  const auto mix = or_throw(
      reprise::Elementwise::compile("x, y, a => (x * y + a, x - y)",
                                    {.derivative = "x, y, a, g, h => (g * y + h, g * x - h, g)"}));
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const auto body = [&](const Tensor& in) {
      const Tensor x = in.detach().requires_grad_();
      const Tensors both = or_throw(mix.all(x * 3, in[0].sin(), 0.3));
      const Tensor y = both[0] * both[1];
      return torch::autograd::grad({y}, {x}, {in})[0] + y.detach();
    };
    const Tensor x = at::randn({6, 10}, gpu(dtype));
    auto exec = captured(body, at::zeros_like(x));
    CHECK(same_bits(or_throw(exec(x)), body(x)));
    REQUIRE_EQ(exec.report().fusions.size(), 1);
    CHECK_EQ(std::ranges::count_if(exec.report().fusions[0].operators,
                                   [](auto& name) { return name[0] == '`'; }),
             2);
  }
}

GPU_TEST("an Elementwise that might not end on other values is not tried on them") {
  const auto halve =
      or_throw(reprise::Elementwise::compile("x => { while (x > 1) x /= 2; return x; }"));
  const auto body = [&](const Tensor& x) { return or_throw(halve(x.abs())) * 3; };
  const Tensor x = at::randn({100}, gpu()) * 50;
  auto exec = captured(body, x);
  CHECK(exec.report().fusions.empty());
  CHECK(same_bits(or_throw(exec(x)), body(x)));
}

GPU_TEST("the operators inside modules and TorchScript are fused under autocast too") {
  const at::NoGradGuard no_grad;
  torch::nn::Sequential net{torch::nn::Conv2d{3, 8, 3}, torch::nn::BatchNorm2d{8},
                            torch::nn::ReLU{}};
  net->to(at::kCUDA);
  net->eval();
  torch::jit::Module script{"script"};
  script.define("def forward(self, x):\n  return torch.cat([x.roll(1, 1), x], 1)\n");
  const auto body = [&](const Tensor& x) { return script.forward({net->forward(x)}).toTensor(); };
  for (const bool autocast : {false, true}) {
    at::autocast::set_autocast_enabled(at::kCUDA, autocast);
    const auto off =
        c10::make_scope_exit([] { at::autocast::set_autocast_enabled(at::kCUDA, false); });
    const Tensor x = at::randn({2, 3, 9, 9}, gpu());
    auto exec = captured(body, x * 0);
    CHECK(same_bits(or_throw(exec(x)), body(x)));
    INFO(exec.report());
    CHECK((fuses(exec.report(), "aten::add_") && fuses(exec.report(), "aten::cudnn_batch_norm") &&
           fuses(exec.report(), "aten::cat")));
  }
}

GPU_TEST("a fused training step has the bits of one that is not") {
  const auto train = [](bool fuse) {
    at::manual_seed(1);
    torch::nn::Linear layer{16, 16};
    layer->to(at::kCUDA);
    reprise::SGD optimizer{layer->parameters(), 0.1};
    const auto loss = [&](const Tensor& x) {
      const Tensor h = layer(x);
      return (at::dropout(h * h.sigmoid(), 0.25, true).mul_(h) - x).pow(2).mean();
    };
    auto step =
        reprise::train_step<Tensor>(loss, optimizer, {.graphed = {.capture = {.fuse = fuse}}});
    for (int i = 0; i < 5; ++i) or_throw(step(at::randn({8, 16}, gpu())));
    CHECK_EQ(fuses(*step.report(), "aten::sigmoid_backward"), fuse);
    return layer->weight.detach();
  };
  CHECK(same_bits(train(true), train(false)));
}

GPU_TEST("a step is stored straight into its place in a cache") {
  const Tensor cache = at::zeros({2, 9, 6}, gpu(at::kBFloat16));
  const Tensor twin = cache.clone();
  const auto step = [](const Tensor& kept, const Tensors& in) {
    kept.index_copy_(1, in[1], in[0].roll(3, 2) * 2);
    kept.index_copy_(1, in[1] + 1, in[0].sin());
    return kept.sum(1);
  };
  const auto inputs = [](int position) {
    return Tensors{at::randn({2, 1, 6}, gpu(at::kBFloat16)),
                   at::full({1}, position, gpu(at::kLong))};
  };
  auto exec = captured([&](const Tensors& in) { return step(cache, in); }, inputs(0));
  CHECK((fuses(exec.report(), "aten::index_copy_") && exec.report().notes.empty()));
  for (const int position : {7, 2, 4}) {
    const Tensors in = inputs(position);
    CHECK(same_bits(or_throw(exec(in)), step(twin, in)));
    CHECK(same_bits(cache, twin));
  }
}

ISOLATED_GPU_TEST("an index out of bounds stops a fused kernel as it does libtorch's") {
  const Tensor cache = at::zeros({4, 8}, gpu());
  const auto body = [&](const Tensor& position) {
    cache.index_copy_(0, position, at::ones({1, 8}, gpu()));
  };
  auto exec = captured(body, at::zeros({1}, gpu(at::kLong)));
  REQUIRE(fuses(exec.report(), "aten::index_copy_"));
  or_throw(exec(at::full({1}, 4, gpu(at::kLong))));
  CHECK_EQ(cudaDeviceSynchronize(), cudaErrorAssert);
}

GPU_TEST("a Graphed reads and writes the tensors of a call in place where their layout allows") {
  const Tensor w = at::randn({8, 8}, gpu());
  const std::vector<std::function<Tensor(const Tensor&)>> bodies{
      chain, [&](const Tensor& x) { return chain(x).mm(w); },
      [&](const Tensor& x) { return x.mm(w).mul_(3).sin_(); },
      [&](const Tensor&) { return w.mul_(-1).mul_(-1); }};
  const Tensor wide = at::randn({65}, gpu());
  for (std::size_t i = 0; i < bodies.size(); ++i) {
    auto net =
        reprise::graphed<Tensor>(bodies[i], {.buckets = reprise::Buckets{.dim = 0, .sizes = {8}}});
    const Tensor x = at::randn({8, 8}, gpu());
    Tensors inputs{x, x * 2, wide.slice(0, 1).view({8, 8}), x * 3, x.repeat({1, 2}).slice(1, 8), x};
    if (i == 0) inputs.insert(inputs.end(), {x.slice(0, 0, 5), x.t(), x * 4});
    Tensors results;
    for (const Tensor& in : inputs) results.push_back(or_throw(net(in)));
    for (std::size_t k = 0; k < inputs.size(); ++k) {
      CHECK_MESSAGE(same_bits(results[k], bodies[i](inputs[k].clone(at::MemoryFormat::Contiguous))),
                    i, " ", k);
    }
    CHECK_EQ(net.report()->folded_inputs, i < 2);
    CHECK_EQ(net.report()->folded_outputs, i % 2 == 0);
  }
  // The buffers of a GraphExec are public, so each call fills them.
  auto exec = captured(chain, w);
  const Tensor result = or_throw(exec(w * 2));
  CHECK(same_bits(exec.outputs(), result));
}

GPU_TEST("other calls of a Graphed go on while its kernels compile") {
  std::atomic<int> captured_runs = 0;
  const auto body = [&](const Tensor& x) {
    if (x.dim() == 1) return x + 1;
    captured_runs += test::capturing() ? 1 : 0;
    return x.atan().erfc().asinh().log10().sinh();  // No other test has this kernel.
  };
  auto net = reprise::graphed<Tensor>(body, test::snapshot());
  const Tensor x = at::ones({4}, gpu());
  or_throw(net.prepare({x}));
  auto slow = std::async(std::launch::async, [&] { or_throw(net.prepare({x.view({2, 2})})); });
  int between = 0;
  while (slow.wait_for(std::chrono::milliseconds{1}) != std::future_status::ready) {
    or_throw(net(x));
    between += captured_runs == 1 ? 1 : 0;
  }
  slow.get();
  CHECK_GT(between, 0);
  CHECK_EQ(net.stats().captures, 2);
}

/// Whether a replay on other inputs differs from eager, in its result or in the state.
bool differs_from_eager(unsigned seed, const reprise::CaptureOptions& options, Report& report) {
  using test::RandomProgram;
  const RandomProgram program{seed, 12, RandomProgram::fusable_statements()};
  const auto random = [] { return at::randn({RandomProgram::side, RandomProgram::side}, gpu()); };
  const Tensor state = random();
  const Tensor twin = state.clone();
  const auto run = [&](const Tensor& x, const Tensor& kept) {
    return program(x, kept).narrow(0, 1, 3) * 2;
  };
  auto exec =
      captured([&](const Tensor& x) { return run(x, state); }, at::zeros_like(state), options);
  report = exec.report();
  bool differs = false;
  for (int call = 0; call < 3; ++call) {
    const Tensor x = random();
    differs |= !same_bits(or_throw(exec(x)), run(x, twin)) || !same_bits(state, twin);
  }
  return differs;
}

ISOLATED_GPU_TEST("random programs have eager's bits when fused") {
  for (unsigned seed = 0; seed < 24; ++seed) {
    // Without spare memory every block is used again at once.
    const reprise::CaptureOptions options{.overlap = seed % 3 == 0 ? Overlap::on : Overlap::off,
                                          .verify = false,
                                          .overlap_memory = seed % 3 == 1 ? 0U : 1U << 28U};
    Report report;
    INFO("seed ", seed, '\n', report);
    CHECK_FALSE(differs_from_eager(seed, options, report));
    CHECK((!report.fusions.empty() && report.notes.empty()));
  }
}

ISOLATED_GPU_TEST("random programs show when the check of legality is missing") {
  const test::ExpectFailedChecks expected;
  reprise::detail::legality_for_testing() = [](const std::vector<reprise::detail::Loop>&) {
    return true;
  };
  bool noticed = false;
  for (unsigned seed = 0; seed < 12 && !noticed; ++seed) {
    Report report;
    noticed = differs_from_eager(
                  seed, {.overlap = Overlap::off, .verify = false, .overlap_memory = 0}, report) ||
              !report.notes.empty();
  }
  CHECK(noticed);
}

}  // namespace fusion_test
#endif
