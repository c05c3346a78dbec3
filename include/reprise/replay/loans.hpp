#pragma once

#include <ATen/ATen.h>

#include <utility>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/trace/operands.hpp"

namespace reprise::detail {

/// Lends a graph's device memory to the user's code. Whatever that has kept by the end is moved to
/// memory of its own, since the next launch overwrites the graph's.
class Loans {
 public:
  Loans() = default;
  Loans(Loans&&) = delete;
  ~Loans() {
    quietly([&] { end(); });
  }

  at::Tensor lend(const at::Tensor& operand) {
    return alias_on(lent_.emplace_back(unowned_storage(operand)), operand);
  }

  /// The copies are enqueued on the current stream.
  void end() {
    for (const c10::Storage& storage : std::exchange(lent_, {})) {
      if (storage.use_count() == 1) continue;
      const auto bytes = at::device(storage.device()).dtype(at::kByte);
      const at::Tensor copy = at::empty({0}, bytes).set_(storage).clone();
      c10::StorageImpl& kept = *storage.unsafeGetStorageImpl();
      kept.set_allocator(copy.storage().allocator());
      kept.set_data_ptr_noswap(copy.storage().set_data_ptr({}));
      kept.set_resizable(true);
    }
  }

 private:
  std::vector<c10::Storage> lent_;
};

}  // namespace reprise::detail
