#pragma once

#include <torch/csrc/autograd/profiler_kineto.h>

#include <set>

namespace test {

/// What libtorch's profiler sees of `work`, on the host and on the device.
template <class F>
auto profile(F work) {
  namespace profiler = torch::autograd::profiler;
  using torch::profiler::impl::ActivityType;
  const torch::profiler::impl::ProfilerConfig config{torch::profiler::impl::ProfilerState::KINETO};
  const std::set<ActivityType> activities{ActivityType::CPU, ActivityType::CUDA};
  profiler::prepareProfiler(config, activities);
  profiler::enableProfiler(config, activities);
  work();
  return profiler::disableProfiler();
}

}  // namespace test
