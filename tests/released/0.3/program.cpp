// Written against release 0.3, and uses each public name that it added. It must go on working
// unchanged. This release writes checkpoints in the format of 0.2, so it adds none.
//
//   program cpu|cuda

#include <torch/torch.h>

#include <iostream>
#include <reprise/train.hpp>
#include <source_location>
#include <string>
#include <vector>

namespace {

using at::Tensor;
using reprise::or_throw;

int failures = 0;

void expect(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::cerr << "line " << where.line() << " does not hold\n";
  ++failures;
}

static_assert(REPRISE_VERSION_MAJOR > 0 || REPRISE_VERSION_MINOR >= 3);

void the_body_runs_in_every_call(c10::Device device) {
  double scale = 0;
  const auto net = reprise::graphed<Tensor>([&](const Tensor& x) { return (x * scale).relu(); });
  for (int call = 1; call <= 20; ++call) {
    scale = call;
    expect(or_throw(net(at::ones({4}, device))).equal(at::full({4}, scale, device)));
  }
  expect(device.is_cpu() || net.stats().replays > 0);
}

void destinations_and_dimensions(c10::Device device) {
  struct In {
    Tensor pairs, weights;
  };
  const reprise::Buckets count{.dim = 0, .sizes = {8}, .dims = {reprise::FieldDim{"pairs", 1}}};
  const auto net = reprise::graphed<In>([](const In& in) { return in.pairs.sum(0) * in.weights; },
                                        {.buckets = count});
  const Tensor out = at::empty({5}, device);
  for (int call = 0; call < 5; ++call) {
    or_throw(net.into({at::ones({2, 5}, device), at::full({5}, 1.0 * call, device)}, out));
    expect(out.equal(at::full({5}, 2.0 * call, device)));
  }
}

void only_prepared_graphs(c10::Device device) {
  const auto net =
      reprise::graphed<Tensor>([](const Tensor& x) { return x.sin() * 2; }, {.on_demand = false});
  const Tensor x = at::ones({4}, device);
  or_throw(net.prepare({x}));
  or_throw(net(at::ones({5}, device)));
  expect(or_throw(net(x)).equal(x.sin() * 2));
  if (device.is_cpu()) return;
  expect(net.stats().eager.unprepared == 1 && net.stats().replays == 1);
  const reprise::Report report = net.report().value();
  const reprise::StoreUse& store = report.store;
  expect(!report.optimizing && !report.eager_varies);
  expect(store.made > 0 || store.reasons.empty());
  expect(store.read + store.made > 0);
}

void a_prepared_step(c10::Device device) {
  const Tensor weight = at::ones({4}, device).requires_grad_();
  reprise::SGD optimizer({weight}, torch::optim::SGDOptions{0.5});
  auto step =
      reprise::train_step<Tensor>([&](const Tensor& x) { return (weight * x).sum(); }, optimizer);
  const Tensor x = at::ones({4}, device);
  or_throw(step.prepare({x}));
  expect(weight.equal(x));
  or_throw(step(x));
  expect(weight.equal(x / 2));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  const c10::Device device = std::string{argv[1]} == "cuda" ? at::kCUDA : at::kCPU;
  the_body_runs_in_every_call(device);
  destinations_and_dimensions(device);
  only_prepared_graphs(device);
  a_prepared_step(device);
  return failures == 0 ? 0 : 1;
}
