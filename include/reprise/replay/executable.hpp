#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "reprise/cuda/backend.hpp"
#include "reprise/optimize/optimization.hpp"
#include "reprise/replay/report.hpp"
#include "reprise/script/input_effects.hpp"
#include "reprise/script/signature.hpp"
#include "reprise/torch/generators.hpp"
#include "reprise/torch/settings.hpp"
#include "reprise/trial/strides.hpp"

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
  std::vector<LayoutUse> layout_uses{};
  std::vector<InputEffect> input_effects{};

  /// The first input that the body would treat otherwise than its copy, because of its layout.
  /// `cautious` is as for `stands_in_for`.
  [[nodiscard]] std::optional<std::size_t> unserved_layout(const Flat& in, bool cautious) const {
    for (const LayoutUse& use : layout_uses) {
      if (!stands_in_for(input_buffers[use.input], *in.leaves[use.input].tensor, use, cautious))
        return use.input;
    }
    return std::nullopt;
  }

  /// Whether the copies of `in` do as well as the tensors themselves. If not, the call is eager.
  [[nodiscard]] bool serves(const Flat& in) const {
    const auto holds = [&](const InputEffect& effect) {
      return effect.holds_for(input.slots[effect.input], *in.leaves[effect.input].tensor);
    };
    // A write to a tensor that requires grad changes its history, which the copy could not show.
    const auto hides_history = [&](const LayoutUse& use) {
      return use.written && !input.slots[use.input].requires_grad &&
             in.leaves[use.input].tensor->requires_grad() && at::GradMode::is_enabled();
    };
    return !unserved_layout(in, /*cautious=*/true) && std::ranges::all_of(input_effects, holds) &&
           std::ranges::none_of(layout_uses, hides_history);
  }
};

/// A call that has come to its graph's `Pause`, and whose backward pass may follow at any time.
struct Suspended : std::enable_shared_from_this<Suspended> {
  /// What the forward pass has left in the graph's memory, once another call needs that.
  at::Tensor memory;
  std::vector<Philox> starts;
};

/// A finished graph, as code without CUDA's headers sees it. Its owner serializes the calls.
class Executable : public GraphBuffers {
 public:
  explicit Executable(GraphBuffers buffers) : GraphBuffers(std::move(buffers)) {}
  Executable(Executable&&) = delete;
  virtual ~Executable() = default;

  /// `in` fits the input signature, up to padding. A graph with a pause needs `rest`, and ends
  /// there.
  virtual void call(const Flat& in, Bundled& out, const Cuts* cuts, Suspended* rest) = 0;
  /// Goes on from the pause, on any thread, and keeps that possible if it is to come `again`. An
  /// undefined seed stands for zeros. Gives the gradients.
  virtual Tensors finish(Suspended& rest, c10::ArrayRef<at::Tensor> seeds, const Cuts* cuts,
                         bool again) = 0;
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

  /// Before a call, does to `requires_grad` of its inputs what the body would.
  void set_input_flags(const Flat& in) const {
    for (const InputEffect& effect : input_effects)
      effect.set_flag(*in.leaves[effect.input].tensor);
  }

  /// After a call that the graph has served, gives its inputs the gradients that it has computed.
  void pass_input_gradients(const Flat& in) const {
    if (input_effects.empty()) return;
    for (const InputEffect& effect : input_effects)
      effect.pass_gradient(*in.leaves[effect.input].tensor);
    order->join(input.device);
  }

  /// The settings that libtorch had when this graph was captured.
  Settings settings;
  Report report;
  bool shares_pool = false;
  /// Shared by all graphs whose calls may use the same memory.
  std::shared_ptr<LaunchOrder> order = std::make_shared<LaunchOrder>();
  /// It writes, or may write, memory that outlasts a call.
  bool stateful = false;
  /// What a call takes among others, on the host or the device, if any was made to try it out.
  std::optional<std::chrono::nanoseconds> pace;
  /// Set for a plain graph that stands in until the optimized one can be captured.
  std::shared_ptr<Optimization> optimization;
};

}  // namespace reprise::detail
