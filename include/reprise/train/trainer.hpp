#pragma once

// A training step without the types of its batch and outputs.
//
// A step has two halves: `backward` makes gradients, and `conclude` clips them and updates. Both
// lie in one graph, unless Gloo must run between them. Graphs run these functions several times and
// roll the device back, so neither may change host state.

#include <ATen/ops/_foreach_div.h>
#include <c10/core/GradMode.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/graph/graphed.hpp"
#include "reprise/train/fused.hpp"
#include "reprise/train/gradients.hpp"
#include "reprise/train/handover.hpp"
#include "reprise/train/options.hpp"
#include "reprise/train/scaling.hpp"

namespace reprise::detail {

class Trainer {
 public:
  /// Runs the graph of `backward`, and gives the loss and what `backward` handed over.
  using Evaluate = c10::function_ref<std::pair<at::Tensor, Handover>()>;

  Trainer(torch::optim::Optimizer& optimizer, TrainOptions options)
      : optimizer_(&optimizer),
        fused_(dynamic_cast<FusedOptimizer*>(&optimizer)),
        options_(std::move(options)),
        scaler_(options_.clip_norm, options_.autocast == at::kHalf
                                        ? std::optional{options_.loss_scaling}
                                        : std::nullopt) {}
  Trainer(Trainer&&) = delete;
  Trainer& operator=(Trainer&&) = delete;
  ~Trainer() = default;

  [[nodiscard]] const GradientScaler& scaler() const { return scaler_; }
  [[nodiscard]] std::int64_t accumulated() const { return accumulated_; }
  [[nodiscard]] AutocastScope autocast() const { return {device().type(), options_.autocast}; }
  [[nodiscard]] bool captures_collectives() const {
    return options_.group && options_.group->capturable();
  }

  /// The user's options, with all the host state that `backward` reads added to the key.
  [[nodiscard]] GraphedOptions graphed_options() {
    GraphedOptions options = options_.graphed;
    options.buckets = {};
    options.key = [this] { return key(); };
    options.modules.insert(options.modules.end(), options_.modules.begin(), options_.modules.end());
    return options;
  }

  /// Options for graphs that hold collectives. A capture must not launch those, since the other
  /// ranks may not be capturing. So `rehearse` verifies and tunes a twin without them, and tells
  /// whether overlap won; then the ranks agree on the outcome.
  [[nodiscard]] GraphedOptions rehearsed_options(c10::function_ref<bool()> rehearse) {
    rehearsing_ = true;
    const Result<bool> overlaps = attempt(Errc::body_threw, "the training step threw", rehearse);
    rehearsing_ = kept_silent_ = false;
    if (options_.group->on_any_rank(!overlaps, device())) {
      or_throw(overlaps);
      raise(Errc::capture_failed, "another rank could not capture the step; see its error");
    }
    GraphedOptions options = graphed_options();
    options.capture.verify = false;
    options.capture.overlap =
        options_.group->on_any_rank(!*overlaps, device()) ? Overlap::off : Overlap::on;
    return options;
  }

  void step(Evaluate evaluate) {
    leave_real_call("takes a training step");
    if (recording()) {
      raise(Errc::invalid_state,
            "a training step makes its own graphs and cannot be part of another; call it outside");
    }
    const c10::NoGradGuard no_grad;
    lay_out();
    if (options_.group) introduce();
    if (fused_ != nullptr) or_throw(fused_->prepare());
    const auto run = [&] {
      if (sums_ && accumulated_ == 0) sums_->zero();
      kept_silent_ = false;
      auto result = evaluate();
      if (kept_silent_) {  // `Graphed` let a warm-up run count as the call.
        raise(Errc::invalid_state,
              "the body made new state on this call, so it ran without its collectives and the "
              "ranks now differ; make all state before the first step, and restart");
      }
      if (options_.group && !captures_collectives()) exchange(result.first, result.second);
      return result;
    };
    std::optional result = run();
    const bool updates = completes();
    accumulated_ = updates ? 0 : accumulated_ + 1;
    if (fused_ != nullptr || !updates || !hand_over(result->second, *optimizer_, params_)) return;
    optimizer_->step([&] {  // L-BFGS asks again and again; other optimizers once, or never.
      const c10::NoGradGuard inside_closure;
      if (!result) hand_over(result.emplace(run()).second, *optimizer_, params_);
      return std::exchange(result, std::nullopt)->first;
    });
  }

  /// The body's tensors, of which only the first, the loss, keeps its history.
  static std::vector<at::Tensor> outputs_of(const Flat& flat) {
    std::vector<at::Tensor> outputs;
    for (const Leaf& leaf : flat.leaves) {
      const at::Tensor tensor = leaf.tensor != nullptr ? *leaf.tensor : at::Tensor{};
      outputs.push_back(outputs.empty() || !tensor.defined() ? tensor : tensor.detach());
    }
    if (outputs.empty()) outputs.emplace_back();
    return outputs;
  }

  /// The part of the body after the user's. Replaces `loss` by the one to report.
  Handover backward(at::Tensor& loss) {
    require_loss(loss);
    const c10::NoGradGuard no_grad;
    const at::Tensor root = std::exchange(loss, loss.detach());
    const at::Tensor seed = scaler_.seed(root, 1.0 / static_cast<double>(options_.accumulate));
    if (options_.group) loss = loss.clone();
    if (sums_) {
      const std::vector<at::Tensor> grads = add_to_sums(root, seed, loss);
      if (!concludes_in_body()) return {};
      // Another call or rank may have used what this one did not; only the device knows.
      return conclude([&](std::size_t i) {
        return Gradient{sums_->sum(i),
                        grads[i].defined() ? at::Tensor{} : sums_->use_of(i).eq(0).to(at::kFloat)};
      });
    }
    std::vector<at::Tensor> grads = gradients_of(root, seed, params_, {});
    if (options_.clip_norm || scaler_.scale().defined()) unshare(grads);
    return conclude([&](std::size_t i) { return Gradient{grads[i]}; });
  }

  void save(torch::serialize::OutputArchive& archive) {
    lay_out();
    archive.write("accumulated", c10::IValue{accumulated_});
    archive.write("tensors", c10::IValue{carried(accumulated_)});
    archive.write("shapes", c10::IValue{shapes(accumulated_)});
  }

  void load(torch::serialize::InputArchive& archive) {
    const c10::NoGradGuard no_grad;
    lay_out();
    c10::IValue count, tensors;
    bool fits = archive.try_read("accumulated", count) && count.isInt() && count.toInt() >= 0 &&
                count.toInt() < options_.accumulate && archive.try_read("tensors", tensors) &&
                tensors.isTensorList();
    const auto from = fits ? tensors.toTensorVector() : std::vector<at::Tensor>{};
    const auto to = carried(fits ? count.toInt() : 0);
    fits = fits && std::equal(to.begin(), to.end(), from.begin(), from.end(),
                              [](const auto& a, const auto& b) { return a.sizes() == b.sizes(); });
    // Files of the first release have no shapes.
    if (c10::IValue saved; fits && archive.try_read("shapes", saved)) {
      fits = saved.isIntList() && saved.toIntVector() == shapes(count.toInt());
    }
    if (!fits) {
      raise(Errc::invalid_argument,
            "the checkpoint is not that of this training step; load one saved from a step with the "
            "same parameters, accumulate and autocast");
    }
    for (std::size_t i = 0; i < to.size(); ++i) to[i].copy_(from[i]);
    accumulated_ = count.toInt();
  }

 private:
  [[nodiscard]] c10::Device device() const { return params_.front().device(); }
  [[nodiscard]] bool completes() const {
    return rehearsing_ || accumulated_ + 1 == options_.accumulate;
  }
  [[nodiscard]] bool concludes_in_body() const {
    return completes() && (!options_.group || captures_collectives());
  }

  [[nodiscard]] std::vector<std::int64_t> key() const {
    std::vector<std::int64_t> key{concludes_in_body() ? 1 : 0};
    if (fused_ != nullptr) {
      fused_->describe(key);
    } else {
      describe_parameters(*optimizer_, key);
    }
    CacheKey users;
    options_.graphed.key.append_to(users);
    key.insert(key.end(), users.begin(), users.end());
    return key;
  }

  /// Follows the optimizer's trainable parameters, which the user may change between any two calls.
  void lay_out() {
    std::vector<std::int64_t> layout;
    layout.reserve(layout_.size());
    describe_parameters(*optimizer_, layout);
    for (const auto& group : optimizer_->param_groups()) {
      for (const at::Tensor& param : group.params()) {
        layout.insert(layout.end(), {static_cast<std::int64_t>(param.scalar_type()),
                                     param.get_device(), param.numel()});
      }
    }
    if (layout == layout_ && !params_.empty()) return;
    scaler_.validate();
    require_valid(options_, *optimizer_);

    const OutsideTheBody outside;
    std::vector<at::Tensor> params;
    std::unordered_map<const void*, std::size_t> positions;
    for (const auto& group : optimizer_->param_groups()) {
      for (const at::Tensor& param : group.params()) {
        if (!param.requires_grad()) continue;
        if (!positions.emplace(param.unsafeGetTensorImpl(), params.size()).second) continue;
        params.push_back(param);
        if (param.device() == params.front().device()) continue;
        raise(Errc::invalid_argument, "the optimizer has parameters on ", params.front().device(),
              " and on ", param.device(), ", but a step runs on one device; move them together");
      }
    }
    if (params.empty()) {
      raise(Errc::invalid_argument,
            "none of the optimizer's parameters requires a gradient; unfreeze at least one");
    }
    scaler_.place_on(params.front().device());
    if (options_.accumulate > 1 || options_.group) {
      GradientSums sums{params, options_.bucket_bytes};
      for (const auto& [id, i] : positions) {
        const auto old = positions_.find(id);
        if (accumulated_ == 0 || old == positions_.end()) continue;
        sums.sum(i).copy_(sums_->sum(old->second));
        sums.use_of(i).copy_(sums_->use_of(old->second));
      }
      sums_ = std::move(sums);
    }
    params_ = std::move(params);
    positions_ = std::move(positions);
    layout_ = std::move(layout);
    introduced_ = false;
  }

  /// Gives all ranks the first one's parameters and buffers, once for each layout.
  void introduce() {
    options_.group->require_usable();
    if (introduced_) return;
    std::vector<at::Tensor> tensors;
    std::unordered_set<const void*> seen;
    const auto include = [&](const std::vector<at::Tensor>& more) {
      for (const at::Tensor& tensor : more) {
        if (tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second) {
          tensors.push_back(tensor);
        }
      }
    };
    for (const auto& group : optimizer_->param_groups()) include(group.params());
    for (const ModuleRef& module : options_.modules) include(module.tensors());
    options_.group->copy_from_first_rank(tensors, device());
    // NCCL connects on first use, by message size, and must not do that inside a capture.
    if (captures_collectives()) {
      for (const auto& bucket : sums_->buckets()) options_.group->average(bucket.flat)();
    }
    introduced_ = true;
  }

  /// Runs backward into the sums. With NCCL, each bucket is averaged while backward goes on.
  std::vector<at::Tensor> add_to_sums(const at::Tensor& root, const at::Tensor& seed,
                                      const at::Tensor& loss) {
    // Warm-up runs are left out, so each call runs each collective once on every rank.
    const bool communicates =
        captures_collectives() && !rehearsing_ &&
        (!recording() || real_call() != nullptr || stream_is_capturing(device()));
    kept_silent_ = captures_collectives() && !communicates;
    std::vector<Collectives::Finish> pending;
    const auto average = [&](const at::Tensor& tensor) {
      const Unrecorded unrecorded;
      if (communicates) pending.push_back(options_.group->average(tensor));
    };
    const auto& buckets = sums_->buckets();
    std::size_t next = 0;
    const auto flush = [&](const std::function<at::Tensor(std::size_t)>& grad_of) {
      sums_->add(buckets[next], grad_of);
      if (completes()) average(buckets[next].flat);
      ++next;
    };
    std::vector<bool> ready(params_.size());
    std::function<void(std::size_t)> on_ready;
    if (captures_collectives() && completes()) {
      on_ready = [&](std::size_t param) {
        ready[param] = true;
        while (next < buckets.size() &&
               std::all_of(
                   buckets[next].members.rbegin(), buckets[next].members.rend(),
                   [&](std::size_t i) { return ready[i]; })) {
          flush([&](std::size_t i) { return dense_gradient(params_[i]); });
        }
      };
    }
    average(loss);
    std::vector<at::Tensor> grads = gradients_of(root, seed, params_, on_ready);
    while (next < buckets.size()) flush([&](std::size_t i) { return grads[i]; });
    sums_->count_uses(grads);
    if (completes()) average(sums_->uses());
    const Unrecorded unrecorded;
    for (const Collectives::Finish& finish : pending) finish();
    return grads;
  }

  /// Gloo's part, on the host, and then the graph of `conclude`.
  void exchange(const at::Tensor& loss, Handover& handover) {
    std::vector<Collectives::Finish> pending{options_.group->average(loss)};
    if (completes()) {
      for (const at::Tensor& buffer : sums_->buffers()) {
        pending.push_back(options_.group->average(buffer));
      }
    }
    for (const Collectives::Finish& finish : pending) finish();
    if (!completes()) return;

    const at::Tensor used = sums_->uses().gt(0).to(at::kCPU, at::kLong);
    used_.assign(used.data_ptr<std::int64_t>(), used.data_ptr<std::int64_t>() + used.numel());
    if (!conclusion_) {
      GraphedOptions options = graphed_options();
      options.key = [this] {
        std::vector<std::int64_t> parts = key();
        parts.insert(parts.end(), used_.begin(), used_.end());
        return parts;
      };
      const auto body = [this](const at::Tensor& /*tells_the_device*/) {
        return conclude(
            [&](std::size_t i) { return used_[i] != 0 ? Gradient{sums_->sum(i)} : Gradient{}; });
      };
      conclusion_.emplace(graphed<at::Tensor>(body, std::move(options)));
    }
    handover = or_throw((*conclusion_)(loss));
  }

  Handover conclude(c10::function_ref<Gradient(std::size_t)> gradient_of) {
    std::vector<Gradient> gradients;
    std::vector<at::Tensor> values;
    for (std::size_t i = 0; i < params_.size(); ++i) {
      gradients.push_back(gradient_of(i));
      if (gradients.back().value.defined()) values.push_back(gradients.back().value);
    }
    if (values.empty()) {
      raise(Errc::invalid_argument,
            "the loss depends on none of the optimizer's parameters; check that it was made from "
            "this model's");
    }
    const auto [divisor, overflow] = scaler_.judge(values);
    for (auto& [value, skip] : gradients) {
      if (overflow) skip = skip.defined() ? skip.maximum(*overflow) : *overflow;
    }
    if (fused_ != nullptr) {
      fused_->update(
          [&](const at::Tensor& param) {
            const auto found = positions_.find(param.unsafeGetTensorImpl());
            return found != positions_.end() ? gradients[found->second] : Gradient{};
          },
          divisor);
      return {};
    }
    if (divisor) at::_foreach_div_(values, *divisor);
    Handover handover;
    for (const auto& [value, skip] : gradients) {
      auto& grad = handover.grads.emplace_back();
      if (value.defined()) grad = sums_ ? value.clone() : value;
      handover.skips.push_back(skip.defined() ? std::optional{skip} : std::nullopt);
    }
    return handover;
  }

  /// The rank and sizes of each parameter. Sums are flat, and only those of trainable ones exist.
  [[nodiscard]] std::vector<std::int64_t> shapes(std::int64_t accumulated) const {
    std::vector<std::int64_t> found;
    for (const auto& group : optimizer_->param_groups()) {
      for (const at::Tensor& param : group.params()) {
        found.push_back(accumulated > 0 && !param.requires_grad() ? ~param.dim() : param.dim());
        found.insert(found.end(), param.sizes().begin(), param.sizes().end());
      }
    }
    return found;
  }

  /// The tensors that carry over from one call to the next.
  [[nodiscard]] std::vector<at::Tensor> carried(std::int64_t accumulated) const {
    std::vector<at::Tensor> tensors;
    if (accumulated > 0) tensors = sums_->buffers();
    if (scaler_.scale().defined()) {
      tensors.insert(tensors.end(), {scaler_.scale(), scaler_.good_steps()});
    }
    return tensors;
  }

  torch::optim::Optimizer* optimizer_;
  FusedOptimizer* fused_;
  TrainOptions options_;
  GradientScaler scaler_;
  std::vector<std::int64_t> layout_;
  std::vector<at::Tensor> params_;  ///< The trainable ones, each once.
  std::unordered_map<const void*, std::size_t> positions_;
  std::optional<GradientSums> sums_;
  std::int64_t accumulated_ = 0;
  bool introduced_ = false;
  bool rehearsing_ = false;
  bool kept_silent_ = false;  ///< The latest run of the body left out its collectives.
  std::vector<std::int64_t> used_;
  std::optional<Graphed<at::Tensor, Handover>> conclusion_;
};

}  // namespace reprise::detail
