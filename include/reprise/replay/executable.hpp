#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "reprise/cuda/backend.hpp"
#include "reprise/replay/report.hpp"
#include "reprise/replay/signature.hpp"
#include "reprise/trace/interceptor.hpp"

namespace reprise::detail {

/// The sizes that each output of a padded call is cut to.
using Cuts = c10::SmallVector<at::DimVector, 4>;

/// Whether work on `device` is going into a graph, or a body is being recorded, on this thread.
inline bool inside_capture(c10::Device device) { return is_capturing(device) || recording(); }

/// The tensors through which a graph takes and gives, and what its body does with them.
struct GraphBuffers {
  Signature input;
  Signature output;
  Tensors input_buffers{};
  Tensors output_buffers{};
  /// For each input, whether it is a copied one that the body writes.
  std::vector<bool> written{};
  /// The copied inputs whose strides may decide what is written.
  std::vector<std::size_t> follows_strides{};
  /// One of those goes through an operator that gives a view or a copy.
  bool reshapes = false;
  /// For other layouts of those, whether the graph serves them.
  std::map<std::vector<std::int64_t>, bool> layouts{};
};

/// A finished graph, as code without CUDA's headers sees it. Its owner serializes the calls.
class Executable : public GraphBuffers {
 public:
  explicit Executable(GraphBuffers buffers) : GraphBuffers(std::move(buffers)) {}
  Executable(Executable&&) = delete;
  virtual ~Executable() = default;

  /// `in` fits the input signature, up to padding.
  virtual void call(const Flat& in, Bundled& out, const Cuts* cuts) = 0;
  /// Both fit their signatures.
  virtual void call_into(const Flat& in, const Flat& out) = 0;
  virtual void replay() = 0;
  /// Whether a call would give `stale_tensor` or `host_tensor`.
  [[nodiscard]] virtual bool is_stale() const = 0;
  /// Throws what `call` would, and launches nothing.
  virtual void admit(const Flat& in) = 0;
  /// Makes backward through the results of a call throw.
  virtual void guard_gradients(const Flat& in, const Tensors& out) const = 0;
  [[nodiscard]] virtual std::string dot() const = 0;

  std::optional<at::ScalarType> autocast = autocast_mode();
  Report report;
  bool shares_pool = false;
  /// Shared by all graphs whose calls may use the same memory.
  std::shared_ptr<LaunchOrder> order = std::make_shared<LaunchOrder>();
  /// It writes, or may write, memory that outlasts a call.
  bool stateful = false;
};

}  // namespace reprise::detail
