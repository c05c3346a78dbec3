#pragma once

#include <ATen/autocast_mode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/core/leaf.hpp"
#include "reprise/torch/digest.hpp"
#include "reprise/torch/process.hpp"
#include "reprise/trace/accumulators.hpp"
#include "reprise/trace/buffer_index.hpp"
#include "reprise/trace/clauses.hpp"
#include "reprise/trace/hooks.hpp"
#include "reprise/trace/obstacles.hpp"

namespace reprise::detail {

/// What the recorder does on meeting an obstacle. It throws before the operator runs.
enum class OnObstacle : std::uint8_t { note, throw_quickly, throw_with_line };

class RecordBuilder;

/// The step that a thread is in. It enters the record even if its operator throws.
struct Frame {
  Frame(RecordBuilder& owner, std::string_view name);
  Frame(Frame&&) = delete;
  ~Frame() {
    quietly([&] { close(); });
  }

  void close();

  /// That of this thread, or null between two steps.
  static Frame*& current() {
    static thread_local Frame* frame = nullptr;
    return frame;
  }

  RecordBuilder* builder;
  Step step;
  bool autocast_cache = at::autocast::is_autocast_cache_enabled();
  bool counts_versions =
      !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
  bool works_on_device = false;
  bool writes_arguments = false;
  /// In a run on the CPU, it reads something other than constants.
  bool reads_data = false;
  /// The generators that an operator of this step has swapped for their stand-ins.
  c10::SmallVector<const c10::GeneratorImpl*, 2> swapped;
  bool reported = false;
  std::vector<std::pair<std::uint32_t, Range>> host_reads;
  /// Pinned buffers that the device, not the host, reads or writes.
  std::vector<std::uint32_t> uploads;
  /// It is a region of `eagerly`, which may do anything.
  bool in_region = false;
  /// The upload of a constant is under way, which may go through temporaries.
  bool uploading = false;
  /// The further iterations of a loop are under way.
  bool iterates = false;
};

/// Writes the steps of one run into a record, with their arguments and their memory. All parts of
/// the `Recorder` go through it.
class RecordBuilder {
 public:
  RecordBuilder(c10::Device on, Hooks& listener, OnObstacle on_obstacle)
      : device(on), hooks(&listener), on_obstacle_(on_obstacle) {}

  void add_input(const at::Tensor& tensor, LeafKind kind, std::size_t position) {
    const Origin origin = kind == LeafKind::in_place ? Origin::in_place : Origin::input;
    buffer_index.enter(tensor, origin, "the inputs", ~std::uint64_t{position});
    if (tensor.is_cpu() && !device.is_cpu())
      record.breaks.push_back({BreakKind::host_data, 0, "the body's input"});
  }

  /// The outputs count as the arguments of a last step, so two runs must agree on them as well.
  void add_outputs(const Bundled& outputs) {
    Frame frame{*this, "the body's return statement"};
    std::uint64_t structure = 0;
    for (const std::int64_t word : outputs.extents) structure = mix(structure, word);
    for (const at::Tensor& output : outputs.tensors) {
      if (output.defined()) note(frame, "result", output, Access::read, !device.is_cpu());
    }
    frame.step.arguments.push_back({"result", structure});
    frame.close();
  }

  /// The operators that a hook calls allocate nothing that belongs to the run.
  void add_allocation(Range block) {
    if (inside_hook()) return;
    blocks.add(block);
    Frame* frame = Frame::current();
    if (frame != nullptr && !frame->iterates) frame->step.writes.push_back(block);
  }

  [[nodiscard]] bool capturing() const { return on_obstacle_ != OnObstacle::note; }

  /// Runs the recorder's own work: under its lock, and unrecorded.
  void hook(c10::function_ref<void()> work) {
    const std::scoped_lock lock{mutex};
    const Unrecorded unrecorded;
    const bool outer = std::exchange(inside_hook(), true);
    const auto leave = c10::make_scope_exit([&] { inside_hook() = outer; });
    work();
  }

  /// The step needs the host `through` that operator. A captured run refuses this.
  [[gnu::cold]] void add_break(Frame& frame, BreakKind kind, std::string_view through) {
    if (frame.in_region) return;
    RecordedBreak found{kind, record.steps.size(), subject_of(frame.step.name, through)};
    if (capturing()) return report(obstacle_of(found));
    if (const auto node = torch::autograd::get_current_node())
      found.subject += " in the backward pass, under " + node->name() + ",";
    found.site = CallSite::here();
    if (std::exchange(frame.step.learned, 1) != 0) return;
    const std::scoped_lock lock{mutex};
    record.breaks.push_back(std::move(found));
  }

  [[gnu::cold]] void report(Obstacle obstacle) {
    const bool throws = capturing();
    Frame* frame = Frame::current();
    if (frame != nullptr && frame->in_region) return;
    if (frame != nullptr && std::exchange(frame->reported, true) && !throws) return;
    if (const auto node = torch::autograd::get_current_node()) {
      obstacle.subject += " in the backward pass, under " + node->name();
    }
    hook([&] {
      if (record.obstacles.size() == 64) return;
      obstacle.site = CallSite::here();
      record.obstacles.push_back(obstacle);
    });
    if (on_obstacle_ == OnObstacle::throw_with_line) throw Exception{obstacle.located()};
    if (throws) throw Exception{obstacle.error()};
  }

  void start_device_work(Frame& frame) {
    if (std::exchange(frame.works_on_device, true)) return;
    std::optional<Obstacle> obstacle;
    hook([&] { obstacle = hooks->on_device_work(frame.step); });
    if (obstacle) report(*std::move(obstacle));
  }

  /// Notes that the step uses `tensor`, and gives its buffer's index.
  std::uint32_t touch(Frame& frame, const at::Tensor& tensor, Access access, bool top_level) {
    Step& step = frame.step;
    std::uint32_t index = 0;
    std::string_view clause;
    hook([&] {
      const bool fresh = !buffer_index.knows(tensor);
      index = buffer_index.enter(tensor, Origin::outside, step.name, record.steps.size());
      Buffer& buffer = record.buffers[index];
      if ((top_level || fresh) && buffer.origin != Origin::local && buffer_index.meet(tensor)) {
        buffer.owners.emplace_back(tensor.getIntrusivePtr());
        if (buffer.origin != Origin::input) hooks->on_owner(tensor);
      }
      if (top_level && buffer.origin >= Origin::in_place && at::GradMode::is_enabled())
        accumulators.hold(tensor);
      if (top_level) clause = buffer.clause;
      if (top_level && access != Access::overwrite) frame.reads_data |= !buffer.constant;
      if (access == Access::none) return;

      const Range range = range_of(tensor);
      const bool writes = access >= Access::write;
      if (!frame.in_region && !std::exchange(buffer.used, true)) {
        buffer.scratch = access == Access::overwrite && range == buffer.range &&
                         tensor.is_non_overlapping_and_dense() && !step.in_clause;
      }
      if (buffer.origin != Origin::local) hooks->on_access(tensor, buffer, access);
      if (writes) clauses.before_write(tensor, index, access, device);
      if (writes && !buffer.written()) buffer.writer = step.name;
      buffer.versioned |= writes && access != Access::write_quietly && frame.counts_versions;
      (writes ? step.writes : step.reads).push_back(range);
      step.buffers.push_back(index);
      frame.writes_arguments |= writes;
      if (top_level && writes && frame.reads_data) buffer.constant = false;
      if (tensor.is_cpu() && !device.is_cpu() && buffer.origin == Origin::outside && !writes &&
          !frame.in_region) {
        frame.host_reads.emplace_back(index, range);
      }
    });
    if (!clause.empty())
      report(torch::autograd::get_current_node() ? backward_through_flow()
                                                 : escapes_from(clause, step.name));
    if (access != Access::none && !tensor.is_cpu() && tensor.device() != device) {
      report(other_device_obstacle(step.name, tensor.device(), device));
    }
    return index;
  }

  /// As `touch`, for a top-level argument, which two runs must agree on.
  void note(Frame& frame, std::string_view name, const at::Tensor& whole, Access access,
            bool feeds_device = false) {
    Argument argument{name};
    for_each_part(whole, [&](const at::Tensor& tensor) {
      const bool literal = tensor.unsafeGetTensorImpl()->is_wrapped_number();
      const std::uint32_t index = literal ? 0 : touch(frame, tensor, access, true);
      // Attention's seeds are on the CPU in eager mode, and on the device in a capture.
      if (name.starts_with("philox_") || tensor.is_nested()) return;
      hook([&] {
        // A tensor without elements has no memory, so only its shape can differ between runs.
        if (tensor.numel() == 0) {
          for (const std::int64_t size : tensor.sizes())
            argument.digest = mix(argument.digest, size + 1);
          return;
        }
        // Where an input lies in its storage is the caller's business.
        const bool placed = literal || record.buffers[index].origin != Origin::input;
        argument.digest =
            mix(argument.digest, layout_digest(*tensor.unsafeGetTensorImpl(), placed));
        // After a break, a CPU tensor may well have other values in each call.
        if (literal ||
            (feeds_device && tensor.is_cpu() && access < Access::write && record.breaks.empty())) {
          argument.digest = mix(argument.digest, digest_contents(tensor));
          if (tensor.dim() == 0 && tensor.has_storage() && !tensor._is_zerotensor()) {
            argument.shown = tensor.item();
          }
        } else if (const Buffer& buffer = record.buffers[index]; buffer.origin != Origin::outside) {
          argument.digest = mix(argument.digest, clauses.place_of(buffer.identity));
        } else if (tensor.device() == device) {
          argument.address = range_of(tensor).begin;
        }
      });
    });
    frame.step.arguments.push_back(std::move(argument));
  }

  void note_results(Frame& frame, c10::ArrayRef<c10::IValue> results, bool top_level) {
    for (const c10::IValue& result : results) {
      for_each_tensor(result, [&](const at::Tensor& whole) {
        for_each_part(whole, [&](const at::Tensor& tensor) {
          const std::scoped_lock lock{mutex};
          const std::uint32_t index =
              buffer_index.enter(tensor, Origin::local, frame.step.name, record.steps.size());
          Buffer& buffer = record.buffers[index];
          if (buffer.origin != Origin::local) {
            buffer_index.meet(tensor);  // A view made here owns nothing.
          } else if (top_level && buffer.identity == record.steps.size()) {
            buffer.constant = tensor.dim() == 0 && !frame.reads_data;
          }
          if (top_level) frame.step.buffers.push_back(index);
        });
      });
    }
  }

  void note_arguments(Frame& frame, bool top_level, const OperatorFacts& facts,
                      c10::ArrayRef<c10::IValue> arguments, bool on_gpu) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const auto& parameter = facts.parameters[i];
      const Access access = facts.access(i, arguments);
      const std::size_t before = frame.step.arguments.size();
      if (parameter.name == "dropout_state") {
        if (facts.drops_out(arguments)) note_rnn_dropout(frame, facts, arguments, arguments[i]);
        continue;
      }
      if (capturing() && parameter.name == "philox_seed" && facts.name.starts_with("aten::") &&
          arguments[i].toTensor().is_cpu() && facts.drops_out(arguments)) {
        report(eager_seeds_obstacle(facts.name));
      }
      for_each_tensor(arguments[i], [&](const at::Tensor& whole) {
        if (!is_plain(whole)) frame.step.barrier = facts.name;
        if (top_level) {
          const bool by_value = on_gpu && !facts.view && facts.base_name != "copy_";
          return note(frame, parameter.name, whole, access, by_value);
        }
        for_each_part(whole, [&](const at::Tensor& tensor) {
          // CPU kernels make temporaries unseen, which would pass for outside memory.
          const bool has_hidden_state =
              !frame.step.barrier.empty() &&
              !(device.is_cpu() && is_plain(whole) && frame.step.name.starts_with("aten::"));
          if (tensor.is_cpu() && !has_hidden_state && !known(tensor)) return;
          touch(frame, tensor, access, false);
        });
      });
      if (top_level && frame.step.arguments.size() == before) {
        const bool shown = is_printable(arguments[i]);
        frame.step.arguments.push_back(
            {parameter.name, digest_of(arguments[i]), 0, shown ? arguments[i] : c10::IValue{}});
      }
    }
  }

  bool known(const at::Tensor& tensor) {
    const std::scoped_lock lock{mutex};
    return buffer_index.knows(tensor);
  }

  const c10::Device device;
  Hooks* const hooks;
  /// The run counts as a call, so nothing may be changed for a graph's sake.
  bool real = false;
  Accumulators accumulators;

  /// Guards all below, since backward may run on other threads.
  std::recursive_mutex mutex;
  Record record;
  LiveBlocks blocks;
  BufferIndex buffer_index{record.buffers, blocks};
  Clauses clauses{record};

 private:
  static bool& inside_hook() {
    static thread_local bool inside = false;
    return inside;
  }

  void note_rnn_dropout(Frame& frame, const OperatorFacts& facts,
                        c10::ArrayRef<c10::IValue> arguments, const c10::IValue& state) {
    const c10::IValue* rate = facts.find(arguments, "dropout");
    for_each_tensor(state, [&](const at::Tensor& tensor) {
      const std::uint32_t index = touch(frame, tensor, Access::write, false);
      const std::scoped_lock lock{mutex};
      record.buffers[index].rnn_dropout = true;
      if (rate == nullptr || !rate->isDouble() || record.rnn_dropout) return;
      record.rnn_dropout = {WeakTensor{tensor.getIntrusivePtr()}, rate->toDouble()};
    });
  }

  OnObstacle on_obstacle_;
};

inline Frame::Frame(RecordBuilder& owner, std::string_view name) : builder(&owner), step{name} {
  const c10::Stream stream =
      c10::impl::VirtualGuardImpl{owner.device.type()}.getStream(owner.device);
  // A cached cast of a weight would be made once and then go stale.
  at::autocast::set_autocast_cache_enabled(false);
  owner.hook([&] {
    Record& record = owner.record;
    step.place = owner.clauses.place_of(record.steps.size());
    step.in_clause = owner.clauses.depth() > 0;
    if (std::ranges::count(record.streams, stream) == 0) record.streams.push_back(stream);
    const auto node = torch::autograd::get_current_node();
    record.backward |= static_cast<bool>(node);
    record.accumulates |= dynamic_cast<torch::autograd::AccumulateGrad*>(node.get()) != nullptr;
    owner.hooks->begin_step(stream);
  });
  current() = this;
}

inline void Frame::close() {
  if (current() != this) return;
  current() = nullptr;
  at::autocast::set_autocast_cache_enabled(autocast_cache);
  std::optional<Obstacle> obstacle;
  builder->hook([&] {
    for (const auto& [index, range] : host_reads) {
      std::vector<Range>& ranges = builder->record.buffers[index].read_by_host;
      if (std::ranges::count(uploads, index) == 0 && std::ranges::count(ranges, range) == 0)
        ranges.push_back(range);
    }
    // A mere view may be of any memory.
    if (step.reads.empty() && !writes_arguments) {
      for (Argument& argument : step.arguments) argument.address = 0;
    }
    obstacle = builder->hooks->end_step(step);
    builder->record.steps.push_back(std::move(step));
  });
  if (obstacle) builder->report(*std::move(obstacle));
}

}  // namespace reprise::detail
