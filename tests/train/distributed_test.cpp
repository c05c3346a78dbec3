#include "reprise/distributed.hpp"

#include <unistd.h>

#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <filesystem>
#include <future>
#include <latch>
#include <map>

#include "train/support.hpp"

#if REPRISE_HAS_CUDA
#include <ATen/cuda/Sleep.h>
#endif

#include "support/test.hpp"

namespace distributed_test {

using namespace std::chrono_literals;
using namespace train_support;
using reprise::or_throw;
using reprise::ProcessGroup;
using reprise::train_step;
namespace optim = torch::optim;
using Collectives = std::shared_ptr<reprise::detail::Collectives>;

/// Sets variables for its lifetime. The test runner sets none of these.
struct Variables {
  explicit Variables(std::map<const char*, const char*> given) : values(std::move(given)) {
    for (const auto& [name, value] : values) setenv(name, value, 1);
  }
  Variables(const Variables&) = delete;
  Variables& operator=(const Variables&) = delete;
  ~Variables() {
    for (const auto& [name, value] : values) unsetenv(name);
  }
  std::map<const char*, const char*> values;
};

Collectives gloo(const reprise::detail::StorePointer& store, int rank,
                 std::chrono::milliseconds timeout) {
  return std::make_shared<reprise::detail::BackendCollectives>(
      reprise::detail::make_gloo(store, rank, 2, timeout));
}

/// Rank 1 is another process of this program, which runs the current test alone.
void in_two_processes(const std::function<void(int, Collectives)>& work) {
  namespace fs = std::filesystem;
  const Variables loopback{{{"GLOO_SOCKET_IFNAME", "lo"}}};
  const auto run = [&](int rank, const std::string& file) {
    work(rank, gloo(c10::make_intrusive<c10d::FileStore>(file, 2), rank, 60s));
  };
  if (const char* file = std::getenv("REPRISE_TEST_STORE")) return run(1, file);
  const fs::path file = fs::temp_directory_path() / c10::str("reprise-store-", getpid());
  fs::remove(file);
  const std::string command =
      c10::str("REPRISE_TEST_STORE=", file, ' ', fs::read_symlink("/proc/self/exe"), " -m -tc='",
               doctest::getContextOptions()->currentTest->m_name, "'");
  auto second = std::async(std::launch::async, [&] { return std::system(command.c_str()); });
  run(0, file);
  CHECK_EQ(second.get(), 0);
  fs::remove(file);
}

/// The ranks are threads, each with a backend of its own.
void on_two_ranks(const std::function<void(int, Collectives)>& work,
                  std::chrono::milliseconds timeout = 60s) {
  // libtorch's flight recorder has a race between two backends of one process, so it is off.
  const Variables settings{{{"GLOO_SOCKET_IFNAME", "lo"}, {"TORCH_FR_BUFFER_SIZE", "0"}}};
  const reprise::detail::StorePointer store = c10::make_intrusive<c10d::HashStore>();
  const auto run = [&](int rank) { work(rank, gloo(store, rank, timeout)); };
  auto second = std::async(std::launch::async, run, 1);
  run(0);
  second.get();
}

template <class Ours>
void check_doubled_batch(int own_rank, const Collectives& group, at::Device device,
                         std::int64_t accumulate) {
  const auto options = optim::AdamWOptions(0.01);
  auto reference = make_model(device, false);
  optim::AdamW stock{reference->parameters(), options};
  // The ranks' batches differ in size in some rounds, so that they capture at different times.
  const auto batch_of = [&](std::int64_t call, int rank) {
    return batch_number(static_cast<int>(2 * call + rank), device,
                        call >= 4 && call < 8 && rank == 1 ? 5 : 16);
  };
  std::vector<at::Tensor> expected;
  for (std::int64_t call = 0; call < 12; ++call) {
    expected.push_back(
        (loss_of(reference)(batch_of(call, 0)) + loss_of(reference)(batch_of(call, 1))) / 2);
    (expected.back() / accumulate).backward();
    if ((call + 1) % accumulate != 0) continue;
    torch::nn::utils::clip_grad_norm_(reference->parameters(), 0.5);
    stock.step();
    stock.zero_grad();
  }
  auto model = make_model(device, false, 7 + own_rank);  // Rank 0's is the reference's twin.
  Ours optimizer{model->parameters(), options};
  auto step = train_step<Batch>(loss_of(model), optimizer,
                                {.clip_norm = 0.5, .accumulate = accumulate, .group = group});
  std::vector<at::Tensor> losses;
  for (int call = 0; call < 12; ++call) losses.push_back(or_throw(step(batch_of(call, own_rank))));
  CHECK_LT(distance(losses, expected), 1e-4);
  CHECK_LT(distance(model, reference), 1e-4);
  CHECK_EQ(step.stats().captures, device.is_cuda() ? 1 + own_rank : 0);

  const at::Tensor own = torch::nn::utils::parameters_to_vector(model->parameters()).detach();
  const at::Tensor first = own.clone();
  group->broadcast(first);
  CHECK(test::same(own, first));
}

void check_two_processes(at::Device device) {
  in_two_processes([&](int rank, const Collectives& group) {
    check_doubled_batch<reprise::AdamW>(rank, group, device, 1);
    check_doubled_batch<reprise::AdamW>(rank, group, device, 3);
    check_doubled_batch<optim::AdamW>(rank, group, device, 2);
  });
}

TEST_CASE("two ranks over Gloo on the CPU equal one rank with both batches") {
  check_two_processes(at::kCPU);
}
GPU_TEST("two ranks over Gloo on the GPU equal one rank with both batches") {
  check_two_processes(at::kCUDA);
}

TEST_CASE("a parameter is stepped on every rank if any rank used it and only then") {
  on_two_ranks([](int rank, Collectives group) {
    std::vector<at::Tensor> params(3);
    for (at::Tensor& param : params) param = at::ones({2}).requires_grad_();
    reprise::SGD optimizer{params, optim::SGDOptions(0.5).weight_decay(1)};
    auto step = train_step<at::Tensor>(
        [&](const at::Tensor& x) { return (params[rank] * x).sum(); }, optimizer, {.group = group});
    or_throw(step(at::ones({2})));
    CHECK(test::same(at::stack(params).select(1, 0), at::tensor({0.25F, 0.25F, 1.0F})));
  });
}

TEST_CASE("ranks with different models all get an error") {
  on_two_ranks([](int rank, Collectives group) {
    const at::Tensor param = at::ones({2 + rank}).requires_grad_();
    reprise::SGD optimizer{std::vector{param}, optim::SGDOptions(1)};
    auto step = train_step<at::Tensor>([&](const at::Tensor& x) { return (param * x).sum(); },
                                       optimizer, {.group = group});
    CHECK_ERROR(step(at::ones({1})), invalid_argument, "ranks differ");
  });
}

TEST_CASE("a peer that is gone or silent gives an error and leaves the parameters alone") {
  for (const bool silent : {false, true}) {
    std::latch noticed{1};
    on_two_ranks(
        [&](int rank, Collectives group) {
          const at::Tensor param = at::ones({2}).requires_grad_();
          reprise::SGD optimizer{std::vector{param}, optim::SGDOptions(1)};
          auto step = train_step<at::Tensor>([&](const at::Tensor& x) { return (param * x).sum(); },
                                             optimizer, {.group = group});
          CHECK(step(at::ones({2})));
          if (rank == 1) return silent ? noticed.wait() : void();
          CHECK_ERROR(step(at::ones({2})), invalid_state, "a rank died");
          CHECK_ERROR(step(at::ones({2})), invalid_state, "has failed");
          noticed.count_down();
          CHECK(test::same(param, at::zeros({2})));
        },
        3s);
  }
}

TEST_CASE("join makes a group of one without torchrun and names a bad variable") {
  const Variables loopback{{{"GLOO_SOCKET_IFNAME", "lo"}}};
  const reprise::JoinOptions options{.transport = reprise::Transport::gloo, .device = at::kCPU};
  const ProcessGroup group = or_throw(ProcessGroup::join(options));
  CHECK_EQ(group.rank(), 0);
  CHECK_EQ(group.size(), 1);
  CHECK(group.wait(1s));
  const auto join = [&](std::map<const char*, const char*> values) {
    const Variables variables{std::move(values)};
    return ProcessGroup::join(options);
  };
  CHECK_ERROR(join({{"RANK", "0"}}), invalid_argument, "WORLD_SIZE");
  CHECK_ERROR(join({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), invalid_argument, "RANK", "0 to 1");
  CHECK_ERROR(join({{"RANK", "0"}, {"WORLD_SIZE", "2"}}), invalid_argument, "MASTER_ADDR");
}

#if REPRISE_HAS_CUDA && defined(USE_C10D_NCCL)
// libtorch has renamed the function, so it is looked up through its argument's namespaces.
template <class>
struct Half {
  operator double() const { return 0.5; }  // NOLINT(google-explicit-constructor)
};

c10d::ReduceOp halving(auto half) {
  if constexpr (requires { makePreMulSum(half); }) {
    return makePreMulSum(half);
  } else {
    return makeNCCLPreMulSum(half);
  }
}

/// Real NCCL, with a reduction whose effect shows on one rank: it halves.
class HalvingNccl : public c10d::Backend {
 public:
  explicit HalvingNccl(ProcessGroup group) : Backend(0, 1), group_(std::move(group)) {}
  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<c10d::Work> broadcast(std::vector<at::Tensor>& tensors,
                                           const c10d::BroadcastOptions& options) override {
    return group_.backend().broadcast(tensors, options);
  }
  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& /*options*/) override {
    ++reductions;
    c10d::AllreduceOptions halve;
    halve.reduceOp = halving(Half<c10d::ReduceOp>{});
    return group_.backend().allreduce(tensors, halve);
  }
  std::atomic<int> reductions = 0;

 private:
  ProcessGroup group_;
};

ProcessGroup join_nccl() {
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  return or_throw(ProcessGroup::join({.transport = reprise::Transport::nccl}));
}

ISOLATED_GPU_TEST("NCCL reduces each bucket inside the graph") {
  const auto backend = c10::make_intrusive<HalvingNccl>(join_nccl());
  const ProcessGroup group{backend, at::Device{at::kCUDA, 0}};
  auto model = make_model(at::kCUDA, false);
  auto reference = make_model(at::kCUDA, false);
  reprise::SGD optimizer{model->parameters(), optim::SGDOptions(0.1).momentum(0.9)};
  optim::SGD stock{reference->parameters(), optim::SGDOptions(0.05).momentum(0.9)};
  auto step = train_step<Batch>(loss_of(model), optimizer,
                                {.graphed = {.recheck = 8}, .group = group, .bucket_bytes = 512});
  for (int i = 0; i < 20; ++i) {
    const Batch batch = batch_number(i, at::kCUDA, i == 10 ? 5 : 16);
    const int before = backend->reductions;
    const at::Tensor loss = or_throw(step(batch));
    // Only a capture or a recheck calls NCCL: for the loss, two buckets, and the record of what was
    // used.
    const int calls = backend->reductions - before;
    if (i > 0) CHECK_EQ(calls % 4, 0);
    CHECK_EQ(calls > 0, i == 0 || i == 7 || i == 10 || i == 16);
    CHECK(test::close(2 * loss, eager_step(reference, stock, batch), 1e-4));
  }
  CHECK(group.wait(10s));
  CHECK_EQ(step.stats().captures, 2);
  CHECK_LT(distance(model, reference), 1e-4);
}

ISOLATED_GPU_TEST("each followed step reduces once with NCCL, padded or not") {
  const auto backend = c10::make_intrusive<HalvingNccl>(join_nccl());
  const ProcessGroup group{backend, at::Device{at::kCUDA, 0}};
  for (const bool pads : {false, true}) {
    INFO("pads ", pads);
    auto model = make_model(at::kCUDA, false);
    auto reference = make_model(at::kCUDA, false);
    reprise::SGD optimizer{model->parameters(), optim::SGDOptions(0.01).momentum(0.9)};
    optim::SGD stock{reference->parameters(), optim::SGDOptions(0.005).momentum(0.9)};
    double factor = 1;
    // Rows of zeros add nothing to this loss.
    const auto loss = [&](torch::nn::Sequential net, const Batch& batch) {
      return (net->forward(batch.x) * batch.y).sum() * factor / 64;
    };
    reprise::TrainOptions options{.group = group, .bucket_bytes = 512};
    if (pads) options.graphed.buckets = reprise::Buckets{.sizes = {32}};
    auto step = train_step<Batch>([&](const Batch& batch) { return loss(model, batch); }, optimizer,
                                  options);
    for (int i = 0; i < 14; ++i) {
      factor = i < 8 ? 1 : 0.5;
      const Batch batch = batch_number(i, at::kCUDA);
      const at::Tensor halved = or_throw(step(batch));
      stock.zero_grad();
      const at::Tensor expected = loss(reference, batch);
      expected.backward();
      stock.step();
      CHECK(test::close(2 * halved, expected.detach(), 1e-4));
    }
    CHECK(group.wait(10s));
    CHECK_GE(step.stats().replays, 8);
    CHECK_LT(distance(model, reference), 1e-4);
  }
}

ISOLATED_GPU_TEST("a wait that times out aborts the communicator") {
  const ProcessGroup group = join_nccl();
  auto model = make_model(at::kCUDA, false);
  auto reference = make_model(at::kCUDA, false);
  reprise::Adam optimizer{model->parameters()};
  optim::Adam stock{reference->parameters()};
  auto step = train_step<Batch>(loss_of(model), optimizer, {.accumulate = 2, .group = group});
  const Batch batch = batch_number(0, at::kCUDA);
  for (int i = 0; i < 6; ++i) or_throw(step(batch));
  for (int i = 0; i < 3; ++i) eager_step(reference, stock, batch);
  CHECK_LT(distance(model, reference), 1e-5);
  at::cuda::sleep(1'000'000'000);
  CHECK_ERROR(group.wait(20ms), limit_exceeded, "aborted");
  CHECK_ERROR(step(batch), invalid_state, "aborted");
}
#endif

}  // namespace distributed_test
