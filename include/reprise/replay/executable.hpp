#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "reprise/cuda/backend.hpp"
#include "reprise/replay/input_effects.hpp"
#include "reprise/replay/report.hpp"
#include "reprise/replay/signature.hpp"
#include "reprise/replay/strides.hpp"
#include "reprise/trace/generators.hpp"
#include "reprise/trace/settings.hpp"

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

/// A call has left its graph, and has to be finished another way.
struct Detour {
  /// The break that it has come to; none if nothing has been launched.
  std::optional<std::size_t> at{};
  /// What the host has learned up to there. None if the guard was not even tried.
  std::optional<std::uint64_t> route{};
  /// At least one of these holds.
  bool can_undo = false;
  bool can_resume = false;
  /// Another graph is the best way on, if there is one.
  bool wants_graph = true;
};

/// Where a host slot lies in one call.
struct HostBinding {
  c10::Storage storage;
  std::int64_t shift = 0;
};

/// A call that has come to its graph's `Pause`, and whose backward pass may follow at any time.
struct Suspended : std::enable_shared_from_this<Suspended> {
  /// What the forward pass has left in the graph's memory, once another call needs that.
  at::Tensor memory;
  std::vector<HostBinding> bindings;
  std::vector<Philox> starts;
};

/// A finished graph, as code without CUDA's headers sees it. Its owner serializes the calls.
class Executable : public GraphBuffers {
 public:
  explicit Executable(GraphBuffers buffers) : GraphBuffers(std::move(buffers)) {}
  Executable(Executable&&) = delete;
  virtual ~Executable() = default;

  /// `in` fits the input signature, up to padding. With `rest` it ends at the graph's pause.
  [[nodiscard]] virtual std::optional<Detour> call(const Flat& in, Bundled& out, const Cuts* cuts,
                                                   Suspended* rest) = 0;
  /// Goes on from there, on any thread, and keeps that possible if it is to come `again`. An
  /// undefined seed stands for zeros. False if a guard fails.
  virtual bool finish(Suspended& rest, c10::ArrayRef<at::Tensor> seeds, const Cuts* cuts,
                      bool again, Tensors& gradients) = 0;
  /// Both fit their signatures.
  [[nodiscard]] virtual std::optional<Detour> call_into(const Flat& in, const Flat& out) = 0;
  [[nodiscard]] virtual std::optional<Detour> replay() = 0;

  /// After a detour comes one of these two. The first takes the call back, and gives what its
  /// regions returned. It is a `miss` unless another graph is to serve the call.
  virtual std::vector<Bundled> undo(const Detour& detour, bool miss) = 0;
  virtual Bundled resume(const Detour& detour, Body& body, const Flat& in) = 0;
  /// The routes that it serves.
  [[nodiscard]] virtual c10::ArrayRef<std::uint64_t> trail() const = 0;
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
  /// A call is one launch, and draws no random numbers.
  bool simple = false;
  /// What a call takes among others, on the host or the device, if any was made to try it out.
  std::optional<std::chrono::nanoseconds> pace;
};

}  // namespace reprise::detail
