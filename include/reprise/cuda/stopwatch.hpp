#pragma once

#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/Sleep.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace reprise::detail {

/// How often `device_time` enqueues the work in each of its rounds. The first time is not counted.
inline constexpr int launches_in_round = 9;

/// The microseconds that the device takes for what `enqueue` puts on the current stream, when that
/// is repeated. The device is held up meanwhile, or it would wait for the host. `prepare` enqueues
/// what has to come before each round. The host waits.
[[gnu::cold]] inline double device_time(c10::function_ref<void()> enqueue,
                                        c10::function_ref<void()> prepare = {}) {
  using Clock = std::chrono::steady_clock;
  constexpr int repeats = launches_in_round - 1;
  constexpr std::int64_t cycles_in_microsecond = 3000;
  enqueue();  // It may load its kernels.
  const auto start = Clock::now();
  enqueue();
  const auto host = std::chrono::ceil<std::chrono::microseconds>(Clock::now() - start).count();
  double best = 0;
  for (int round = 0; round < 2; ++round) {
    at::cuda::CUDAEvent begin{cudaEventDefault};
    at::cuda::CUDAEvent end{cudaEventDefault};
    if (prepare) prepare();
    at::cuda::sleep((std::min<std::int64_t>(host, 200) + 4) * launches_in_round *
                    cycles_in_microsecond);
    enqueue();
    begin.record();
    for (int i = 0; i < repeats; ++i) enqueue();
    end.record();
    end.synchronize();
    const double took = 1000.0 * begin.elapsed_time(end) / repeats;
    best = round == 0 ? took : std::min(best, took);
  }
  return best;
}

}  // namespace reprise::detail
