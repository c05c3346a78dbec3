#pragma once

#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "reprise/cache/any_graphed.hpp"
#include "reprise/core/config.hpp"
#include "reprise/train/handover.hpp"
#include "reprise/train/options.hpp"

namespace reprise {
namespace detail {

/// A `TrainStep` without its types.
class AnyStep {
 public:
  virtual ~AnyStep() = default;

  /// `take_outputs` is given the results of each pass over the batch, and gives back their
  /// `Handover`.
  virtual void step(const Flat& batch, c10::function_ref<Handover(Bundled&&)> take_outputs) = 0;
  virtual void prepare(c10::ArrayRef<Flat> batches) = 0;
  /// Those that hold forward and backward; null before the first call.
  [[nodiscard]] virtual const AnyGraphed* graphs() const = 0;
  [[nodiscard]] virtual std::int64_t accumulated() const = 0;
  [[nodiscard]] virtual at::Tensor loss_scale() const = 0;
  virtual at::Tensor grad_norm() = 0;
  virtual void save(torch::serialize::OutputArchive& archive) = 0;
  virtual void load(torch::serialize::InputArchive& archive) = 0;
};

REPRISE_DECL std::unique_ptr<AnyStep> make_step(std::unique_ptr<Body> loss,
                                                torch::optim::Optimizer& optimizer,
                                                TrainOptions options);

}  // namespace detail

/// Forward, backward, all-reduce, clipping and update, as one graph for each kind of batch.
/// Made by `train_step`. One thread at a time may use it.
template <class Batch, class Out = at::Tensor>
class TrainStep {
 public:
  TrainStep(std::function<Out(const Batch&)> loss, torch::optim::Optimizer& optimizer,
            TrainOptions options = {}) {
    if constexpr (detail::require_body<decltype(loss), Batch>()) {
      step_ = detail::make_step(detail::make_body<Batch>(std::move(loss)), optimizer,
                                std::move(options));
    }
  }

  /// Enqueues one step on the current stream and gives the body's outputs, detached. The host does
  /// not wait, except for a capture or recheck, for Gloo, and for an overflow check ahead of an
  /// optimizer of libtorch's own.
  [[nodiscard]] Result<Out> operator()(const Batch& batch) {
    return detail::attempt(Errc::body_threw, "the training step threw", [&] {
      std::optional<Out> first;
      get().step(detail::flat_of(batch), [&](detail::Bundled&& results) {
        auto [out, handover] = detail::unflatten<Results>(std::move(results));
        if (!first) first.emplace(std::move(out));
        return detail::Handover{std::move(handover)};
      });
      return *std::move(first);
    });
  }

  /// Makes the optimized graphs for batches like these now, without the effect of a step.
  [[nodiscard]] Result<void> prepare(const std::vector<Batch>& examples) {
    return detail::attempt(Errc::capture_failed, "preparing failed",
                           [&] { get().prepare(detail::flats_of(examples)); });
  }

  /// Of the graphs that hold forward and backward.
  [[nodiscard]] GraphedStats stats() const {
    return step_ && step_->graphs() ? step_->graphs()->stats() : GraphedStats{};
  }
  /// Of the latest of those graphs, if there is one.
  [[nodiscard]] std::optional<Report> report() const {
    return step_ && step_->graphs() ? step_->graphs()->report() : std::nullopt;
  }
  /// Calls since the last update; 0 right after one, which is when a scheduler should step.
  [[nodiscard]] std::int64_t accumulated() const { return step_ ? step_->accumulated() : 0; }
  /// The live device scalar. Undefined without float16 autocast, and before the first call.
  [[nodiscard]] at::Tensor loss_scale() const { return step_ ? step_->loss_scale() : at::Tensor{}; }

  /// The live device scalar: the 2-norm of the last update's gradients, before clipping. It is 0
  /// before the first update, and undefined while the options are bad.
  [[nodiscard]] at::Tensor grad_norm() const { return step_ ? step_->grad_norm() : at::Tensor{}; }

  /// For `torch::save` and `torch::load`: the loss scale, and gradients accumulated so far.
  friend torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                     const TrainStep& step) {
    step.get().save(archive);
    return archive;
  }
  friend torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                    TrainStep& step) {
    step.get().load(archive);
    return archive;
  }

 private:
  using Results = std::pair<Out, detail::Handover>;

  [[nodiscard]] detail::AnyStep& get() const {
    if (!step_)
      detail::raise(Errc::invalid_state,
                    "this TrainStep was moved from; use the object it was moved to");
    return *step_;
  }

  std::unique_ptr<detail::AnyStep> step_;
};

/// `loss` maps a `Batch` to the loss, or to a bundle of outputs whose first tensor is the loss.
/// `optimizer` must outlive the step and stay where it is. Bad options are reported by the first
/// call.
template <class Batch, class F>
[[nodiscard]] auto train_step(F loss, torch::optim::Optimizer& optimizer,
                              TrainOptions options = {}) {
  static_assert(std::is_invocable_v<F&, const Batch&>,
                "the loss function must be callable with a const Batch&");
  using Out = std::remove_cvref_t<std::invoke_result_t<F&, const Batch&>>;
  static_assert(!std::is_void_v<Out>, "the loss function must return the loss");
  // Shared, because std::function cannot hold a move-only body.
  return TrainStep<Batch, Out>{[body = std::make_shared<F>(std::move(loss))](
                                   const Batch& batch) -> Out { return std::invoke(*body, batch); },
                               optimizer, std::move(options)};
}

}  // namespace reprise

#ifndef REPRISE_SEPARATE_COMPILATION
#include "reprise/train/trainer.hpp"
#endif
