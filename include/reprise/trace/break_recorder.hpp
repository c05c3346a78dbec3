#pragma once

// An eager run finds the breaks, and notes what each gave. The captured run has that for a script:
// it leaves them out, marks their places in the graph, and goes on with what they gave before.

#include <algorithm>
#include <exception>
#include <string>
#include <utility>
#include <vector>

#include "reprise/trace/process.hpp"
#include "reprise/trace/record_builder.hpp"

namespace reprise::detail {

/// The part of the `Recorder` that deals with breaks.
class BreakRecorder : public RecordBuilder {
 public:
  using RecordBuilder::RecordBuilder;

  void add_input(const at::Tensor& tensor, LeafKind kind, std::size_t position) {
    const Origin origin = kind == LeafKind::in_place ? Origin::in_place : Origin::input;
    const auto index = buffer_index_.enter(tensor, origin, "the inputs", ~std::uint64_t{position});
    Buffer& buffer = record_.buffers[index];
    if (!hosts_.is_host(tensor) || origin != Origin::input) return;
    HostSlot& slot = hosts_.add(buffer, tensor, {}, allowances.exposed);
    slot.input = position;
    if (slot.exposed) slot.expected = digest_values(tensor);
    if (slot.integral && !capturing())
      record_.host_integers = mix(record_.host_integers, digest_values(tensor));
  }

  bool on_backend(const c10::OperatorHandle& op, Stack& stack) override {
    Frame* frame = current_frame();
    LeafCall* leaf = frame != nullptr ? frame->leaf : nullptr;
    if (leaf == nullptr || leaf->planned == nullptr) return false;
    BreakCall call = *std::exchange(leaf->planned, nullptr);
    call.run = [op](Stack& arguments) { op.callBoxed(arguments); };
    call.modes = {};
    call.modes.keys.excluded_ =
        call.modes.keys.excluded_ | c10::autograd_dispatch_keyset_with_ADInplaceOrView;
    stand_in(*frame, std::move(call), stack, leaf->facts->parameters.size());
    return true;
  }

  Allowances allowances;
  /// An earlier run on the same inputs. A captured run without one can have no breaks.
  const Record* script = nullptr;

 protected:
  /// Makes an operator the step's `leaf` while it lives, if it can be.
  class LeafScope {
   public:
    LeafScope(BreakRecorder& recorder, Frame& frame, const OperatorFacts& facts,
              c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> arguments, c10::Device where)
        : recorder_(&recorder), frame_(&frame), outer_(frame.leaf), call_{&facts} {
      // Autocast calls the operator again, and so may the autograd kernel of an extension.
      const bool again = outer_ != nullptr && outer_->facts == &facts && facts.base_name.empty();
      if (recorder.device_.is_cpu() || frame.in_region || (outer_ != nullptr && !again) ||
          !(where.is_cpu() ? facts.cpu_kernel : facts.cuda_kernel) ||
          keys.has_any(c10::autocast_dispatch_keyset) || !are_ordinary(arguments)) {
        return;
      }
      if (again) outer_->superseded = true;
      call_.occurrence =
          static_cast<std::size_t>(std::ranges::count(frame.leaves, facts.name.data()));
      frame.leaves.push_back(facts.name.data());
      if (recorder.capturing()) call_.planned = recorder.earlier(facts.name, call_.occurrence);
      planned_ = call_.planned != nullptr;
      bool changing = false;
      recorder.hook([&] { changing = !planned_ && recorder.hosts_.are_used_by(facts, arguments); });
      if (changing) {
        if (recorder.capturing()) recorder.report(unplanned_host_data(frame.step.name));
        call_.kind = BreakKind::host_data;
      }
      first_argument_ = frame.step.arguments.size();
      if (!recorder.capturing()) arguments_ = arguments.vec();
      frame.leaf = &call_;
    }
    LeafScope(LeafScope&&) = delete;
    ~LeafScope() { frame_->leaf = outer_; }

    /// The operator is not to run.
    [[nodiscard]] bool planned() const { return planned_; }

    /// `results` are none if it has `thrown`.
    void end(c10::ArrayRef<c10::IValue> results, const std::exception_ptr& thrown) {
      if (frame_->leaf != &call_ || call_.superseded || planned_) return;
      Record& record = recorder_->record_;
      if (recorder_->capturing()) {
        const bool failed =
            thrown || (recorder_->script != nullptr && recorder_->hooks_->is_broken());
        if (failed && record.failed.empty()) record.failed = call_.facts->name;
        return;
      }
      if (std::ranges::count(recorder_->allowances.hidden_waits, call_.facts->name) > 0)
        call_.kind = BreakKind::wait;
      if (!call_.kind) return;
      frame_->step.arguments.resize(first_argument_);
      recorder_->note_break(*frame_, call_, arguments_, results, thrown);
    }

   private:
    BreakRecorder* recorder_;
    Frame* frame_;
    LeafCall* outer_;
    LeafCall call_;
    bool planned_ = false;
    std::size_t first_argument_ = 0;
    Stack arguments_;
  };

  /// The operator `through` is about to do what makes a break of the leaf around it.
  void on_break(Frame& frame, BreakKind kind, std::string_view through) {
    LeafCall* leaf = frame.leaf;
    if (leaf == nullptr || capturing())
      return report(sync_obstacle(subject_of(frame.step.name, through)));
    if (leaf->facts->base_name != "copy_" && kind == BreakKind::download) kind = BreakKind::wait;
    leaf->kind = std::min(kind, leaf->kind.value_or(kind));
  }

  /// For a run on the CPU, whose operator would wait on a GPU.
  void note_wait(Frame& frame, bool gives_real) {
    hook([&] {
      BreakCall call = begin_break(frame, BreakKind::wait, frame.step.name);
      call.gives_real = gives_real;
      record_.breaks.push_back(std::move(call));
    });
  }

  /// The script's next break, if it is this call.
  [[nodiscard]] const BreakCall* earlier(std::string_view name, std::size_t occurrence) const {
    const std::size_t next = record_.breaks.size();
    if (script == nullptr || next >= script->breaks.size()) return nullptr;
    const BreakCall& call = script->breaks[next];
    const bool same =
        call.step == record_.steps.size() && call.name == name && call.occurrence == occurrence;
    return same ? &call : nullptr;
  }

  [[nodiscard]] bool wants_shortcuts() const {
    return capturing() && script != nullptr && !script->breaks.empty();
  }

  /// Closes a step that a resumed call would pass over, unless that is not `possible`.
  void end_shortcut(Frame& frame, const void* schema, c10::ArrayRef<c10::IValue> arguments,
                    c10::ArrayRef<c10::IValue> results, bool skipped = true, bool possible = true) {
    if (wants_shortcuts()) {
      hook([&] {
        record_.shortcuts.resize(record_.steps.size() + 1);
        Shortcut& shortcut = record_.shortcuts.back();
        shortcut = {schema, skipped,
                    !skipped || (possible && !frame.adopts && are_ordinary(results))};
        if (!skipped || !shortcut.possible) return;
        shortcut.returned = Returned::of(arguments, results, [&](const at::Tensor& result) {
          shortcut.tracked |= result.requires_grad();
          return hosts_.operand_for(result);
        });
      });
    }
    frame.close();
  }

  BreakCall begin_break(const Frame& frame, BreakKind kind, std::string_view name) const {
    BreakCall call{kind, record_.steps.size(), name};
    call.subject = subject_of(frame.step.name, name);
    if (const auto node = torch::autograd::get_current_node())
      call.subject += " in the backward pass, under " + node->name() + ",";
    call.site = CallSite::here();
    call.within = clauses_.name();
    call.waits = kind == BreakKind::wait;
    return call;
  }

  /// What both kinds of run do once a break has its results.
  void enter_break(Frame& frame, BreakCall call, c10::ArrayRef<c10::IValue> arguments,
                   c10::ArrayRef<c10::IValue> results) {
    std::vector<std::pair<at::Tensor, bool>> produced;  // With whether it is new.
    std::string download = call.kind == BreakKind::download ? call.subject : "";
    bool leaves_host = false;
    std::size_t position = 0;
    for_each_tensor_of(arguments, [&](const at::Tensor& tensor) {
      const bool written = call.writes[position++];
      leaves_host |= !tensor.is_cpu();
      if (!hosts_.is_host(tensor)) return;
      if (written) produced.emplace_back(tensor, false);
      if (const HostSlot* slot = hosts_.slot_of(tensor)) {
        if (download.empty()) download = slot->download;
      } else if (!written) {
        const bool followed = hosts_.is_users(tensor);
        if (followed) frame.uploads.push_back(touch(frame, tensor, Access::none, false));
        frame.step.arguments.push_back(
            {followed ? pinned_argument : constant_argument,
             followed && hosts_.after_region ? 0 : digest_values(tensor)});
      }
    });
    for (std::size_t i = 0; i < results.size(); ++i) {
      leaves_host |= results[i].isScalar();
      if (call.returned.arguments[i] >= 0) continue;
      for_each_tensor(results[i], [&](const at::Tensor& x) { produced.emplace_back(x, true); });
    }
    if (call.kind == BreakKind::host_data && !download.empty() && leaves_host) {
      call.waits = true;
      call.subject = download;
    }
    if (call.kind == BreakKind::region) download.clear();

    call.contents.resize(produced.size());
    for (std::size_t i = 0; i < produced.size(); ++i) {
      const auto& [tensor, fresh] = produced[i];
      HostSlot* slot = hosts_.is_host(tensor) ? adopt(frame, tensor, call, fresh) : nullptr;
      if (slot != nullptr && !download.empty()) slot->download = download;
      const bool integers = slot != nullptr && slot->integral;
      if (!capturing()) {
        if (integers) record_.host_integers = mix(record_.host_integers, digest_values(tensor));
        if (!real && (integers || call.kind == BreakKind::region))
          call.contents[i] = tensor.detach().clone();
      } else if (slot != nullptr && slot->exposed && call.contents[i].defined()) {
        call.exposed.push_back(hosts_.operand_for(tensor).copy_(call.contents[i]));
        call.guarded = true;
      }
    }
    call.expected = call.layout = call.thrown ? thrown_outcome : outcome_of(results);
    for (const at::Tensor& tensor : call.exposed)
      call.expected = mix(call.expected, digest_values(tensor));
    if (call.cuts()) frame.step.learned = mix(frame.step.learned, call.expected) | 1U;
    if (capturing()) call.contents.clear();
    record_.breaks.push_back(std::move(call));
  }

  /// The captured run's part: replaces the last `count` values of `stack` as `call` did before.
  void stand_in(Frame& frame, BreakCall call, Stack& stack, std::size_t count) {
    if (call.cuts()) {
      start_device_work(frame);
      if (frame.step.barrier.empty()) frame.step.barrier = call.name;
    }
    const Stack arguments(stack.end() - static_cast<std::ptrdiff_t>(count), stack.end());
    std::size_t position = 0;
    for_each_tensor_of(arguments, [&](const at::Tensor& tensor) {
      if (call.writes[position++]) touch(frame, tensor, Access::write, false);
    });
    call.restartable = !frame.drew && !writes_older_memory(frame);
    Stack operands = arguments;
    {
      // Not a hook, whose allocations would pass for outside ones.
      const Unrecorded unrecorded;
      for (std::size_t i = 0; i < call.returned.values.size(); ++i) {
        const std::ptrdiff_t place = call.returned.arguments[i];
        if (place >= 0)
          operands[place] =
              resize_as(arguments[place].toTensor(), call.returned.values[i].toTensor());
      }
      call.returned.replace_arguments(
          stack, count, [](const at::Tensor& like) { return alias_on(storage_like(like), like); });
    }
    const auto results =
        c10::ArrayRef<c10::IValue>(stack).slice(stack.size() - call.returned.values.size());
    note_results(frame, results, /*top_level=*/call.kind == BreakKind::region);
    const std::exception_ptr thrown = call.thrown;
    hook([&] {
      if (call.cuts()) hooks_->cut();
      enter_break(frame, std::move(call), arguments, results);
      BreakCall& entered = record_.breaks.back();
      const auto keep = [&](const at::Tensor& tensor) { return hosts_.operand_for(tensor); };
      for (const c10::IValue& operand : operands)
        entered.arguments.push_back(map_tensors(operand, keep));
      entered.returned = Returned::of(arguments, results, keep);
    });
    if (thrown) std::rethrow_exception(thrown);
  }

  /// Whether the step has written memory that it did not allocate, and that a call could undo.
  [[nodiscard]] bool writes_older_memory(const Frame& frame) const {
    return std::ranges::any_of(frame.step.buffers, [&](std::uint32_t index) {
      const Buffer& buffer = record_.buffers[index];
      const auto hits = [&](Range range) { return range.overlaps(buffer.range); };
      const bool own = buffer.origin == Origin::local && buffer.identity == record_.steps.size();
      const bool stays = buffer.origin == Origin::outside && buffer.device != device_;
      return !own && !stays && std::ranges::any_of(frame.step.writes, hits);
    });
  }

 private:
  static std::string subject_of(std::string_view step, std::string_view through) {
    return step == through ? std::string{step} : c10::str(step, " (through ", through, ")");
  }

  void note_break(Frame& frame, const LeafCall& leaf, const Stack& arguments,
                  c10::ArrayRef<c10::IValue> results, const std::exception_ptr& thrown) {
    if (!are_ordinary(results)) return report(sync_obstacle(frame.step.name));
    hook([&] {
      BreakCall call = begin_break(frame, leaf.kind.value_or(BreakKind::wait), leaf.facts->name);
      call.occurrence = leaf.occurrence;
      call.thrown = thrown;
      call.draws = leaf.facts->seeded || leaf.facts->base_name.empty();
      for (std::size_t i = 0; i < arguments.size(); ++i) {
        const bool written = leaf.facts->parameters[i].access >= Access::write;
        for_each_tensor(arguments[i], [&](const at::Tensor&) { call.writes.push_back(written); });
      }
      call.returned = Returned::of(arguments, results, unowned);
      call.guarded = thrown || std::ranges::count(call.returned.arguments, -1) > 0;
      call.gives_real = std::ranges::any_of(
          results, [](const c10::IValue& x) { return x.isDouble() || x.isComplexDouble(); });
      enter_break(frame, std::move(call), arguments, results);
    });
  }

  /// Does to `out` what its operator did. Gives what a replay is to pass, for the operator to
  /// resize.
  static at::Tensor resize_as(const at::Tensor& out, const at::Tensor& like) {
    if (out.sizes() == like.sizes() && out.strides() == like.strides()) return out;
    out.resize_(like.sizes()).as_strided_(like.sizes(), like.strides());
    return at::empty({0}, out.options());
  }

  /// Makes host memory that a break has written a slot, unless it is outside memory.
  HostSlot* adopt(Frame& frame, const at::Tensor& tensor, const BreakCall& call, bool fresh) {
    const std::size_t step = record_.steps.size();
    Buffer& buffer =
        record_.buffers[buffer_index_.enter(tensor, Origin::local, frame.step.name, step)];
    if (buffer.slot || buffer.origin == Origin::outside) return hosts_.slot_of(tensor);
    HostSlot& slot = hosts_.add(buffer, tensor, call.subject, allowances.exposed);
    const bool replaced =
        fresh || (call.name == "aten::copy_" && tensor.nbytes() == buffer.range.size());
    if (capturing() && !replaced) slot.initial = host_bytes(buffer.range);
    frame.adopts |= buffer.identity != step;
    return &slot;
  }
};

}  // namespace reprise::detail
