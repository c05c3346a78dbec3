#pragma once

// cuFFT plans that a graph can own. Its kernels read tables that go with their plan, and libtorch
// destroys its own plans whenever they leave its cache.

#include <c10/cuda/CUDAGuard.h>
#include <library_types.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <future>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/cuda/library.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/torch/fft.hpp"
#include "reprise/torch/process.hpp"

namespace reprise::detail {

/// The functions of the cuFFT that libtorch has loaded. Handles and statuses are `int`s.
struct Cufft {
  int (*create)(int*) = nullptr;
  int (*destroy)(int) = nullptr;
  int (*set_auto_allocation)(int, int) = nullptr;
  int (*make_plan)(int, int, long long*, long long*, long long, long long, cudaDataType, long long*,
                   long long, long long, cudaDataType, long long, std::size_t*,
                   cudaDataType) = nullptr;
  int (*set_stream)(int, cudaStream_t) = nullptr;
  int (*set_work_area)(int, void*) = nullptr;
  int (*execute)(int, const void*, void*, int) = nullptr;
};

[[gnu::cold]] inline Cufft bind_cufft() {
  if (const std::string path = loaded_library("libcufft"); !path.empty()) {
    SharedLibrary library{path};
    if (Cufft api; library && library.bind(api.create, "cufftCreate") &&
                   library.bind(api.destroy, "cufftDestroy") &&
                   library.bind(api.set_auto_allocation, "cufftSetAutoAllocation") &&
                   library.bind(api.make_plan, "cufftXtMakePlanMany") &&
                   library.bind(api.set_stream, "cufftSetStream") &&
                   library.bind(api.set_work_area, "cufftSetWorkArea") &&
                   library.bind(api.execute, "cufftXtExec")) {
      std::move(library).keep();
      return api;
    }
  }
  return {};
}

/// Its functions are null where libtorch has cuFFT linked in.
inline const Cufft& cufft() {
  static const Cufft api = bind_cufft();
  return api;
}

inline void check_cufft(int status, std::string_view action) {
  if (status == 0) return;
  (void)cudaGetLastError();
  constexpr int allocation_failed = 2;
  raise(status == allocation_failed ? Errc::out_of_memory : Errc::cuda_error, "could not ", action,
        ": cuFFT's status is ", status);
}

inline cudaDataType cufft_type(at::ScalarType dtype) {
  const bool complex = c10::isComplexType(dtype);
  const at::ScalarType real = c10::toRealValueType(dtype);
  if (real == at::kHalf) return complex ? CUDA_C_16F : CUDA_R_16F;
  if (real == at::kFloat) return complex ? CUDA_C_32F : CUDA_R_32F;
  if (real == at::kDouble) return complex ? CUDA_C_64F : CUDA_R_64F;
  raise(Errc::capture_failed, "an FFT of ", dtype,
        " cannot be captured; convert it to half, single or double precision");
}

/// Whether cuFFT takes Bluestein's algorithm for `length`: it has a prime factor above 127. Making
/// such a plan fails while any thread captures.
inline bool needs_bluestein(long long length) {
  for (long long factor = 2; factor <= 127; ++factor) {
    while (length > 1 && length % factor == 0) length /= factor;
  }
  return length > 1;
}

/// A capture that had no warm-up needs such a plan.
struct NoPlan : std::exception {};

/// For a graph that uses a plan of libtorch's: refuses to launch once that may have left the cache.
inline Precondition plan_still_cached(c10::DeviceIndex device) {
  return [device, seen = at::_cufft_get_plan_cache_size(device)]() mutable -> std::optional<Error> {
    const std::int64_t size = at::_cufft_get_plan_cache_size(device);
    if (size >= seen && size < at::_cufft_get_plan_cache_max_size(device)) {
      seen = size;
      return std::nullopt;
    }
    seen = std::numeric_limits<std::int64_t>::max();
    return make_error(
        Errc::stale_tensor,
        "libtorch's cuFFT plan cache is full or was cleared, and a GraphCapture cannot "
        "own the plan for a length with a prime factor above 127; make the graph with "
        "reprise::capture");
  };
}

/// A plan on the current device. It has no work area of its own, so graphs can share it.
class FftPlan {
 public:
  explicit FftPlan(FftShape shape) {
    const RelaxedCaptureMode relaxed;
    const auto embed = [](FftLayout& side) {
      return side.embed.empty() ? nullptr : side.embed.data();
    };
    check_cufft(cufft().create(&handle_), "plan an FFT");
    try {
      check_cufft(cufft().set_auto_allocation(handle_, 0), "plan an FFT");
      const cudaDataType from = cufft_type(shape.from);
      const cudaDataType to = cufft_type(shape.to);
      check_cufft(
          cufft().make_plan(handle_, static_cast<int>(shape.lengths.size()), shape.lengths.data(),
                            embed(shape.input), shape.input.stride, shape.input.distance, from,
                            embed(shape.output), shape.output.stride, shape.output.distance, to,
                            shape.batch, &work_bytes_, c10::isComplexType(shape.to) ? to : from),
          "plan an FFT");
    } catch (...) {
      destroy();
      throw;
    }
  }
  FftPlan(FftPlan&&) = delete;
  ~FftPlan() { destroy(); }

  /// Enqueues the transform on the current stream.
  void run(const at::Tensor& in, const at::Tensor& out, bool forward) {
    const at::Tensor work =
        at::empty({static_cast<std::int64_t>(work_bytes_)}, in.options().dtype(at::kByte));
    const std::scoped_lock lock{mutex_};
    check_cufft(cufft().set_stream(handle_, c10::cuda::getCurrentCUDAStream()), "run an FFT");
    check_cufft(cufft().set_work_area(handle_, work.data_ptr()), "run an FFT");
    check_cufft(cufft().execute(handle_, in.const_data_ptr(), out.data_ptr(), forward ? -1 : 1),
                "run an FFT");
  }

 private:
  void destroy() const noexcept {
    CaptureLock::when_idle([handle = handle_] {
      const RelaxedCaptureMode relaxed;
      (void)cufft().destroy(handle);
    });
  }

  int handle_ = 0;
  std::size_t work_bytes_ = 0;
  std::mutex mutex_;  // Stream and work area are set on the plan.
};

/// The current device's plan for `shape`: one that a graph or a warm-up still holds, or a new one.
inline std::shared_ptr<FftPlan> fft_plan(const FftShape& shape) {
  using Key = std::pair<c10::DeviceIndex, FftShape>;
  static auto* const mutex = new std::mutex;  // A capture's backward pass has threads of its own.
  static auto* const plans = new std::map<Key, std::weak_ptr<FftPlan>>;
  const Key key{c10::cuda::current_device(), shape};
  const std::scoped_lock lock{*mutex};
  if (auto plan = (*plans)[key].lock()) return plan;

  std::erase_if(*plans, [](const auto& entry) { return entry.second.expired(); });
  const auto make = [&] {
    check_cuda(cudaSetDevice(key.first), "select the device");
    return std::make_shared<FftPlan>(shape);
  };
  // Planning allocates and may launch, which a thread that captures must not.
  const bool capturing = is_capturing(c10::cuda::getCurrentCUDAStream());
  if (capturing && std::any_of(shape.lengths.begin(), shape.lengths.end(), needs_bluestein)) {
    throw NoPlan{};
  }
  auto plan = capturing ? std::async(std::launch::async, make).get() : make();
  (*plans)[key] = plan;
  return plan;
}

inline void run_cufft(const FftShape& shape, const at::Tensor& in, const at::Tensor& out,
                      bool forward) {
  const std::shared_ptr<FftPlan> plan = fft_plan(shape);
  announce({.name = "cuFFT", .keep_alive = plan}, [&] { plan->run(in, out, forward); });
}

/// The kernel for `fft_key`. A warm-up gets libtorch's result, which the graph is later compared
/// with, and transforms once more so that the capture finds its plans made.
[[gnu::cold]] inline void serve_fft(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                    std::vector<c10::IValue>* stack) {
  const std::size_t base = stack->size() - op.schema().arguments().size();
  const FftCall call{op.schema().name(), c10::ArrayRef<c10::IValue>(*stack).slice(base)};
  keys = keys & c10::DispatchKeySet{c10::DispatchKeySet::FULL_AFTER, fft_key};
  if (!call.input().is_cuda() || !call.needs_plans() || cufft().create == nullptr) {
    return op.redispatchBoxed(keys, stack);
  }

  const c10::cuda::CUDAGuard on_device{call.input().device()};
  // cuFFT needs a current context, which autograd's threads may lack.
  check_cuda(cudaSetDevice(call.input().device().index()), "select the device");
  if (is_capturing(c10::cuda::getCurrentCUDAStream())) {
    try {
      at::Tensor result = call.finish(call.transform(run_cufft));
      stack->resize(base);
      stack->emplace_back(std::move(result));
    } catch (const NoPlan&) {
      op.redispatchBoxed(keys, stack);
      watch(plan_still_cached(c10::cuda::current_device()));
    }
  } else {
    op.redispatchBoxed(keys, stack);
    (void)call.transform(run_cufft);
  }
}

/// Registers `serve_fft`, unless some copy of the headers has. Call it under the `CaptureLock`.
[[gnu::cold]] inline void register_fft() {
  static auto* const handles = new std::vector<c10::RegistrationHandleRAII>;
  auto& dispatcher = c10::Dispatcher::singleton();
  if (dispatcher.findSchemaOrThrow("aten::_fft_c2c", "").hasKernelForDispatchKey(fft_key)) return;
  for (const char* name : {"aten::_fft_r2c", "aten::_fft_c2r", "aten::_fft_c2c"}) {
    for (const char* overload : {"", "out"}) {
      handles->push_back(dispatcher.registerImpl(
          {name, overload}, fft_key, c10::KernelFunction::makeFromBoxedFunction<&serve_fft>(),
          std::nullopt, nullptr, "reprise"));
    }
  }
  keep_mapped(reinterpret_cast<void*>(&serve_fft));
}

}  // namespace reprise::detail
