#pragma once

// All that a verdict or a timing depends on, besides the work that was tried.

#include <ATen/cuda/CUDAContextLight.h>
#include <torch/version.h>

#include <string>

#include "reprise/codegen/card.hpp"
#include "reprise/core/once.hpp"
#include "reprise/kernel/fused_kernels.hpp"
#include "reprise/store/encoding.hpp"
#include "reprise/torch/settings.hpp"

namespace reprise::detail {

/// The model of the card, the driver, and the builds of the libraries. It names no path and no
/// single card, so another machine with the same parts gives the same bytes.
[[gnu::cold]] inline std::string describe_machine(c10::DeviceIndex device) {
  const cudaDeviceProp& card = *at::cuda::getDeviceProperties(device);
  std::string bytes = encoded(std::string{static_cast<const char*>(card.name)},
                              card.multiProcessorCount, driver_version(), TORCH_VERSION);
  for (const char* stem : {"libtorch_cuda", "libcublas", "libcublasLt", "libcudnn"})
    encode(bytes, build_of(loaded_library(stem)));
  quietly([&] { encode(bytes, at::detail::getCUDAHooks().versionRuntimeCuDNN()); });
  // This covers the compiler, and the text that all generated kernels share.
  quietly([&] { encode(bytes, fused_kernel_key("// any\n", architecture_of(device)).name); });
  return bytes;
}

/// Make it on the thread that captures. Any thread may then read it.
struct Platform {
  explicit Platform(c10::Device on)
      : device(on),
        card(card_of(on.index())),
        identity(checksum_of(
            once_per_process<std::string>(c10::str("machine of ", on),
                                          [&] { return describe_machine(on.index()); }) +
            encoded(process_settings()))) {}

  /// The key of what has been found out here. `parts` describe the work that was tried.
  template <class Value, class... Parts>
  [[nodiscard]] StoreKey<Value> key(std::string_view kind, const Parts&... parts) const {
    return StoreKey<Value>{kind, identity, parts...};
  }

  c10::Device device;
  Card card;
  std::string identity;
};

}  // namespace reprise::detail
