#pragma once

// `into` for a call that has made tensors of its own for its results, which are then copied.

#include <algorithm>
#include <cstddef>
#include <string>

#include "reprise/core/body.hpp"
#include "reprise/core/event.hpp"
#include "reprise/replay/aliasing.hpp"

namespace reprise::detail {

/// A body on the GPU may have asked for a download without blocking.
inline void wait_for_downloads(const Bundled& results, c10::Device device) {
  if (device.is_cuda() && std::ranges::any_of(results.tensors, &at::Tensor::is_cpu))
    current_stream_of(device).synchronize();
}

/// The tensors that a caller wants the results in. An `InPlace` among them gets nothing.
class Destinations {
 public:
  /// Throws if they could not take any results, so make this before the call.
  Destinations(const Flat& out, PathsOf paths_of) : out_(&out), paths_of_(paths_of) {
    for (std::size_t i = 0; i < out.leaves.size(); ++i) {
      if (out.leaves[i].kind != LeafKind::tensor) continue;
      const at::Tensor& to = *out.leaves[i].tensor;
      if (!to.defined() || !is_plain(to))
        raise(Errc::invalid_argument, name(i),
              " has a destination that is undefined, sparse or nested; pass an ordinary tensor to "
              "into()");
      require_writable(to, [&] { return name(i); });
      tensors_.push_back({&to, i});
    }
    if (const auto pair = find_shared(tensors_, tensors_, true))
      refuse_overlap(name(pair->first), name(pair->second), separate_destination);
  }

  /// Writes to all of them, or else to none. The call has run on `device`.
  void fill(const Bundled& results, c10::Device device) const {
    wait_for_downloads(results, device);
    if (results.extents != out_->extents) {
      const auto [path, given, wanted] =
          first_difference(paths_of_(results.extents), out_->extents, results.extents);
      refuse(c10::str(field_name("output", path), " has ", wanted), given);
    }
    NumberedTensors sources;
    for (const auto& [tensor, i] : tensors_) {
      const at::Tensor& result = results.tensors[i];
      if (result.sizes() != tensor->sizes())
        refuse(c10::str(name(i), " has shape ", result.sizes()), c10::str(tensor->sizes()));
      if (result.scalar_type() != tensor->scalar_type())
        refuse(c10::str(name(i), " has dtype ", result.scalar_type()),
               c10::str(tensor->scalar_type()));
      sources.push_back({&result, i});
    }
    // An eager call may return an input, which may be a destination too.
    Tensors from = results.tensors;
    for_each_shared(sources, tensors_, [&](std::size_t i, std::size_t) {
      if (from[i].is_same(results.tensors[i])) from[i] = from[i].clone();
      return true;
    });
    for (const auto& [tensor, i] : tensors_) tensor->copy_(from[i]);
  }

 private:
  [[nodiscard, gnu::cold]] std::string name(std::size_t i) const {
    return field_name("output", paths_of_(out_->extents).leaves[i]);
  }

  [[noreturn, gnu::cold]] static void refuse(const std::string& result, const std::string& given) {
    raise(Errc::input_mismatch, result, ", but its destination has ", given,
          ". The call has had its effects, and no destination was written; pass destinations that "
          "fit, or take new tensors from a plain call");
  }

  const Flat* out_;
  PathsOf paths_of_;
  NumberedTensors tensors_;
};

}  // namespace reprise::detail
