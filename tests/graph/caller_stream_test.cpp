// Launches on a second stream slow every graph of a process, so a capture makes none. Its body is
// therefore warmed up on one stream and captured on another, and must not suffer from that.

#include <torch/library.h>
#include <torch/torch.h>

#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "reprise/trace/differences.hpp"
#include "reprise/train.hpp"
#include "support/bodies.hpp"
#include "support/gpu.hpp"
#include "support/profile.hpp"
#include "support/test.hpp"

namespace caller_stream_test {

using at::Tensor;
using reprise::or_throw;

TEST_CASE("a stream's handle may differ between two records but no other integer") {
  using namespace reprise::detail;
  const auto record_of = [](std::int64_t stream, std::int64_t count) {
    Step step{"extension::launch"};
    step.arguments = {{"stream", digest_of(c10::IValue{stream}), 0, stream},
                      {"count", digest_of(c10::IValue{count}), 0, count}};
    Record record;
    record.steps.push_back(std::move(step));
    return record;
  };
  const Record captured = record_of(0x7000, 3);
  CHECK_EQ(differences(record_of(0, 3), captured, {0, 0}).size(), 1);
  CHECK(differences(record_of(0, 3), captured, {0, 0x7000}).empty());
  CHECK_EQ(differences(record_of(0, 0), captured, {0, 0x7000}).size(), 1);
}

#if REPRISE_HAS_CUDA
using test::captured;
using test::close;
using test::gpu;
using test::same;

Tensor batch(std::int64_t rows = 4) { return at::randn({rows, 16}, gpu()); }

/// The streams on which the kernels, copies and fills of `work` ran, those of graphs aside.
template <class F>
std::set<std::int64_t> streams_used_by(F work) {
  const auto result = test::profile([&] {
    work();
    c10::cuda::device_synchronize();
  });
  std::set<std::uint64_t> launches;
  for (const auto& event : result->events()) {
    if (event.name().starts_with("cu") && event.deviceType() == at::kCPU &&
        reprise::detail::has_any_of(event.name(), {"LaunchKernel", "Memcpy", "Memset"})) {
      launches.insert(event.correlationId());
    }
  }
  std::set<std::int64_t> streams;
  for (const auto& event : result->events()) {
    const bool range = event.name().starts_with("reprise::");
    if (event.deviceType() == at::kCUDA && !range && launches.contains(event.correlationId())) {
      streams.insert(event.deviceResourceId());
    }
  }
  return streams;
}

/// Makes graphs in every way, of bodies with branches, state, random numbers and backward.
void use_everything() {
  const test::Mlp model{at::kCUDA, /*trainable=*/true};
  const Tensor table = at::zeros({test::mebibyte}, gpu());
  const auto plain = [&](const Tensor& x) { return model(x) + x.sin(); };
  const auto body = [&](const Tensor& x) {
    table.add_(1);
    return plain(x) + at::rand_like(x);
  };
  or_throw(captured(body, batch())(batch()));
  CHECK(reprise::check(body, batch()).empty());
  const auto waits = [](const Tensor& x) { return x * x.sum().item(); };
  CHECK_ERROR(reprise::capture(waits, batch()), host_sync);

  auto net = reprise::graphed<Tensor>(plain, {.buckets = reprise::Buckets{.sizes = {4, 8}}});
  for (const std::int64_t rows : {3, 8, 8, 8}) or_throw(net(batch(rows)));
  CHECK_EQ(net.stats().captures, 2);

  auto scope = or_throw(reprise::GraphCapture<Tensor>::begin(batch()));
  const Tensor kept = body(scope.inputs());
  auto exec = or_throw(std::move(scope).finish(kept));
  or_throw(exec(batch()));
  // `kept` holds the gradient accumulators that were made in the capture.
  for (int i = 0; i < 2; ++i) model(batch()).sum().backward();

  reprise::AdamW optimizer{std::vector{model.first, model.second}};
  auto step =
      reprise::train_step<Tensor>([&](const Tensor& x) { return model(x).sum(); }, optimizer);
  for (int i = 0; i < 5; ++i) or_throw(step(batch()));
  CHECK_EQ(step.stats().captures, 1);
}

ISOLATED_GPU_TEST("making graphs launches nothing beside the default stream") {
  CHECK_EQ(streams_used_by(use_everything).size(), 1);
}

ISOLATED_GPU_TEST("making graphs launches nothing beside the caller's own stream") {
  const c10::cuda::CUDAStreamGuard on_own{c10::cuda::getStreamFromPool()};
  CHECK_EQ(streams_used_by(use_everything).size(), 1);
}

ISOLATED_GPU_TEST("a body's own second stream shows in the profile") {
  const reprise::Stream side = or_throw(reprise::Stream::create());
  const auto body = [&](const Tensor& x) {
    const reprise::StreamScope scope{side};
    return x.sin();
  };
  CHECK_EQ(streams_used_by([&] { (void)captured(body, batch()); }).size(), 2);
}

GPU_TEST("every run but the captured one is on the caller's stream and that is current after") {
  for (const auto own : {c10::cuda::getDefaultCUDAStream(), c10::cuda::getStreamFromPool()}) {
    const c10::cuda::CUDAStreamGuard on_own{own};
    int eager_runs = 0;
    const auto body = [&](const Tensor& x) {
      CHECK_EQ(c10::cuda::getCurrentCUDAStream() == own, !test::capturing());
      eager_runs += test::capturing() ? 0 : 1;
      return x.sin();
    };
    auto exec = captured(body, batch());
    CHECK_GE(eager_runs, 2);
    CHECK(c10::cuda::getCurrentCUDAStream() == own);
  }
}

GPU_TEST("a GraphCapture's inputs are filled before another stream can replay it") {
  const Tensor x = batch();
  const Tensor expected = test::affine(x);
  test::stall(20'000);
  auto scope = or_throw(reprise::GraphCapture<Tensor>::begin(x));
  const Tensor out = test::affine(scope.inputs());
  auto exec = or_throw(std::move(scope).finish(out));
  const c10::cuda::CUDAStreamGuard elsewhere{c10::cuda::getStreamFromPool()};
  or_throw(exec.replay());
  CHECK(same(exec.outputs(), expected));
}

/// `x * weight`, whose forward and backward are each slow to start.
struct Scale : torch::autograd::Function<Scale> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const Tensor& weight) {
    context->save_for_backward({x});
    test::stall(2'000);
    return x * weight;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& grads) {
    test::stall(2'000);
    return {Tensor{}, grads[0] * context->get_saved_variables()[0]};
  }
};

/// The gradient of a body that keeps its loss, and so the accumulator of the run before.
void check_gradient_with_kept_loss() {
  const Tensor weight = batch().requires_grad_();
  Tensor loss;
  const auto gradient = [&](const Tensor& x) {
    weight.mutable_grad().reset();
    loss = Scale::apply(x.sin(), weight).sum();
    loss.backward();
    return weight.grad() * 2;
  };
  auto exec = captured(gradient, batch());
  const Tensor x = batch();
  CHECK(close(or_throw(exec(x)), x.sin() * 2));
}

ISOLATED_GPU_TEST("a loss kept from the warm-up does not break the capture of a custom function") {
  check_gradient_with_kept_loss();
  test::check_process_is_whole();
}

ISOLATED_GPU_TEST("backward is warmed up in order on the per-thread stream") {
  const c10::cuda::CUDAStreamGuard per_thread{
      c10::cuda::getStreamFromExternal(cudaStreamPerThread, c10::cuda::current_device())};
  check_gradient_with_kept_loss();
  CHECK(c10::AutogradState::get_tls_state().get_multithreading_enabled());
}

TORCH_LIBRARY(reprise_stream_test, library) {
  library.def("copy_on(Tensor x, int stream) -> Tensor");
  library.impl("copy_on", c10::DispatchKey::CUDA, [](const Tensor& x, std::int64_t stream) {
    Tensor result = at::empty_like(x);
    C10_CUDA_CHECK(cudaMemcpyAsync(result.data_ptr(), x.data_ptr(), x.nbytes(), cudaMemcpyDefault,
                                   reinterpret_cast<cudaStream_t>(stream)));
    return result;
  });
}

GPU_TEST("an operator may be given the current stream or its handle") {
  const auto copy_on = c10::Dispatcher::singleton()
                           .findSchemaOrThrow("reprise_stream_test::copy_on", "")
                           .typed<Tensor(const Tensor&, std::int64_t)>();
  const auto body = [&](const Tensor& x) {
    const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream();
    const Tensor y = x.sin();
    y.record_stream(current);
    return copy_on.call(y, reinterpret_cast<std::intptr_t>(current.stream()));
  };
  for (const auto own : {c10::cuda::getDefaultCUDAStream(), c10::cuda::getStreamFromPool()}) {
    const c10::cuda::CUDAStreamGuard on_own{own};
    const Tensor x = batch();
    CHECK(same(or_throw(captured(body, batch())(x)), x.sin()));
  }
}
#endif

}  // namespace caller_stream_test
