#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "reprise/capture/captured_copies.hpp"
#include "reprise/capture/captured_marks.hpp"
#include "reprise/capture/draw_positions.hpp"
#include "reprise/capture/reuse.hpp"
#include "reprise/core/event.hpp"
#include "reprise/cuda/kernel_arguments.hpp"
#include "reprise/optimize/freezer.hpp"
#include "reprise/program/lift.hpp"
#include "reprise/program/orders.hpp"
#include "reprise/replay/cuda_executable.hpp"
#include "reprise/trace/recorder.hpp"
#include "reprise/trial/example.hpp"

namespace reprise::detail {

struct CapturedRunOptions {
  /// The memory to spend on keeping independent operators apart; 0 for a chain.
  std::size_t overlap_memory = 0;
  /// The body runs backward, so a graph captured by hand would have a second workspace.
  bool backward = false;
  /// The input buffers lie in the pool too, unfilled, so that other graphs can use their memory.
  bool shared = false;
  OnObstacle on_obstacle = OnObstacle::throw_quickly;
  /// Set if the run is to give a `Program`: what a chain may spend on keeping the inputs of
  /// pointwise operators from being overwritten by their neighbours.
  std::optional<std::size_t> fusion_memory{};
  /// That program describes all products and reductions, not only those whose bits can be kept.
  bool fast = false;
  /// An eager run, if what that only read is to be frozen.
  const Record* freeze = nullptr;
  /// An eager run on the same inputs, if there has been one.
  const Record* eager = nullptr;
  bool opens_windows = true;
};

/// One run of a body with the capture stream current and capturing. The thread's operators are
/// recorded from construction to `finish` or destruction. It needs a `CudaContext` around it.
class CapturedRun final : public Hooks {
 public:
  CapturedRun(std::shared_ptr<Pool> pool, Example example, const CapturedRunOptions& options)
      : pool_(std::move(pool)),
        signature_(&example.signature),
        budget_(options.overlap_memory, options.backward, pool_->sizing, signature_->copied_bytes(),
                options.overlap_memory > 0 ? Workspace::full_bytes() : 0),
        fusion_memory_(options.fusion_memory),
        fast_(options.fast),
        recorder_(std::make_shared<Recorder>(signature_->device, *this, options.on_obstacle)) {
    recorder_->eager = options.eager;
    recorder_->opens_windows = options.opens_windows;
    if (!options.shared) inputs_ = example.copy();
    recorder_->accumulators().begin_capture(c10::cuda::getCurrentCUDAStream(), capture_stream(),
                                            options.eager);
    capture_.emplace(*pool_);
    positions_.emplace(*capture_);
    id_ = capture_info(capture_->stream()).id;
    if (options.freeze != nullptr) freezer_.emplace(*options.freeze, *capture_);
    lanes_.emplace(pool_->lanes);
    lanes_->enter(capture_->stream());
    if (options.shared) inputs_ = example.allocate();
    tracked_.emplace(*signature_, inputs_);
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      recorder_->add_input(inputs_[i], signature_->slots[i].kind, i);
    }
    listener_.emplace([this](const BlockEvent& event) { on_block(event); });
    scope_.emplace(recorder_);
  }
  ~CapturedRun() override {
    if (scope_) quietly([&] { (void)stop_recording(); });
  }

  [[nodiscard]] const Tensors& inputs() const { return inputs_; }
  [[nodiscard]] Recorder& recorder() const { return *recorder_; }

  at::Generator stand_in_for(const at::Generator& source) override {
    const Unrecorded unrecorded;
    return source.device().is_cuda() ? capture_->stand_in_for(source) : source;
  }

  [[gnu::cold]] Captured finish(Bundled outputs, PathsOf output_paths) {
    if (const auto obstacle = swallowed()) throw Refusal{*obstacle};
    Signature output_signature = accept_outputs(outputs, output_paths, signature_->device);
    require_on_device(output_signature);
    recorder_->add_outputs(outputs);
    Record record = stop_recording();
    require_inputs_intact(*signature_, inputs_);
    for (const Obstacle& obstacle : obstacles_after(record, signature_->device)) {
      throw Refusal{obstacle};
    }
    for (const c10::Stream stream : record.streams) join(c10::cuda::CUDAStream{stream});
    const bool intact = capture_info(capture_->stream()).status == cudaStreamCaptureStatusActive;
    if (intact) positions_->finish();
    std::vector<Draw> draws = intact ? capture_->take_draws() : std::vector<Draw>{};
    auto [graph, status] = capture_->close();
    if (status == cudaErrorStreamCaptureUnjoined) {
      raise(Errc::work_outside_capture,
            "the body forks a stream and never waits for it; wait on its Event before returning");
    }
    if (!graph) throw Refusal{broken_capture(cudaGetErrorString(status))};
    if (const std::size_t bytes = signature_->copied_bytes();
        !pool_->sizing || bytes > pool_->sizing->input_bytes) {
      pool_->sizing = {bytes, held_.peak(), pool_->lanes.size(), pool_->bytes()};
    }
    for (at::Tensor& output : outputs.tensors) output = output.detach();
    record.keep_alive.push_back(capture_->keep_alive());
    record.keep_alive.push_back(constants_.upload());
    Graph numbered{std::move(graph)};
    for (cudaGraphNode_t node : cuts_) numbered.cuts.push_back(numbered.id_of(node));
    marks_.finish(numbered, draws);
    if ((!cuts_.empty() || !numbered.marks.empty()) && !numbered.editable()) {
      raise(
          Errc::capture_failed, "the body has ",
          cuts_.empty() ? "a loop or a cond" : "a backward pass",
          ", but CUDA does not allow a graph with allocation, conditional or "
          "child nodes of its own to be cut; move the code that adds those nodes out of the body");
    }
    const std::vector<Span> spans = spans_in(numbered);
    Attribution attribution =
        attribute(numbered.topology(), numbered.ordinary_nodes(), record, spans);
    Program program;
    if (logs_calls()) {
      const auto id_of = [&](void* node) {
        return numbered.id_of(static_cast<cudaGraphNode_t>(node));
      };
      program =
          lift(numbered.topology(), record, spans, attribution, std::move(log_).finish(), id_of);
    }
    return {pool_,
            freezer_ ? freezer_->frozen() : nullptr,
            std::move(inputs_),
            std::move(outputs.tensors),
            std::move(output_signature),
            std::move(draws),
            std::move(record),
            std::move(numbered),
            std::move(attribution),
            std::move(program),
            std::move(draws_at_pause_),
            std::exchange(tracked_, std::nullopt)->effects()};
  }

  /// What has gone wrong, if the body has caught that.
  [[nodiscard]] std::optional<Obstacle> swallowed() const {
    if (recorder_->record().obstacles.empty() && !breaker_) return std::nullopt;
    return explain(broken_capture("the body went on after an error"));
  }

  /// The cause behind `thrown`, which came out of the body.
  [[nodiscard, gnu::cold]] Obstacle explain(const Obstacle& thrown) const {
    const auto& obstacles = recorder_->record().obstacles;
    if (!obstacles.empty()) return obstacles.front();
    const cudaStreamCaptureStatus status = capture_info(capture_->stream()).status;
    return explain_capture_failure(thrown, breaker_, status == cudaStreamCaptureStatusInvalidated);
  }

 private:
  /// A `Span` whose nodes have no numbers yet.
  using Frontiers = std::array<c10::SmallVector<cudaGraphNode_t, 2>, 2>;

  struct Open {
    cudaStream_t stream = nullptr;
    CaptureInfo info{};
    std::optional<std::size_t> lane{};
    bool crowded = false;
  };

  [[nodiscard]] std::vector<Span> spans_in(const Graph& graph) const {
    std::vector<Span> spans(spans_.size());
    for (std::size_t i = 0; i < spans.size(); ++i) {
      for (cudaGraphNode_t node : spans_[i][0]) spans[i].before.push_back(graph.id_of(node));
      for (cudaGraphNode_t node : spans_[i][1]) spans[i].after.push_back(graph.id_of(node));
    }
    return spans;
  }

  Record stop_recording() {
    scope_.reset();
    listener_.reset();
    held_.release();
    lanes_.reset();
    return recorder_->finish();
  }

  /// Makes the capture stream wait for a branch that the body left open.
  void join(c10::cuda::CUDAStream branch) const {
    if (is_ours(capture_info(branch))) order_streams(branch, capture_->stream());
  }

  void begin_draw(const at::Generator& source) override { positions_->begin_draw(source); }

  void on_draw(const at::Generator& source) override {
    const at::PhiloxCudaState state = capture_->state_of(capture_->stand_in_for(source));
    const std::scoped_lock lock{freed_mutex_};
    Call* const call = logs_calls() ? log_.open_call() : nullptr;
    if (call == nullptr || call->name != "aten::native_dropout") return;
    const c10::DeviceIndex device = signature_->device.index();
    const cudaDeviceProp& card = *at::cuda::getDeviceProperties(device);
    add_draw_source(*call,
                    {state.seed_.ptr, state.offset_.ptr, state.offset_intragraph_,
                     std::int64_t{card.multiProcessorCount} * card.maxThreadsPerMultiProcessor,
                     [device] { return at::cuda::detail::createCUDAGenerator(device); }});
  }
  void end_draw(const at::Generator& source) override {
    if (positions_->end_draw(source, recorder_->record().rnn_dropout.has_value()))
      marks_.require_fixed_draws(capture_->positions().size());
  }

  bool copy_pinned(const at::Tensor& to, const at::Tensor& from) override {
    return capture_pinned_copy(to, from);
  }
  at::Tensor constant(const at::Tensor& values) override {
    return constants_.add(values, *capture_);
  }

  void cut() override {
    cuts_.push_back(capture_empty_node(open_[std::this_thread::get_id()].stream));
    draws_at_pause_ = capture_->positions();
  }

  void mark(const Mark& mark) override {
    positions_->finish();
    marks_.add(mark, open_[std::this_thread::get_id()].stream, capture_->positions());
  }

  [[nodiscard]] bool is_at_mark() const override { return marks_.is_at_mark(); }

  void on_block(const BlockEvent& event) {
    if (event.allocated) {
      recorder_->on_allocation(event.block);
      const std::scoped_lock lock{freed_mutex_};
      log_.on_allocation(event.block);
    } else if (recorder_->on_free(event.block.begin)) {
      const std::scoped_lock lock{freed_mutex_};
      if (!freezer_ || !freezer_->is_diverting()) freed_.push_back(event);
      if (fusion_memory_) log_.on_free(event.block);
    }
  }

  /// Operators on several threads have no one order, so nothing is fused then.
  [[nodiscard]] bool logs_calls() const override { return fusion_memory_ && !ever_crowded_; }
  [[nodiscard]] bool has_rule(const OperatorFacts& facts) const override {
    return freezer_ ? !facts.base_name.empty() : detail::has_rule(facts.name);
  }

  static Frontier frontier_of(const CaptureInfo& info) {
    return {info.frontier.begin(), info.frontier.end()};
  }

  /// Of the stream that this thread's step is on.
  Frontier frontier() {
    return frontier_of(capture_info(open_[std::this_thread::get_id()].stream));
  }

  void begin_call(const Step& step, const std::shared_ptr<Call>& call, bool view) override {
    if (freezer_) freezer_->begin_call(call.get());
    const std::scoped_lock lock{freed_mutex_};
    if (logs_calls()) log_.begin_call(step, frontier(), may_fuse(call) ? call : nullptr, view);
  }

  /// No memory is held back for a product or a reduction that is sure to keep its kernel.
  [[nodiscard]] bool may_fuse(const std::shared_ptr<Call>& call) const {
    if (!call || fast_ || freezer_ || fold_rule(*call) == nullptr) return true;
    bool has_order = false;
    quietly([&] { has_order = !orders_of(*call, card_of(signature_->device.index())).empty(); });
    return has_order;
  }

  void end_call(const Step& step, const c10::ArrayRef<c10::IValue>* results) override {
    if (freezer_) freezer_->end_call(results);
    const std::scoped_lock lock{freed_mutex_};
    if (logs_calls()) log_.end_call(step, frontier(), results, signature_->device);
  }

  void begin_step(c10::Stream stream) override {
    const bool crowded = !open_.empty();
    for (auto& [thread, other] : open_) other.crowded = true;
    const cudaStream_t handle = c10::cuda::CUDAStream{stream};
    if (is_ours(capture_info(handle))) marks_.enter(handle);
    const Open& open =
        open_[std::this_thread::get_id()] = {handle, capture_info(handle), {}, crowded};
    std::unique_lock lock{freed_mutex_};
    ever_crowded_ = ever_crowded_ || crowded;
    if (logs_calls()) log_.begin_step(spans_.size(), frontier_of(open.info));
    if (!is_ours(open.info)) return;
    std::vector<BlockEvent> freed = std::exchange(freed_, {});
    const bool only_fusing = logs_calls() && budget_.total == 0;
    // A product's kernel may read any block while it writes what comes after.
    if (only_fusing && !fast_) {
      std::erase_if(freed, [&](const BlockEvent& event) { return !log_.feeds_run(event.block); });
    }
    lock.unlock();
    lanes_->enter(handle);
    if (only_fusing && !fast_ && !log_.in_run()) held_.release();

    // Largest first, or a small one would take a piece of a large one's place.
    std::sort(freed.begin(), freed.end(),
              [](auto& a, auto& b) { return a.block.size() > b.block.size(); });
    const std::size_t rest =
        budget_.total - std::min(budget_.total, lanes_->extra_bytes(budget_.free_lanes));
    const std::size_t limit = only_fusing ? *fusion_memory_ : std::min(rest, budget_.held);
    for (const BlockEvent& event : freed) {
      if (event.stream != handle || recorder_->blocks().find(event.block.begin)) continue;
      held_.hold(event.block, handle, limit, only_fusing ? limit : budget_.held_small);
    }
  }

  std::optional<Obstacle> on_device_work(const Step& step) override {
    const CaptureInfo& info = open_[std::this_thread::get_id()].info;
    if (is_ours(info) || info.status == cudaStreamCaptureStatusInvalidated) return std::nullopt;
    return Obstacle{Errc::work_outside_capture,
                    c10::str(step.name, " runs on a stream that was not forked from the capture"),
                    "that operator would be missing from the graph, so enter the stream with a "
                    "reprise::StreamScope"};
  }

  void on_product(const Step& step) override {
    Open& open = open_[std::this_thread::get_id()];
    if (open.lane || !is_ours(open.info)) return;
    const std::size_t used = lanes_->extra_bytes(budget_.free_lanes) + held_.peak();
    const std::size_t lanes = pool_->lanes.size();
    const bool may_add =
        lanes < budget_.max_lanes &&
        (lanes < budget_.free_lanes || used + Workspace::full_bytes() <= budget_.total);
    open.lane = lanes_->lend(step, open.stream, may_add);
  }

  std::optional<Obstacle> end_step(Step& step) override {
    const auto entry = open_.extract(std::this_thread::get_id());
    const Open& open = entry.mapped();
    Frontiers& span = spans_.emplace_back();
    if (!is_ours(open.info)) return std::nullopt;
    const CaptureInfo now = capture_info(open.stream);
    if (now.status == cudaStreamCaptureStatusInvalidated && !breaker_) {
      breaker_ = sync_obstacle(step.name);
      breaker_->site = CallSite::here();
    }
    if (is_ours(now)) span = {open.info.frontier, now.frontier};
    if (logs_calls()) {
      const std::scoped_lock lock{freed_mutex_};
      log_.end_step(frontier_of(now));
    }
    if (open.crowded) step.barrier = "operators on several threads";
    if (step.fused) find_fused_reads(step, now);
    lanes_->collect(step, open.stream, open.lane, recorder_->record(), recorder_->blocks());
    return std::nullopt;
  }

  /// A fused kernel's inputs are known only from the pointers in its launch. Those outside the
  /// run's own blocks are noted as one byte, and widened when all outside memory is known.
  void find_fused_reads(Step& step, const CaptureInfo& now) {
    const auto pointers = is_ours(now) && now.frontier.size() == 1
                              ? pointer_arguments(now.frontier.front())
                              : std::nullopt;
    if (!pointers) {
      step.barrier = step.name;
      return;
    }
    const std::scoped_lock lock{freed_mutex_};
    for (const std::uintptr_t pointer : *pointers) {
      const Range byte{pointer, pointer + 1};
      step.reads.push_back(recorder_->blocks().find(pointer).value_or(byte));
      for (const BlockEvent& event : freed_) {
        if (event.block.overlaps(byte)) step.reads.push_back(event.block);
      }
    }
  }

  [[nodiscard]] bool is_ours(const CaptureInfo& info) const {
    return info.status == cudaStreamCaptureStatusActive && info.id == id_;
  }

  std::shared_ptr<Pool> pool_;
  const Signature* signature_;
  ReuseBudget budget_;
  std::optional<std::size_t> fusion_memory_;
  bool fast_;
  std::shared_ptr<Recorder> recorder_;
  Constants constants_;
  std::optional<Freezer> freezer_;  // Its memory cannot be freed until the capture has ended.
  std::optional<StreamCapture> capture_;
  unsigned long long id_ = 0;
  Tensors inputs_;
  std::optional<TrackedInputs> tracked_;
  std::optional<WorkspaceLanes> lanes_;
  HeldBlocks held_;
  std::map<std::thread::id, Open> open_;
  std::vector<Frontiers> spans_;  ///< One for each step.
  std::optional<DrawPositions> positions_;
  std::vector<cudaGraphNode_t> cuts_;
  std::vector<std::uint64_t> draws_at_pause_;
  CapturedMarks marks_;
  std::optional<Obstacle> breaker_;  ///< The step during which the capture became invalid.
  std::mutex freed_mutex_;
  std::vector<BlockEvent> freed_;  ///< Since the current step began.
  CallLog log_;                    ///< Under the same lock.
  std::atomic<bool> ever_crowded_ = false;
  std::optional<AllocationListener> listener_;
  std::optional<RecordingScope> scope_;
};

}  // namespace reprise::detail
