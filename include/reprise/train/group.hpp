#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/train/backends.hpp"
#include "reprise/train/collectives.hpp"

namespace reprise {
namespace detail {

class BackendCollectives final : public Collectives {
 public:
  explicit BackendCollectives(std::shared_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)), nccl_(is_nccl(*backend_)) {}

  [[nodiscard]] c10d::Backend& backend() const { return *backend_; }
  [[nodiscard]] bool capturable() const override { return nccl_; }

  void require_usable() const override {
    if (!failed_) return;
    raise(Errc::invalid_state,
          "the process group has failed or was aborted; restart all ranks from a checkpoint");
  }

  Finish average(const at::Tensor& tensor) override {
    std::vector<at::Tensor> tensors{tensor.view({-1})};
    c10d::AllreduceOptions options;
    options.reduceOp = nccl_ ? c10d::ReduceOp::AVG : c10d::ReduceOp::SUM;
    c10::intrusive_ptr<c10d::Work> work;
    guarded([&] { work = backend_->allreduce(tensors, options); });
    return [this, work, tensor] {
      guarded([&] { work->wait(); });
      if (!nccl_) tensor.div_(backend_->getSize());
    };
  }

  void broadcast(const at::Tensor& tensor) override {
    std::vector<at::Tensor> tensors{tensor.view({-1})};
    guarded([&] { backend_->broadcast(tensors)->wait(); });
  }

  /// NCCL stops its kernels at once but returns only when their graphs are gone, hence the thread.
  void abort() {
    if (failed_.exchange(true)) return;
    aborting_ = std::async(std::launch::async, [this] { quietly([&] { backend_->abort(); }); });
  }

 private:
  void guarded(c10::function_ref<void()> work) {
    require_usable();
    const Result<void> done = attempt(
        Errc::invalid_state,
        "a collective failed, most likely because a rank died or fell behind by more than the "
        "timeout; restart all ranks from a checkpoint",
        work);
    if (!done && !nccl_) failed_ = true;
    or_throw(done);
  }

  std::shared_ptr<c10d::Backend> backend_;
  bool nccl_;
  std::atomic<bool> failed_ = false;
  std::future<void> aborting_;  // Last, so that it is awaited while the backend still lives.
};

}  // namespace detail

/// The ranks of a data-parallel run, for `TrainOptions::group`. Copies share one communicator,
/// which lives until the last copy and the last step that uses it are gone.
class ProcessGroup {
 public:
  /// Joins the ranks that `torchrun` started, from RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and
  /// MASTER_PORT, and makes `device()` current. With none of them set, it is a group of one.
  [[nodiscard]] static Result<ProcessGroup> join(const JoinOptions& options = {}) {
    return detail::attempt(Errc::invalid_state, "could not join the process group", [&] {
      auto [backend, device] = detail::join_from_environment(options);
      return ProcessGroup{std::move(backend), device};
    });
  }

  /// Uses a backend of the caller's. From a `c10d::ProcessGroup`, take `getBackend(device.type())`.
  ProcessGroup(const c10::intrusive_ptr<c10d::Backend>& backend, c10::Device device)
      : ProcessGroup(std::shared_ptr<c10d::Backend>{backend.get(), [backend](c10d::Backend*) {}},
                     device) {}

  [[nodiscard]] int rank() const { return backend().getRank(); }
  [[nodiscard]] int size() const { return backend().getSize(); }
  /// Where this rank trains.
  [[nodiscard]] c10::Device device() const noexcept { return device_; }
  /// For collectives of your own, such as a barrier around a checkpoint.
  [[nodiscard]] c10d::Backend& backend() const { return collectives_->backend(); }

  /// The host waits for the current stream. After `timeout` it aborts the communicator and gives
  /// `limit_exceeded`. NCCL's own watchdog does not see a collective that a graph launched.
  [[nodiscard]] Result<void> wait(std::chrono::milliseconds timeout) const {
    return detail::attempt(Errc::cuda_error, "could not wait for the training step", [&] {
      collectives_->require_usable();
      if (device_.is_cpu()) return;
      const auto start = std::chrono::steady_clock::now();
      c10::Event done{device_.type()};
      done.record(c10::impl::VirtualGuardImpl{device_.type()}.getStream(device_));
      while (!done.query()) {
        const auto waited = std::chrono::steady_clock::now() - start;
        if (std::chrono::duration_cast<std::chrono::milliseconds>(waited) >= timeout) {
          collectives_->abort();
          detail::raise(Errc::limit_exceeded, "rank ", rank(), " waited ", timeout.count(),
                        " ms for its stream, so a peer may have died; the communicator is aborted: "
                        "restart all ranks from a checkpoint");
        }
        std::this_thread::sleep_for(std::chrono::microseconds{50});
      }
    });
  }

  // NOLINTNEXTLINE(google-explicit-constructor): lets `.group = group` compile.
  operator std::shared_ptr<detail::Collectives>() const noexcept { return collectives_; }

 private:
  ProcessGroup(std::shared_ptr<c10d::Backend> backend, c10::Device device) : device_(device) {
    if (!backend) {
      detail::raise(Errc::invalid_argument, "the backend is null; give one, or use join()");
    }
    collectives_ = std::make_shared<detail::BackendCollectives>(std::move(backend));
  }

  std::shared_ptr<detail::BackendCollectives> collectives_;
  c10::Device device_;
};

}  // namespace reprise
