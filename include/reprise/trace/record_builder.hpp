#pragma once

#include <ATen/autocast_mode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/core/leaf.hpp"
#include "reprise/trace/accumulators.hpp"
#include "reprise/trace/buffer_index.hpp"
#include "reprise/trace/clauses.hpp"
#include "reprise/trace/digest.hpp"
#include "reprise/trace/hooks.hpp"
#include "reprise/trace/host_slots.hpp"

namespace reprise::detail {

/// What the recorder does on meeting an obstacle. It throws before the operator runs.
enum class OnObstacle : std::uint8_t { note, throw_quickly, throw_with_line };

/// The part of the `Recorder` that writes steps, their arguments and their memory into the record.
class RecordBuilder : public Interceptor {
 public:
  RecordBuilder(c10::Device device, Hooks& hooks, OnObstacle on_obstacle)
      : device_(device), hooks_(&hooks), on_obstacle_(on_obstacle) {}

  /// The outputs count as the arguments of a last step, so two runs must agree on them as well.
  void add_outputs(const Bundled& outputs) {
    Frame frame{*this, "the body's return statement"};
    std::uint64_t structure = 0;
    for (const std::int64_t word : outputs.extents) structure = mix(structure, word);
    for (const at::Tensor& output : outputs.tensors) {
      if (output.defined()) note(frame, "result", output, Access::read, !device_.is_cpu());
    }
    frame.step.arguments.push_back({"result", structure});
    frame.close();
  }

  [[nodiscard]] const LiveBlocks& blocks() const { return blocks_; }
  void on_allocation(Range block) {
    if (inside_hook() || active_interceptor() != this) return;
    blocks_.add(block);
    Frame* frame = current_frame();
    if (frame != nullptr && !frame->iterates) frame->step.writes.push_back(block);
  }
  /// Tells whether the block had been allocated by this run.
  bool on_free(std::uintptr_t address) { return blocks_.remove(address); }

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] const Record& record() const { return record_; }
  [[nodiscard]] const HostSlots& hosts() const { return hosts_; }

  [[nodiscard]] bool is_real() const override { return real; }

  /// The run counts as a call, so nothing may be changed for a graph's sake.
  bool real = false;
  Accumulators accumulators;

 protected:
  /// The outermost operator of a step that has a kernel of its own. It is what a break leaves out.
  struct LeafCall {
    const OperatorFacts* facts;
    std::size_t occurrence = 0;
    std::optional<BreakKind> kind{};
    const BreakCall* planned = nullptr;
    bool superseded = false;
  };

  /// The step that this thread is in. It enters the record even if its operator throws.
  struct Frame {
    Frame(RecordBuilder& owner, std::string_view name)
        : builder(&owner),
          step{name},
          stream(c10::impl::VirtualGuardImpl{owner.device_.type()}.getStream(owner.device_)),
          autocast_cache(at::autocast::is_autocast_cache_enabled()) {
      // A cached cast of a weight would be made once and then go stale.
      at::autocast::set_autocast_cache_enabled(false);
      owner.hook([&] {
        step.place = owner.clauses_.place_of(owner.record_.steps.size());
        step.in_clause = owner.clauses_.depth() > 0;
        auto& streams = owner.record_.streams;
        if (std::find(streams.begin(), streams.end(), stream) == streams.end()) {
          streams.push_back(stream);
        }
        const auto node = torch::autograd::get_current_node();
        owner.record_.backward |= static_cast<bool>(node);
        owner.record_.accumulates |=
            dynamic_cast<torch::autograd::AccumulateGrad*>(node.get()) != nullptr;
        owner.hooks_->begin_step(stream);
      });
      current_frame() = this;
    }
    Frame(Frame&&) = delete;
    ~Frame() {
      quietly([&] { close(); });
    }

    void close() {
      if (current_frame() != this) return;
      current_frame() = nullptr;
      at::autocast::set_autocast_cache_enabled(autocast_cache);
      std::optional<Obstacle> obstacle;
      builder->hook([&] {
        for (const auto& [index, range] : host_reads) {
          auto& ranges = builder->record_.buffers[index].read_by_host;
          const bool copied = std::find(uploads.begin(), uploads.end(), index) != uploads.end();
          if (!copied && std::find(ranges.begin(), ranges.end(), range) == ranges.end()) {
            ranges.push_back(range);
          }
        }
        // A mere view may be of any memory.
        if (step.reads.empty() && !writes_arguments) {
          for (Argument& argument : step.arguments) argument.address = 0;
        }
        obstacle = builder->hooks_->end_step(step);
        builder->record_.steps.push_back(std::move(step));
      });
      if (obstacle) builder->report(*std::move(obstacle));
    }

    RecordBuilder* builder;
    Step step;
    c10::Stream stream;
    bool autocast_cache;
    bool counts_versions =
        !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
    bool works_on_device = false;
    bool writes_arguments = false;
    bool reads_data = false;  ///< As opposed to constants; for CPU runs only.
    /// The generators that an operator of this step has swapped for their stand-ins.
    c10::SmallVector<const c10::GeneratorImpl*, 2> swapped;
    bool reported = false;
    std::vector<std::pair<std::uint32_t, Range>> host_reads;
    /// Pinned buffers that the device, not the host, reads or writes.
    std::vector<std::uint32_t> uploads;
    LeafCall* leaf = nullptr;
    /// The names of its leaves so far.
    c10::SmallVector<const char*, 8> leaves;
    /// All that `eagerly` does is allowed.
    bool in_region = false;
    /// One of libtorch's operators has drawn on the device.
    bool drew = false;
    /// A break has written to host memory of an earlier step.
    bool adopts = false;
    /// The upload of a constant is under way, which may go through temporaries.
    bool uploading = false;
    /// The further iterations of a loop are.
    bool iterates = false;
  };

  [[nodiscard]] bool capturing() const { return on_obstacle_ != OnObstacle::note; }

  static Frame*& current_frame() {
    static thread_local Frame* frame = nullptr;
    return frame;
  }
  static bool& inside_hook() {
    static thread_local bool inside = false;
    return inside;
  }

  /// Runs the recorder's own work: under its lock, and unrecorded.
  void hook(c10::function_ref<void()> work) {
    const std::scoped_lock lock{mutex_};
    const Unrecorded unrecorded;
    const bool outer = std::exchange(inside_hook(), true);
    const auto leave = c10::make_scope_exit([&] { inside_hook() = outer; });
    work();
  }

  [[gnu::cold]] void report(Obstacle obstacle) {
    const bool throws = capturing();
    Frame* frame = current_frame();
    if (frame != nullptr && frame->in_region) return;
    if (frame != nullptr && std::exchange(frame->reported, true) && !throws) return;
    if (const auto node = torch::autograd::get_current_node()) {
      obstacle.subject += " in the backward pass, under " + node->name();
    }
    hook([&] {
      if (record_.obstacles.size() == 64) return;
      obstacle.site = CallSite::here();
      record_.obstacles.push_back(obstacle);
    });
    if (on_obstacle_ == OnObstacle::throw_with_line) throw Exception{obstacle.located()};
    if (throws) throw Exception{obstacle.error()};
  }

  void start_device_work(Frame& frame) {
    if (std::exchange(frame.works_on_device, true)) return;
    std::optional<Obstacle> obstacle;
    hook([&] { obstacle = hooks_->on_device_work(frame.step); });
    if (obstacle) report(*std::move(obstacle));
  }

  /// Notes that the step uses `tensor`, and gives its buffer's index.
  std::uint32_t touch(Frame& frame, const at::Tensor& tensor, Access access, bool top_level) {
    Step& step = frame.step;
    std::uint32_t index = 0;
    std::string_view clause;
    hook([&] {
      const bool fresh = !buffer_index_.knows(tensor);
      index = buffer_index_.enter(tensor, Origin::outside, step.name, record_.steps.size());
      Buffer& buffer = record_.buffers[index];
      if ((top_level || fresh) && buffer.origin != Origin::local && buffer_index_.meet(tensor)) {
        buffer.owners.emplace_back(tensor.getIntrusivePtr());
        if (buffer.origin != Origin::input) hooks_->on_owner(tensor);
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
      if (buffer.origin != Origin::local) hooks_->on_access(tensor, buffer, access);
      if (writes) clauses_.before_write(tensor, index, access, device_);
      if (writes && !buffer.written()) buffer.writer = step.name;
      buffer.versioned |= writes && access != Access::write_quietly && frame.counts_versions;
      (writes ? step.writes : step.reads).push_back(range);
      step.buffers.push_back(index);
      frame.writes_arguments |= writes;
      if (top_level && writes && frame.reads_data) buffer.constant = false;
      if (tensor.is_cpu() && !device_.is_cpu() && buffer.origin == Origin::outside && !writes &&
          !frame.in_region) {
        frame.host_reads.emplace_back(index, range);
      }
    });
    if (!clause.empty())
      report(torch::autograd::get_current_node() ? backward_through_flow()
                                                 : escapes_from(clause, step.name));
    if (access != Access::none && !tensor.is_cpu() && tensor.device() != device_) {
      report(other_device_obstacle(step.name, tensor.device(), device_));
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
        const bool placed = literal || record_.buffers[index].origin != Origin::input;
        argument.digest =
            mix(argument.digest, layout_digest(*tensor.unsafeGetTensorImpl(), placed));
        if (literal || (feeds_device && tensor.is_cpu() && access < Access::write &&
                        !hosts_.changes(tensor))) {
          argument.digest = mix(argument.digest, digest_contents(tensor));
          if (tensor.dim() == 0 && tensor.has_storage() && !tensor._is_zerotensor()) {
            argument.shown = tensor.item();
          }
        } else if (const Buffer& buffer = record_.buffers[index];
                   buffer.origin != Origin::outside) {
          argument.digest = mix(argument.digest, clauses_.place_of(buffer.identity));
        } else if (tensor.device() == device_) {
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
          const std::scoped_lock lock{mutex_};
          const std::uint32_t index =
              buffer_index_.enter(tensor, Origin::local, frame.step.name, record_.steps.size());
          Buffer& buffer = record_.buffers[index];
          if (buffer.origin != Origin::local) {
            buffer_index_.meet(tensor);  // A view made here owns nothing.
          } else if (top_level && buffer.identity == record_.steps.size()) {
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
              !(device_.is_cpu() && is_plain(whole) && frame.step.name.starts_with("aten::"));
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

  void note_rnn_dropout(Frame& frame, const OperatorFacts& facts,
                        c10::ArrayRef<c10::IValue> arguments, const c10::IValue& state) {
    const c10::IValue* rate = facts.find(arguments, "dropout");
    for_each_tensor(state, [&](const at::Tensor& tensor) {
      const std::uint32_t index = touch(frame, tensor, Access::write, false);
      const std::scoped_lock lock{mutex_};
      record_.buffers[index].rnn_dropout = true;
      if (rate == nullptr || !rate->isDouble() || record_.rnn_dropout) return;
      record_.rnn_dropout = {WeakTensor{tensor.getIntrusivePtr()}, rate->toDouble()};
    });
  }

  bool known(const at::Tensor& tensor) {
    const std::scoped_lock lock{mutex_};
    return buffer_index_.knows(tensor);
  }

  c10::Device device_;
  Hooks* hooks_;
  OnObstacle on_obstacle_;
  std::recursive_mutex mutex_;  // Backward runs on other threads.
  std::atomic<bool> finished_ = false;
  Record record_;
  LiveBlocks blocks_;
  BufferIndex buffer_index_{record_.buffers, blocks_};
  HostSlots hosts_{record_, buffer_index_, !device_.is_cpu(), capturing()};
  Clauses clauses_{record_};
};

}  // namespace reprise::detail
