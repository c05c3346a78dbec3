#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "reprise/core/event.hpp"
#include "reprise/state/rollback.hpp"
#include "reprise/trial/context.hpp"
#include "reprise/trial/leaf_gradients.hpp"
#include "reprise/trial/options.hpp"

namespace reprise::detail {

/// The memory and the generators that a body changes, as they were before its first run. As the
/// recorder's hooks it saves them just in time, and lets each run draw the same numbers.
class SavedState final : public Hooks {
 public:
  SavedState(CaptureContext& context, const CaptureOptions& options)
      : memory([this](std::size_t bytes, c10::Device on) { return room_for(bytes, on); },
               whole_copies),
        context_(&context),
        options_(options) {
    generators.enroll(default_generator(context.device()));
    for (std::size_t i = 0; i < options.state.size(); ++i) {
      if (!options.state[i].defined()) {
        raise(Errc::invalid_argument, "`state[", i, "]` of the options is undefined; remove it");
      }
      if (!options.rollback) continue;
      for_each_part(options.state[i], [&](const at::Tensor& part) {
        memory.save(part, [&] { return c10::str("`state[", i, "]` of the options"); }, true);
      });
    }
  }

  ~SavedState() override {
    if (!reseeds_rnn) return;
    // The state was made from a stand-in's seed, so the next call must make it again.
    quietly([&] {
      at::Generator generator = default_generator(context_->device());
      const std::scoped_lock lock{process().random, generator.mutex()};
      generator.set_offset(generator.get_offset());
    });
  }

  [[nodiscard]] std::vector<at::Tensor> contents() const {
    context_->synchronize();  // Some of it may be pinned memory.
    return memory.contents();
  }

  /// Puts outside memory back, and waits until that is done.
  void restore() const {
    context_->synchronize();
    memory.restore();
    context_->synchronize();
  }

  /// Where the runs started to draw from `source`.
  Philox start_of(const at::Generator& source) {
    const at::Generator& origin = generators.enroll(source).origin;
    return {origin.current_seed(), origin.get_offset()};
  }

  /// Turns to swapping the default generator for whole runs, for a body that draws from it outside
  /// any operator.
  void take_over_default_generator() {
    owns_default_ = true;
    WarmUpGenerators::put_back(generators.enroll(default_generator(context_->device())));
  }
  [[nodiscard]] bool owns_default_generator() const { return owns_default_; }

  /// The swap for one run, where `take_over_default_generator` asked for it.
  [[nodiscard]] std::shared_ptr<void> swap_default(Hooks& hooks, Recorder& recorder) const {
    if (!owns_default_) return nullptr;
    recorder.leave_default_generator();
    struct Swap {
      Swap(const at::Generator& source, Hooks& from) : swap(source, from.stand_in_for(source)) {}
      std::scoped_lock<std::recursive_mutex> lock{process().random};
      GeneratorSwap swap;
    };
    return std::make_shared<Swap>(default_generator(context_->device()), hooks);
  }

  /// Call this wherever the body's own code is about to run. A raw launch on the default stream is
  /// missing from a graph. To differ from a replay for sure, a run must have it take effect between
  /// the operators around it, whatever the load.
  void begin_gap() {
    order(current_stream_of(context_->device()), default_stream());
    if (gaps) gaps->open(gaps_begun_++);
  }

  /// Has `gaps` watch the next run.
  void watch_gaps() {
    gaps.emplace(current_stream_of(context_->device()));
    gaps_begun_ = 0;
  }

  std::optional<GapProbe> gaps;
  Rollback memory;
  WarmUpGenerators generators;
  /// Without it, each run finds the gradients that the one before has left.
  std::optional<LeafGradients> gradients;
  /// A run has made cuDNN's dropout state anew.
  bool reseeds_rnn = false;
  /// As `Hooks::on_device`. It may throw, to end the run.
  std::function<void(c10::Device)> watch_device;
  /// Set while other calls of the body are being served. It makes them stop, and waits for them.
  std::function<void()> company;

  /// Before anything that those calls could notice.
  void be_alone() {
    if (company) std::exchange(company, nullptr)();
  }

 private:
  static constexpr std::size_t whole_copies = std::size_t{32} << 20U;

  at::Tensor room_for(std::size_t bytes, c10::Device on) {
    try {
      return context_->scratch(bytes, on);
    } catch (const c10::OutOfMemoryError&) {
      C10_THROW_ERROR(OutOfMemoryError,
                      c10::str("reprise ran out of memory for a copy of ", bytes,
                               " bytes that the body writes; write to a smaller view, or turn "
                               "CaptureOptions::rollback off and set the state anew afterwards"));
    }
  }

  at::Generator stand_in_for(const at::Generator& source) override {
    return generators.stand_in_for(source);
  }

  void begin_draw(const at::Generator& source) override { generators.begin_draw(source); }
  void end_draw(const at::Generator& source) override { generators.end_draw(source); }

  std::function<void()> checkpoint(Rollback& before) override {
    for (const at::Tensor& tensor : options_.state) {
      for_each_part(tensor, [&](const at::Tensor& part) {
        before.save(part, [] { return std::string{}; }, true);
      });
    }
    return generators.checkpoint();
  }

  void on_owner(const at::Tensor& tensor) override {
    if (gradients) gradients->add(tensor);
  }

  void on_access(const at::Tensor& tensor, const Buffer& buffer, Access how) override {
    if (buffer.origin < Origin::in_place || (gradients && gradients->is_trial(buffer))) return;
    if (how >= Access::maybe_write) be_alone();
    if (!options_.rollback) return;
    const auto label = [&] {
      return (buffer.origin == Origin::outside ? "an outside " : "an InPlace ") + buffer.describe();
    };
    if (how >= Access::write) {
      memory.save(tensor, label, how == Access::write_part);
    } else if (buffer.origin == Origin::in_place) {
      return;  // It has been watched from the start.
    } else if (!tensor.is_cpu() || (how == Access::maybe_write && context_->device().is_cpu())) {
      memory.watch(tensor, false, label);  // Another thread may be filling a CPU buffer.
    }
  }

  void begin_step(c10::Stream stream) override {
    if (gaps) gaps->close();
    order(default_stream(), stream);
  }
  std::optional<Obstacle> end_step(Step& /*step*/) override {
    begin_gap();
    return std::nullopt;
  }
  void on_device(c10::Device where) override {
    if (watch_device) watch_device(where);
  }
  void on_product(const Step& /*step*/) override { context_->on_product(); }

  [[nodiscard]] c10::Stream default_stream() const {
    return c10::Stream{c10::Stream::DEFAULT, context_->device()};
  }

  void order(c10::Stream earlier, c10::Stream later) const {
    if (options_.verify && context_->device().is_cuda()) order_streams(earlier, later);
  }

  CaptureContext* context_;
  const CaptureOptions& options_;
  bool owns_default_ = false;
  std::size_t gaps_begun_ = 0;
};

}  // namespace reprise::detail
