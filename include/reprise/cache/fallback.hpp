#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <cctype>
#include <functional>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/counts.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// Tells the user why a body runs eagerly, once for each reason.
class FallbackNotices {
 public:
  /// Whether this is the first time for this reason.
  [[gnu::cold]] bool is_new(const Obstacle& obstacle) {
    // Messages differ in shapes and values where the reason is the same.
    std::string reason = obstacle.error().message();
    std::erase_if(reason, [](char c) { return std::isalpha(static_cast<unsigned char>(c)) == 0; });
    if (told_.size() == 64 || std::find(told_.begin(), told_.end(), reason) != told_.end())
      return false;
    told_.push_back(std::move(reason));
    return true;
  }

  /// Slow, so the caller holds no lock. Without a `callback` the notice is libtorch's warning.
  [[gnu::cold]] void tell(const Obstacle& obstacle, Why why,
                          const std::function<void(const Error&)>& callback) {
    const Error error = obstacle.located();
    const std::scoped_lock one_at_a_time{telling_};
    if (callback) {
      call_option("GraphedOptions::on_fallback", [&] { callback(error); });
    } else if (why == Why::cost) {
      TORCH_WARN("reprise runs calls eagerly: ", error.message());
    } else {
      TORCH_WARN("reprise runs a body eagerly, because it cannot be captured: ", error);
    }
  }

 private:
  std::vector<std::string> told_;
  std::mutex telling_;
};

}  // namespace reprise::detail
