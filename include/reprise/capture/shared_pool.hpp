#pragma once

#include <cstddef>
#include <memory>

#include "reprise/cuda/backend.hpp"

namespace reprise::detail {

class Pool;

/// The pool that several graphs share, while any of them lives.
struct SharedPool {
  std::weak_ptr<Pool> pool;
  std::size_t bytes = 0;
  /// Of all calls that might use it, eager ones and those of graphs with their own pool included.
  std::shared_ptr<LaunchOrder> order = std::make_shared<LaunchOrder>();
};

}  // namespace reprise::detail
