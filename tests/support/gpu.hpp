#pragma once

// Ways to disturb a capture, and to see what it left behind.

#include "reprise/optimize/failed_check.hpp"
#include "reprise/reprise.hpp"
#include "reprise/torch/interceptor.hpp"

#if REPRISE_HAS_CUDA
#include <ATen/cuda/Sleep.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <future>
#include <utility>
#include <vector>

#include "support/bodies.hpp"
#include "support/test.hpp"

namespace test {

inline constexpr std::int64_t mebibyte = std::int64_t{1} << 20;

/// A kernel that fails its check is dropped, so the results of a test would still be right. The
/// test fails all the same, unless it says that it expects this.
inline const bool failed_checks_fail_tests = [] {
  reprise::detail::failed_check_for_testing() = [](const std::string& what) {
    FAIL_CHECK("a check has dropped a kernel: " << what);
  };
  return true;
}();

/// While it lives, a check may fail if its message contains `part`.
class ExpectFailedChecks {
 public:
  explicit ExpectFailedChecks(std::string part = {}) {
    reprise::detail::failed_check_for_testing() =
        [this, part = std::move(part)](const std::string& what) {
          if (what.find(part) == std::string::npos) before_(what);
        };
  }
  ExpectFailedChecks(ExpectFailedChecks&&) = delete;
  ~ExpectFailedChecks() { reprise::detail::failed_check_for_testing() = std::move(before_); }

 private:
  std::function<void(const std::string&)> before_ = reprise::detail::failed_check_for_testing();
};

/// Whether the current stream is being captured, as opposed to warming up or verifying.
inline bool capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

/// Keeps the current stream busy for roughly this long, with a launch that no recorder sees.
inline void stall(std::int64_t microseconds) { at::cuda::sleep(microseconds * 2000); }

/// A copy between contiguous tensors that no recorder sees.
inline void raw_copy(const at::Tensor& to, const at::Tensor& from) {
  C10_CUDA_CHECK(cudaMemcpyAsync(to.data_ptr(), from.data_ptr(), from.nbytes(),
                                 cudaMemcpyDeviceToDevice, c10::cuda::getCurrentCUDAStream()));
}

/// Runs `work` on a new thread and waits for it; its exception arrives here.
template <class F>
auto on_another_thread(F work) {
  return std::async(std::launch::async, std::move(work)).get();
}

/// Runs `work(index)` on `count` threads at once, each with a stream of its own.
template <class F>
void on_threads(int count, const F& work) {
  c10::cuda::getCurrentCUDAStream().synchronize();
  std::vector<std::future<void>> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) {
    threads.push_back(std::async(std::launch::async, [&work, index] {
      const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
      const c10::cuda::CUDAStreamGuard on_stream{stream};
      work(index);
      stream.synchronize();
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

/// `options` for a `Graphed` whose graphs are snapshots, so that the body runs only to be captured.
inline reprise::GraphedOptions snapshot(reprise::GraphedOptions options = {}) {
  options.recheck = 0;
  return options;
}

template <class F, class In>
auto captured(F body, const In& example, reprise::CaptureOptions options = {}) {
  return reprise::or_throw(reprise::capture(std::move(body), example, std::move(options)));
}

/// Bytes in use, once the device is idle.
struct Memory {
  std::int64_t allocated = 0;
  std::int64_t reserved = 0;
  std::int64_t host = 0;

  static Memory now() {
    c10::cuda::device_synchronize();
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(c10::cuda::current_device());
    std::int64_t total_pages = 0;
    std::int64_t resident_pages = 0;
    std::ifstream{"/proc/self/statm"} >> total_pages >> resident_pages;
    return {.allocated = stats.allocated_bytes[0].current,
            .reserved = stats.reserved_bytes[0].current,
            .host = resident_pages * sysconf(_SC_PAGESIZE)};
  }
};

/// The slack is far below one block, segment or graph for each of a thousand rounds.
inline void check_flat_since(const Memory& before) {
  const Memory after = Memory::now();
  CHECK_LE(after.allocated, before.allocated + (mebibyte / 16));
  CHECK_LE(after.reserved, before.reserved + (64 * mebibyte));
  CHECK_LE(after.host, before.host + (32 * mebibyte));
}

/// Eager work, random numbers and a new capture all work, on the stream the test began with.
inline void check_process_is_whole() {
  REQUIRE_FALSE(capturing());
  CHECK_FALSE(reprise::detail::recording());
  CHECK(c10::cuda::getCurrentCUDAStream() == c10::cuda::getDefaultCUDAStream());
  CHECK_EQ(cudaGetLastError(), cudaSuccess);
  REQUIRE_EQ(cudaDeviceSynchronize(), cudaSuccess);

  const at::Tensor x = at::ones({8}, gpu());
  CHECK_EQ(x.sum().item<float>(), 8);
  const auto noisy = [](const at::Tensor& in) { return in + at::randn_like(in); };
  auto exec = captured(noisy, x);
  const at::Tensor eager = draws(1, 2, [&] { return noisy(x); });
  CHECK(same(draws(1, 2, [&] { return reprise::or_throw(exec(x)); }), eager));
}

}  // namespace test
#endif
