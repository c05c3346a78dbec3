// Compiled once and linked into two shared libraries, whose one exported function is in entry.cpp.

#include "library.hpp"

#include <memory>
#include <utility>

#include "reprise/reprise.hpp"

namespace libraries {
namespace {

template <class Runner>
Function as_function(Runner runner) {
  return [shared = std::make_shared<Runner>(std::move(runner))](const at::Tensor& x) {
    return reprise::or_throw((*shared)(x));
  };
}

}  // namespace

Library this_copy() {
  return {
      .process = []() -> const void* { return &reprise::detail::process(); },
      .newer_process = []() -> const void* {
        return reprise::detail::find_or_create_process(reprise::detail::process_version + 1);
      },
      .private_address = []() -> const void* { return reprise::detail::intern("name").data(); },
      .check = [](Function body,
                  const at::Tensor& x) { return reprise::check(std::move(body), x); },
      .capture =
          [](Function body, const at::Tensor& x) {
            return as_function(reprise::or_throw(reprise::capture(std::move(body), x)));
          },
      .graphed =
          [](Function body) { return as_function(reprise::graphed<at::Tensor>(std::move(body))); },
  };
}

}  // namespace libraries
