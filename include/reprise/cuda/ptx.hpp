#pragma once

#include <string>

#include "reprise/core/once.hpp"
#include "reprise/cuda/driver_api.hpp"

namespace reprise::detail {

/// The kernel `name` of the PTX `source`, loaded on the current device. The driver compiles PTX, so
/// this needs no NVRTC.
inline CUfunction ptx_function(const char* source, const std::string& name) {
  const RelaxedCaptureMode relaxed;
  const CUkernel& kernel = once_per_process<CUkernel>(name, [&] {
    CUlibrary library = nullptr;
    driver().load_library("load a kernel", &library, source, nullptr, nullptr, 0U, nullptr, nullptr,
                          0U);
    CUkernel found = nullptr;
    driver().get_kernel("load a kernel", &found, library, name.c_str());
    return found;
  });
  CUfunction loaded = nullptr;
  driver().get_function("load a kernel", &loaded, kernel);
  return loaded;
}

}  // namespace reprise::detail
