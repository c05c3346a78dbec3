#pragma once

// An eager run finds the breaks, and notes what each gave. The captured run has that for a script:
// it leaves them out, marks their places in the graph, and goes on with what they gave before.

#include <algorithm>
#include <cstring>
#include <exception>
#include <string>
#include <utility>
#include <vector>

#include "reprise/trace/compare.hpp"
#include "reprise/trace/process.hpp"
#include "reprise/trace/record_builder.hpp"

namespace reprise::detail {

/// How a sealed host tensor answers a request for its data. The slot's number follows.
inline constexpr std::string_view sealed_message = "reprise: the body reads host slot ";

/// The part of the `Recorder` that deals with breaks.
class BreakRecorder : public RecordBuilder {
 public:
  using RecordBuilder::RecordBuilder;

  void add_input(const at::Tensor& tensor, LeafKind kind, std::size_t position) {
    const Origin origin = kind == LeafKind::in_place ? Origin::in_place : Origin::input;
    Buffer& buffer =
        record_
            .buffers[buffer_index_.enter(tensor, origin, "the inputs", ~std::uint64_t{position})];
    buffer.from_value = kind == LeafKind::value && tensor.dtype() != at::kBool;
    if (!tensor.is_cpu() || device_.is_cpu() || origin != Origin::input) return;
    HostSlot& slot = make_slot(buffer, tensor, {});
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

  Bundled on_region(const HostRegion& region, const Tensors& in) override {
    if (finished_ || current_frame() != nullptr) return region.run(in);
    Frame frame{*this, region_name};
    frame.step.barrier = region_name;
    Stack stack(in.begin(), in.end());
    for_each_tensor_of(stack,
                       [&](const at::Tensor& x) { note(frame, "input", x, Access::read, true); });
    if (!capturing()) {
      run_region(frame, region, stack);
    } else if (const BreakCall* planned = earlier(region_name, 0)) {
      BreakCall call = *planned;
      call.run = [region](Stack& values) { values = boxed(region.run(unboxed(values))); };
      call.modes = {};
      stand_in(frame, std::move(call), stack, in.size());
    } else {
      report(unplanned_region());
    }

    Bundled out = unboxed_results(stack);
    const BreakCall& call = record_.breaks.back();
    for (std::size_t i = 0; !real && i < call.tracked.size(); ++i) {
      if (call.tracked[i])
        set_gradient_function(out.tensors[i],
                              refusing_node(region_backward_message, out.tensors[i]));
    }
    end_shortcut(frame, region_schema(), {}, stack);
    return out;
  }

  /// What stands for `tensor` in a replay: the graph's memory, a place in a slot, the user's own
  /// host memory, or a copy of a constant.
  [[nodiscard]] at::Tensor operand_for(const at::Tensor& tensor) const {
    if (!tensor.is_cpu()) return unowned(tensor);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    const c10::InferenceMode ordinary{false};
    const Buffer* buffer = buffer_index_.find(tensor);
    const at::Tensor alias = alias_on(tensor.storage(), tensor);
    return is_users(buffer) || (buffer != nullptr && buffer->slot) ? alias : with_own_bytes(alias);
  }

  Allowances allowances;
  /// An earlier run on the same inputs. A captured run without one can have no breaks.
  const Record* script = nullptr;
  /// The run counts as a call, so nothing may be changed for a graph's sake.
  bool real = false;
  /// The body's own variables lie below this in the stack.
  const void* stack_top = nullptr;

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
      if (!planned_ && recorder.uses_changing_host_data(facts, arguments)) {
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

  [[nodiscard]] bool is_sealed(const at::Tensor& tensor) const {
    return changes(tensor) && buffer_index_.find(tensor)->slot;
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
          return operand_for(result);
        });
      });
    }
    frame.close();
  }

  std::atomic<bool> finished_ = false;

 private:
  static std::string subject_of(std::string_view step, std::string_view through) {
    return step == through ? std::string{step} : c10::str(step, " (through ", through, ")");
  }

  BreakCall begin_break(const Frame& frame, BreakKind kind, std::string_view name) const {
    BreakCall call{kind, record_.steps.size(), name};
    call.subject = subject_of(frame.step.name, name);
    if (const auto node = torch::autograd::get_current_node())
      call.subject += " in the backward pass, under " + node->name() + ",";
    call.site = CallSite::here();
    call.waits = kind == BreakKind::wait;
    return call;
  }

  bool uses_changing_host_data(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments) {
    bool found = false;
    hook([&] {
      // The device itself follows a pinned buffer.
      const bool lends = facts.base_name == "copy_" && arguments[2].toBool();
      for (std::size_t i = 0; i < arguments.size(); ++i) {
        for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
          if (!changes(tensor)) return;
          found |= buffer_index_.find(tensor)->slot ||
                   (facts.parameters[i].access < Access::write && !(lends && tensor.is_pinned()));
        });
      }
    });
    return found;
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
      if (!tensor.is_cpu() || device_.is_cpu()) return;
      const Buffer* buffer = buffer_index_.find(tensor);
      if (written) produced.emplace_back(tensor, false);
      if (buffer != nullptr && buffer->slot) {
        if (download.empty()) download = record_.hosts[*buffer->slot].download;
      } else if (!written) {
        const bool followed = is_users(buffer);
        if (followed)
          frame.uploads.push_back(static_cast<std::uint32_t>(buffer - record_.buffers.data()));
        frame.step.arguments.push_back(
            {followed ? pinned_argument : constant_argument, digest_values(tensor)});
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
      const HostSlot* slot = tensor.is_cpu() && !device_.is_cpu()
                                 ? adopt(frame, tensor, call, download, fresh)
                                 : nullptr;
      const bool integers = slot != nullptr && slot->integral;
      if (!capturing()) {
        if (integers) record_.host_integers = mix(record_.host_integers, digest_values(tensor));
        if (!real && (integers || call.kind == BreakKind::region))
          call.contents[i] = tensor.detach().clone();
      } else if (slot != nullptr && slot->exposed && call.contents[i].defined()) {
        call.exposed.push_back(operand_for(tensor).copy_(call.contents[i]));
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
      const Unrecorded
          unrecorded;  // But not a hook, whose allocations would pass for outside ones.
      for (c10::IValue& operand : operands) {
        operand = map_tensors(operand, [&](const at::Tensor& x) {
          return x.is_cpu() || x.numel() > 0 ? x : unowned(x);
        });
      }
      for (std::size_t i = 0; i < call.returned.values.size(); ++i) {
        if (call.returned.arguments[i] < 0) continue;
        const at::Tensor& like = call.returned.values[i].toTensor();
        const at::Tensor& out = arguments[call.returned.arguments[i]].toTensor();
        if (out.sizes() != like.sizes()) out.resize_(like.sizes());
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
      const auto keep = [&](const at::Tensor& tensor) { return operand_for(tensor); };
      for (const c10::IValue& operand : operands)
        entered.arguments.push_back(map_tensors(operand, keep));
      entered.returned = Returned::of(arguments, results, keep);
    });
    if (thrown) std::rethrow_exception(thrown);
  }

  /// An eager run's region. `stack` has its inputs, and is left with its results.
  void run_region(Frame& frame, const HostRegion& region, Stack& stack) {
    const Stack arguments = std::move(stack);
    const std::size_t first_argument = frame.step.arguments.size();
    const std::size_t first_buffer = record_.buffers.size();
    const std::vector<std::uint32_t> given = frame.step.buffers;
    BreakCall call = begin_break(frame, BreakKind::region, region_name);
    Bundled out;
    {
      frame.in_region = true;
      const auto leave = c10::make_scope_exit([&] {
        frame.in_region = false;
        frame.step.arguments.resize(first_argument);
        for (std::size_t i = first_buffer; i < record_.buffers.size(); ++i)
          record_.buffers[i].of_region = record_.buffers[i].origin == Origin::local;
      });
      out = region.run(unboxed(arguments));
      for (at::Tensor& result : out.tensors) {
        call.tracked.push_back(result.defined() && result.requires_grad());
        if (result.defined()) result = result.clone();
      }
    }
    const bool in_place = std::ranges::count(out.kinds, LeafKind::in_place) > 0;
    stack = boxed(std::move(out));
    const auto is_taken = [&](std::uint32_t index) {
      const Buffer& buffer = record_.buffers[index];
      return buffer.origin <= Origin::input && !buffer.of_region &&
             std::ranges::count(given, index) == 0;
    };
    if (std::ranges::any_of(frame.step.buffers, is_taken) || points_into_body(region.closure))
      report(region_takes_locals());
    if (in_place || !are_ordinary(arguments) || !are_ordinary(stack)) {
      report(region_of_other_tensors());
      return record_.breaks.push_back(std::move(call));
    }
    note_results(frame, stack, true);

    const BreakCall* before = earlier(region_name, 0);
    const bool alike = before != nullptr && before->layout == outcome_of(stack);
    if (before != nullptr && !alike) report(region_changes_shape());
    hook([&] {
      for_each_tensor_of(stack,
                         [&](const at::Tensor& x) { buffer_index_.find(x)->of_region = false; });
      for_each_tensor_of(arguments, [&](const at::Tensor& tensor) {
        const auto hits = [&](Range range) { return range.overlaps(range_of(tensor)); };
        call.writes.push_back(std::ranges::any_of(frame.step.writes, hits));
      });
      call.draws = true;
      call.has_effects = frame.drew || writes_older_memory(frame);
      call.returned = Returned::of({}, stack, unowned);
      if (alike) repeat_results(call, *before, stack);
      enter_break(frame, std::move(call), arguments, stack);
    });
  }

  /// A region may give other values each time. Runs can be compared only if they get the same.
  static void repeat_results(BreakCall& call, const BreakCall& before, const Stack& results) {
    std::vector<at::Tensor> tensors;
    for_each_tensor_of(results, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
    call.repeatable = before.repeatable;
    for (std::size_t i = 1; i <= tensors.size(); ++i) {
      const at::Tensor& then = *(before.contents.end() - static_cast<std::ptrdiff_t>(i));
      at::Tensor& now = tensors[tensors.size() - i];
      if (same_bits(then, now)) continue;
      call.repeatable = false;
      now.detach().copy_(then);
    }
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

  [[nodiscard, gnu::noinline]] bool points_into_body(std::string_view closure) const {
    const Range frames{address_of(__builtin_frame_address(0)), address_of(stack_top)};
    for (std::uintptr_t word = 0; closure.size() >= sizeof word;
         closure.remove_prefix(sizeof word)) {
      std::memcpy(&word, closure.data(), sizeof word);
      if (frames.overlaps({word, word + 1})) return true;
    }
    return false;
  }

  /// Makes host memory that a break has written a slot, unless it is outside memory.
  const HostSlot* adopt(Frame& frame, const at::Tensor& tensor, const BreakCall& call,
                        const std::string& download, bool fresh) {
    Buffer& buffer = record_.buffers[buffer_index_.enter(tensor, Origin::local, frame.step.name,
                                                         record_.steps.size())];
    if (buffer.origin == Origin::outside) return nullptr;
    if (!buffer.slot) {
      HostSlot& slot = make_slot(buffer, tensor, call.subject);
      const bool replaced =
          fresh || (call.name == "aten::copy_" && tensor.nbytes() == buffer.range.size());
      if (capturing() && !replaced) slot.initial = host_bytes(buffer.range);
      frame.adopts |= buffer.identity != record_.steps.size();
    }
    HostSlot& slot = record_.hosts[*buffer.slot];
    if (!download.empty()) slot.download = download;
    return &slot;
  }

  /// In a captured run its values are not there, so any look at them has to be noticed.
  HostSlot& make_slot(Buffer& buffer, const at::Tensor& tensor, const std::string& origin) {
    const std::size_t index = record_.hosts.size();
    buffer.slot = index;
    HostSlot& slot = record_.hosts.emplace_back(HostSlot{origin});
    slot.integral = c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
    if (!capturing()) return slot;
    slot.storage = tensor.storage();
    slot.exposed = std::ranges::count(allowances.exposed, index) > 0;
    if (!slot.exposed) {
      slot.storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
          c10::str(sealed_message, index));
    }
    return slot;
  }

  /// Outside memory that will still be there for a replay.
  static bool is_users(const Buffer* buffer) {
    return buffer != nullptr && buffer->origin == Origin::outside && !buffer->borrowed;
  }
};

}  // namespace reprise::detail
