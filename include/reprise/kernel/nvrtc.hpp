#pragma once

// Finds the NVRTC that belongs to this libtorch. The few functions used are declared here, so
// neither nvrtc.h nor the library is needed to build a program.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "reprise/core/environment.hpp"
#include "reprise/core/result.hpp"
#include "reprise/cuda/library.hpp"

namespace reprise::detail {

/// NVRTC's entry points. Each returns an `nvrtcResult`, which is 0 for success.
struct Nvrtc {
  using Program = struct OpaqueProgram*;
  using GetSize = int(Program, std::size_t*);
  using GetBytes = int(Program, char*);

  int (*version)(int*, int*) = nullptr;
  const char* (*error_string)(int) = nullptr;
  int (*architecture_count)(int*) = nullptr;
  int (*architectures)(int*) = nullptr;
  int (*create)(Program*, const char*, const char*, int, const char* const*,
                const char* const*) = nullptr;
  int (*destroy)(Program*) = nullptr;
  int (*add_name)(Program, const char*) = nullptr;
  int (*compile)(Program, int, const char* const*) = nullptr;
  int (*lowered_name)(Program, const char*, const char**) = nullptr;
  GetSize* log_size = nullptr;
  GetBytes* log = nullptr;
  GetSize* cubin_size = nullptr;
  GetBytes* cubin = nullptr;
  GetSize* ptx_size = nullptr;
  GetBytes* ptx = nullptr;

  std::string path;
  int release = 0;  ///< Such as 12080 for CUDA 12.8.

  bool bind(const SharedLibrary& from) noexcept {
    return from.bind(version, "nvrtcVersion") && from.bind(error_string, "nvrtcGetErrorString") &&
           from.bind(architecture_count, "nvrtcGetNumSupportedArchs") &&
           from.bind(architectures, "nvrtcGetSupportedArchs") &&
           from.bind(create, "nvrtcCreateProgram") && from.bind(destroy, "nvrtcDestroyProgram") &&
           from.bind(add_name, "nvrtcAddNameExpression") &&
           from.bind(compile, "nvrtcCompileProgram") &&
           from.bind(lowered_name, "nvrtcGetLoweredName") &&
           from.bind(log_size, "nvrtcGetProgramLogSize") && from.bind(log, "nvrtcGetProgramLog") &&
           from.bind(cubin_size, "nvrtcGetCUBINSize") && from.bind(cubin, "nvrtcGetCUBIN") &&
           from.bind(ptx_size, "nvrtcGetPTXSize") && from.bind(ptx, "nvrtcGetPTX");
  }
};

inline constexpr int cuda_major = CUDART_VERSION / 1000;

/// Where to look, in order.
struct NvrtcSearch {
  /// Searched for versioned and hashed file names.
  std::vector<std::string> directories{};
  /// Then given to the dynamic loader as they are.
  std::vector<std::string> files{};
  /// The CUDA release that NVRTC must come from; 0 accepts any.
  int major = 0;
};

inline NvrtcSearch default_nvrtc_search() {
  if (std::string file{environment("REPRISE_NVRTC")}; !file.empty()) return {{}, {std::move(file)}};

  const std::string major = std::to_string(cuda_major);
  NvrtcSearch search{{}, {"libnvrtc.so." + major}, cuda_major};
  const auto add = [&places = search.directories](const std::string& place) {
    if (std::find(places.begin(), places.end(), place) == places.end()) places.push_back(place);
  };
  if (const std::string torch = loaded_library("libc10_cuda"); !torch.empty()) {
    const std::string directory = directory_of(torch);
    add(directory);                                        // An archive, or conda.
    add(directory + "/../../nvidia/cu" + major + "/lib");  // Wheels from CUDA 13 on.
    add(directory + "/../../nvidia/cuda_nvrtc/lib");       // Earlier wheels.
  }
  for (const char* stem : {"libnvrtc", "libcudart"}) {
    if (const std::string path = loaded_library(stem); !path.empty()) add(directory_of(path));
  }
  for (const char* name : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const std::string root{environment(name)}; !root.empty()) add(root + "/lib64");
  }
  add("/usr/local/cuda/lib64");
  return search;
}

/// Opens `path` for good and gives an empty string, or says why it will not do.
inline std::string try_nvrtc(const std::string& path, int wanted_major, Nvrtc& api) {
  SharedLibrary library{path};
  if (!library) return library.failure();
  if (!api.bind(library)) return "it lacks NVRTC's functions";
  int major = 0;
  int minor = 0;
  (void)api.version(&major, &minor);
  if (wanted_major != 0 && major != wanted_major) {
    return c10::str("it belongs to CUDA ", major, ", not ", wanted_major);
  }
  std::move(library).keep();
  api.release = (1000 * major) + (10 * minor);

  Dl_info origin{};
  const bool known = dladdr(reinterpret_cast<void*>(api.version), &origin) != 0;
  api.path = known ? origin.dli_fname : path;
  // NVRTC opens its builtins by bare name, which finds them outside the loader's path only if they
  // are loaded already.
  for (const std::string& builtins : library_files(directory_of(api.path), "libnvrtc-builtins")) {
    SharedLibrary{builtins}.keep();
  }
  return {};
}

/// Throws `library_not_found`, listing each place tried.
inline Nvrtc find_nvrtc(const NvrtcSearch& search) {
  Nvrtc api;
  std::string tried;
  const auto opens = [&](const std::string& path) {
    const std::string failure = try_nvrtc(path, search.major, api);
    if (!failure.empty()) tried += "\n  " + path + ": " + failure;
    return failure.empty();
  };
  for (const std::string& directory : search.directories) {
    const std::vector<std::string> files = library_files(directory, "libnvrtc");
    if (files.empty()) tried += "\n  " + directory + ": no libnvrtc there";
    if (std::any_of(files.begin(), files.end(), opens)) return api;
  }
  if (std::any_of(search.files.begin(), search.files.end(), opens)) return api;
  raise(Errc::library_not_found,
        "NVRTC, which compiles kernels at run time, was not found; install it for CUDA ",
        cuda_major, " or set REPRISE_NVRTC to its library file. Tried:", tried);
}

/// The process's NVRTC. A search that failed is repeated by the next call.
inline const Nvrtc& nvrtc() {
  static const Nvrtc* const api = new Nvrtc{find_nvrtc(default_nvrtc_search())};
  return *api;
}

}  // namespace reprise::detail
