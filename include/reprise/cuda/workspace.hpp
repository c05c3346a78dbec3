#pragma once

// libtorch keeps one cuBLAS workspace per handle and stream. A graph bakes in its address, so
// graphs that got theirs from that cache would share it, and give wrong products when run at once.

#include <ATen/cuda/CUDAContextLight.h>
#include <torch/version.h>

#include <cstddef>
#include <mutex>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "reprise/cuda/status.hpp"

namespace reprise::detail {

/// Calls `use` with the map of `cache`, under its lock in the releases that have one.
template <class Cache, class F>
decltype(auto) with_workspace_map(Cache& cache, F&& use) {
  if constexpr (requires { cache.mutex; }) {
    const std::scoped_lock lock{cache.mutex};
    return std::forward<F>(use)(cache.map);
  } else {
    return std::forward<F>(use)(cache);
  }
}

template <class Cache>
struct WorkspaceMap : std::type_identity<Cache> {};
template <class Cache>
  requires requires(Cache cache) { cache.mutex; }
struct WorkspaceMap<Cache> : std::type_identity<decltype(Cache::map)> {};

/// This thread's cuBLAS handle, once it has been seen. Asking libtorch allocates a workspace, so
/// that is left to warm-up runs.
inline void*& known_blas_handle() {
  static thread_local void* known = nullptr;
  return known;
}

/// One entry of libtorch's caches, taken out. Destroying it frees the memory.
class Workspace {
 public:
  /// cuBLAS and cuBLASLt have a cache each.
  static constexpr std::size_t kinds = 2;

  /// What one of each kind takes.
  static std::size_t full_bytes() {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 12
    // This release does not export cuBLAS's size, so its largest default stands in.
    return (std::size_t{32} << 20U) + at::cuda::getCUDABlasLtWorkspaceSize();
#else
    return at::cuda::getChosenWorkspaceSize() + at::cuda::getCUDABlasLtWorkspaceSize();
#endif
  }

  /// Whether libtorch uses its caches. From 2.15 on it does so only with
  /// TORCH_CUBLAS_WORKSPACE_CACHE=1; otherwise each product allocates a workspace and frees it.
  static bool cached() {
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 15
    return at::cuda::isCUDABlasWorkspaceCachingEnabled();
#else
    return true;
#endif
  }

  /// Whether an allocation of `bytes` has the size of one that a product makes for itself.
  static bool is_temporary([[maybe_unused]] std::size_t bytes) {
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 15
    return !cached() && (bytes == at::cuda::getChosenWorkspaceSize() ||
                         bytes == at::cuda::getCUDABlasLtWorkspaceSize());
#else
    return false;
#endif
  }

  /// Takes out every workspace of `stream`.
  static std::vector<Workspace> take(cudaStream_t stream) {
    std::vector<Workspace> taken;
    for (std::size_t kind = 0; kind < kinds; ++kind) {
      with_workspace_map(cache(kind), [&](auto& map) {
        for (auto next = map.begin(); next != map.end();) {
          const auto entry = next++;
          if (std::get<1>(entry->first) == stream) taken.push_back({kind, map.extract(entry)});
        }
      });
    }
    return taken;
  }

  /// Puts it in the cache, where `for_handle` will find it on the stream it was taken from.
  void give(void* for_handle) && {
    std::get<0>(node_.key()) = for_handle;
    with_workspace_map(cache(kind_), [&](auto& map) { map.insert(std::move(node_)); });
  }

  [[nodiscard]] std::size_t kind() const { return kind_; }
  [[nodiscard]] void* handle() const { return std::get<0>(node_.key()); }
  [[nodiscard]] void* address() const { return address_in(node_.mapped()); }

 private:
  using Cache = std::remove_reference_t<decltype(at::cuda::cublas_handle_stream_to_workspace())>;
  using Node = typename WorkspaceMap<Cache>::type::node_type;

  Workspace(std::size_t kind, Node node) : kind_(kind), node_(std::move(node)) {}

  static Cache& cache(std::size_t kind) {
    return kind == 0 ? at::cuda::cublas_handle_stream_to_workspace()
                     : at::cuda::cublaslt_handle_stream_to_workspace();
  }
  static void* address_in(const at::DataPtr& memory) { return memory.get(); }
  static void* address_in(const std::pair<at::DataPtr, std::size_t>& sized) {
    return sized.first.get();
  }

  std::size_t kind_;
  Node node_;
};

}  // namespace reprise::detail
