#pragma once

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/torch/fft.hpp"
#include "reprise/torch/settings.hpp"
#include "reprise/trace/flow_recorder.hpp"
#include "reprise/trace/host_steps.hpp"
#include "reprise/trace/transfers.hpp"

namespace reprise::detail {

/// Sees each operator of one run, the memory it reads and writes, and its host arguments.
/// With a CPU `device` it judges the run as if it were on a GPU. The tag keeps the first
/// release's headers, in another library of the process, from taking it for a recorder of theirs.
class [[gnu::abi_tag("reprise_8")]] Recorder final : public Interceptor {
 public:
  Recorder(c10::Device device, Hooks& hooks, OnObstacle on_obstacle)
      : builder_(device, hooks, on_obstacle) {}

  [[nodiscard]] c10::Device device() const { return builder_.device; }
  [[nodiscard]] const Record& record() const { return builder_.record; }
  [[nodiscard]] const LiveBlocks& blocks() const { return builder_.blocks; }
  Accumulators& accumulators() { return builder_.accumulators; }

  /// Makes the run count as a call, so that nothing is changed for a graph's sake.
  void make_real() { builder_.real = true; }
  [[nodiscard]] bool is_real() const override { return builder_.real; }
  void follow(ClauseRecorder::Path path) { clauses_.follow(path); }
  void leave_default_generator() { draws_.leave_default_generator(); }

  void add_input(const at::Tensor& tensor, LeafKind kind, std::size_t position) {
    builder_.add_input(tensor, kind, position);
  }
  void add_outputs(const Bundled& outputs) { builder_.add_outputs(outputs); }

  void on_allocation(Range block) {
    if (active_interceptor() == this) builder_.add_allocation(block);
  }
  /// Tells whether the block had been allocated by this run.
  bool on_free(std::uintptr_t address) { return builder_.blocks.remove(address); }

  /// Ends the forward pass, which has so many `results`, and gives made-up gradients for those.
  Tensors pause(std::size_t results, std::function<Tensors()> make_seeds) {
    return record_pause(builder_, {record().steps.size(), results, std::move(make_seeds)}, eager);
  }

  /// Ends the recording. Threads that still carry the recorder pass through it from now on.
  Record finish() {
    const std::scoped_lock lock{builder_.mutex};
    finished_ = true;
    cleanup_ = {};
    accumulators().release();
    windows_.close();
    const auto large = std::ranges::find_if(record().buffers, is_too_large_to_watch);
    if (large != record().buffers.end())
      builder_.record.breaks.push_back(
          {BreakKind::host_data, 0, std::string{large->first_operator}});
    return std::move(builder_.record);
  }

  /// Has `cleanup` run before each further operator, until it ends the recording.
  void abandon(std::function<void()> cleanup) {
    const std::scoped_lock lock{builder_.mutex};
    cleanup_ = std::move(cleanup);
    finished_ = true;
  }

  void on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   std::vector<c10::IValue>& stack) override {
    if (finished_) {
      std::unique_lock lock{builder_.mutex};
      const auto cleanup = cleanup_;
      lock.unlock();
      if (cleanup) cleanup();  // It may destroy this object.
      op.redispatchBoxed(keys, &stack);
      return;
    }
    const OperatorFacts& facts = facts_of(op);
    if (facts.transparent) {
      op.redispatchBoxed(keys, &stack);
    } else if (Frame* loop = ClauseRecorder::iterating()) {
      const auto arguments =
          c10::ArrayRef<c10::IValue>(stack).slice(stack.size() - facts.parameters.size());
      clauses_.run_again(*loop, facts, arguments, device_of(arguments),
                         [&] { op.redispatchBoxed(keys, &stack); });
    } else if (Frame* outer = Frame::current()) {
      run(*outer, false, op, facts, keys, stack);
    } else if (!open_window(facts, stack) && !split_convolution_backward(op, facts, keys, stack)) {
      run_step(op, facts, keys, stack);
    }
  }

  void on_launch(const Launch& launch, c10::function_ref<void()> enqueue) override {
    if (finished_) return enqueue();
    if (Frame* loop = ClauseRecorder::iterating()) {
      for (const at::Tensor& tensor : launch.writes)
        clauses_.write_again(*loop, tensor, access_of(launch));
      return clauses_.launch_again(*loop, enqueue);
    }
    std::optional<Frame> own;
    Frame& frame = Frame::current() != nullptr ? *Frame::current()
                                               : own.emplace(builder_, intern(launch.name));
    CallScope call{builder_, frame.step};
    if (launch.call && builder_.hooks->logs_calls()) call.begin([&] { return launch.call; }, false);
    for (const at::Tensor& tensor : launch.reads)
      builder_.note(frame, "input", tensor, Access::read);
    for (const at::Tensor& tensor : launch.writes)
      builder_.note(frame, "output", tensor, access_of(launch));
    frame.step.arguments.push_back({"launch parameters", digest_of(launch.host_bytes)});
    if (launch.opaque) frame.step.barrier = frame.step.name;
    if (launch.keep_alive) {
      const std::scoped_lock lock{builder_.mutex};
      builder_.record.keep_alive.push_back(launch.keep_alive);
    }
    builder_.start_device_work(frame);
    enqueue();
    call.end({});
    if (!own) return;
    frame.close();
    follow_windows();
  }

  Bundled on_region(const HostRegion& region, const Tensors& in) override {
    if (finished_ || Frame::current() != nullptr) return region(in);
    Bundled out = record_region(builder_, region, in);
    follow_windows();
    return out;
  }

  std::optional<Bundled> on_loop(LoopRun& run) override {
    return finished_ ? std::nullopt : flow_.record(run);
  }

  std::optional<Bundled> on_cond(const Cond& cond) override {
    return finished_ ? std::nullopt : flow_.record(cond);
  }

  void on_watch(Precondition precondition) override {
    const std::scoped_lock lock{builder_.mutex};
    if (ClauseRecorder::iterating() == nullptr)
      builder_.record.preconditions.push_back(std::move(precondition));
  }

  /// The callback through which fused TorchScript kernels, which bypass the dispatcher, are seen.
  static at::RecordFunctionCallback fused_kernel_callback() {
    struct Context : at::ObserverContext {
      std::optional<Frame> frame;
    };
    const auto start = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
      if (Frame::current() != nullptr || !std::string_view{call.name()}.starts_with("fused_")) {
        return nullptr;
      }
      auto* recorder = dynamic_cast<Recorder*>(active_interceptor());
      if (recorder == nullptr || recorder->finished_) return nullptr;
      auto context = std::make_unique<Context>();
      context->frame.emplace(recorder->builder_, intern(call.name())).step.fused = true;
      return context;
    };
    const auto end = [](const at::RecordFunction&, at::ObserverContext* context) {
      if (context != nullptr) static_cast<Context*>(context)->frame.reset();
    };
    return at::RecordFunctionCallback{start, end}.scopes({at::RecordScope::FUNCTION});
  }

  /// The callback through which each node of a backward pass is seen before it runs.
  static at::RecordFunctionCallback backward_node_callback() {
    const auto start = [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> {
      auto* recorder = dynamic_cast<Recorder*>(active_interceptor());
      if (recorder != nullptr && !recorder->finished_)
        recorder->builder_.hook([&] { recorder->accumulators().before_node(); });
      return nullptr;
    };
    return at::RecordFunctionCallback{start}.scopes({at::RecordScope::BACKWARD_FUNCTION});
  }

  /// Whether a `narrow` whose start lies on the device becomes a window, and not a wait.
  bool opens_windows = true;
  /// For a captured run, an eager one on the same inputs.
  const Record* eager = nullptr;

 private:
  /// Tells the hooks of one call, and of its end even if it throws.
  class CallScope {
   public:
    CallScope(RecordBuilder& builder, const Step& step) : builder_(&builder), step_(&step) {}
    CallScope(CallScope&&) = delete;
    ~CallScope() {
      quietly([&] { close(nullptr); });
    }

    void begin(c10::function_ref<std::shared_ptr<Call>()> description, bool view) {
      builder_->hook([&] { builder_->hooks->begin_call(*step_, description(), view); });
      open_ = true;
    }
    void end(c10::ArrayRef<c10::IValue> results) { close(&results); }

   private:
    void close(const c10::ArrayRef<c10::IValue>* results) {
      if (!std::exchange(open_, false)) return;
      builder_->hook([&] { builder_->hooks->end_call(*step_, results); });
    }

    RecordBuilder* builder_;
    const Step* step_;
    bool open_ = false;
  };

  static Access access_of(const Launch& launch) {
    return launch.call || launch.writes_all ? Access::write : Access::write_part;
  }

  /// Null unless the hooks have a rule for it, and its tensors are ordinary ones.
  std::shared_ptr<Call> call_of(const c10::OperatorHandle& op, const OperatorFacts& facts,
                                c10::ArrayRef<c10::IValue> arguments) const {
    if (!builder_.hooks->has_rule(facts)) return nullptr;
    Call call{facts.name, {}, {}, [op](std::vector<c10::IValue>& stack) { op.callBoxed(stack); }};
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (!describe(call.arguments, facts.parameters[i].name, arguments[i], builder_.device))
        return nullptr;
    }
    if (facts.product) call.tf32 = products_may_use_tf32();
    if (facts.product && !call.tf32) {
      // The body may have switched TF32 off only for a while.
      call.run = [op](std::vector<c10::IValue>& stack) {
        const at::NoTF32Guard precise;
        op.callBoxed(stack);
      };
    }
    if (const CallArgument* allowed = call.find("allow_tf32")) call.tf32 = allowed->host.toBool();
    if (facts.base_name == "convolution_backward") {
      call.may_use_cudnn = at::globalContext().userEnabledCuDNN();
      call.tf32 = convolutions_may_use_tf32();
    }
    return std::make_shared<Call>(std::move(call));
  }

  /// Where the operator runs: on the device of its first argument that is not on the CPU.
  [[nodiscard]] c10::Device device_of(c10::ArrayRef<c10::IValue> arguments) const {
    const c10::Device device = detail::device_of(arguments);
    if (!device.is_cuda() || device.has_index()) return device;
    return builder_.device.is_cuda() ? builder_.device
                                     : c10::impl::VirtualGuardImpl{c10::kCUDA}.getDevice();
  }

  void judge(Frame& frame, bool top_level, const OperatorFacts& facts,
             c10::ArrayRef<c10::IValue> arguments, c10::Device where) {
    const std::string_view name = frame.step.name;
    if (builder_.device.is_cpu()) {
      if (top_level && frame.reads_data && facts.would_sync(arguments))
        builder_.add_break(frame, BreakKind::wait, name);
    } else if (where.is_cpu()) {
      if (facts.draws(arguments)) builder_.report(host_random_obstacle(name));
      if (!top_level) return;
      builder_.hook([&] {
        for (const std::uint32_t index : frame.step.buffers) {
          Buffer& buffer = builder_.record.buffers[index];
          const auto written = [&](Range range) { return range.overlaps(buffer.range); };
          buffer.written_by_host |=
              std::any_of(frame.step.writes.begin(), frame.step.writes.end(), written);
        }
      });
    } else if (facts.syncs) {
      builder_.add_break(frame, BreakKind::wait, facts.name);
    } else if (!facts.view && !only_allocates(facts) && where.is_cuda()) {
      if (where != builder_.device)
        builder_.report(other_device_obstacle(name, where, builder_.device));
      builder_.start_device_work(frame);
    }
  }

  /// In deterministic mode libtorch fills new tensors with NaN.
  static bool only_allocates(const OperatorFacts& facts) {
    return facts.base_name.starts_with("empty") && !at::globalContext().deterministicAlgorithms();
  }

  void run_step(const c10::OperatorHandle& op, const OperatorFacts& facts, c10::DispatchKeySet keys,
                Stack& stack) {
    const std::size_t base = stack.size() - facts.parameters.size();
    if (facts.base_name == "select") note_indexing(builder_.record, stack.back());
    Frame frame{builder_, facts.name};
    run(frame, true, op, facts, keys, stack);
    if (frame.step.learned != 0)
      frame.step.learned = outcome_of(c10::ArrayRef<c10::IValue>(stack).slice(base));
    frame.close();
    follow_windows();
  }

  /// Answers a `narrow` whose start lies on the device. Tells whether the operator was one.
  bool open_window(const OperatorFacts& facts, Stack& stack) {
    if (!opens_windows || facts.base_name != "narrow") return false;
    const std::size_t base = stack.size() - facts.parameters.size();
    const auto place = Windows::Place::of(c10::ArrayRef<c10::IValue>(stack).slice(base), device());
    if (!place) return false;
    std::int64_t start = 0;
    if (!builder_.capturing() && !builder_.clauses.in_vain())
      builder_.hook([&] { start = place->start.item<std::int64_t>(); });
    if (!is_in_range(start, place->length, place->extent())) return false;

    const Buffer* source = builder_.buffer_index.find(place->start);
    if (source != nullptr && source->origin == Origin::input && !source->written() &&
        builder_.clauses.depth() == 0)
      builder_.record.index_limits.push_back({~source->identity, place->extent(), place->length});
    builder_.record.windows = true;
    stack.resize(base);
    stack.emplace_back(windows_.open(*place));
    return true;
  }

  /// Call this after each step.
  void follow_windows() {
    if (!windows_.empty()) windows_.follow(std::vector<Range>{record().steps.back().writes});
  }

  void run(Frame& frame, bool top_level, const c10::OperatorHandle& op, const OperatorFacts& facts,
           c10::DispatchKeySet keys, std::vector<c10::IValue>& stack) {
    const std::size_t base = stack.size() - facts.parameters.size();
    const auto arguments = c10::ArrayRef<c10::IValue>(stack).slice(base);
    const c10::Device where = device_of(arguments);
    if (builder_.device.is_cpu()) builder_.hooks->on_device(where);
    const auto uploaded =
        c10::make_scope_exit([&frame, outer = frame.uploading] { frame.uploading = outer; });
    CallScope call{builder_, frame.step};
    if (builder_.hooks->logs_calls())
      call.begin([&] { return call_of(op, facts, arguments); }, facts.view);
    if (facts.barrier) frame.step.barrier = facts.name;
    frame.step.unordered |= adds_in_no_fixed_order(facts, arguments);
    if (facts.base_name == "_cudnn_init_dropout_state") {
      builder_.hook([&] { builder_.record.rnn_dropout_rebuilt = true; });
    }
    builder_.note_arguments(frame, top_level, facts, arguments, where.is_cuda());
    clauses_.disarm(facts, std::span{stack}.subspan(base));
    Inspector* const inspector = frame.in_region ? nullptr : builder_.hooks->inspector;
    if (inspector != nullptr)
      builder_.hook([&] { inspector->before(facts, arguments, top_level); });
    if (!frame.in_region) {
      judge(frame, top_level, facts, arguments, where);
      if (facts.base_name == "copy_" && !builder_.device.is_cpu() &&
          handle_transfer(builder_, frame, top_level, &stack[base])) {
        return stack.resize(base + 1);
      }
    }
    if (facts.product && where.is_cuda())
      builder_.hook([&] { builder_.hooks->on_product(frame.step); });

    if (builder_.device.is_cuda() &&
        is_any_of(facts.base_name, {"_fft_r2c", "_fft_c2r", "_fft_c2c"})) {
      keys = keys.add(fft_key);
    }
    try {
      draws_.run(frame, facts, arguments, where, [&] { op.redispatchBoxed(keys, &stack); });
    } catch (...) {
      builder_.record.has_failed_operator = true;
      throw;
    }
    // It may be an index, for which any place will do there.
    if (builder_.clauses.in_vain() && facts.base_name == "_local_scalar_dense" &&
        where == builder_.device && frame.reads_data && stack.back().isInt()) {
      stack.back() = 0;
    }
    const auto results = c10::ArrayRef<c10::IValue>(stack).slice(base);
    if (inspector != nullptr && top_level) builder_.hook([&] { inspector->after(facts, results); });
    builder_.note_results(frame, results, top_level);
    call.end(results);
  }

  /// Whether the bits of this call's results may differ from one run to the next.
  static bool adds_in_no_fixed_order(const OperatorFacts& facts,
                                     c10::ArrayRef<c10::IValue> arguments) {
    // cuDNN's kernel for a single query varies, though so rarely that a few runs may not show it.
    if (facts.base_name == "_scaled_dot_product_cudnn_attention")
      return arguments[0].toTensor().size(-2) == 1;
    if (!facts.unordered) return false;
    // Sums of integers are exact in any order.
    return facts.base_name.empty() || arguments.empty() || !arguments[0].isTensor() ||
           !arguments[0].toTensor().defined() ||
           !c10::isIntegralType(arguments[0].toTensor().scalar_type(), true);
  }

  /// Makes a step of each gradient, so that weight gradients can run beside input gradients.
  bool split_convolution_backward(const c10::OperatorHandle& op, const OperatorFacts& facts,
                                  c10::DispatchKeySet keys, std::vector<c10::IValue>& stack) {
    if (facts.base_name != "convolution_backward" || facts.parameters.size() != 11 ||
        builder_.device.is_cpu()) {
      return false;
    }
    const auto mask = stack.back().toBoolList();
    const std::size_t first = mask[0] ? 0 : 1;
    if (!mask[first] || !(mask[2] || (first == 0 && mask[1]))) return false;
    std::vector<c10::IValue> rest(stack.end() - 11, stack.end());
    rest.back() = c10::List<bool>{false, first == 0 && mask[1], mask.get(2)};
    stack.back() = c10::List<bool>{first == 0, first == 1, false};
    on_operator(op, keys, stack);
    on_operator(op, keys, rest);
    const auto others = static_cast<std::ptrdiff_t>(2 - first);
    std::move(rest.end() - others, rest.end(), stack.end() - others);
    return true;
  }

  RecordBuilder builder_;
  DrawRecorder draws_{builder_};
  Windows windows_;
  ClauseRecorder clauses_{builder_, draws_, windows_};
  FlowRecorder flow_{builder_, clauses_, windows_};
  std::atomic<bool> finished_ = false;
  std::function<void()> cleanup_;
};

/// Sends this thread's operators to `recorder` while it lives.
class RecordingScope {
 public:
  [[nodiscard]] explicit RecordingScope(std::shared_ptr<Recorder> recorder)
      : info_((process(), interceptor_slot()), std::move(recorder)),
        callbacks_{at::addThreadLocalCallback(Recorder::fused_kernel_callback()),
                   at::addThreadLocalCallback(Recorder::backward_node_callback())} {
    c10::impl::tls_set_dispatch_key_included(recording_key, true);
  }
  RecordingScope(RecordingScope&&) = delete;
  ~RecordingScope() {
    c10::impl::tls_set_dispatch_key_included(recording_key, false);
    for (const at::CallbackHandle callback : callbacks_)
      quietly([&] { at::removeCallback(callback); });
  }

 private:
  c10::DebugInfoGuard info_;
  std::array<at::CallbackHandle, 2> callbacks_;
};

}  // namespace reprise::detail
