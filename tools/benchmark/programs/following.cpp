// What it costs to run the body in every call, against `recheck = 0`, which only launches a graph.

#include <torch/torch.h>

#include "reprise/train.hpp"
#include "suite.hpp"
#include "training_models.hpp"
#include "with_reprise.hpp"
#include "workloads.hpp"

namespace {

using bench::Tensors;
using bench::Timing;
using reprise::or_throw;

constexpr std::array<std::size_t, 2> rechecks{0, 1};

/// Calls `graphs` until it has settled, and adds a call of it to `calls`. The returned function
/// throws unless all later calls were replays.
template <class Graphs>
bench::Call add_call(std::vector<bench::Call>& calls, const std::shared_ptr<Graphs>& graphs,
                     bench::Body run, const std::vector<Tensors>& batches) {
  calls.push_back(bench::in_rotation(std::move(run), batches));
  for (int i = 0; i < 12; ++i) calls.back()();
  return [graphs, before = graphs->stats()] {
    const reprise::GraphedStats after = graphs->stats();
    TORCH_CHECK(after.captures == before.captures && after.eager_calls == before.eager_calls,
                "some of the timed calls were no replays");
  };
}

void add_row(bench::Suite& suite, const std::string& name, const std::vector<bench::Call>& calls,
             const std::vector<bench::Call>& checks) {
  const auto us = bench::medians(calls);
  for (const bench::Call& check : checks) check();
  suite.row(name, {us[0], us[1], us[2], us[2] / us[1]}, bench::at_most(1.05));
}

void inference(bench::Suite& suite, const std::string& name) {
  const at::NoGradGuard no_grad;
  const auto [body, random_inputs] = bench::workload_named(name, {});
  const auto batches = bench::seeded_batches(random_inputs);
  std::vector<bench::Call> calls{bench::in_rotation(body, batches)};
  std::vector<bench::Call> checks;
  for (const std::size_t recheck : rechecks) {
    const auto net = std::make_shared<reprise::Graphed<Tensors, Tensors>>(
        reprise::graphed<Tensors>(body, {.recheck = recheck}));
    checks.push_back(add_call(calls, net, bench::calling(net), batches));
    bench::require_close(name, or_throw((*net)(batches[0])), body(batches[0]));
  }
  add_row(suite, name, calls, checks);
}

void training(bench::Suite& suite, const std::string& name) {
  const torch::nn::Sequential model = bench::model_named(name);
  const auto batches = bench::seeded_batches([&] { return bench::random_batch(name); });
  reprise::AdamW optimizer{model->parameters(), torch::optim::AdamWOptions{1e-4}};
  const auto loss = [&](const Tensors& batch) { return bench::loss_of(model, batch); };
  std::vector<bench::Call> calls;
  std::vector<bench::Call> checks;
  for (const reprise::GraphedOptions& options :
       {reprise::GraphedOptions{.enabled = false}, {.recheck = 0}, {.recheck = 1}}) {
    const auto step = std::make_shared<reprise::TrainStep<Tensors, at::Tensor>>(
        reprise::train_step<Tensors>(loss, optimizer, {.graphed = options}));
    const auto run = [step](const Tensors& batch) { return Tensors{or_throw((*step)(batch))}; };
    const bench::Call check = add_call(calls, step, run, batches);
    if (options.enabled) checks.push_back(check);
  }
  add_row(suite, "training " + name, calls, checks);
}

/// The host time of a call of a chain of `count` operators, for each of the `rechecks`.
std::vector<double> host_times(const bench::Body& step, int count) {
  const auto batches = bench::seeded_batches(bench::normal({16, 16}));
  const bench::Body body = [&](Tensors tensors) {
    for (int i = 0; i < count; ++i) tensors = step(tensors);
    return tensors;
  };
  std::vector<bench::Call> calls;
  std::vector<bench::Call> checks;
  for (const std::size_t recheck : rechecks) {
    const auto net = std::make_shared<reprise::Graphed<Tensors, Tensors>>(
        reprise::graphed<Tensors>(body, {.recheck = recheck}));
    checks.push_back(add_call(calls, net, bench::calling(net), batches));
  }
  const auto us = bench::medians(calls, Timing::host, 0.2);
  for (const bench::Call& check : checks) check();
  return us;
}

void for_each_operator(bench::Suite& suite, const std::string& name, const bench::Body& step) {
  constexpr int many = 200;
  const auto one = host_times(step, 1);
  const auto more = host_times(step, many + 1);
  const double per_call = one[1] - one[0];
  suite.row(name, {per_call, (more[1] - more[0] - per_call) / many}, bench::at_most(0.3));
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv};
  unsetenv("REPRISE_RECHECK");
  suite.table("Latency, us", {"eager", "recheck = 0", "default", "ratio"});
  for (const std::string name : {"ensemble", "decode", "recurrent", "stencil", "rows_1", "rows_64"})
    suite.run(name, [&] { inference(suite, name); });
  for (const std::string name : {"mlp", "transformer", "resnet18"})
    suite.run("train_" + name, [&] { training(suite, name); });

  suite.table("Host time of following, us", {"for a call", "for each operator"});
  suite.run("operators", [&] {
    const at::NoGradGuard no_grad;
    const at::Tensor weight = bench::random_weight(16, 16);
    for_each_operator(suite, "sin", [](const Tensors& in) { return Tensors{in[0].sin()}; });
    for_each_operator(suite, "linear",
                      [&](const Tensors& in) { return Tensors{at::linear(in[0], weight)}; });
  });
  return suite.finish();
}
