#pragma once

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/trace/fft.hpp"
#include "reprise/trace/flow_recorder.hpp"
#include "reprise/trace/settings.hpp"

namespace reprise::detail {

/// Sees each operator of one run, the memory it reads and writes, and its host arguments.
/// With a CPU `device` it judges the run as if it were on a GPU. The tag keeps the first
/// release's headers, in another library of the process, from taking it for a recorder of theirs.
class [[gnu::abi_tag("reprise_7")]] Recorder final : public FlowRecorder {
 public:
  using FlowRecorder::FlowRecorder;

  /// Ends the recording. Threads that still carry the recorder pass through it from now on.
  Record finish() {
    const std::scoped_lock lock{mutex_};
    finished_ = true;
    cleanup_ = {};
    accumulators.release();
    windows_.close();
    if (!capturing()) {
      const std::vector<Obstacle> refused = obstacles_of(record_.breaks, allowances.waits);
      record_.obstacles.insert(record_.obstacles.begin(), refused.begin(), refused.end());
    }
    return std::move(record_);
  }

  /// Has `cleanup` run before each further operator, until it ends the recording.
  void abandon(std::function<void()> cleanup) {
    const std::scoped_lock lock{mutex_};
    cleanup_ = std::move(cleanup);
    finished_ = true;
  }

  void on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   std::vector<c10::IValue>& stack) override {
    if (finished_) {
      std::unique_lock lock{mutex_};
      const auto cleanup = cleanup_;
      lock.unlock();
      if (cleanup) cleanup();  // It may destroy this object.
      op.redispatchBoxed(keys, &stack);
      return;
    }
    const OperatorFacts& facts = facts_of(op);
    if (facts.transparent) {
      op.redispatchBoxed(keys, &stack);
    } else if (Frame* loop = iterating()) {
      const auto arguments =
          c10::ArrayRef<c10::IValue>(stack).slice(stack.size() - facts.parameters.size());
      run_again(*loop, facts, arguments, device_of(arguments),
                [&] { op.redispatchBoxed(keys, &stack); });
    } else if (Frame* outer = current_frame()) {
      run(*outer, false, op, facts, keys, stack);
    } else if (!open_window(facts, stack) && !split_convolution_backward(op, facts, keys, stack)) {
      run_step(op, facts, keys, stack);
    }
  }

  void on_launch(const Launch& launch, c10::function_ref<void()> enqueue) override {
    if (finished_) return enqueue();
    if (Frame* loop = iterating()) {
      for (const at::Tensor& tensor : launch.writes) write_again(*loop, tensor, access_of(launch));
      return launch_again(*loop, enqueue);
    }
    std::optional<Frame> own;
    Frame& frame =
        current_frame() != nullptr ? *current_frame() : own.emplace(*this, intern(launch.name));
    CallScope call{*this, frame.step};
    if (launch.call && hooks_->logs_calls()) call.begin([&] { return launch.call; }, false);
    for (const at::Tensor& tensor : launch.reads) note(frame, "input", tensor, Access::read);
    for (const at::Tensor& tensor : launch.writes) note(frame, "output", tensor, access_of(launch));
    frame.step.arguments.push_back({"launch parameters", digest_of(launch.host_bytes)});
    if (launch.opaque) frame.step.barrier = frame.step.name;
    if (launch.keep_alive) {
      const std::scoped_lock lock{mutex_};
      record_.keep_alive.push_back(launch.keep_alive);
    }
    start_device_work(frame);
    enqueue();
    call.end({});
    if (!own) return;
    end_shortcut(frame, nullptr, {}, {});
    follow_windows();
  }

  Bundled on_region(const HostRegion& region, const Tensors& in) override {
    Bundled out = RegionRecorder::on_region(region, in);
    if (current_frame() == nullptr) follow_windows();
    return out;
  }

  void on_watch(Precondition precondition) override {
    const std::scoped_lock lock{mutex_};
    if (iterating() == nullptr) record_.preconditions.push_back(std::move(precondition));
  }

  /// The callback through which fused TorchScript kernels, which bypass the dispatcher, are seen.
  static at::RecordFunctionCallback fused_kernel_callback() {
    struct Context : at::ObserverContext {
      std::optional<Frame> frame;
    };
    const auto start = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
      if (current_frame() != nullptr || !std::string_view{call.name()}.starts_with("fused_")) {
        return nullptr;
      }
      auto* recorder = dynamic_cast<Recorder*>(active_interceptor());
      if (recorder == nullptr || recorder->finished_) return nullptr;
      auto context = std::make_unique<Context>();
      context->frame.emplace(*recorder, intern(call.name())).step.fused = true;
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
        recorder->hook([&] { recorder->accumulators.before_node(); });
      return nullptr;
    };
    return at::RecordFunctionCallback{start}.scopes({at::RecordScope::BACKWARD_FUNCTION});
  }

 private:
  /// Tells the hooks of one call, and of its end even if it throws.
  class CallScope {
   public:
    CallScope(Recorder& recorder, const Step& step) : recorder_(&recorder), step_(&step) {}
    CallScope(CallScope&&) = delete;
    ~CallScope() {
      quietly([&] { close(nullptr); });
    }

    void begin(c10::function_ref<std::shared_ptr<Call>()> description, bool view) {
      recorder_->hook([&] { recorder_->hooks_->begin_call(*step_, description(), view); });
      open_ = true;
    }
    void end(c10::ArrayRef<c10::IValue> results) { close(&results); }

   private:
    void close(const c10::ArrayRef<c10::IValue>* results) {
      if (!std::exchange(open_, false)) return;
      recorder_->hook([&] { recorder_->hooks_->end_call(*step_, results); });
    }

    Recorder* recorder_;
    const Step* step_;
    bool open_ = false;
  };

  static Access access_of(const Launch& launch) {
    return launch.call || launch.writes_all ? Access::write : Access::write_part;
  }

  /// Null unless the hooks have a rule for it, and its tensors are ordinary ones.
  std::shared_ptr<Call> call_of(const c10::OperatorHandle& op, const OperatorFacts& facts,
                                c10::ArrayRef<c10::IValue> arguments) const {
    if (!hooks_->has_rule(facts)) return nullptr;
    Call call{facts.name, {}, {}, [op](std::vector<c10::IValue>& stack) { op.callBoxed(stack); }};
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (!describe(call.arguments, facts.parameters[i].name, arguments[i], device_))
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
    return std::make_shared<Call>(std::move(call));
  }

  const OperatorFacts& facts_of(const c10::OperatorHandle& op) {
    const std::scoped_lock lock{mutex_};
    auto known = facts_.find(&op.schema());
    if (known == facts_.end()) known = facts_.emplace(&op.schema(), facts_about(op)).first;
    return known->second;
  }

  /// Where the operator runs: on the device of its first argument that is not on the CPU.
  c10::Device device_of(c10::ArrayRef<c10::IValue> arguments) const {
    c10::Device device = c10::kCPU;
    for (const c10::IValue& argument : arguments) {
      if (argument.isDevice() && device.is_cpu()) device = argument.toDevice();
      for_each_tensor(argument, [&](const at::Tensor& tensor) {
        if (device.is_cpu()) device = tensor.device();
      });
    }
    if (!device.is_cuda() || device.has_index()) return device;
    return device_.is_cuda() ? device_ : c10::impl::VirtualGuardImpl{c10::kCUDA}.getDevice();
  }

  void judge(Frame& frame, bool top_level, const OperatorFacts& facts,
             c10::ArrayRef<c10::IValue> arguments, c10::Device where) {
    const std::string_view name = frame.step.name;
    if (device_.is_cpu()) {
      if (top_level && frame.reads_data && facts.would_sync(arguments)) {
        const bool number = is_any_of(facts.base_name, {"item", "_local_scalar_dense"});
        note_wait(frame,
                  number && !c10::isIntegralType(arguments[0].toTensor().scalar_type(), true));
      }
    } else if (where.is_cpu()) {
      if (facts.draws(arguments)) report(host_random_obstacle(name));
      if (!top_level) return;
      hook([&] {
        for (const std::uint32_t index : frame.step.buffers) {
          Buffer& buffer = record_.buffers[index];
          const auto written = [&](Range range) { return range.overlaps(buffer.range); };
          buffer.written_by_host |=
              std::any_of(frame.step.writes.begin(), frame.step.writes.end(), written);
        }
      });
    } else if (facts.syncs) {
      on_break(frame, BreakKind::wait, facts.name);
    } else if (!facts.view && !only_allocates(facts) && where.is_cuda()) {
      if (where != device_) report(other_device_obstacle(name, where, device_));
      start_device_work(frame);
    }
  }

  /// In deterministic mode libtorch fills new tensors with NaN.
  static bool only_allocates(const OperatorFacts& facts) {
    return facts.base_name.starts_with("empty") && !at::globalContext().deterministicAlgorithms();
  }

  void run_step(const c10::OperatorHandle& op, const OperatorFacts& facts, c10::DispatchKeySet keys,
                Stack& stack) {
    const std::size_t base = stack.size() - facts.parameters.size();
    const auto top = [&] { return c10::ArrayRef<c10::IValue>(stack).slice(base); };
    const bool item = facts.base_name == "item";
    const Stack arguments = item || wants_shortcuts() ? top().vec() : Stack{};
    const std::uint64_t places = places_of(arguments);
    Frame frame{*this, facts.name};
    run(frame, true, op, facts, keys, stack);
    bool skipped = frame.works_on_device || frame.step.learned != 0;
    for_each_tensor_of(top(), [&](const at::Tensor& result) {
      skipped |= !result.is_cpu() && (!facts.view || !frame.step.writes.empty());
    });
    end_shortcut(frame, &op.schema(), arguments, top(), skipped || item,
                 places == places_of(arguments));
    if (item) review_item(arguments[0].toTensor(), stack.back());
    follow_windows();
  }

  /// Changes if one of the tensors is moved or reshaped in place.
  static std::uint64_t places_of(c10::ArrayRef<c10::IValue> arguments) {
    std::uint64_t digest = 0;
    for_each_tensor_of(arguments, [&](const at::Tensor& tensor) {
      if (!is_plain(tensor)) return;
      digest =
          mix(mix(digest, layout_digest(*tensor.unsafeGetTensorImpl())), range_of(tensor).begin);
    });
    return digest;
  }

  void run(Frame& frame, bool top_level, const c10::OperatorHandle& op, const OperatorFacts& facts,
           c10::DispatchKeySet keys, std::vector<c10::IValue>& stack) {
    const std::size_t base = stack.size() - facts.parameters.size();
    const auto arguments = c10::ArrayRef<c10::IValue>(stack).slice(base);
    const c10::Device where = device_of(arguments);
    if (device_.is_cpu()) hooks_->on_device(where);
    const auto uploaded =
        c10::make_scope_exit([&frame, outer = frame.uploading] { frame.uploading = outer; });
    CallScope call{*this, frame.step};
    if (hooks_->logs_calls()) call.begin([&] { return call_of(op, facts, arguments); }, facts.view);
    if (facts.barrier) frame.step.barrier = facts.name;
    frame.step.unordered |= facts.unordered && !takes_integers(arguments, facts);
    if (facts.base_name == "_cudnn_init_dropout_state") {
      hook([&] { record_.rnn_dropout_rebuilt = true; });
    }
    note_arguments(frame, top_level, facts, arguments, where.is_cuda());
    disarm(facts, std::span{stack}.subspan(base));
    Inspector* const inspector = frame.in_region ? nullptr : hooks_->inspector;
    if (inspector != nullptr) hook([&] { inspector->before(facts, arguments, top_level); });
    if (facts.base_name == "is_pinned" && capturing() &&
        hosts_.slot_of(arguments[0].toTensor()) != nullptr) {
      stack.resize(base);
      return stack.push_back(false);
    }
    LeafScope leaf{*this, frame, facts, keys, arguments, where};
    if (leaf.planned()) {
      register_backend(op);
      keys = keys.add(backend_key);
    } else if (!frame.in_region) {
      judge(frame, top_level, facts, arguments, where);
      if (facts.base_name == "copy_" && !device_.is_cpu() &&
          handle_transfer(frame, top_level, &stack[base])) {
        return stack.resize(base + 1);
      }
    }
    if (facts.product && where.is_cuda()) hook([&] { hooks_->on_product(frame.step); });

    if (device_.is_cuda() && is_any_of(facts.base_name, {"_fft_r2c", "_fft_c2r", "_fft_c2c"})) {
      keys = keys.add(fft_key);
    }
    try {
      with_generators(frame, facts, arguments, where, [&] { op.redispatchBoxed(keys, &stack); });
    } catch (...) {
      leaf.end({}, std::current_exception());
      throw;
    }
    // It may be an index, for which any place will do there.
    if (clauses_.in_vain() && facts.base_name == "_local_scalar_dense" && where == device_ &&
        frame.reads_data && stack.back().isInt()) {
      stack.back() = 0;
    }
    const auto results = c10::ArrayRef<c10::IValue>(stack).slice(base);
    if (inspector != nullptr && top_level) hook([&] { inspector->after(facts, results); });
    note_results(frame, results, top_level);
    leaf.end(results, nullptr);
    call.end(results);
  }

  /// Sums of integers are exact in any order.
  static bool takes_integers(c10::ArrayRef<c10::IValue> arguments, const OperatorFacts& facts) {
    return !facts.base_name.empty() && !arguments.empty() && arguments[0].isTensor() &&
           arguments[0].toTensor().defined() &&
           c10::isIntegralType(arguments[0].toTensor().scalar_type(), true);
  }

  /// Makes two steps of one, so that weight gradients can run beside input gradients.
  bool split_convolution_backward(const c10::OperatorHandle& op, const OperatorFacts& facts,
                                  c10::DispatchKeySet keys, std::vector<c10::IValue>& stack) {
    if (facts.base_name != "convolution_backward" || facts.parameters.size() != 11 ||
        device_.is_cpu()) {
      return false;
    }
    const auto mask = stack.back().toBoolList();
    if (!mask[0] || (!mask[1] && !mask[2])) return false;
    std::vector<c10::IValue> rest(stack.end() - 11, stack.end());
    rest.back() = c10::List<bool>{false, mask.get(1), mask.get(2)};
    stack.back() = c10::List<bool>{true, false, false};
    on_operator(op, keys, stack);
    on_operator(op, keys, rest);
    std::move(rest.begin() + 1, rest.end(), stack.end() - 2);
    return true;
  }

  std::unordered_map<const c10::FunctionSchema*, OperatorFacts> facts_;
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
