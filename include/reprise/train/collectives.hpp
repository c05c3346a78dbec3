#pragma once

// What a training step needs of a process group, without c10d's headers.

#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "reprise/core/result.hpp"

namespace reprise::detail {

class Collectives {
 public:
  /// Orders the current stream after a collective. Gloo's also makes the host wait.
  using Finish = std::function<void()>;

  Collectives() = default;
  Collectives(Collectives&&) = delete;
  virtual ~Collectives() = default;

  /// Whether the collectives are stream work that a graph can hold.
  [[nodiscard]] virtual bool capturable() const = 0;
  /// Throws once the group has failed or been aborted.
  virtual void require_usable() const = 0;
  /// Starts replacing a contiguous tensor by its mean over the ranks.
  [[nodiscard]] virtual Finish average(const at::Tensor& tensor) = 0;
  /// Overwrites a contiguous tensor with rank 0's.
  virtual void broadcast(const at::Tensor& tensor) = 0;

  /// Whether `flag` is set on any rank. The host waits.
  bool on_any_rank(bool flag, c10::Device device) {
    const at::Tensor votes = at::full({1}, flag ? 1 : 0, at::device(device).dtype(at::kFloat));
    average(votes)();
    return votes.item<float>() > 0;
  }

  /// Gives every rank rank 0's values. Throws on all ranks if their lists differ in shape.
  void copy_from_first_rank(const std::vector<at::Tensor>& tensors, c10::Device device) {
    std::uint64_t digest = 0;
    const auto mix = [&](std::int64_t part) {
      digest = (digest + static_cast<std::uint64_t>(part) + 1) * 0x100000001b3U;
    };
    for (const at::Tensor& tensor : tensors) {
      mix(static_cast<std::int64_t>(tensor.scalar_type()));
      mix(tensor.requires_grad() ? -2 : -3);
      for (const std::int64_t size : tensor.sizes()) mix(size);
    }
    const auto own = static_cast<std::int64_t>(digest >> 1U);
    const at::Tensor first = at::full({1}, own, at::device(device).dtype(at::kLong));
    broadcast(first);
    if (on_any_rank(first.item<std::int64_t>() != own, device)) {
      raise(Errc::invalid_argument,
            "the ranks differ in the number, shapes, dtypes or frozen flags of their parameters "
            "and buffers; build the same model and optimizer on each");
    }
    for (const at::Tensor& tensor : tensors) {
      if (tensor.numel() == 0) continue;
      const at::Tensor data = tensor.detach();
      const at::Tensor dense = data.to(device).contiguous();
      broadcast(dense);
      if (!dense.is_same(data)) data.copy_(dense);
    }
  }
};

}  // namespace reprise::detail
