// What a bare CUDA graph gets wrong without a word, where the host is involved: syncs, host
// tensors, frozen values and work that the graph never saw.

#include <torch/torch.h>

#include <functional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/bodies.hpp"
#include "support/gpu.hpp"
#include "support/test.hpp"

#if REPRISE_HAS_CUDA
namespace silent_test {

using at::Tensor;
using reprise::or_throw;
using test::affine;
using test::captured;
using test::gpu;
using test::same;

using Body = std::function<Tensor(const Tensor&)>;

Tensor ramp() { return at::arange(8, gpu()); }
auto try_capture(const Body& body) { return reprise::capture(body, ramp()); }

void check_equals_eager(const Body& body) {
  auto exec = captured(body, ramp());
  const Tensor x = ramp().flip(0);
  CHECK(same(or_throw(exec(x)), body(x)));
}

struct SyncsInBackward : torch::autograd::Function<SyncsInBackward> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x * 2;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& gradients) {
    return {gradients[0] * gradients[0].sum().item<float>()};
  }
};

GPU_TEST("state that only raw launches see gives an error unless it is named") {
  const Tensor state = at::zeros({32}, gpu());
  const auto body = [&](const Tensor& x) {
    const Tensor before = at::empty_like(x);
    test::raw_copy(before, state);
    const Tensor sum = before + x;
    test::raw_copy(state, sum);
    return sum;
  };
  const Tensor x = at::ones({32}, gpu());
  CHECK_ERROR(reprise::capture(body, x), replay_mismatch, "from the same state",
              "CaptureOptions::state");
  state.zero_();
  auto exec = test::captured(body, x, {.state = {state}});
  for (int call = 1; call < 4; ++call) CHECK(test::same(reprise::or_throw(exec(x)), x * call));
  CHECK_FALSE(exec.report().eager_varies);
}

GPU_TEST("the report says that eager calls do not repeat their own bits") {
  const Tensor places = at::randint(4, {100000}, gpu(at::kLong));
  const auto body = [&](const Tensor& x) { return x.new_zeros({4}).index_add_(0, places, x); };
  const reprise::Report report = test::captured(body, at::randn({100000}, gpu())).report();
  CHECK((report.verified && report.eager_varies));
  CHECK_NE(c10::str(report).find("can differ between eager calls"), std::string::npos);
}

GPU_TEST("cuDNN's attention counts as varying for a single query, however its runs turn out") {
  const Tensor keys = at::randn({2, 4, 256, 64}, gpu(at::kHalf));
  const auto body = [&](const Tensor& query) {
    return std::get<0>(at::_scaled_dot_product_cudnn_attention(query, keys, keys, {}, false));
  };
  for (const std::int64_t queries : {1, 64}) {
    const Tensor query = at::randn({2, 4, queries, 64}, gpu(at::kHalf));
    const reprise::Report report = test::captured(body, query).report();
    CHECK(report.verified);
    CHECK_EQ(report.eager_varies, queries == 1);
  }
}

ISOLATED_GPU_TEST("a host sync is refused by the name of its operator") {
  const std::vector<std::pair<std::string, Body>> bodies{
      {"item", [](const Tensor& x) { return x * x.sum().item<float>(); }},
      {"index", [](const Tensor& x) { return x.index({x > 0}); }},
      {"nonzero", [](const Tensor& x) { return x.nonzero(); }},
      {"masked_select", [](const Tensor& x) { return x.masked_select(x > 0); }},
      {"equal", [](const Tensor& x) { return x.equal(x * 2) ? x.sin() : x.cos(); }},
      {"unique", [](const Tensor& x) { return std::get<0>(at::unique_dim(x.view({4, 2}), 0)); }},
      {"bincount", [](const Tensor& x) { return x.to(at::kLong).bincount(); }},
      {"one_hot", [](const Tensor& x) { return at::one_hot(x.to(at::kLong)); }},
      {"repeat_interleave", [](const Tensor& x) { return x.repeat_interleave(x.to(at::kLong)); }},
      {"eigh", [](const Tensor& x) { return std::get<0>(at::linalg_eigh(x.diag())); }},
  };
  for (const auto& entry : bodies) {
    INFO(entry.first);
    CHECK_ERROR(try_capture(entry.second), host_sync, entry.first);
  }
  test::check_process_is_whole();
}

GPU_TEST("a host sync in backward is refused") {
  const Tensor weight = ramp().requires_grad_();
  const auto body = [&](const Tensor& x) {
    return torch::autograd::grad({SyncsInBackward::apply(x * weight).sum()}, {weight})[0];
  };
  CHECK_ERROR(try_capture(body), host_sync, "item");
  test::check_process_is_whole();
}

GPU_TEST("a body that swallows the refusal is still refused") {
  const auto body = [](const Tensor& x) {
    try {
      return x * x.sum().item<float>();
    } catch (...) {
      return affine(x);
    }
  };
  CHECK_ERROR(try_capture(body), host_sync, "item");
}

GPU_TEST("operators that only look as if they sync are accepted") {
  check_equals_eager([](const Tensor& x) { return x.index({x.to(at::kLong)}); });
  check_equals_eager([](const Tensor& x) { return at::one_hot(x.to(at::kLong), 8); });
  check_equals_eager([](const Tensor& x) { return x.masked_fill(x > 3, 0).repeat_interleave(2); });
  check_equals_eager([](const Tensor& x) { return at::where(x > 3, x, 0.5); });
  check_equals_eager([](const Tensor& x) { return std::get<1>(x.topk(3)); });
  check_equals_eager([](const Tensor& x) {
    const Tensor heads = x.sin().repeat({64}).view({1, 2, 8, 32});
    return at::scaled_dot_product_attention(heads, heads, heads);
  });
}

GPU_TEST("torch::nn's self-attention is accepted though it compares a tensor with itself") {
  const torch::NoGradGuard no_grad;
  torch::nn::TransformerEncoderLayer layer{torch::nn::TransformerEncoderLayerOptions{16, 2}};
  layer->to(at::kCUDA);
  layer->eval();
  const Tensor x = at::randn({5, 2, 16}, gpu());
  auto exec = captured([&](const Tensor& in) { return layer(in); }, x * 2);
  CHECK(test::close(or_throw(exec(x)), layer(x)));
}

GPU_TEST("CPU constants are accepted") {
  const Tensor outside = at::scalar_tensor(3);
  check_equals_eager([](const Tensor& x) { return x * at::scalar_tensor(2); });
  check_equals_eager([](const Tensor& x) { return x * at::scalar_tensor(2).to(x.device()); });
  check_equals_eager([&](const Tensor& x) { return x * outside; });
  check_equals_eager([&](const Tensor& x) { return x * outside.item<float>(); });
  check_equals_eager([&](const Tensor& x) { return x * (outside + 1).sqrt(); });
}

GPU_TEST("a CPU scalar that changes after capture is refused at the call") {
  const Tensor rate = at::scalar_tensor(3);
  const std::vector<Body> bodies{[&](const Tensor& x) { return x * rate; },
                                 [&](const Tensor& x) { return x * rate.item<float>(); },
                                 [&](const Tensor& x) { return x * (rate + 0); }};
  for (const Body& body : bodies) {
    auto exec = captured(body, ramp());
    rate.fill_(4);
    CHECK_ERROR(exec(ramp()), host_tensor);
    CHECK_ERROR(exec.replay(), host_tensor);
    // A write through the pointer leaves the version counter alone.
    *rate.data_ptr<float>() = 3;
    CHECK(same(or_throw(exec(ramp())), ramp() * 3));
  }
}

GPU_TEST("an outside pinned source follows the host's writes") {
  Tensor pinned = at::zeros({8}).pin_memory();
  auto exec = captured([&](const Tensor& x) { return x + pinned.to(x.device(), true); }, ramp());
  for (int i = 1; i < 4; ++i) {
    pinned.fill_(i);
    CHECK(same(or_throw(exec(ramp())), ramp() + i));
  }
  pinned.reset();
  CHECK_ERROR(exec(ramp()), stale_tensor);
}

GPU_TEST("a host number that differs between runs is refused and Value is offered") {
  int calls = 0;
  CHECK_ERROR(try_capture([&](const Tensor& x) { return x * ++calls; }), host_value_changes, "mul",
              "other", "Value");
  CHECK_ERROR(try_capture([&](const Tensor& x) { return at::add(x, x, ++calls); }),
              host_value_changes, "add", "alpha");
  CHECK_ERROR(try_capture([&](const Tensor& x) { return x * at::scalar_tensor(++calls); }),
              host_value_changes);
  CHECK_ERROR(try_capture([&](const Tensor& x) { return x.roll(++calls); }), host_value_changes,
              "roll", "shifts");
}

GPU_TEST("a host branch or offset or address that differs between runs is refused") {
  int calls = 0;
  CHECK_ERROR(try_capture([&](const Tensor& x) { return ++calls % 2 == 0 ? x.sin() : x.cos(); }),
              host_value_changes, "sin", "cos");
  const Tensor table = at::randn({64, 8}, gpu());
  CHECK_ERROR(try_capture([&](const Tensor& x) { return x + table[++calls % 64]; }),
              host_value_changes);
  const std::vector<Tensor> rows = table.unbind();
  CHECK_ERROR(try_capture([&](const Tensor& x) { return x + rows[++calls % 64]; }),
              host_value_changes);
  Tensor hidden = at::zeros({8}, gpu());
  CHECK_ERROR(try_capture([&](const Tensor& x) { return hidden = (hidden + x).tanh(); }),
              host_value_changes);
}

GPU_TEST("CPU random numbers and reseeding in the body are refused") {
  CHECK_ERROR(try_capture([](const Tensor& x) { return x * at::rand({}); }), host_value_changes,
              "rand");
  const auto reseeds = [](const Tensor& x) {
    at::manual_seed(77);
    return x + at::rand_like(x);
  };
  at::manual_seed(1);
  CHECK_ERROR(try_capture(reseeds), host_value_changes);
  test::check_process_is_whole();
}

GPU_TEST("an operator on a stream that was not forked from the capture is refused") {
  const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool();
  const auto body = [&](const Tensor& x) {
    const Tensor y = x.sin();
    const c10::cuda::CUDAStreamGuard not_forked{side};
    return y.cos();
  };
  CHECK_ERROR(try_capture(body), work_outside_capture, "cos");
  test::check_process_is_whole();
}

GPU_TEST("a raw launch that misses the graph fails the comparison with eager") {
  const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool();
  const auto body = [&](const Tensor& x) {
    const Tensor y = at::empty_like(x);
    const bool eager = !test::capturing();
    if (eager) c10::cuda::getCurrentCUDAStream().synchronize();
    {
      const c10::cuda::CUDAStreamGuard not_forked{side};
      test::raw_copy(y, x);
      if (eager) side.synchronize();
    }
    return affine(y);
  };
  CHECK_ERROR(try_capture(body), replay_mismatch);
  test::check_process_is_whole();
}

GPU_TEST("a raw launch that misses the graph is found although it makes the first replay right") {
  const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool();
  const Tensor mailbox = at::empty({8}, gpu());
  const auto fill = [&](int byte, cudaStream_t stream) {
    C10_CUDA_CHECK(cudaMemsetAsync(mailbox.data_ptr(), byte, mailbox.nbytes(), stream));
  };
  const auto body = [&](const Tensor& x) {
    {
      const c10::cuda::CUDAStreamCaptureModeGuard may_wait{cudaStreamCaptureModeRelaxed};
      fill(0x40, side);
      C10_CUDA_CHECK(cudaStreamSynchronize(side));
    }
    const Tensor y = at::empty_like(x);
    test::raw_copy(y, mailbox);
    fill(0, c10::cuda::getCurrentCUDAStream());
    return x + y;
  };
  CHECK_ERROR(try_capture(body), replay_mismatch);
  test::check_process_is_whole();
}

GPU_TEST("a raw launch with a frozen argument fails the comparison unless that is turned off") {
  const Tensor table = at::arange(64 * 8, gpu());
  const float* next = table.data_ptr<float>();
  const auto body = [&](const Tensor& x) {
    const Tensor row = at::empty_like(x);
    C10_CUDA_CHECK(cudaMemcpyAsync(row.data_ptr(), next += 8, row.nbytes(), cudaMemcpyDefault,
                                   c10::cuda::getCurrentCUDAStream()));
    return x + row;
  };
  CHECK_ERROR(try_capture(body), replay_mismatch);
  CHECK_FALSE(captured(body, ramp(), {.verify = false}).report().verified);
}

GPU_TEST("a frozen argument in a few elements is found beside atomics and masks") {
  const Tensor x = at::rand({100'000}, gpu());
  const Tensor bins = at::arange(x.numel(), gpu(at::kLong)) % 1000;
  for (const bool same_result : {false, true}) {
    int calls = 0;
    const auto body = [&](const Tensor& in) {
      const Tensor bytes = at::zeros_like(in, at::kByte);
      C10_CUDA_CHECK(
          cudaMemsetAsync(bytes.data_ptr(), ++calls, 5, c10::cuda::getCurrentCUDAStream()));
      const Tensor sums = at::zeros_like(in).index_add_(0, bins, in);
      const Tensor y = bytes + (same_result ? sums : in);
      y.narrow(0, 9, 1).fill_(-1e9);
      return std::pair{y, sums};
    };
    CHECK_ERROR(reprise::capture(body, x), replay_mismatch);
  }
}

GPU_TEST("raw work on the capture's stream is replayed and counted") {
  const auto body = [](const Tensor& x) {
    const Tensor y = at::empty_like(x);
    test::raw_copy(y, x.sin());
    return affine(y);
  };
  check_equals_eager(body);
  CHECK_EQ(captured(body, ramp()).report().unattributed_nodes, 1);
}

GPU_TEST("a graph without work is refused") {
  CHECK_ERROR(reprise::capture([](const Tensor&) {}, ramp()), work_outside_capture);
  auto scope = or_throw(reprise::GraphCapture<Tensor>::begin(ramp()));
  CHECK_ERROR(std::move(scope).finish(), work_outside_capture);
  test::check_process_is_whole();
}

GPU_TEST("the comparison with eager tolerates NaNs and infinities and atomics") {
  auto special = captured([](const Tensor& x) { return (x - 3).log(); }, ramp());
  CHECK(special.report().verified);
  CHECK_EQ(or_throw(special(ramp())).isnan().sum().item<int>(), 3);

  const Tensor bins = at::randint(4, {1 << 20}, gpu(at::kLong));
  const auto scatter = [&](const Tensor& x) { return x.new_zeros({4}).index_add_(0, bins, x); };
  const Tensor x = at::rand({1 << 20}, gpu());
  auto atomic = captured(scatter, x);
  CHECK(atomic.report().verified);
  CHECK(test::close(or_throw(atomic(x)), scatter(x), 1e-3));
}

}  // namespace silent_test
#endif
