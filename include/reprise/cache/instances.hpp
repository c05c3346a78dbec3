#pragma once

#include <memory>
#include <mutex>

#include "reprise/capture/shared_pool.hpp"

namespace reprise::detail {

/// The graphs whose calls take turns. Its lock is held while one of them is enqueued.
struct Instance {
  std::mutex mutex;
  SharedPool pool;
  Uploads uploads;
  /// Keeps a pool open that has been sized ahead of its first graph.
  std::shared_ptr<const void> reservation;
  bool has_tried_to_reserve = false;
};

}  // namespace reprise::detail
