#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "reprise/torch/bad_indices.hpp"
#include "reprise/trace/draw_recorder.hpp"
#include "reprise/trace/flow.hpp"
#include "reprise/trace/windows.hpp"

namespace reprise::detail {

/// Records what loops and branches have in common: marks, the clauses between them, and the tensors
/// that those hand on.
class ClauseRecorder {
 public:
  ClauseRecorder(RecordBuilder& builder, DrawRecorder& draws, Windows& windows)
      : builder_(&builder), draws_(&draws), windows_(&windows) {}

  /// What each `cond` and each loop does in a run that pays no heed to their predicates.
  struct Path {
    bool holds;
    bool iterates;  ///< Once.
  };

  void follow(Path path) {
    path_ = path;
    builder_->clauses.astray = true;
  }

  [[nodiscard]] const std::optional<Path>& path() const { return path_; }

  /// A loop or a `cond` under way.
  struct Construct {
    std::string_view name;
    std::size_t first_step;
    std::size_t first_buffer;
    FalseHistory history{};
    /// For each tensor of its result, whether an eager call could give that a history.
    std::vector<bool> tracked{};
    /// So could a step to all of them.
    bool gains_history = false;
  };

  /// The frame of the loop whose further iterations this thread is running, or null.
  static Frame* iterating() {
    return Frame::current() != nullptr && Frame::current()->iterates ? Frame::current() : nullptr;
  }

  /// An operator of those, which `work` runs. Only its draws and its lasting writes count.
  void run_again(Frame& frame, const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments,
                 c10::Device where, c10::function_ref<void()> work) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const Access how = facts.access(i, arguments);
      if (how >= Access::write)
        for_each_tensor(arguments[i], [&](const at::Tensor& x) { write_again(frame, x, how); });
    }
    if (builder_->hooks->inspector != nullptr)
      builder_->hook(
          [&] { builder_->hooks->inspector->before(facts, arguments, /*top_level=*/false); });
    launch_again(frame, [&] { draws_->run(frame, facts, arguments, where, work); });
  }

  /// Any work of those, after its writes have been noted.
  void launch_again(Frame& frame, c10::function_ref<void()> work) {
    if (std::exchange(is_nested_, true)) return work();
    {
      const auto done = c10::make_scope_exit([&] { is_nested_ = false; });
      work();
    }
    frame.step.buffers.clear();
    windows_->follow(std::exchange(frame.step.writes, {}));
  }

  void write_again(Frame& frame, const at::Tensor& whole, Access how) {
    for_each_part(whole, [&](const at::Tensor& tensor) {
      if (builder_->known(tensor) ||
          (!tensor.is_cpu() && !builder_->blocks.find(range_of(tensor).begin)))
        builder_->touch(frame, tensor, how, false);
    });
  }

  /// Before an operator, so that a clause which is not taken cannot fail on its values.
  void disarm(const OperatorFacts& facts, std::span<c10::IValue> arguments) {
    if (!builder_->clauses.in_vain()) return;
    // Not a hook, whose allocations would pass for outside ones.
    const Unrecorded unrecorded;
    const at::NoGradGuard no_grad;
    if (bad_argument(facts, c10::ArrayRef<c10::IValue>(arguments.data(), arguments.size())))
      make_harmless(facts, arguments);
  }

  /// Within an operator or a region, and on the host's own numbers, the host decides.
  [[nodiscard]] bool is_for_graph(const at::Tensor& predicate) const {
    return Frame::current() == nullptr && predicate.device() == builder_->device;
  }

  [[nodiscard]] bool runs_all() const { return !builder_->real && !path_; }

  Construct begin(std::string_view name) {
    if (builder_->clauses.depth() == most_depth)
      builder_->report(nested_too_deep(name, most_depth));
    return {name, builder_->record.steps.size(), builder_->record.buffers.size()};
  }

  void require_on_device(const Construct& construct, const BundleLayout& layout,
                         const Bundled& bundle) {
    for (std::size_t i = 0; i < layout.size(); ++i) {
      if (bundle.tensors[i].device() != builder_->device)
        return builder_->report(flow_on_host(construct.name, layout.name(i), builder_->device));
    }
  }

  void add_mark(const Construct& construct, Mark::Kind kind,
                c10::function_ref<void(Frame&, Mark&)> fill) {
    Frame frame{*builder_, construct.name};
    frame.step.barrier = construct.name;
    frame.step.marks = true;
    Mark mark{kind};
    fill(frame, mark);
    if (builder_->capturing()) {
      builder_->start_device_work(frame);
      builder_->hook([&] { builder_->hooks->mark(mark); });
    }
    frame.close();
  }

  void add_clause(const Construct& construct, bool taken, c10::function_ref<void()> work) {
    builder_->hook([&] { builder_->clauses.enter(construct.name, taken, *builder_->hooks); });
    try {
      work();
    } catch (...) {
      builder_->record.torn = construct.name;
      quietly([&] { builder_->hook([&] { builder_->clauses.leave(builder_->real); }); });
      throw;
    }
    builder_->hook([&] { builder_->clauses.leave(builder_->real); });
  }

  /// The step that ends the user's function. A graph copies its `result` to `buffers`, which it
  /// makes if there are none yet; eager runs have none.
  void hand_over(const Construct& construct, const BundleLayout& layout, Bundled& result,
                 const Bundled* buffers) {
    Frame frame{*builder_, construct.name};
    for (const at::Tensor& tensor : result.tensors)
      builder_->note(frame, "result", tensor, Access::read);
    if (buffers == nullptr) {
      layout.isolate(result.tensors);
      return frame.close();
    }
    const at::NoGradGuard no_grad;
    Tensors to = buffers->tensors;
    Tensors& from = result.tensors;
    const auto stays = [&](std::size_t i) {
      return layout.is_in_place(i) || (i < to.size() && range_of(from[i]) == range_of(to[i]) &&
                                       layout.has_strides(from[i], i));
    };
    for (std::size_t i = 0; i < layout.size(); ++i) {
      const auto is_overwritten = [&](const at::Tensor& buffer) {
        return range_of(buffer).overlaps(range_of(from[i]));
      };
      if (!stays(i) && std::ranges::any_of(to, is_overwritten)) from[i] = from[i].clone();
    }
    for (std::size_t i = 0; i < layout.size(); ++i) {
      const bool copies = !stays(i);
      if (i == to.size()) to.push_back(copies ? layout.allocate(i) : from[i]);
      if (copies) to[i].copy_(from[i]);
    }
    from = std::move(to);
    frame.close();
  }

  /// Lets later steps use the tensors of `bundle`, which count as the results of that `step`.
  void hand_on(const Construct& construct, const Bundled& bundle, std::size_t step) {
    const std::scoped_lock lock{builder_->mutex};
    for (std::size_t i = 0; i < bundle.tensors.size(); ++i) {
      if (bundle.kinds[i] == LeafKind::in_place) continue;
      const auto index =
          builder_->buffer_index.enter(bundle.tensors[i], Origin::local, construct.name, step);
      Buffer& buffer = builder_->record.buffers[index];
      if (buffer.origin != Origin::local) continue;
      buffer.identity = step;
      buffer.clause = {};
      buffer.constant = buffer.in_vain = false;
    }
  }

  /// The last mark, whose step stands for all that the clauses do to the memory around them.
  Bundled end(const Construct& construct, c10::function_ref<Bundled(Frame&, Mark&)> finish) {
    Bundled result;
    add_mark(construct, Mark::Kind::end, [&](Frame& frame, Mark& mark) {
      result = finish(frame, mark);
      hand_on(construct, result, builder_->record.steps.size());
      const Unrecorded unrecorded;
      for (std::size_t i = 0; i < result.tensors.size(); ++i) {
        at::Tensor& tensor = result.tensors[i];
        if (result.kinds[i] == LeafKind::in_place) continue;
        builder_->touch(frame, tensor, Access::write, false);
        if (builder_->real) continue;
        tensor = tensor.detach();
        const bool numbers = tensor.is_floating_point() || tensor.is_complex();
        if (construct.tracked[i] || (construct.gains_history && numbers))
          construct.history.refuse(tensor);
      }
      sum_up(construct, construct.first_step, frame.step);
    });
    return result;
  }

  /// Adds to `whole` what the steps from `first` on do to memory from before the `construct`.
  void sum_up(const Construct& construct, std::size_t first, Step& whole) const {
    for (std::size_t i = first; i < builder_->record.steps.size(); ++i) {
      const Step& step = builder_->record.steps[i];
      whole.unordered |= step.unordered;
      for (const std::uint32_t index : step.buffers) {
        const Buffer& buffer = builder_->record.buffers[index];
        if (buffer.origin == Origin::local && index >= construct.first_buffer) continue;
        whole.buffers.push_back(index);
        std::ranges::copy_if(step.writes, std::back_inserter(whole.writes),
                             [&](Range range) { return range.overlaps(buffer.range); });
      }
    }
  }

  /// Whether some tensor of the run that its clauses have used is gone.
  [[nodiscard]] bool drops_older_tensors(const Construct& construct) const {
    Step whole;
    sum_up(construct, construct.first_step + 1, whole);
    return std::ranges::any_of(whole.buffers, [&](std::uint32_t index) {
      const Buffer& buffer = builder_->record.buffers[index];
      return buffer.origin == Origin::local && buffer.storage.expired();
    });
  }

 private:
  static constexpr std::size_t most_depth = 16;

  RecordBuilder* builder_;
  DrawRecorder* draws_;
  Windows* windows_;
  std::optional<Path> path_;
  bool is_nested_ = false;  ///< In an operator of a further iteration.
};

}  // namespace reprise::detail
