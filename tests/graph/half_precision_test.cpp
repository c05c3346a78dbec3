// Layers of real models in 16 bits: with eager's bits by default, and close to them with fast
// numerics.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iterator>
#include <string>
#include <vector>

#include "reprise/core/files.hpp"
#include "reprise/state/compare.hpp"
#include "support/folds.hpp"

#if REPRISE_HAS_CUDA
#include "support/fast.hpp"
#endif

#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
namespace half_precision_test {

using at::Tensor;
using reprise::or_throw;
using reprise::Report;
using test::captured;
using test::Forced;
using test::fuses;
using test::gpu;
using Tensors = std::vector<Tensor>;
using Body = std::function<Tensors(const Tensors&)>;

bool has_pipelines() { return reprise::detail::card_of(0).has_pipelines(); }

Tensor weight(at::IntArrayRef sizes, at::ScalarType dtype) {
  const Tensor values = at::randn(sizes, gpu());
  return (values / std::sqrt(static_cast<double>(values[0].numel()))).to(dtype);
}

/// Captures with the default numerics, and compares with eager calls on other inputs.
Report check_bits(const Body& body, const Tensors& example,
                  const reprise::CaptureOptions& options = {}) {
  auto exec = captured(body, example, options);
  INFO(c10::str(exec.report()));
  CHECK_FALSE(exec.report().fast);
  for (const double scale : {1.0, 30.0, 0.0}) {
    Tensors inputs;
    for (const Tensor& each : example) inputs.push_back(at::randn_like(each) * scale);
    const Tensors own = or_throw(exec(inputs));
    const Tensors eager = body(inputs);
    for (std::size_t i = 0; i < own.size(); ++i) {
      INFO("output ", i, " at scale ", scale);
      CHECK(reprise::detail::same_numbers(own[i], eager[i]));
    }
  }
  return exec.report();
}

GPU_TEST("a transformer layer keeps eager's bits in kernels of our own") {
  const Forced forced;
  for (const auto dtype : {at::kHalf, at::kBFloat16}) {
    const Tensors w{weight({3, 768, 768}, dtype) * 28, weight({3072, 768}, dtype),
                    weight({768, 3072}, dtype), at::randn({3072}, gpu(dtype)),
                    at::randn({768}, gpu(dtype))};
    const Body layer = [&](const Tensors& in) {
      const Tensor x = at::layer_norm(in[0], 768, w[4], w[4]);
      const auto heads = [&](int i) {
        return at::linear(x, w[0][i], w[4]).view({4, -1, 12, 64}).transpose(1, 2);
      };
      const Tensor mixed = at::scaled_dot_product_attention(heads(0), heads(1), heads(2));
      const Tensor y = in[0] + mixed.transpose(1, 2).flatten(2);
      return Tensors{y + at::linear(at::gelu(at::linear(y, w[1], w[3])), w[2])};
    };
    const Report report = check_bits(layer, {at::randn({4, 197, 768}, gpu(dtype))});
    INFO(c10::str(report));
    CHECK(fuses(report, "aten::native_layer_norm"));
    CHECK_EQ(fuses(report, "aten::addmm"), has_pipelines());
  }
}

GPU_TEST("convolutions with batch norm and pooling keep eager's bits in kernels of our own") {
  const Forced forced;
  const Tensor wide = test::pixels(weight({128, 3, 3, 128}, at::kHalf));
  const Tensor narrow = test::pixels(weight({128, 1, 1, 128}, at::kHalf));
  const Tensor stats = at::rand({4, 128}, gpu(at::kHalf)) + 0.5;
  const Body block = [&](const Tensors& in) {
    const Tensor x = at::max_pool2d(test::pixels(in[0]), 3, 2, 1);
    const Tensor y = at::batch_norm(test::conv(x, wide, {1, 1}, {1, 1}), stats[0], stats[1],
                                    stats[2], stats[3], false, 0, 1e-5, true);
    return Tensors{(test::conv(y.relu(), narrow) + x).relu()};
  };
  const Report report = check_bits(block, {at::randn({16, 56, 56, 128}, gpu(at::kHalf))});
  INFO(c10::str(report));
  CHECK(fuses(report, "aten::max_pool2d_with_indices"));
  CHECK_EQ(fuses(report, "aten::cudnn_convolution"), has_pipelines());
}

GPU_TEST("a block of a UNet keeps eager's bits although its channels come first") {
  const Forced forced;
  const Tensors w{weight({128, 128, 3, 3}, at::kHalf), weight({128, 128, 3, 3}, at::kHalf),
                  at::randn({128}, gpu(at::kHalf))};
  const Body block = [&](const Tensors& in) {
    Tensor x = in[0];
    for (const int i : {0, 1})
      x = at::conv2d(at::silu(at::group_norm(x, 32, w[2], w[2])), w[i], w[2], 1, 1);
    return Tensors{at::upsample_nearest2d(x + in[0], {96, 160})};
  };
  // Without spare memory, the second weight is copied over the first.
  for (const std::size_t memory : {std::size_t{0}, std::size_t{1} << 28U}) {
    const Report report = check_bits(block, {at::randn({2, 128, 48, 40}, gpu(at::kHalf))},
                                     {.overlap_memory = memory});
    INFO(c10::str(report));
    CHECK(fuses(report, "aten::native_group_norm"));
    CHECK(fuses(report, "aten::upsample_nearest2d"));
    CHECK_EQ(fuses(report, "aten::cudnn_convolution"), has_pipelines());
  }
}

GPU_TEST("graphs that share their spare memory copy a weight anew in each call") {
  const Forced forced;
  const Tensor filters = weight({128, 128, 3, 3}, at::kHalf);
  const auto body = [&](const Tensor& x) { return at::conv2d(x, filters, {}, 1, 1).relu(); };
  auto net = reprise::graphed<Tensor>(body);
  const auto images = [](std::int64_t batch) {
    return at::randn({batch, 128, 48, 40}, gpu(at::kHalf));
  };
  for (const std::int64_t batch : {4, 16, 8}) or_throw(net.prepare({images(batch)}));
  INFO(c10::str(net.report().value()));
  CHECK_EQ(fuses(net.report().value(), "aten::cudnn_convolution"), has_pipelines());
  for (const std::int64_t batch : {4, 8, 16, 4}) {
    filters.mul_(-1.25);
    const Tensor x = images(batch);
    CHECK(test::same(or_throw(net(x)), body(x)));
  }
  CHECK_EQ(net.stats().eager_calls, 0);
}

GPU_TEST("convolutions whose operands need padding follow eager mode") {
  const Forced forced;
  const auto dtype = at::kHalf;
  const Tensors w{weight({64, 3, 7, 7}, dtype), weight({96, 3, 14, 14}, dtype),
                  weight({60, 58, 3, 3}, dtype), weight({384, 48, 64}, dtype)};
  const Body layers = [&](const Tensors& in) {
    return Tensors{at::conv2d(in[0], w[0], {}, 2, 3), at::conv2d(in[0], w[1], {}, 14),
                   at::conv2d(in[1], w[2], {}, 1, 1), at::conv1d(in[2], w[3], {}, 1, 32, 1, 8)};
  };
  const Tensors example{at::randn({40, 3, 168, 154}, gpu(dtype)),
                        at::randn({24, 58, 29, 31}, gpu(dtype)),
                        at::randn({1, 384, 499}, gpu(dtype))};
  check_bits(layers, example);

  auto exec = captured(layers, example, test::fast);
  INFO(c10::str(exec.report()));
  CHECK_EQ(fuses(exec.report(), "aten::zero_"), has_pipelines());
  const Tensors own = or_throw(exec(example));
  const Tensors eager = layers(example);
  for (std::size_t i = 0; i < own.size(); ++i) CHECK(test::close(own[i], eager[i], 1e-2));
}

GPU_TEST("softmax and depthwise convolutions keep eager's bits in kernels of our own") {
  const Forced forced;
  const Tensor filters = weight({32, 1, 3, 3}, at::kFloat);
  const Body body = [&](const Tensors& in) {
    Tensors results{at::hardswish(at::conv2d(in[0], filters, {}, 1, 1, 1, 32))};
    for (std::size_t i = 1; i < in.size(); ++i) {
      results.push_back((in[i] * 0.125).softmax(-1));
      results.push_back(in[i].log_softmax(-1));
    }
    return results;
  };
  const Report report =
      check_bits(body, {at::randn({2, 32, 19, 21}, gpu()), at::randn({70, 5}, gpu()),
                        at::randn({9, 1000}, gpu()), at::randn({12, 197, 197}, gpu(at::kHalf))});
  INFO(c10::str(report));
  for (const char* name : {"aten::_conv_depthwise2d", "aten::_softmax", "aten::_log_softmax"})
    CHECK(fuses(report, name));
  CHECK_EQ(c10::str(report).find("another order"), std::string::npos);
}

GPU_TEST("a change of layout keeps every element at any size and alignment") {
  const Forced forced;
  const Body turn = [](const Tensors& in) {
    Tensors results;
    for (const Tensor& x : in) {
      const Tensor turned = x.narrow(2, 1, x.size(2) - 1).transpose(1, 2);
      results.push_back(turned.contiguous());
      results.push_back(results.back().sin() + turned.to(at::kDouble));
    }
    return results;
  };
  check_bits(turn, {at::randn({3, 36, 778}, gpu(at::kHalf)),
                    at::randn({2, 1024, 1501}, gpu(at::kBFloat16)), at::randn({5, 8, 900}, gpu())});
}

GPU_TEST("sums and norms of rows of any length keep eager's bits in kernels of our own") {
  const Forced forced;
  const Body rows = [](const Tensors& in) {
    Tensors results;
    for (const Tensor& x : in) {
      const Tensor gain = x[0].sin();
      results.push_back(x.cos().sum(-1));
      results.push_back(test::rms_norm(x, gain));
      results.push_back(at::layer_norm(x, x.size(1), gain, gain));
      results.push_back(at::layer_norm(x, x.size(1)));
      results.push_back(std::get<0>(at::_fused_rms_norm(x, x.size(1), gain, 1e-6)));
    }
    return results;
  };
  const Report report =
      check_bits(rows, {at::randn({300, 96}, gpu()), at::randn({1, 576}, gpu()),
                        at::randn({5, 4100}, gpu()), at::randn({40, 768}, gpu())});
  INFO(c10::str(report));
  for (const char* name :
       {"aten::sum", "aten::mean", "aten::native_layer_norm", "aten::_fused_rms_norm"})
    CHECK(fuses(report, name));
  CHECK_EQ(c10::str(report).find("another order"), std::string::npos);
}

GPU_TEST("products whose sum cuBLAS shares out and unaligned ones keep eager's bits too") {
  const Forced forced;
  const Tensor w = weight({64, 16384}, at::kBFloat16);
  const Body products = [&](const Tensors& in) {
    return Tensors{at::linear(in[0], w).relu(),
                   at::linear(in[0].narrow(1, 1, 256), w.narrow(1, 3, 256)).relu()};
  };
  check_bits(products, {at::randn({2, 16384}, gpu(at::kBFloat16))});
}

GPU_TEST("the check of bits notices a product that adds in another order") {
  using namespace reprise::detail;
  const auto context = open_context({at::kCUDA, 0});
  Sampler sampler{*context};
  const Tensors t{at::empty({1, 512}, gpu(at::kBFloat16)), at::empty({512, 64}, gpu(at::kBFloat16)),
                  at::empty({1, 64}, gpu(at::kBFloat16))};
  const auto argument = [&](int i) { return CallArgument{"", {}, {Strided::of(t[i])}}; };
  const auto run = [](std::vector<c10::IValue>& stack) {
    stack = {stack[0].toTensor().mm(stack[1].toTensor())};
  };
  Program program{{"aten::mm"}};
  restate(program[0],
          std::make_shared<Call>(Call{"aten::mm", {argument(0), argument(1)}, {argument(2)}, run}));
  const Group group{{{{0}, program[0].statements}}, true};
  CHECK_FALSE(fault_of_kernel(sampler, program, group, {}, /*is_exact=*/false));
  CHECK(fault_of_kernel(sampler, program, group, {}, /*is_exact=*/true));
}

GPU_TEST("a decoder with shared heads and a long cache follows eager mode with fast numerics") {
  const Forced forced;
  const auto dtype = at::kBFloat16;
  constexpr std::int64_t context = 2501;
  const Tensor w = weight({10 * 64, 256}, dtype);
  const Tensor angles = at::randn({2, 64}, gpu(dtype));
  const Tensor places = at::arange(context, gpu(at::kLong));
  for (const std::int64_t batch : {1, 7}) {
    const Tensor cache = at::randn({2, 2, batch, 2, context, 64}, gpu(dtype));
    const Tensor twin = cache.clone();
    const auto step = [&](const Tensor& caches, const Tensors& in) {
      const Tensor visible = (places <= in[1]).view({1, 1, 1, -1});
      Tensor x = in[0];
      for (const Tensor& layer : caches.unbind()) {
        const Tensor normed = test::rms_norm(x, w[0] + 1);
        const auto heads = [&](std::int64_t first, std::int64_t count) {
          return at::linear(normed, w.narrow(0, 64 * first, 64 * count))
              .view({batch, count, 1, 64});
        };
        layer[0].index_copy_(2, in[1], test::rotated(heads(4, 2), angles[0], angles[1]));
        layer[1].index_copy_(2, in[1], heads(6, 2));
        const Tensor query = test::rotated(heads(0, 4), angles[0], angles[1]);
        x = x +
            at::scaled_dot_product_attention(query, layer[0], layer[1], visible, 0, false, {}, true)
                .view({batch, 256});
      }
      return x;
    };
    const auto inputs = [&](std::int64_t position) {
      return Tensors{at::randn({batch, 256}, gpu(dtype)), at::full({1}, position, gpu(at::kLong))};
    };
    auto exec = captured([&](const Tensors& in) { return step(cache, in); }, inputs(5), test::fast);
    const std::string report = c10::str(exec.report());
    INFO(report);
    CHECK(exec.report().fast);
    CHECK_NE(report.find("attention"), std::string::npos);
    for (const std::int64_t position : {std::int64_t{0}, std::int64_t{70}, context - 1}) {
      const Tensors in = inputs(position);
      CHECK(test::close(or_throw(exec(in)), step(twin, in), 5e-2));
    }
    CHECK(test::close(cache, twin, 1e-1));
  }
}

GPU_TEST("REPRISE_DUMP gets a source that compiles for each kernel of a graph") {
  std::string folder = "/tmp/reprise-dump-XXXXXX";
  REQUIRE(mkdtemp(folder.data()) != nullptr);
  setenv("REPRISE_DUMP", folder.c_str(), 1);
  (void)captured([](const Tensor& x) { return (x * 3).tanh(); }, at::ones({64}, gpu()));
  unsetenv("REPRISE_DUMP");
  std::vector<std::string> names = reprise::detail::names_in(folder);
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  REQUIRE_EQ(names.size(), 1);
  CHECK(names[0].starts_with("reprise_mul_tanh_"));
  const std::string path = folder + "/" + names[0];
  std::ifstream file{path};
  const std::string source{std::istreambuf_iterator<char>{file}, {}};
  CHECK_NOTHROW(
      reprise::detail::compile_source(source, {names[0].substr(0, names[0].find('.'))}, 80));
  CHECK_EQ(std::remove(path.c_str()), 0);
  CHECK_EQ(std::remove(folder.c_str()), 0);
}

}  // namespace half_precision_test
#endif
