#pragma once

// From a body to a finished graph: warm up, capture, tune, verify.

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/graph/executable.hpp"
#include "reprise/graph/rehearsal.hpp"
#include "reprise/graph/tuning.hpp"

namespace reprise::detail {

/// The pool that the graphs of a `Graphed` share, while any of them lives.
struct SharedPool {
#if REPRISE_HAS_CUDA
  std::weak_ptr<Pool> pool;
#else
  std::weak_ptr<void> pool;
#endif
  std::size_t bytes = 0;
  /// Of all calls of its instance, eager ones and those of graphs with their own pool included.
  std::shared_ptr<LaunchOrder> order = std::make_shared<LaunchOrder>();

  [[nodiscard]] bool is_open() const { return !pool.expired(); }
};

#if REPRISE_HAS_CUDA
/// Throws if the body made no node, unless it was given nothing to compute.
inline void require_work(const Captured& captured) {
  const auto& outputs = captured.outputs.tensors;
  const auto empty = [](const at::Tensor& tensor) { return tensor.numel() == 0; };
  if (captured.graph.size() > 0 ||
      (!outputs.empty() && std::all_of(outputs.begin(), outputs.end(), empty))) {
    return;
  }
  raise(Errc::work_outside_capture,
        "the graph is empty: the body launched nothing on the current stream; make sure that it "
        "computes with CUDA tensors, and enter other streams with a reprise::StreamScope");
}

class Builder {
 public:
  Builder(Rehearsal& rehearsal, const Signature& signature, const Flat& example, SharedPool* shared)
      : rehearsal_(&rehearsal),
        options_(&rehearsal.options()),
        signature_(&signature),
        example_(&example),
        shared_(shared),
        order_(shared != nullptr ? shared->order : std::make_shared<LaunchOrder>()) {}

  [[gnu::cold]] std::shared_ptr<Executable> build() {
    rehearsal_->require_settled(*signature_, *example_);
    choose_pool();
    bool try_overlap = wants_overlap();
    int mismatches = 0;
    int disturbances = 0;
    // The run that is captured must be the body's last, or its leftovers would not be the graph's.
    while (true) {
      std::unique_ptr<Replayer> replayer = capture_patiently(try_overlap);
      const std::shared_ptr<const Form> chosen = tune(*replayer, try_overlap);
      const bool overlapped = chosen->graph != replayer->chain;
      if (try_overlap && !overlapped && !pool_ && spent_on_overlap(*replayer->pool())) {
        try_overlap = false;
        continue;
      }
      replayer->use(chosen);
      const std::optional<std::string> mismatch = verify(*replayer);
      if (!mismatch) return finish(std::move(replayer));

      if (const auto disturbed = rehearsal_->disturbance()) {
        if (++disturbances == 3) {
          replayer->report.verified = false;
          replayer->report.notes.push_back("not compared with eager: others keep writing to " +
                                           *disturbed);
          return finish(std::move(replayer));
        }
        rehearsal_->require_settled(*signature_, *example_);
        continue;
      }
      if (++mismatches == 3) {
        raise(Errc::replay_mismatch, "a replay differs from the eager call: ", *mismatch,
              "; some work is missing from the graph or depends on the host (a raw launch on "
              "another stream, or with a changing argument)");
      }
      if (overlapped && mismatches == 2) {
        try_overlap = false;
        blockers_ = {"the overlapped form differed from eager, so some operator has hidden state"};
      }
      // Eager runs that agreed may have done so by chance.
      for (int i = 0; i < 2; ++i) rehearsal_->run(*signature_, *example_, true);
    }
  }

 private:
  static bool is_leftover(const Buffer& buffer) {
    return buffer.origin == Origin::local && buffer.device.is_cuda() && !buffer.range.empty() &&
           !buffer.storage.expired();
  }

  void choose_pool() {
    const auto& buffers = rehearsal_->last().record.buffers;
    // What outlives the call would be overwritten by the other graphs of a shared pool.
    if (std::any_of(buffers.begin(), buffers.end(), is_leftover)) shared_ = nullptr;
    if (shared_ != nullptr) pool_ = shared_->pool.lock();
  }

  bool wants_overlap() {
    const auto& steps = rehearsal_->last().record.steps;
    const auto working = std::count_if(steps.begin(), steps.end(),
                                       [](const Step& step) { return !step.reads.empty(); });
    if (options_->overlap == Overlap::off) {
      blockers_ = {"it is switched off"};
    } else if (static_cast<std::size_t>(working) > 2 * overlap_node_limit) {
      blockers_ = {c10::str("the graph has more than ", overlap_node_limit, " nodes")};
    } else if (options_->overlap == Overlap::automatic && !rehearsal_->can_undo()) {
      blockers_ = {"timing needs rollback; ask for Overlap::on"};
    }
    return blockers_.empty();
  }

  /// Captures, and tries again where a failure has a cure.
  std::unique_ptr<Replayer> capture_patiently(bool& try_overlap) {
    while (true) {
      try {
        return capture(try_overlap);
      } catch (const Exception& thrown) {
        if (thrown.code() == Errc::out_of_memory && !std::exchange(emptied_cache_, true)) {
          allocator::emptyCache();  // The allocator cannot do that by itself during a capture.
        } else if (thrown.code() == Errc::out_of_memory && std::exchange(try_overlap, false)) {
          blockers_ = {"there is no memory for it"};
        } else if (changed_late_ == 1 ||
                   (Rehearsal::is_raw_draw(thrown) && rehearsal_->take_over_default_generator())) {
          changed_late_ *= 2;
          rehearsal_->require_settled(*signature_, *example_);
        } else {
          throw;
        }
      }
    }
  }

  std::unique_ptr<Replayer> capture(bool try_overlap) {
    const Run& eager = rehearsal_->last();
    Captured captured = rehearsal_->capture(
        pool_ ? pool_ : std::make_shared<Pool>(), *signature_, *example_,
        {try_overlap ? options_->overlap_memory : 0, eager.record.backward, shared_ != nullptr});

    const std::pair streams{rehearsal_->bench().stream_handle(),
                            reinterpret_cast<std::int64_t>(capture_stream().stream())};
    if (const auto changes = differences(eager.record, captured.record, streams);
        !changes.empty()) {
      // TorchScript may fuse after runs that agreed. Any other late change would come again.
      if (any_fused(captured.record.steps) && changed_late_ == 0) changed_late_ = 1;
      throw Exception{changes.front()};
    }
    require_work(captured);

    integers_.clear();
    std::vector<Buffer> leftovers;
    for (const Buffer& buffer : captured.record.buffers) {
      const auto holds = [&](const at::Tensor& output) {
        return output.storage().unsafeGetStorageImpl() == buffer.id();
      };
      const auto& outputs = captured.outputs.tensors;
      if (buffer.origin != Origin::local || std::any_of(outputs.begin(), outputs.end(), holds)) {
        continue;
      }
      if (is_leftover(buffer)) leftovers.push_back(buffer);
      if (buffer.dtype == at::kLong || buffer.dtype == at::kInt) integers_.push_back(buffer.range);
    }
    std::vector<bool> written;
    for (const at::Tensor& input : eager.inputs) written.push_back(input.defined());

    auto replayer =
        std::make_unique<Replayer>(*signature_, std::move(captured), std::move(written));
    replayer->order = order_;
    for (const Buffer& buffer : leftovers) {
      if (is_leftover(buffer))
        replayer->liveness.watch_leftover(buffer);  // Inputs' gradients are gone.
    }
    // What fused kernels read may have been seen while TorchScript was still profiling.
    if (replayer->attribution().any_fused) replayer->liveness.watch(rehearsal_->first().record);
    return replayer;
  }

  std::shared_ptr<const Form> tune(Replayer& replayer, bool try_overlap) {
    const bool insist = options_->overlap == Overlap::on;
    std::shared_ptr<Graph> branched;
    if (try_overlap && !insist && replayer.report.unattributed_nodes > 0 &&
        options_->state.empty()) {
      replayer.report.blockers.emplace_back(
          "timing would repeat their writes; name those in CaptureOptions::state, or ask for "
          "Overlap::on");
    } else if (try_overlap) {
      branched = overlap(replayer);
    }
    if (try_overlap) blockers_ = replayer.report.blockers;
    if (!branched) return std::make_shared<Form>(replayer.chain, false);
    // With both of these options the graph is never launched, which collectives rely on.
    if (insist && (!options_->verify || !rehearsal_->can_undo())) {
      return std::make_shared<Form>(branched, false);
    }

    std::vector<std::shared_ptr<const Form>> forms{std::make_shared<Form>(replayer.chain, false),
                                                   std::make_shared<Form>(branched, false)};
    // Priorities are only a candidate, so a graph that does not take them is no error.
    quietly([&] {
      const auto urgent = std::make_shared<Graph>(branched->rewired(branched->topology()));
      urgent->prioritize(critical_nodes(urgent->topology()));
      forms.push_back(std::make_shared<Form>(urgent, true));
    });
    const std::vector<double> times = Trials{*rehearsal_, replayer, *example_}.time(forms);
    const std::size_t best = times.back() < 0.99 * times[1] ? 2 : 1;
    chain_us_ = times[0];
    overlapped_us_ = times[best];
    // Branches cost memory and host time, so a tie goes to the chain.
    return insist || times[best] < 0.98 * times[0] ? forms[best] : forms[0];
  }

  /// Whether a capture for the chain alone could take less than `pool` does.
  [[nodiscard]] static bool spent_on_overlap(const Pool& pool) {
    constexpr std::size_t smallest_segment = std::size_t{2} << 20U;
    return pool.lanes.size() > 1 ||
           pool.bytes() > smallest_segment + (pool.lanes.empty() ? 0 : pool.lanes.front().bytes());
  }

  std::optional<std::string> verify(Replayer& replayer) {
    if (!options_->verify || !rehearsal_->can_undo()) return std::nullopt;
    replayer.report.verified = true;
    std::sort(integers_.begin(), integers_.end(),
              [](Range a, Range b) { return a.begin < b.begin; });
    integers_.erase(std::unique(integers_.begin(), integers_.end()), integers_.end());
    return Trials{*rehearsal_, replayer, *example_}.mismatch(integers_);
  }

  std::shared_ptr<Executable> finish(std::unique_ptr<Replayer> replayer) {
    Report& report = replayer->report;
    report.chain_us = chain_us_;
    report.overlapped_us = overlapped_us_;
    report.blockers = blockers_;
    if (options_->verify && !rehearsal_->can_undo()) {
      report.notes.emplace_back(
          "not compared with eager: rollback is off and the body writes state");
    }
    if (report.unattributed_nodes > 0 && options_->rollback) {
      report.notes.emplace_back(
          "rollback may be incomplete: name what raw kernels write in CaptureOptions::state");
    }
    if (shared_ != nullptr) {
      replayer->release_buffers();
      shared_->pool = replayer->pool();
      shared_->bytes = report.pool_bytes;
    } else {
      load_inputs(*signature_, *example_, replayer->input_buffers);
    }
    if (for_cache_) {
      replayer->outline =
          outline_of(rehearsal_->last().record, rehearsal_->bench().stream_handle());
    }
    rehearsal_->bench().synchronize();
    return publish(std::move(replayer));
  }

  Rehearsal* rehearsal_;
  const CaptureOptions* options_;
  const Signature* signature_;
  const Flat* example_;
  SharedPool* shared_;
  std::shared_ptr<LaunchOrder> order_;
  bool for_cache_ = shared_ != nullptr;
  std::shared_ptr<Pool> pool_;  ///< The shared one, if it exists already.
  std::vector<Range> integers_;
  std::vector<std::string> blockers_;
  std::optional<double> chain_us_;
  std::optional<double> overlapped_us_;
  bool emptied_cache_ = false;
  int changed_late_ = 0;  ///< 1 while the one further warm-up that a late fusion gets is due.
};
#endif

/// With `shared`, the graph goes into that pool if it can, and has no buffers to show.
[[gnu::cold]] inline std::shared_ptr<Executable> build_graph([[maybe_unused]] Rehearsal& rehearsal,
                                                             const Signature& signature,
                                                             [[maybe_unused]] const Flat& example,
                                                             [[maybe_unused]] SharedPool* shared) {
  require_gpu(signature.device);
#if REPRISE_HAS_CUDA
  RECORD_USER_SCOPE("reprise::capture");
  return Builder{rehearsal, signature, example, shared}.build();
#else
  return nullptr;
#endif
}

[[gnu::cold]] inline std::shared_ptr<Executable> build_graph(Body& body, const Flat& example,
                                                             const CaptureOptions& options) {
  const c10::Device device = device_for(example);
  const Signature signature = signature_of("input", example, body.input_paths, device);
  require_gpu(device);
  Rehearsal rehearsal{body, device, options};
  return build_graph(rehearsal, signature, example, nullptr);
}

}  // namespace reprise::detail
