#pragma once

// A graph's blocks are used again and again, so a result that is to last from call to call needs
// other memory from the start.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <thread>

#include "reprise/cuda/stream_capture.hpp"
#include "reprise/optimize/frozen.hpp"
#include "reprise/trace/buffer_index.hpp"

namespace reprise::detail {

/// Gives the operators of a captured run whose tensors are all constant their memory from a
/// `Frozen`, up to as much as the weights take. `hoist` decides later which of them run ahead.
class Freezer {
 public:
  Freezer(const Record& eager, StreamCapture& capture)
      : frozen_(std::make_shared<Frozen>(eager, capture.stream().device())), capture_(&capture) {}

  [[nodiscard]] const std::shared_ptr<Frozen>& frozen() const { return frozen_; }
  [[nodiscard]] bool is_diverting() const { return capture_->aside == std::this_thread::get_id(); }

  void begin_call(const Call* call) {
    if (!is_diverting()) {
      if (depth_ > 0 || call == nullptr || bytes_ >= frozen_->weight_bytes || !is_constant(*call))
        return;
      frozen_->pool.open(capture_->stream().device_index());
      capture_->aside = std::this_thread::get_id();
    }
    ++depth_;
  }

  void end_call(const c10::ArrayRef<c10::IValue>* results) {
    if (!is_diverting() || --depth_ > 0) return;
    capture_->aside = std::thread::id{};
    frozen_->pool.close();
    for (const c10::IValue& result : results != nullptr ? *results : c10::ArrayRef<c10::IValue>{}) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        if (!tensor.is_cuda() || !is_plain(tensor) || frozen_->constants.contains(range_of(tensor)))
          return;
        const c10::Storage& storage = tensor.storage();
        if (frozen_->results.emplace(storage.unsafeGetStorageImpl(), storage).second)
          bytes_ += storage.nbytes();
      });
    }
  }

 private:
  [[nodiscard]] bool is_constant(const Call& call) const {
    bool any = false;
    bool all = true;
    call.for_each_tensor([&](const Strided& tensor) {
      any = true;
      all = all && !tensor.range().empty() &&
            (frozen_->constants.contains(tensor.range()) ||
             frozen_->results.contains(static_cast<const c10::StorageImpl*>(tensor.storage)));
    });
    return any && all;
  }

  std::shared_ptr<Frozen> frozen_;
  StreamCapture* capture_;
  std::size_t depth_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace reprise::detail
