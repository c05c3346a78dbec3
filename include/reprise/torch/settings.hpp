#pragma once

// The settings of libtorch that change what an operator gives, or which operators a body calls. A
// graph repeats the kernels that one state of them chose, so each state needs a graph of its own.

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>

#include <array>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string_view>

#include "reprise/core/result.hpp"
#include "reprise/torch/extent.hpp"
#include "reprise/torch/operators.hpp"

namespace reprise::detail {

/// Whether cuBLAS may use TF32 for a product that this thread asks for now. These are the two
/// questions that libtorch's own kernels ask. `allowTF32CuBLAS` ignores the guard, and throws once
/// the precision has been set through `setFloat32Precision`.
inline bool products_may_use_tf32() {
  return !at::NoTF32Guard::should_disable_tf32() &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

inline bool convolutions_may_use_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV) ==
         at::Float32Precision::TF32;
}

/// libtorch sets its order of attention kernels for the card when it first chooses one. This has it
/// do so now, or the first attention of any model would look like a change of the settings.
[[gnu::cold]] inline void settle_attention_order(c10::Device device) {
  static const bool settled = [&] {
    quietly([&] {
      const at::Tensor nothing = at::empty({0, 1, 1, 8}, at::device(device).dtype(at::kHalf));
      (void)at::_fused_sdp_choice(nothing, nothing, nothing);
    });
    return true;
  }();
  (void)settled;
}

/// Which of the settings that all threads share can decide what an operator gives.
enum class SettingsUse : std::uint8_t {
  none,
  /// All but those for convolutions, recurrent networks and attention, which are slow to read.
  common,
  all,
};

/// Whether the operator called `name` may read settings that are not `common`.
inline bool reads_rare_settings(std::string_view name) {
  return has_any_of(name, {"conv", "rnn", "lstm", "gru", "attention", "transformer"});
}

/// The settings of the process and of this thread, at the time when the object is made.
class Settings {
 public:
  [[nodiscard]] std::uint64_t digest() const {
    return std::accumulate(values_.begin(), values_.end(), std::uint64_t{1}, mix);
  }

  bool operator==(const Settings&) const = default;

  /// A digest of those settings that all threads share.
  static std::uint64_t of_process(SettingsUse use) {
    if (use == SettingsUse::none) return 0;
    const std::array<std::uint64_t, count> values = read_shared(use == SettingsUse::all);
    return std::accumulate(values.begin(), values.end(), std::uint64_t{1}, mix);
  }

  /// The name of a setting in which the two differ, other than grad mode and inference mode.
  [[nodiscard]] std::optional<std::string_view> numeric_difference(const Settings& other) const {
    for (std::size_t i = 1; i < count; ++i) {
      if (values_.at(i) != other.values_.at(i)) return names.at(i);
    }
    return std::nullopt;
  }

 private:
  static constexpr std::size_t count = 9;
  static constexpr std::array<std::string_view, count> names{"grad mode",
                                                             "autocast",
                                                             "the default dtype",
                                                             "TF32",
                                                             "a flag of cuBLAS",
                                                             "a flag of cuDNN",
                                                             "the choice of attention kernels",
                                                             "the library for linear algebra",
                                                             "the use of deterministic algorithms"};

  /// Up to eight flags or small enumerators as one number.
  template <class... Parts>
  static std::uint64_t packed(Parts... parts) {
    static_assert(sizeof...(parts) <= 8);
    std::uint64_t word = 0;
    ((word = (word << 8U) | static_cast<std::uint8_t>(parts)), ...);
    return word;
  }

  static int autocast_on(at::DeviceType device) {
    if (!at::autocast::is_autocast_enabled(device)) return 0;
    return 1 + static_cast<int>(at::autocast::get_autocast_dtype(device));
  }

  static std::uint64_t attention_kernels(at::Context& torch) {
    std::uint64_t word = packed(torch.userEnabledFlashSDP(), torch.userEnabledMemEfficientSDP(),
                                torch.userEnabledCuDNNSDP(), torch.userEnabledMathSDP(),
                                torch.allowFP16BF16ReductionMathSDP());
    for (const at::SDPBackend backend : torch.sDPPriorityOrder())
      word = (word << 3U) | static_cast<std::uint8_t>(backend);
    return word;
  }

  /// One number for each of the `names`.
  static std::array<std::uint64_t, count> read() {
    std::array<std::uint64_t, count> values = read_shared(/*all=*/true);
    values[0] = packed(c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled());
    values[1] = packed(autocast_on(at::kCUDA), autocast_on(at::kCPU));
    if (at::NoTF32Guard::should_disable_tf32()) values[3] &= ~packed(true, false, false);
    return values;
  }

  /// The same without what each thread sets for itself. Without `all`, only the common ones count.
  static std::array<std::uint64_t, count> read_shared(bool all) {
    at::Context& torch = at::globalContext();
    const auto tf32 = [&](at::Float32Op op) {
      return torch.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
    };
    return {0,
            0,
            packed(c10::get_default_dtype_as_scalartype()),
            packed(tf32(at::Float32Op::MATMUL), all && tf32(at::Float32Op::CONV),
                   all && tf32(at::Float32Op::RNN)),
            packed(torch.blasPreferredBackend(), torch.allowFP16ReductionCuBLAS(),
                   torch.allowBF16ReductionCuBLAS(), torch.allowFP16AccumulationCuBLAS(),
                   torch._SMCarveout_EXPERIMENTAL().value_or(0)),
            packed(torch.userEnabledCuDNN(), torch.deterministicCuDNN(), torch.benchmarkCuDNN()),
            all ? attention_kernels(torch) : 0,
            packed(torch.linalgPreferredBackend()),
            packed(torch.deterministicAlgorithms(), torch.deterministicAlgorithmsWarnOnly(),
                   torch.deterministicFillUninitializedMemory())};
  }

  std::array<std::uint64_t, count> values_ = read();
};

inline std::uint64_t process_settings(SettingsUse use = SettingsUse::all) {
  return Settings::of_process(use);
}

}  // namespace reprise::detail
