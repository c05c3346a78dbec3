#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "reprise/graph/report.hpp"
#include "reprise/graph/signature.hpp"

namespace reprise::detail {

/// The sizes that each output of a padded call is cut to.
using Cuts = c10::SmallVector<at::DimVector, 4>;

/// A finished graph, as code without CUDA's headers sees it. Its owner serializes the calls.
class Executable {
 public:
  Executable(Signature in, Signature out) : input(std::move(in)), output(std::move(out)) {}
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  virtual ~Executable() = default;

  /// `in` fits the input signature, up to padding.
  virtual void call(const Flat& in, Tensors& out, const Cuts* cuts) = 0;
  /// Both fit their signatures.
  virtual void call_into(const Flat& in, const Flat& out) = 0;
  virtual void replay() = 0;
  /// Whether a call would give `stale_tensor` or `host_tensor`.
  [[nodiscard]] virtual bool is_stale() const = 0;
  /// The host waits for the calls made so far.
  virtual void drain() = 0;
  [[nodiscard]] virtual std::string dot() const = 0;

  Signature input;
  Signature output;
  std::optional<at::ScalarType> autocast = autocast_mode();
  Report report;
  bool shares_pool = false;
  /// The graph's own buffers.
  Tensors input_buffers;
  Tensors output_buffers;
};

}  // namespace reprise::detail
