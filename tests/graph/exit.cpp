// Holds one of everything in static and thread-local objects, and has to exit with status 0. With
// the argument "group" it holds a process group too.

#include <torch/torch.h>

#include <cstdlib>
#include <optional>
#include <string_view>
#include <thread>

#include "reprise/kernel.hpp"
#include "reprise/reprise.hpp"
#include "reprise/stream.hpp"
#include "reprise/train.hpp"
#if REPRISE_HAS_CUDA && defined(USE_C10D_NCCL)
#include "reprise/distributed.hpp"
#endif

namespace {

using at::Tensor;
using reprise::or_throw;

Tensor twice(const Tensor& x) { return (x * 2) + 1; }

// These exist before CUDA is set up, and so outlast it.
std::optional<reprise::Graphed<Tensor, Tensor>> early_net;
std::optional<reprise::GraphExec<Tensor, Tensor>> early_exec;
std::optional<reprise::Event> early_event;
Tensor early_result;

void use_graphs(const Tensor& x) {
  static const Tensor weight = at::ones_like(x).requires_grad_();
  static const auto net =
      reprise::graphed<Tensor>([](const Tensor& in) { return in * weight + 1; });
  for (int step = 0; step < 3; ++step) or_throw(net(x)).sum().backward();
  early_result = or_throw(net(x));

  static auto exec = or_throw(reprise::capture(twice, x));
  or_throw(exec(x));
  or_throw(early_net.emplace(reprise::graphed<Tensor>(twice)).prepare({x}));
  or_throw((*early_net)(x));
  or_throw(early_exec.emplace(or_throw(reprise::capture(twice, x)))(x));

  thread_local const auto own = reprise::graphed<Tensor>(twice);
  or_throw(own.prepare({x}));
  or_throw(own(x));
}

void use_streams_and_kernels(const Tensor& x) {
  static const auto stream = or_throw(reprise::Stream::create(x.device()));
  static const auto add = or_throw(reprise::Elementwise::compile("a, b => a + b"));
  const reprise::StreamScope scope{stream};
  or_throw(add(x, x));
  early_event.emplace(or_throw(reprise::Event::record(stream)));
}

void train(const Tensor& x) {
  static const Tensor weight = at::ones_like(x).requires_grad_();
  static reprise::Adam optimizer{std::vector{weight}};
  static auto step = reprise::train_step<Tensor>(
      [](const Tensor& in) { return (in.cuda() * weight).square().sum(); }, optimizer);
  const Tensor batch = at::ones(x.sizes()).pin_memory();
  for (int i = 0; i < 4; ++i) or_throw(step(batch));
}

}  // namespace

int main(int count, char** arguments) {
  const Tensor x = at::ones({1 << 19}, at::kCUDA);
  std::thread{[&] { use_graphs(x); }}.join();
  use_graphs(x);
  use_streams_and_kernels(x);
  train(x);
  if (count < 2 || std::string_view{arguments[1]} != "group") return 0;
#if REPRISE_HAS_CUDA && defined(USE_C10D_NCCL)
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  static const auto group = or_throw(reprise::ProcessGroup::join());
  static const Tensor weight = at::ones_like(x).requires_grad_();
  static reprise::SGD optimizer{{weight}, torch::optim::SGDOptions{0.1}};
  static auto step = reprise::train_step<Tensor>(
      [](const Tensor& in) { return (in * weight).sum(); }, optimizer, {.group = group});
  for (int i = 0; i < 4; ++i) or_throw(step(x));
  return 0;
#else
  return 77;
#endif
}
