// Fast numerics as a user meets them.

#include <torch/library.h>
#include <torch/torch.h>

#include <string>
#include <vector>

#include "reprise/train.hpp"
#include "support/random_program.hpp"

#if REPRISE_HAS_CUDA
#include "support/fast.hpp"
#endif

#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
namespace fast_test {

using at::Tensor;
using reprise::or_throw;
using reprise::Report;
using test::captured;
using test::fast;
using test::Forced;
using test::fuses;
using test::gpu;
using Tensors = std::vector<Tensor>;

/// It gives the first elements, and so is exact in every dtype.
Tensor not_a_minimum(const Tensor& x, at::IntArrayRef /*dim*/, bool /*keep*/) {
  Tensor first = at::empty({x.size(0)}, x.options());
  test::raw_copy(first, x.view(-1).narrow(0, 0, x.size(0)));
  return first;
}

ISOLATED_GPU_TEST("a kernel that fails its check is dropped and the report says so") {
  const test::ExpectFailedChecks expected;
  const Forced forced;
  torch::Library library{torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__};
  library.impl("amin", not_a_minimum);
  const Tensor x = at::randn({64, 80}, gpu());
  auto exec = captured([](const Tensor& in) { return Tensors{in.amin(1), in.amax(1)}; }, x, fast);
  INFO(c10::str(exec.report()));
  CHECK(or_throw(exec(x))[0].equal(x.amin(1)));
  CHECK((fuses(exec.report(), "aten::amax") && !fuses(exec.report(), "aten::amin")));
  CHECK_NE(c10::str(exec.report()).find("a kernel for aten::amin had"), std::string::npos);
}

GPU_TEST("exact numerics serve for a body that magnifies rounding") {
  const test::ExpectFailedChecks expected;
  const Forced forced;
  const Tensor x = at::randn({64, 512}, gpu());
  const auto body = [](const Tensor& in) { return (in.mm(in.t()).cumsum(1) * 1e7).sin(); };
  auto exec = captured(body, x, fast);
  CHECK(or_throw(exec(x)).equal(body(x)));
  CHECK_FALSE(exec.report().fast);
  CHECK_NE(c10::str(exec.report()).find("fast numerics are not used"), std::string::npos);
}

GPU_TEST("work that misses the graph is refused under fast numerics too") {
  const Tensor x = at::randn({64, 64}, gpu());
  const auto body = [&](const Tensor& in) {
    Tensor y = in.mm(in);
    const Tensor nudged = y + 1e-4;  // Rounding could hide this.
    if (!test::capturing()) test::raw_copy(y, nudged);
    return y;
  };
  CHECK_ERROR(reprise::capture(body, x, fast), replay_mismatch, "a replay differs");
}

GPU_TEST("graphs of one process make the same choices and serve other tensors and shapes") {
  const Tensor weight = at::randn({256, 256}, gpu()) / 16;
  const auto body = [&](const Tensor& x) {
    return at::gelu(at::linear(at::gelu(at::linear(x, weight)), weight));
  };
  auto net = reprise::graphed<Tensor>(body, {.capture = fast});
  for (const std::int64_t rows : {1, 8, 16}) {
    or_throw(net.prepare({at::zeros({rows, 256}, gpu())}));
    auto exec = captured(body, at::ones({rows, 256}, gpu()), fast);
    INFO(rows, " rows\n", c10::str(net.report().value()), "\n", c10::str(exec.report()));
    for (int i = 0; i < 3; ++i) {
      const Tensor x = at::randn({rows, 256}, gpu());
      CHECK(test::close(or_throw(net(x)), body(x)));
      CHECK(or_throw(net(x)).equal(or_throw(exec(x))));
    }
  }
  CHECK_EQ(net.stats().eager_calls, 0);
}

ISOLATED_GPU_TEST("random programs stay within rounding of eager") {
  using test::RandomProgram;
  const Forced forced;
  const auto random = [] { return at::randn({RandomProgram::side, RandomProgram::side}, gpu()); };
  for (unsigned seed = 0; seed < 9; ++seed) {
    const RandomProgram program{seed, 10, RandomProgram::folding_statements()};
    const Tensor state = random();
    // Without spare memory every block is used again at once.
    auto exec = captured([&](const Tensor& x) { return program(x, state); }, random(),
                         {.overlap = seed % 3 == 0 ? reprise::Overlap::on : reprise::Overlap::off,
                          .verify = false,
                          .overlap_memory = seed % 3 == 1 ? 0U : 1U << 28U,
                          .numerics = reprise::Numerics::fast,
                          .freeze = seed % 2 == 0});
    INFO("seed ", seed, "\n", c10::str(exec.report()));
    CHECK(exec.report().fast);
    for (int call = 0; call < 2; ++call) {
      const Tensor x = random();
      const Tensor twin = state.clone();
      CHECK(test::close(or_throw(exec(x)), program(x, twin), 1e-3));
      CHECK(test::close(state, twin, 1e-3));
    }
  }
}

ISOLATED_GPU_TEST("TF32 is used as libtorch would use it for each product") {
  const Forced forced;
  const Tensor weight = at::randn({256, 256}, gpu()), x = at::randn({64, 256}, gpu());
  const auto error = [&](const Tensor& y) {
    return (y - x.to(at::kDouble).mm(weight.to(at::kDouble))).abs().mean().item<double>();
  };
  const auto body = [&](const Tensor& in) {
    const Tensor rounded = in.mm(weight);
    const at::NoTF32Guard precise;
    return Tensors{rounded, in.mm(weight)};
  };
  at::globalContext().setFloat32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL,
                                          at::Float32Precision::TF32);
  const Tensors actual = or_throw(captured(body, x, fast)(x)), expected = body(x);
  CHECK_LE(error(actual[1]), 2 * error(expected[1]));
  CHECK_GT(error(actual[0]), 100 * error(expected[1]));
}

ISOLATED_GPU_TEST("reductions over more than 2 GiB are right") {
  const Tensor big = at::randn({140000, 4096}, gpu());
  const auto body = [&](const Tensor& limit) {
    return Tensors{(big > limit).any(0), (big < limit).all(1)};
  };
  const Tensor limit = at::full({}, 4.5, gpu());
  CHECK(std::ranges::equal(or_throw(captured(body, limit, fast)(limit)), body(limit), test::same));
}

ISOLATED_GPU_TEST("a fault on the device is reported where it arises") {
  const Tensor x = at::randn({64, 80}, gpu());
  const auto body = [](const Tensor& in) { return in.softmax(1); };
  // The check of the generated kernel is the first to call this.
  torch::Library library{torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__};
  const reprise::detail::Muted overriding;
  using Number = std::optional<double>;
  library.impl("nan_to_num", [](const Tensor& in, Number, Number, Number) {
    at::_assert_async(at::zeros({}, in.options()));
    return in.clone();
  });
  CHECK_ERROR(reprise::capture(body, x, fast), cuda_error, "a kernel for aten::_softmax", "assert");
}

GPU_TEST("a group norm between convolutions is not lost with their layout") {
  for (const auto dtype : {at::kHalf, at::kFloat}) {
    const Forced forced;
    const Tensor filters = at::randn({64, 64, 3, 3}, gpu(dtype)) / 24;
    const auto body = [&](const Tensor& x) {
      const auto convolved = [&](const Tensor& in) { return at::conv2d(in, filters, {}, 1, 1); };
      return convolved(at::silu(at::group_norm(convolved(x), 8)));
    };
    const Tensor x = at::randn({2, 64, 16, 16}, gpu(dtype));
    auto exec = captured(body, x, fast);
    CHECK(fuses(exec.report(), "aten::native_group_norm"));
    CHECK(test::close(or_throw(exec(x)), body(x), 0.02));
  }
}

ISOLATED_GPU_TEST("tuning leaves the bits of eager convolutions alone") {
  const Forced forced{test::Means::library};
  at::globalContext().setDeterministicCuDNN(true);
  const auto last = [](const Tensor& x) { return x.contiguous(at::MemoryFormat::ChannelsLast); };
  for (const std::int64_t channels : {32, 64, 256}) {
    const Tensor x = last(at::randn({4, channels, 14, 14}, gpu()));
    const Tensor filters = last(at::randn({channels, channels, 3, 3}, gpu()));
    const auto body = [&](const Tensor& in) { return at::conv2d(in, filters, {}, 1, 1); };
    const Tensor untouched = test::on_another_thread([&] { return body(x); });
    // The graph's convolution differs from the body's in its layout, so it has a plan of its own.
    const Tensor plain = filters.contiguous();
    const auto chain = [&](const Tensor& in) { return at::conv2d(in * 2, plain, {}, 1, 1) * 2; };
    const reprise::CaptureOptions fastest{.numerics = reprise::Numerics::fast, .freeze = true};
    CHECK(fuses(captured(chain, x.contiguous(), fastest).report(), "aten::cudnn_convolution",
                "cuDNN"));
    CHECK(test::same(body(x), untouched));
  }
}

GPU_TEST("a training step follows eager's with fast numerics") {
  const Forced forced;
  namespace nn = torch::nn;
  const auto make = [] {
    at::manual_seed(1);
    nn::Sequential model{nn::Conv2d{nn::Conv2dOptions{4, 8, 3}},
                         nn::ReLU{},
                         nn::MaxPool2d{2},
                         nn::Flatten{},
                         nn::Linear{128, 64},
                         nn::LayerNorm{nn::LayerNormOptions{{64}}},
                         nn::GELU{},
                         nn::Linear{64, 10}};
    model->to(at::kCUDA);
    return model;
  };
  nn::Sequential model = make();
  nn::Sequential twin = make();
  reprise::SGD optimizer{model->parameters(), torch::optim::SGDOptions{0.05}};
  torch::optim::SGD stock{twin->parameters(), torch::optim::SGDOptions{0.05}};
  auto step = reprise::train_step<Tensors>(
      [&](const Tensors& batch) {
        return at::cross_entropy_loss(model->forward(batch[0]), batch[1]);
      },
      optimizer, {.graphed = {.capture = fast}});
  for (int i = 0; i < 20; ++i) {
    const Tensors batch{at::randn({32, 4, 10, 10}, gpu()), at::randint(10, {32}, gpu(at::kLong))};
    stock.zero_grad();
    const Tensor loss = at::cross_entropy_loss(twin->forward(batch[0]), batch[1]);
    loss.backward();
    stock.step();
    CHECK(test::close(or_throw(step(batch)), loss, 2e-3));
  }
  for (std::size_t i = 0; i < model->parameters().size(); ++i)
    CHECK(test::close(model->parameters()[i], twin->parameters()[i], 2e-3));
  const Report report = step.report().value();
  INFO(c10::str(report));
  CHECK((fuses(report, "aten::mm") && fuses(report, "aten::native_layer_norm_backward")));
}

}  // namespace fast_test
#endif
