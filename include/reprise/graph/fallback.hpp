#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <cctype>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/graph/graphed_options.hpp"

namespace reprise::detail {

/// Tells the user why a body runs eagerly, once for each reason.
class FallbackNotices {
 public:
  /// Without a `callback` the notice is libtorch's warning.
  [[gnu::cold]] void tell(const Error& error, const std::function<void(const Error&)>& callback) {
    // Messages differ in shapes and values where the reason is the same.
    std::string reason = error.message();
    std::erase_if(reason, [](char c) { return std::isalpha(static_cast<unsigned char>(c)) == 0; });
    if (told_.size() == 64 || std::find(told_.begin(), told_.end(), reason) != told_.end()) return;
    told_.push_back(std::move(reason));
    if (callback) {
      call_option("GraphedOptions::on_fallback", [&] { callback(error); });
    } else {
      TORCH_WARN("reprise runs a body eagerly, as it cannot be captured: ", error);
    }
  }

 private:
  std::vector<std::string> told_;
};

}  // namespace reprise::detail
