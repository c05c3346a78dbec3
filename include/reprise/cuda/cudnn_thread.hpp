#pragma once

// libtorch keeps cuDNN's plans in a cache for each thread, and does not note whether a plan was
// timed. A plan that reprise timed on the caller's thread would serve the caller's own convolutions
// from then on, and change their bits. So reprise calls cuDNN on a thread of its own.

#include <c10/cuda/CUDAGuard.h>
#include <c10/util/FunctionRef.h>

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "reprise/cuda/status.hpp"

namespace reprise::detail {

/// The thread lasts as long as the process, so its plans do too. Use it under the `CaptureLock`.
class CudnnThread {
 public:
  /// Runs `work` there, with the caller's stream current, and throws what it throws. What it
  /// enqueues is in order with the caller's own work.
  [[gnu::cold]] static void run(c10::function_ref<void()> work) {
    static auto* const instance = new CudnnThread;
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    // That one handle names another stream in each thread.
    const auto finish_own_stream = [&] {
      if (stream.stream() == cudaStreamPerThread) stream.synchronize();
    };
    finish_own_stream();
    instance->wait_for(std::packaged_task<void()>{[&] {
      check_cuda(cudaSetDevice(stream.device_index()), "set the current device");
      const c10::cuda::CUDAStreamGuard on_stream{stream};
      work();
      finish_own_stream();
    }});
  }

 private:
  CudnnThread() {
    std::thread{[this] {
      for (;;) next_task()();
    }}.detach();
  }

  std::packaged_task<void()> next_task() {
    std::unique_lock lock{mutex_};
    posted_.wait(lock, [&] { return task_.valid(); });
    return std::move(task_);
  }

  void wait_for(std::packaged_task<void()> task) {
    std::future<void> done = task.get_future();
    {
      const std::scoped_lock lock{mutex_};
      task_ = std::move(task);
    }
    posted_.notify_one();
    done.get();
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::packaged_task<void()> task_;
};

}  // namespace reprise::detail
