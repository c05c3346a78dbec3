// Written against release 0.2, and uses each public name that it added. It must go on working
// unchanged.
//
//   program cpu|cuda FOLDER    runs everything, and resumes from the checkpoints in FOLDER
//   program write FOLDER       wrote those checkpoints, compiled with release 0.2

#include <torch/torch.h>

#include <cstdint>
#include <iostream>
#include <reprise/graph_exec.hpp>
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

static_assert(REPRISE_VERSION_MAJOR > 0 || REPRISE_VERSION_MINOR >= 2);
static_assert(reprise::CaptureOptions{}.breaks == reprise::Breaks::automatic &&
              reprise::CaptureOptions{}.numerics == reprise::Numerics::exact &&
              reprise::Breaks::refuse != reprise::Breaks::allow);

void control_flow(c10::Device device) {
  struct In {
    Tensor x;
    reprise::Static<int> most;
  };
  const auto body = [](const In& in) {
    const auto step = [](const Tensor& x) {
      return reprise::cond(x.sum() < 10, [&] { return x * 2; }, [&] { return x.sub(1).add(4); });
    };
    const Tensor x = reprise::while_loop([](const Tensor& y) { return y.sum() < 30; }, step, in.x,
                                         in.most.value());
    return reprise::eagerly([](const Tensor& y) { return y - y.sum().item<float>() / 4; }, x);
  };
  const auto net = reprise::graphed<In>(body, {.capture = {.fuse = true,
                                                           .numerics = reprise::Numerics::fast,
                                                           .freeze = true,
                                                           .breaks = reprise::Breaks::allow},
                                               .recheck = 0});
  expect(or_throw(net({at::ones({2}, device), 2})).equal(at::full({2}, 2.0, device)));
  expect(or_throw(net({at::ones({2}, device), 99})).equal(at::full({2}, 8.5, device)));

  const reprise::GraphedStats stats = net.stats();
  const reprise::EagerCauses eager = stats.eager;
  expect(stats.rechecks + stats.failed_guards + stats.resumed == 0);
  expect(eager.disabled + eager.no_gpu + eager.size + eager.arguments + eager.guard + eager.cost +
             eager.fallback + eager.early ==
         stats.eager_calls);
  expect(net.report().has_value() == device.is_cuda());
  if (!net.report()) return;
  const reprise::Report report = net.report().value();
  const reprise::Break only = report.breaks.at(0);
  expect(report.loops == 1 && report.conds == 1 && report.saved_bytes == 0);
  expect(only.name == "reprise::eagerly" && !only.cause.empty() && !only.guarded);
  for (const reprise::Fusion& fusion : report.fusions)
    expect(!fusion.operators.empty() && fusion.kernels > 0 && fusion.library.empty());
  std::cout << report.dropped_operators << report.unfused_us.value_or(0)
            << report.fused_us.value_or(0) << report.folded_inputs << report.folded_outputs
            << report.fast << report.frozen_operators << report.frozen_weights
            << report.frozen_bytes << '\n';
}

void buckets(c10::Device device) {
  struct In {
    Tensor x, y;
    reprise::Value<std::int64_t> length;
    reprise::InPlace table;
    Tensor last, real{};
  };
  const reprise::LastElement repeated = reprise::last_element;
  const reprise::Buckets ragged{
      .sizes = {8}, .fields = {"x", "y"}, .ragged = true, .pads = {reprise::FieldPad{"y", 1}}};
  const reprise::Buckets masked{.sizes = {4},
                                .fields = {"last"},
                                .pads = {{"last", repeated}},
                                .mask = "real",
                                .unchecked = {"table"}};
  const reprise::Buckets narrowed{.sizes = {4, 16}, .fields = {"table"}, .by = "length"};
  torch::nn::Dropout dropout;
  dropout->eval();
  const auto net = reprise::graphed<In>(
      [&](const In& in) {
        const Tensor entry = in.table.tensor().index_select(0, in.length.tensor().view({1}) - 1);
        return dropout(in.x.sum() + in.y.prod() + in.last.amin() + in.real.sum() + entry);
      },
      {.buckets = {ragged, masked, narrowed}, .modules = {dropout}});
  const Tensor table = at::arange(16.0, device);
  const In in{table.slice(0, 1, 4) + 0, table.slice(0, 1, 5) + 0, 3, table,
              table.slice(0, 5, 8) + 0};
  expect(or_throw(net(in)).item<float>() == 6 + 24 + 5 + 3 + 2);
}

void backward_through_a_result(c10::Device device) {
  const Tensor weight = at::ones({4}, device).requires_grad_();
  const auto net = reprise::graphed<Tensor>([&](const Tensor& x) { return x * weight; });
  for (int i = 0; i < 3; ++i) or_throw(net(at::full({4}, 2.0, device))).sum().backward();
  expect(weight.grad().equal(at::full({4}, 6.0, device)));
}

struct Training {
  explicit Training(c10::Device device)
      : weight(at::ones({4}, device).requires_grad_()),
        optimizer({weight}, torch::optim::AdamWOptions{0.1}),
        step(reprise::train_step<Tensor>(
            [this](const Tensor& x) { return (weight - x).square().sum(); }, optimizer,
            {.accumulate = 2, .keep_grads = true})) {}

  Tensor run(int from, int to) {
    for (int i = from; i < to; ++i)
      or_throw(step((at::arange(4.0, weight.device()) * (i + 1)).sin()));
    return weight.detach().clone();
  }

  Tensor weight;
  reprise::AdamW optimizer;
  reprise::TrainStep<Tensor, Tensor> step;
};

/// The files were saved after the seventh call, in the middle of an accumulation.
void checkpoints(c10::Device device, const std::string& folder, bool write) {
  Training whole{device};
  const Tensor saved = whole.run(0, 7);
  if (write) {
    torch::save(whole.optimizer, folder + "/optimizer.pt");
    torch::save(whole.step, folder + "/step.pt");
    return;
  }
  const Tensor expected = whole.run(7, 12);
  expect(at::allclose(whole.step.grad_norm(), whole.weight.grad().norm()));
  for (const bool with_optimizer : {true, false}) {
    Training resumed{device};
    resumed.weight.detach().copy_(saved);
    if (with_optimizer) torch::load(resumed.optimizer, folder + "/optimizer.pt");
    torch::load(resumed.step, folder + "/step.pt");
    expect(at::allclose(resumed.run(7, 12), expected, 0, 1e-5) == with_optimizer);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const std::string mode = argv[1];
  const c10::Device device = mode == "cuda" ? at::kCUDA : at::kCPU;
  checkpoints(device, argv[2], mode == "write");
  control_flow(device);
  buckets(device);
  backward_through_a_result(device);
  return failures == 0 ? 0 : 1;
}
