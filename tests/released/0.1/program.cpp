// Written against release 0.1, and uses each of its public names. It must go on working unchanged.
//
//   program cpu|cuda FOLDER    runs everything, and resumes from the checkpoints in FOLDER
//   program write FOLDER       wrote those checkpoints, compiled with release 0.1

#include <torch/torch.h>

#include <chrono>
#include <cstdint>
#include <iostream>
#include <reprise/distributed.hpp>
#include <reprise/kernel.hpp>
#include <reprise/reprise.hpp>
#include <reprise/stream.hpp>
#include <reprise/train.hpp>
#include <source_location>
#include <sstream>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace {

using at::Tensor;
using reprise::Errc;
using reprise::or_throw;

int failures = 0;

void expect(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::cerr << "line " << where.line() << " does not hold\n";
  ++failures;
}

static_assert(REPRISE_VERSION_MAJOR >= 0 && REPRISE_VERSION_MINOR >= 0 &&
              REPRISE_VERSION_PATCH >= 0);

void results() {
  const reprise::Error error{Errc::host_sync, "why"};
  const reprise::Result<int> failed = reprise::Failure{error};
  expect(!failed && failed.error() == error && failed.value_or(2) == 2);
  expect(error.code() == Errc::host_sync && error.message() == "why" && error.cuda_status() == 0);
  try {
    (void)or_throw(failed);
    expect(false);
  } catch (const reprise::Exception& thrown) {
    expect(thrown.error() == error && thrown.code() == error.code() &&
           thrown.what() == error.message());
  }
  std::ostringstream text;
  text << error;
  for (const Errc code :
       {Errc::input_mismatch, Errc::host_sync, Errc::host_tensor, Errc::host_value_changes,
        Errc::stale_tensor, Errc::work_outside_capture, Errc::replay_mismatch, Errc::body_threw,
        Errc::capture_failed, Errc::no_cuda, Errc::out_of_memory, Errc::invalid_argument,
        Errc::invalid_state, Errc::limit_exceeded, Errc::compile_failed, Errc::library_not_found,
        Errc::cuda_error}) {
    text << ' ' << code;
    expect(text.str().ends_with(reprise::to_string(code)));
  }
  expect(text.str().starts_with("host_sync: why input_mismatch host_sync"));
}

using Rows = reprise::TensorOf<float, reprise::dynamic, 4>;

struct Request {
  Rows x;
  reprise::Value<float> scale;
  reprise::InPlace total;
  reprise::Value<int> rows;
};
static_assert(reprise::Bundle<Request> && !reprise::Bundle<int>);
static_assert(Rows::dtype == at::kFloat && Rows::extents[1] == 4);

Tensor answer(const Request& in) {
  in.total.tensor().add_(in.x->sum());
  return in.x.tensor() * in.scale.tensor();
}

Request request(std::int64_t rows, float scale, const Tensor& total) {
  return {or_throw(Rows::from(at::ones({rows, 4}, total.options()))), scale, total, {}};
}

void one_graph(c10::Device device) {
  const Tensor total = at::zeros({}, device);
  const Request example = request(2, 3, total);
  expect(reprise::check(answer, example).empty());
  const reprise::CaptureOptions options{.overlap = reprise::Overlap::automatic,
                                        .verify = true,
                                        .rollback = true,
                                        .state = {total},
                                        .overlap_memory = 1U << 20U};
  reprise::Result<reprise::GraphExec<Request, Tensor>> made =
      reprise::capture(answer, example, options);

  if (device.is_cpu()) return expect(made.error().code() == Errc::no_cuda);

  const reprise::GraphExec<Request, Tensor> exec = or_throw(std::move(made));
  const Tensor ones = example.x;
  expect(or_throw(exec(request(2, 5, total))).equal(ones * 5));
  const Tensor out = at::empty_like(ones);
  or_throw(exec.into(example, out));
  expect(out.equal(ones * 3));
  exec.inputs().x->fill_(2);
  or_throw(exec.replay());
  expect(exec.outputs().equal(ones * 6) && total.item<float>() == 32);

  const reprise::Report& report = exec.report();
  expect(report.nodes >= report.longest_path && report.nodes < reprise::overlap_node_limit);
  expect(report.unattributed_nodes == 0 && report.converted_nodes <= report.nodes);
  expect(report.pool_bytes > 0 && report.staging_bytes > 0 && report.staging_kernels &&
         report.verified);
  expect((report.overlapped || !report.prioritized) &&
         report.chain_us.has_value() == report.overlapped_us.has_value());
  std::ostringstream text;
  text << report << report.blockers.size() << report.notes.size();
  expect(text.str().starts_with("graph:") && exec.dot().starts_with("digraph"));

  auto open =
      or_throw(reprise::GraphCapture<Tensor>::begin(ones, {.overlap = reprise::Overlap::on}));
  const Tensor doubled = open.inputs() * 2;
  const auto twice = or_throw(std::move(open).finish(doubled));
  expect(or_throw(twice(out)).equal(ones * 6));
  auto silent =
      or_throw(reprise::GraphCapture<Tensor>::begin(ones, {.overlap = reprise::Overlap::off}));
  out.copy_(silent.inputs());
  const reprise::GraphExec<Tensor, void> copy = or_throw(std::move(silent).finish());
  or_throw(copy(ones));
  expect(out.equal(ones));
}

void many_graphs(c10::Device device) {
  const reprise::Buckets batch{
      .dim = 0, .sizes = {2, 4}, .fields = {"x"}, .pad = 0, .true_size = "rows"};
  int told = 0;
  reprise::Graphed<Request, Tensor> net = reprise::graphed<Request>(
      answer, reprise::GraphedOptions{.buckets = reprise::BucketList{batch},
                                      .enabled = true,
                                      .key = reprise::GraphKey{[] { return 1; }},
                                      .capture = {},
                                      .eager_calls = 0,
                                      .max_graphs = 8,
                                      .max_bytes = 0,
                                      .instances = 1,
                                      .pad_random = false,
                                      .fallback = false,
                                      .on_fallback = [&](const reprise::Error&) { ++told; }});
  const Tensor total = at::zeros({}, device);
  std::size_t prepared = 0;
  or_throw(
      net.prepare({request(4, 1, total)}, [&](std::size_t done, std::size_t) { prepared = done; }));
  expect(or_throw(net(request(3, 2, total))).equal(at::full({3, 4}, 2.F, device)));
  expect(total.item<float>() == 12 && prepared == 1 && told == 0);

  const reprise::GraphedStats stats = net.stats();
  const std::size_t graphs = device.is_cuda() ? 1 : 0;
  expect(stats.captures == graphs && stats.graphs == graphs && stats.replays == graphs);
  expect(stats.eager_calls == 1 - graphs && stats.evictions + stats.fallbacks == 0);
  expect((stats.bytes > 0) == device.is_cuda() && net.report().has_value() == device.is_cuda());
  net.clear();
  expect(net.stats().graphs == 0);
}

void streams(c10::Device device) {
  const reprise::Stream side =
      or_throw(reprise::Stream::from_pool(device, reprise::Priority::high));
  const Tensor x = at::ones({4}, device);
  reprise::StreamScope scope{side};
  x.mul_(2);
  const reprise::Event done = scope.detach();
  or_throw(done.wait());
  or_throw(or_throw(reprise::Event::record(side)).wait(c10::Stream{side}));
  or_throw(done.synchronize());
  or_throw(side.synchronize());
  expect(or_throw(done.query()) && or_throw(reprise::Event{}.query()) &&
         side.device() == x.device());
  expect(x.sum().item<float>() == 8);

  const auto own = reprise::Stream::create(device, reprise::Priority::normal);
  expect(own.has_value() == device.is_cuda());
#if REPRISE_HAS_CUDA
  if (own)
    expect(or_throw(reprise::Stream::from_handle(own->handle(), device)).handle() == own->handle());
#endif
}

void kernels(c10::Device device) {
  const auto product = reprise::Elementwise::compile(
      "x, y => x * y", reprise::ElementwiseOptions{.derivative = "x, y, g => (g * y, g * x)",
                                                   .output_dtypes = {at::kFloat}});
  const auto fill = reprise::Kernel<float*, float>::compile(
      "__global__ void fill(float* to, float value) { to[threadIdx.x] = value; }", "fill");
  if (REPRISE_HAS_CUDA == 0) return expect(!product && !fill);
  expect(product->input_count() == 2 && product->output_count() == 1);

  const Tensor x = at::zeros({4}, device);
  const reprise::LaunchConfig config{.grid = reprise::Dim3{1, 1, 1}, .block = 4, .shared_bytes = 0};
  expect(config.block.x * config.block.y * config.block.z == 4);
  expect(fill->launch(config, x, 3).has_value() == device.is_cuda());
  if (device.is_cpu()) return expect(!(*product)(x, x));
  or_throw(product->in_place(x, 2));
  or_throw(product->into(x, x, or_throw((*product)(x, 0.5))));
  expect(or_throw(product->all(x, 1)).at(0).equal(at::full({4}, 18.F, device)));
}

/// A small fit that draws no random number.
template <class Optimizer>
struct Training {
  template <class Options>
  Training(c10::Device device, const Options& options, reprise::TrainOptions settings)
      : model(make_model(device)),
        optimizer(model->parameters(), options),
        step(reprise::train_step<Tensor>(
            [this](const Tensor& x) {
              return at::mse_loss(model(x).to(at::kFloat), x.slice(1, 0, 2));
            },
            optimizer, (settings.modules = {reprise::ModuleRef{model}}, settings))) {}

  static torch::nn::Linear make_model(c10::Device device) {
    torch::nn::Linear model{4, 2};
    torch::nn::init::constant_(model->weight, 0.25);
    torch::nn::init::constant_(model->bias, -0.5);
    model->to(device);
    return model;
  }

  /// Gives the weights afterwards.
  Tensor run(int from, int to) {
    for (int i = from; i < to; ++i) {
      or_throw(
          step((at::arange(32.0, model->weight.options()) * (i + 1)).sin().view({8, 4}).detach()));
    }
    return model->weight.detach().clone();
  }

  torch::nn::Linear model;
  Optimizer optimizer;
  reprise::TrainStep<Tensor, Tensor> step;
};

/// The files were saved after the seventh call, in the middle of an accumulation.
template <class Optimizer, class Options>
void checkpoints(c10::Device device, const std::string& stem, const Options& options, bool write) {
  const reprise::TrainOptions settings{
      .clip_norm = 10.0,
      .accumulate = 2,
      .autocast = at::kHalf,
      .graphed = {},
      .loss_scaling =
          reprise::LossScaling{.initial = 64, .growth = 2, .backoff = 0.5, .growth_interval = 2}};
  Training<Optimizer> whole{device, options, settings};
  or_throw(whole.optimizer.prepare());
  const Tensor saved = whole.run(0, 7);
  if (write) {
    torch::save(whole.model, stem + "_model.pt");
    torch::save(whole.optimizer, stem + "_optimizer.pt");
    torch::save(whole.step, stem + "_step.pt");
    return;
  }
  const Tensor expected = whole.run(7, 12);
  expect(whole.step.report().has_value() == device.is_cuda());
  expect(whole.step.stats().replays + whole.step.stats().eager_calls == 12);

  for (const bool with_optimizer : {true, false}) {
    Training<Optimizer> resumed{device, options, settings};
    torch::load(resumed.model, stem + "_model.pt", device);
    if (with_optimizer) torch::load(resumed.optimizer, stem + "_optimizer.pt");
    torch::load(resumed.step, stem + "_step.pt");
    expect(resumed.step.accumulated() == 1 &&
           resumed.step.loss_scale().template item<float>() == 128);
    expect(at::allclose(resumed.model->weight, saved, 0, 2e-3));
    expect(at::allclose(resumed.run(7, 12), expected, 0, 2e-3) == with_optimizer);
    expect(resumed.step.loss_scale().equal(whole.step.loss_scale()));
  }
}

void all_checkpoints(c10::Device device, const std::string& folder, bool write) {
  namespace optim = torch::optim;
  checkpoints<reprise::SGD>(device, folder + "/sgd", optim::SGDOptions(0.1).momentum(0.9), write);
  checkpoints<reprise::Adam>(device, folder + "/adam", optim::AdamOptions(0.1).amsgrad(true),
                             write);
  checkpoints<reprise::AdamW>(device, folder + "/adamw", optim::AdamWOptions(0.1), write);
}

void data_parallel(c10::Device device) {
  static_assert(reprise::JoinOptions{}.transport == reprise::Transport::automatic);
  static_assert(std::is_constructible_v<reprise::ProcessGroup, c10::intrusive_ptr<c10d::Backend>,
                                        c10::Device>);
  const reprise::ProcessGroup group = or_throw(reprise::ProcessGroup::join(
      {.transport = device.is_cuda() ? reprise::Transport::nccl : reprise::Transport::gloo,
       .timeout = std::chrono::seconds{60},
       .device = device}));
  expect(group.rank() == 0 && group.size() == 1 && group.backend().getSize() == 1);
  const torch::optim::SGDOptions options{0.1};
  Training<reprise::SGD> alone{device, options, {}};
  Training<reprise::SGD> joined{group.device(), options, {.group = group, .bucket_bytes = 16}};
  expect(reprise::ModuleRef{alone.model}.get() == alone.model.get());
  expect(at::allclose(joined.run(0, 3), alone.run(0, 3)));
  or_throw(group.wait(std::chrono::seconds{60}));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  if (std::string{argv[1]} == "write") return all_checkpoints(at::kCPU, argv[2], true), 0;
  const c10::Device device = at::empty({0}, c10::Device{argv[1]}).device();
  results();
  one_graph(device);
  many_graphs(device);
  streams(device);
  kernels(device);
  all_checkpoints(device, argv[2], false);
  data_parallel(device);
  return failures == 0 ? 0 : 1;
}
