#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "reprise/core/error.hpp"

namespace libraries {

using Function = std::function<at::Tensor(const at::Tensor&)>;

/// Entry points into one shared library's private copy of reprise. Errors are thrown.
struct Library {
  const void* (*process)();
  /// Acts as a release whose shared state has the next version.
  const void* (*newer_process)();
  /// Of a variable in a header, which every copy has for itself.
  const void* (*private_address)();
  std::vector<reprise::Error> (*check)(Function body, const at::Tensor& example);
  Function (*capture)(Function body, const at::Tensor& example);
  Function (*graphed)(Function body);
};

/// Hidden, so each library calls its own.
Library this_copy();

[[gnu::visibility("default")]] Library first();
[[gnu::visibility("default")]] Library second();

}  // namespace libraries
