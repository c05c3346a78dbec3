// What every benchmark shares: timing, comparing outputs, and the lines of JSON in which a program
// speaks to tools/bench.py. It needs a CUDA libtorch.
#pragma once

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/version.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iomanip>
#include <iostream>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/at_once.hpp"

namespace bench {

using Tensors = std::vector<at::Tensor>;
using Body = std::function<Tensors(const Tensors&)>;
using Call = std::function<void()>;

inline constexpr double mebibyte = 1 << 20;

/// Waits for the current stream.
inline void synchronize() { c10::cuda::getCurrentCUDAStream().synchronize(); }

/// Wall-clock seconds that the host spends in `work`.
template <class F>
double seconds(F&& work) {
  const auto start = std::chrono::steady_clock::now();
  std::forward<F>(work)();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> samples) {
  const auto middle = samples.begin() + std::ssize(samples) / 2;
  std::ranges::nth_element(samples, middle);
  return *middle;
}

enum class Timing : std::uint8_t {
  latency,       ///< One call and a stream sync.
  host,          ///< Calls in a burst too short to fill the launch queue; the sync is not counted.
  back_to_back,  ///< Many calls and one sync.
  loop,          ///< The same with fewer calls, for steps that may take milliseconds.
};

inline int calls_in_sample(Timing timing) {
  if (timing == Timing::latency) return 1;
  return timing == Timing::host ? 20 : timing == Timing::loop ? 32 : 200;
}

/// Samples in microseconds per call, at least three and for about `budget` seconds. An earlier one
/// is dropped: it pays for the caches that the previous contender left cold. The GPU is left idle.
inline std::vector<double> turn(const Call& call, Timing timing, double budget) {
  const int calls = calls_in_sample(timing);
  std::vector<double> samples;
  while (samples.size() <= 3 || budget > 0) {
    synchronize();
    const double took = seconds([&] {
      for (int i = 0; i < calls; ++i) call();
      if (timing != Timing::host) synchronize();
    });
    samples.push_back(1e6 * took / calls);
    budget -= took;
  }
  synchronize();
  return {samples.begin() + 1, samples.end()};
}

/// Median microseconds of each of `calls`, in this one process. They take turns for about `budget`
/// seconds, so that clocks and temperature treat all alike.
inline std::vector<double> medians(const std::vector<Call>& calls, Timing timing = Timing::latency,
                                   double budget = 0.5) {
  constexpr int least_rounds = 7;
  std::vector<std::vector<double>> samples(calls.size());
  for (int round = 0; round < least_rounds || budget > 0; ++round) {
    budget -= seconds([&] {
      for (size_t i = 0; i < calls.size(); ++i) {
        std::ranges::copy(turn(calls[i], timing, 0), std::back_inserter(samples[i]));
      }
    });
  }
  std::vector<double> result(samples.size());
  std::ranges::transform(samples, result.begin(), median);
  return result;
}

/// Seven sets of inputs, from a seed that every contender uses.
inline std::vector<Tensors> seeded_batches(const std::function<Tensors()>& random_inputs) {
  at::manual_seed(1);
  std::vector<Tensors> batches(7);
  std::ranges::generate(batches, random_inputs);
  return batches;
}

/// A call of `run` whose inputs and outputs never lie where the last call's did, as in real use.
inline Call in_rotation(Body run, std::vector<Tensors> batches) {
  return [run = std::move(run), batches = std::move(batches), kept = Tensors{},
          next = size_t{0}]() mutable { kept = run(batches[next++ % batches.size()]); };
}

/// Throws unless every output is finite and within `tolerance` of the reference, relative to the
/// reference's largest magnitude.
inline void require_close(const std::string& who, const Tensors& outputs, const Tensors& reference,
                          double tolerance = 1e-4) {
  TORCH_CHECK(outputs.size() == reference.size(), who, " gave ", outputs.size(), " outputs, not ",
              reference.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    TORCH_CHECK(outputs[i].sizes() == reference[i].sizes(), who, ": output ", i, " has shape ",
                outputs[i].sizes(), ", not ", reference[i].sizes());
    if (outputs[i].numel() == 0) continue;
    const auto expected = reference[i].to(at::kDouble);
    const auto scale = expected.abs().max().item<double>();
    const auto difference = (outputs[i].to(at::kDouble) - expected).abs().max().item<double>();
    TORCH_CHECK(std::isfinite(scale) && difference <= tolerance * scale, who, ": output ", i,
                " is off by ", difference, " where values reach ", scale);
  }
}

/// Bytes that libtorch's allocator holds on the current device and cannot give back.
inline double reserved_bytes() {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  c10::cuda::device_synchronize();
  allocator::emptyCache();
  const auto stats = allocator::getDeviceStats(c10::cuda::current_device());
  return static_cast<double>(stats.reserved_bytes[0].current);
}

/// A value written as JSON.
struct Json {
  using Object = std::map<std::string, Json>;

  Json(double number) : text(std::isfinite(number) ? c10::str(number) : "null") {}
  Json(std::string string) {
    std::ranges::replace_if(string, [](unsigned char c) { return c < ' '; }, ' ');
    text = c10::str(std::quoted(string));
  }
  template <class T>
  Json(const std::vector<T>& items) {
    for (const T& item : items) text += (text.empty() ? "" : ", ") + Json(item).text;
    text = c10::str('[', text, ']');
  }
  Json(const Object& fields) {
    for (const auto& [key, value] : fields) {
      text += c10::str(text.empty() ? "" : ", ", Json(key).text, ": ", value.text);
    }
    text = c10::str('{', text, '}');
  }

  std::string text;
};

/// Writes one line for tools/bench.py.
inline void say(const Json::Object& message) { std::cout << Json(message).text << std::endl; }

/// Comes before any use of CUDA. Names the card and the release, or exits with status 77 where
/// there is no GPU.
inline Json::Object begin_run() {
  setenv("CUDA_CACHE_DISABLE", "1", 1);  // Or NVRTC would find the kernels of an earlier run.
  setenv("REPRISE_CACHE", "off", 1);
  reprise::detail::at_once_for_testing() = true;  // Most benchmarks time the final graphs.
  setenv("REPRISE_RECHECK", "0", 0);  // following.cpp measures what the default adds to that.
  if (c10::cuda::device_count() == 0) {
    std::cerr << "skipped: this benchmark needs a CUDA device\n";
    std::exit(77);
  }
  return {{"card", std::string{at::cuda::getCurrentDeviceProperties()->name}},
          {"libtorch", std::string{TORCH_VERSION}}};
}

/// Runs `work`, and says why if it fails. Tells whether it succeeded.
inline bool reporting_failure(const Call& work) {
  try {
    work();
    return true;
  } catch (const c10::Error& error) {
    say({{"failure", std::string{error.what_without_backtrace()}}});
  } catch (const std::exception& error) {
    say({{"failure", std::string{error.what()}}});
  }
  return false;
}

}  // namespace bench
