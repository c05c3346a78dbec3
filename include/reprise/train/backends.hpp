#pragma once

// From torchrun's variables to one of libtorch's two backends.

#include <ATen/Context.h>
#include <dlfcn.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/core/environment.hpp"
#include "reprise/train/nccl.hpp"

namespace reprise {

enum class Transport : std::uint8_t {
  automatic,  ///< NCCL where it is compiled in and each local rank has a GPU of its own.
  gloo,
  nccl,
};

struct JoinOptions {
  Transport transport = Transport::automatic;
  /// For joining, and for each collective outside a graph.
  std::chrono::milliseconds timeout = std::chrono::minutes{10};
  /// By default GPU number LOCAL_RANK, wrapping around, or the CPU where there is no GPU.
  std::optional<c10::Device> device{};
};

namespace detail {

/// Later releases have several NCCL backends, such as `nccl2` and `nccl-lazy`.
inline bool is_nccl(const c10d::Backend& backend) {
  return backend.getBackendName().starts_with("nccl");
}

inline int number_variable(const char* name, int least, int most,
                           std::optional<int> otherwise = std::nullopt) {
  const std::string_view text = environment(name);
  if (text.empty() && otherwise) return *otherwise;
  int value = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (status != std::errc{} || end != text.data() + text.size() || value < least || value > most) {
    raise(Errc::invalid_argument, name, " is \"", text, "\" but must be a number from ", least,
          " to ", most, "; start the program with torchrun --no-python, or set it");
  }
  return value;
}

inline StorePointer meet(int rank, int size, std::chrono::milliseconds timeout) {
  if (size == 1) return c10::make_intrusive<c10d::HashStore>();
  const std::string host{environment("MASTER_ADDR")};
  if (host.empty()) {
    raise(Errc::invalid_argument,
          "MASTER_ADDR is not set; start the program with torchrun --no-python, or set it");
  }
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(number_variable("MASTER_PORT", 1, 65535));
  options.isServer = rank == 0 && environment("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.numWorkers = size;
  options.timeout = timeout;
  options.multiTenant = true;
  // torchrun's store outlives a restart, and one process may join more than once.
  static std::atomic<int> joins = 0;
  return c10::make_intrusive<c10d::PrefixStore>(
      c10::str("reprise/", environment("TORCHELASTIC_RESTART_COUNT"), '/', joins++),
      c10::make_intrusive<c10d::TCPStore>(host, options));
}

/// libtorch exports `ProcessGroupGloo` but ships without Gloo's headers, so the class cannot be
/// declared. Its constructor is called by name instead, on storage far larger than it needs, and
/// from then on it is a plain `c10d::Backend`.
inline std::shared_ptr<c10d::Backend> make_gloo(const StorePointer& store, int rank, int size,
                                                std::chrono::milliseconds timeout) {
  using Options = c10::intrusive_ptr<c10d::Backend::Options>;
  const auto default_options = reinterpret_cast<Options (*)(std::chrono::milliseconds)>(
      dlsym(RTLD_DEFAULT,
            "_ZN4c10d16ProcessGroupGloo7Options14create_defaultENSt6chrono8durationIlSt5ratioILl1EL"
            "l1000EEEE"));
  const auto construct = reinterpret_cast<void (*)(void*, const StorePointer&, int, int, Options)>(
      dlsym(RTLD_DEFAULT,
            "_ZN4c10d16ProcessGroupGlooC1ERKN3c1013intrusive_ptrINS_5StoreENS1_6detail34intrusive_t"
            "arget_default_null_typeIS3_EEEEiiNS2_INS0_7OptionsENS5_ISA_EEEE"));
  if (default_options == nullptr || construct == nullptr) {
    raise(Errc::library_not_found,
          "this libtorch has no Gloo backend that can be made here; use NCCL, or give ProcessGroup "
          "a backend of your own");
  }
  const auto storage = std::make_shared<std::vector<std::max_align_t>>(4096);
  construct(storage->data(), store, rank, size, default_options(timeout));
  return {reinterpret_cast<c10d::Backend*>(storage->data()),
          [storage](c10d::Backend* backend) { backend->~Backend(); }};
}

inline std::pair<std::shared_ptr<c10d::Backend>, c10::Device> join_from_environment(
    const JoinOptions& options) {
  constexpr int most = std::numeric_limits<int>::max();
  const bool alone = environment("RANK").empty() && environment("WORLD_SIZE").empty();
  const int size = alone ? 1 : number_variable("WORLD_SIZE", 1, most);
  const int rank = alone ? 0 : number_variable("RANK", 0, size - 1);
  const int local_rank = number_variable("LOCAL_RANK", 0, most, rank);
  const int local_size = number_variable("LOCAL_WORLD_SIZE", 1, most, 1);
  if (options.timeout.count() <= 0) {
    raise(Errc::invalid_argument, "the timeout is ", options.timeout.count(),
          " ms but must be positive; correct JoinOptions::timeout");
  }

  c10::Device device = options.device.value_or(at::kCPU);
  if (device.is_cuda() || options.transport == Transport::nccl) require_cuda("this process group");
  const bool has_gpu = REPRISE_HAS_CUDA && at::hasCUDA();
  const int gpus = has_gpu ? c10::impl::VirtualGuardImpl{at::kCUDA}.deviceCount() : 0;
  if (has_gpu && (!options.device || (device.is_cuda() && !device.has_index()))) {
    device = {at::kCUDA, static_cast<c10::DeviceIndex>(local_rank % std::max(gpus, 1))};
  }
  if (device.is_cuda()) c10::impl::VirtualGuardImpl{at::kCUDA}.setDevice(device);
  if (options.transport == Transport::nccl && !device.is_cuda()) {
    raise(Errc::invalid_argument, "NCCL cannot reduce on ", device, "; use Gloo, or a GPU");
  }
  const bool nccl = options.transport == Transport::automatic
                        ? has_nccl && device.is_cuda() && local_size <= gpus
                        : options.transport == Transport::nccl;
  const StorePointer store = meet(rank, size, options.timeout);
  return {(nccl ? make_nccl : make_gloo)(store, rank, size, options.timeout), device};
}

}  // namespace detail
}  // namespace reprise
