#pragma once

#include <c10/core/GradMode.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "reprise/core/bundle.hpp"
#include "reprise/core/result.hpp"
#include "reprise/graph/graphed.hpp"
#include "reprise/train/options.hpp"
#include "reprise/train/trainer.hpp"

namespace reprise {

/// Forward, backward, all-reduce, clipping and update, as one graph for each kind of batch.
/// Made by `train_step`. One thread at a time may use it.
template <class Batch, class Out = at::Tensor>
class TrainStep {
 public:
  TrainStep(std::function<Out(const Batch&)> loss, torch::optim::Optimizer& optimizer,
            TrainOptions options = {})
      : parts_(std::make_unique<Parts>(std::move(loss), optimizer, std::move(options))) {}

  /// Enqueues one step on the current stream and gives the body's outputs, detached. The host does
  /// not wait, except for a capture or recheck, for Gloo, and for an overflow check ahead of an
  /// optimizer of libtorch's own.
  [[nodiscard]] Result<Out> operator()(const Batch& batch) {
    return detail::attempt(Errc::body_threw, "the training step threw", [&] {
      Parts& own = parts();
      std::optional<Out> first;
      own.trainer.step([&] {
        auto [out, handover] = or_throw(own.graphs_for(batch)(batch));
        detail::Flat flat;
        detail::flatten(out, flat);
        at::Tensor loss = *flat.leaves.front().tensor;
        if (!first) first.emplace(std::move(out));
        return std::pair{std::move(loss), std::move(handover)};
      });
      return *std::move(first);
    });
  }

  /// Of the graphs that hold forward and backward.
  [[nodiscard]] GraphedStats stats() const {
    return parts_ && parts_->graphs ? parts_->graphs->stats() : GraphedStats{};
  }
  /// Of the latest of those graphs, if there is one.
  [[nodiscard]] std::optional<Report> report() const {
    return parts_ && parts_->graphs ? parts_->graphs->report() : std::nullopt;
  }
  /// Calls since the last update; 0 right after one, which is when a scheduler should step.
  [[nodiscard]] std::int64_t accumulated() const {
    return parts_ ? parts_->trainer.accumulated() : 0;
  }
  /// The live device scalar. Undefined without float16 autocast, and before the first call.
  [[nodiscard]] at::Tensor loss_scale() const {
    return parts_ ? parts_->trainer.scaler().scale() : at::Tensor{};
  }

  /// For `torch::save` and `torch::load`: the loss scale, and gradients accumulated so far.
  friend torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                     const TrainStep& step) {
    step.parts().trainer.save(archive);
    return archive;
  }
  friend torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                    TrainStep& step) {
    step.parts().trainer.load(archive);
    return archive;
  }

 private:
  using Pass = std::pair<Out, detail::Handover>;
  using Graphs = Graphed<Batch, Pass>;

  struct Parts {
    Parts(std::function<Out(const Batch&)> body, torch::optim::Optimizer& optimizer,
          TrainOptions options)
        : loss(std::move(body)), trainer(optimizer, std::move(options)) {}

    Pass pass(const Batch& batch) {
      const Out out = [&] {
        const c10::AutoGradMode with_grad{true};
        const detail::AutocastScope autocast = trainer.autocast();
        return loss(batch);
      }();
      detail::Flat flat;
      detail::flatten(out, flat);
      std::vector<at::Tensor> outputs = detail::Trainer::outputs_of(flat);
      detail::Handover handover = trainer.backward(outputs.front());
      return {detail::unflatten<Out>(outputs.data(), flat.extents), std::move(handover)};
    }

    Graphs make(GraphedOptions options) {
      return graphed<Batch>([this](const Batch& batch) { return pass(batch); }, std::move(options));
    }

    Graphs& graphs_for(const Batch& batch) {
      if (graphs) return *graphs;
      if (!trainer.captures_collectives()) return graphs.emplace(make(trainer.graphed_options()));
      return graphs.emplace(make(trainer.rehearsed_options([&] {
        Graphs twin = make(trainer.graphed_options());
        or_throw(twin.prepare({batch}));
        const std::optional<Report> report = twin.report();
        return report && report->overlapped;
      })));
    }

    std::function<Out(const Batch&)> loss;
    detail::Trainer trainer;
    std::optional<Graphs> graphs;  // Last: graphs must die before the trainer's communicator.
  };

  [[nodiscard]] Parts& parts() const {
    if (!parts_) detail::raise(Errc::invalid_state, "this step was moved from; use the new one");
    return *parts_;
  }

  std::unique_ptr<Parts> parts_;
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
