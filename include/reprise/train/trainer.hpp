#pragma once

// A training step has two halves: `backward` makes gradients, and `update` clips and applies them.
// Both lie in one graph, unless Gloo must run between them. Graphs run these functions several
// times and roll the device back, so neither may change host state.

#include <ATen/ops/_foreach_div.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/cache/settings.hpp"
#include "reprise/graph/graphed.hpp"
#include "reprise/train/state.hpp"
#include "reprise/train/step.hpp"

namespace reprise::detail {

class Trainer final : public AnyStep {
 public:
  Trainer(std::unique_ptr<Body> loss, torch::optim::Optimizer& optimizer, TrainOptions options)
      : loss_(std::move(loss)),
        optimizer_(&optimizer),
        fused_(dynamic_cast<FusedOptimizer*>(&optimizer)),
        options_(std::move(options)) {
    if (fused_ != nullptr) quietly([&] { fused_->load_kernels(); });
  }

  void step(const Flat& batch, c10::function_ref<Handover(Bundled&&)> take_outputs) override {
    const c10::NoGradGuard no_grad;
    begin_step();
    const auto run = [&] {
      if (state_.sums && state_.accumulated == 0) state_.sums->zero();
      left_out_collectives_ = false;
      Bundled results = call(graphs_for(batch), batch);
      std::pair result{results.tensors.front(), Handover{}};
      result.second = take_outputs(std::move(results));
      if (left_out_collectives_) {  // `Graphed` let a warm-up run count as the call.
        raise(Errc::invalid_state,
              "the body made new state on this call, so it ran without its collectives and the "
              "ranks now differ; make all state before the first step, and restart");
      }
      if (options_.group && !captures_collectives()) exchange(result.first, result.second);
      return result;
    };
    std::optional result = run();
    const bool updates = completes();
    state_.accumulated = updates ? 0 : state_.accumulated + 1;
    if (!updates || (fused_ != nullptr && !options_.keep_grads)) return;
    if (!hand_over(result->second, *optimizer_, state_.params) || fused_ != nullptr) return;
    optimizer_->step([&] {  // L-BFGS asks again and again; other optimizers once, or never.
      const c10::NoGradGuard inside_closure;
      if (!result) hand_over(result.emplace(run()).second, *optimizer_, state_.params);
      return std::exchange(result, std::nullopt)->first;
    });
  }

  void prepare(c10::ArrayRef<Flat> batches) override {
    if (batches.empty()) return;
    const c10::NoGradGuard no_grad;
    begin_step();
    AnyGraphed& graphs = graphs_for(batches[0]);
    // A step with collectives must not run in vain. Its twin has put most kernels into the store.
    if (captures_collectives()) return;
    const auto back = finally([&, now = state_.accumulated] { state_.accumulated = now; });
    for (const std::int64_t before : std::set<std::int64_t>{0, options_.accumulate - 1}) {
      state_.accumulated = before;
      graphs.prepare(batches, nullptr);
    }
  }

  [[nodiscard]] const AnyGraphed* graphs() const override { return graphs_.get(); }
  [[nodiscard]] std::int64_t accumulated() const override { return state_.accumulated; }
  [[nodiscard]] at::Tensor loss_scale() const override { return state_.scaler.scale(); }
  at::Tensor grad_norm() override {
    if (state_.params.empty()) quietly([&] { state_.lay_out(); });
    return state_.scaler.norm();
  }
  void save(torch::serialize::OutputArchive& archive) override { state_.save(archive); }
  void load(torch::serialize::InputArchive& archive) override { state_.load(archive); }

 private:
  /// The user's body and then `backward`. It gives that body's outputs, and then a `Handover`.
  struct Pass final : Body {
    explicit Pass(Trainer& owner)
        : Body(owner.loss_->input_paths, owner.loss_->output_paths), trainer(&owner) {}

    Bundled invoke(Tensors& inputs, c10::IntArrayRef extents) override {
      Bundled out = [&] {
        const c10::AutoGradMode with_grad{true};
        const AutocastScope autocast{trainer->device().type(), trainer->options_.autocast};
        return trainer->loss_->run(inputs, extents);
      }();
      if (out.tensors.empty()) require_loss({});
      for (std::size_t i = 1; i < out.tensors.size(); ++i) {
        if (out.tensors[i].defined()) out.tensors[i] = out.tensors[i].detach();
      }
      const Bundled rest = trainer->after_loss(out.tensors.front(), gradients);
      out.tensors.append(rest.tensors);
      out.extents.append(rest.extents);
      out.kinds.append(rest.kinds);
      return out;
    }

    Trainer* trainer;
  };

  /// As `backward`. In a followed call all of that is one operator, so that autograd need not run.
  Bundled after_loss(at::Tensor& loss, std::optional<Tensors>& shown) {
    static constexpr Routine routine{
        .name = "reprise::train_step", .run = &backward_boxed, .needs_history = true};
    if (!loss.defined() || shown || !is_taken(routine) ||
        std::ranges::any_of(state_.params, has_hooks))
      return own(flat_of(backward(loss, shown)));
    std::vector<c10::IValue> stack{reinterpret_cast<std::intptr_t>(this), loss};
    loss = loss.detach();
    call_routine(routine, stack);
    if (stack[0].isTensor()) loss = stack[0].toTensor();
    const std::vector<std::int64_t> extents = stack[1].toIntVector();
    Bundled rest{{}, {extents.begin(), extents.end()}};
    for (std::size_t i = 2; i < stack.size(); ++i)
      rest.tensors.push_back(std::move(stack[i]).toTensor());
    rest.kinds.assign(rest.tensors.size(), LeafKind::tensor);
    return rest;
  }

  /// Takes the trainer and the loss. Leaves the loss to report if that is another one, and then the
  /// extents and the tensors of the `Handover`.
  static void backward_boxed(std::vector<c10::IValue>& stack) {
    auto* const trainer = reinterpret_cast<Trainer*>(stack[0].toInt());  // NOLINT(*-int-to-ptr)
    at::Tensor loss = stack[1].toTensor();
    std::optional<Tensors> none;
    const Bundled rest = own(flat_of(trainer->backward(loss, none)));
    stack.assign(1, trainer->options_.group ? c10::IValue{loss} : c10::IValue{});
    stack.emplace_back(c10::IntArrayRef{rest.extents});
    stack.insert(stack.end(), rest.tensors.begin(), rest.tensors.end());
  }

  void begin_step() {
    leave_recorded_call("takes a training step");
    if (recording()) {
      raise(Errc::invalid_state,
            "a training step makes its own graphs and cannot be part of another; call the step "
            "outside the capture");
    }
    if (options_.group && !options_.graphed.on_demand) {
      raise(Errc::invalid_argument,
            "a data parallel step makes graphs in its calls; leave GraphedOptions::on_demand true");
    }
    state_.lay_out();
    if (options_.group) broadcast_parameters();
    // Not through the virtual function: its `Result` may be that of another C++ standard.
    if (fused_ != nullptr) or_throw(fused_->FusedOptimizer::prepare());
  }

  static Bundled call(AnyGraphed& graphs, Flat batch) {
    return or_throw(attempt(Errc::cuda_error, "the call failed",
                            [&] { return graphs.call(std::move(batch)); }));
  }

  [[nodiscard]] c10::Device device() const { return state_.params.front().device(); }
  [[nodiscard]] bool completes() const {
    return trying_alone_ || state_.accumulated + 1 == options_.accumulate;
  }
  [[nodiscard]] bool updates_in_body() const {
    return completes() && (!options_.group || captures_collectives());
  }

  [[nodiscard]] std::vector<std::int64_t> key() const {
    std::vector<std::int64_t> key{updates_in_body() ? 1 : 0};
    describe_parameters(*optimizer_, key);
    if (fused_ != nullptr) fused_->describe_options(key);
    CacheKey users;
    options_.graphed.key.append_to(users);
    key.insert(key.end(), users.begin(), users.end());
    return key;
  }

  [[nodiscard]] bool captures_collectives() const {
    return options_.group && options_.group->capturable() && !may_repeat_steps_;
  }

  /// A followed call that is padded may be undone and run again, which a collective cannot be.
  static bool may_repeat_calls(GraphedOptions options) {
    (void)resolve(options);
    return !options.buckets.empty() && options.recheck == 1;
  }

  /// The user's options, with all the host state that `backward` reads added to the key.
  [[nodiscard]] GraphedOptions graphed_options() {
    GraphedOptions options = options_.graphed;
    // Ranks that learn different things at a wait could issue their collectives in different
    // orders.
    if (captures_collectives()) options.capture.breaks = Breaks::refuse;
    options.key = [this] { return key(); };
    options.modules.insert(options.modules.end(), options_.modules.begin(), options_.modules.end());
    return options;
  }

  AnyGraphed& graphs_for(const Flat& batch) {
    if (graphs_) return *graphs_;
    const Overlap overlap = captures_collectives() ? try_without_collectives(batch) : Overlap::off;
    GraphedOptions options = graphed_options();
    if (captures_collectives()) {
      options.capture.overlap = overlap;
      options.capture.verify = false;
    }
    return *(graphs_ = make_graphed(std::make_unique<Pass>(*this), std::move(options)));
  }

  /// A capture must not launch collectives, since the other ranks may not be capturing. So a twin
  /// without them is verified and tuned, and then the ranks agree on whether overlap won.
  Overlap try_without_collectives(const Flat& batch) {
    trying_alone_ = true;
    bool follows = false;
    const Result<bool> overlaps = attempt(Errc::body_threw, "the training step threw", [&] {
      const auto twin = make_graphed(std::make_unique<Pass>(*this), graphed_options());
      or_throw(
          attempt(Errc::cuda_error, "the call failed", [&] { twin->prepare(batch, nullptr); }));
      follows = twin->has_followed();
      return twin->report().value_or(Report{}).overlapped;
    });
    trying_alone_ = left_out_collectives_ = false;
    if (options_.group->on_any_rank(!overlaps, device())) {
      or_throw(overlaps);
      raise(Errc::capture_failed,
            "another rank could not capture the step; the error of that rank names the cause");
    }
    // A break has even a snapshot followed.
    may_repeat_steps_ =
        options_.group->on_any_rank(follows, device()) && !options_.graphed.buckets.empty();
    return options_.group->on_any_rank(!*overlaps, device()) ? Overlap::off : Overlap::on;
  }

  /// The part of the body after the user's. Replaces `loss` by the one to report. `shown` is as
  /// `Body::gradients`.
  Handover backward(at::Tensor& loss, std::optional<Tensors>& shown) {
    require_loss(loss);
    const c10::NoGradGuard no_grad;
    const at::Tensor root = std::exchange(loss, loss.detach());
    const at::Tensor seed =
        state_.scaler.seed(root, 1.0 / static_cast<double>(options_.accumulate));
    if (options_.group) loss = loss.clone();
    std::vector<at::Tensor> grads =
        state_.sums ? add_to_sums(root, seed, loss) : gradients_of(root, seed, state_.params, {});
    if (shown) shown->assign(grads.begin(), grads.end());
    if (!updates_in_body()) return {};
    if (!state_.sums && (options_.clip_norm || state_.scaler.scale().defined())) unshare(grads);
    // An optimizer may amplify rounding, or hide a factor, so the check of padding does without it.
    return update(!shown, [&](std::size_t i) {
      if (!state_.sums) return Gradient{grads[i]};
      // Another call or rank may have used what this one did not; only the device knows.
      return Gradient{state_.sums->sum(i), grads[i].defined()
                                               ? at::Tensor{}
                                               : state_.sums->use_of(i).eq(0).to(at::kFloat)};
    });
  }

  /// Gives all ranks the first one's parameters and buffers, once for each layout.
  void broadcast_parameters() {
    options_.group->require_usable();
    if (state_.same_on_all_ranks) return;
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
      for (const auto& bucket : state_.sums->buckets()) options_.group->average(bucket.flat)();
    }
    state_.same_on_all_ranks = true;
  }

  /// Runs backward into the sums. With NCCL, each bucket is averaged while backward goes on.
  std::vector<at::Tensor> add_to_sums(const at::Tensor& root, const at::Tensor& seed,
                                      const at::Tensor& loss) {
    // Warm-up runs are left out, so each call runs each collective once on every rank.
    const bool communicates =
        captures_collectives() && !trying_alone_ && (!rehearsing() || is_capturing(device()));
    left_out_collectives_ = captures_collectives() && !communicates;
    std::vector<Collectives::Finish> pending;
    const auto average = [&](const at::Tensor& tensor) {
      if (communicates) settle_skipped();
      const Unrecorded unrecorded;
      if (communicates) pending.push_back(options_.group->average(tensor));
    };
    const auto& buckets = state_.sums->buckets();
    std::size_t next = 0;
    const auto flush = [&](const std::function<at::Tensor(std::size_t)>& grad_of) {
      state_.sums->add(buckets[next], grad_of);
      if (completes()) average(buckets[next].flat);
      ++next;
    };
    std::vector<bool> ready(state_.params.size());
    std::function<void(std::size_t)> on_ready;
    if (captures_collectives() && completes()) {
      on_ready = [&](std::size_t param) {
        ready[param] = true;
        while (next < buckets.size() &&
               std::all_of(
                   buckets[next].members.rbegin(), buckets[next].members.rend(),
                   [&](std::size_t i) { return ready[i]; })) {
          flush([&](std::size_t i) { return dense_gradient(state_.params[i]); });
        }
      };
    }
    average(loss);
    std::vector<at::Tensor> grads = gradients_of(root, seed, state_.params, on_ready);
    while (next < buckets.size()) flush([&](std::size_t i) { return grads[i]; });
    state_.sums->count_uses(grads);
    if (completes()) average(state_.sums->uses());
    const Unrecorded unrecorded;
    for (const Collectives::Finish& finish : pending) finish();
    return grads;
  }

  /// Gloo's part, on the host, and then the graph of `update`.
  void exchange(const at::Tensor& loss, Handover& handover) {
    std::vector<Collectives::Finish> pending{options_.group->average(loss)};
    if (completes()) {
      for (const at::Tensor& buffer : state_.sums->buffers()) {
        pending.push_back(options_.group->average(buffer));
      }
    }
    for (const Collectives::Finish& finish : pending) finish();
    if (!completes()) return;

    const at::Tensor used = state_.sums->uses().gt(0).to(at::kCPU, at::kLong);
    used_.assign(used.data_ptr<std::int64_t>(), used.data_ptr<std::int64_t>() + used.numel());
    if (!update_graphs_) {
      GraphedOptions options = graphed_options();
      options.buckets = {};
      options.key = [this] {
        std::vector<std::int64_t> parts = key();
        parts.insert(parts.end(), used_.begin(), used_.end());
        return parts;
      };
      const auto body = [this](const at::Tensor& /*tells_the_device*/) {
        return update(true, [&](std::size_t i) {
          return used_[i] != 0 ? Gradient{state_.sums->sum(i)} : Gradient{};
        });
      };
      update_graphs_.emplace(graphed<at::Tensor>(body, std::move(options)));
    }
    handover = or_throw((*update_graphs_)(loss));
  }

  /// Clips the gradients, and if it `applies` them steps a fused optimizer.
  Handover update(bool applies, c10::function_ref<Gradient(std::size_t)> gradient_of) {
    std::vector<Gradient> gradients;
    std::vector<at::Tensor> values;
    for (std::size_t i = 0; i < state_.params.size(); ++i) {
      gradients.push_back(gradient_of(i));
      if (gradients.back().value.defined()) values.push_back(gradients.back().value);
    }
    if (values.empty()) {
      raise(Errc::invalid_argument,
            "the loss depends on none of the optimizer's parameters; check that the optimizer was "
            "made from the parameters of this model");
    }
    const auto [divisor, overflow] = state_.scaler.judge(values);
    for (auto& [value, skip] : gradients) {
      if (overflow) skip = skip.defined() ? skip.maximum(*overflow) : *overflow;
    }
    Handover handover;
    if (fused_ == nullptr || options_.keep_grads) {
      // A fused optimizer skips on the device, and the host is not to wait.
      handover = handover_of(gradients, divisor ? at::_foreach_div(values, *divisor) : values,
                             /*copies=*/state_.sums && !divisor, /*skips=*/fused_ == nullptr);
    }
    if (fused_ != nullptr && applies) {
      values.clear();
      fused_->update(
          [&](const at::Tensor& param) {
            const auto found = state_.positions.find(param.unsafeGetTensorImpl());
            return found != state_.positions.end() ? gradients[found->second] : Gradient{};
          },
          divisor, divisor ? nullptr : &values);
    }
    if (!divisor && !values.empty()) joint_norm(values, state_.scaler.norm());
    return handover;
  }

  /// `values` stand for those of the `gradients` that are defined.
  static Handover handover_of(const std::vector<Gradient>& gradients,
                              const std::vector<at::Tensor>& values, bool copies, bool skips) {
    Handover handover;
    auto next = values.begin();
    for (const auto& [value, skip] : gradients) {
      auto& grad = handover.grads.emplace_back();
      if (value.defined()) grad = copies ? next++->clone() : *next++;
      handover.skips.push_back(skips && skip.defined() ? std::optional{skip} : std::nullopt);
    }
    return handover;
  }

  std::unique_ptr<Body> loss_;
  torch::optim::Optimizer* optimizer_;
  FusedOptimizer* fused_;
  TrainOptions options_;
  TrainState state_{*optimizer_, options_};
  bool may_repeat_steps_ = may_repeat_calls(options_.graphed);
  bool trying_alone_ = false;
  bool left_out_collectives_ = false;  ///< In the latest run of the body.
  std::vector<std::int64_t> used_;
  // Last: graphs must die before the communicator.
  std::optional<Graphed<at::Tensor, Handover>> update_graphs_;
  std::unique_ptr<AnyGraphed> graphs_;
};

REPRISE_DECL std::unique_ptr<AnyStep> make_step(std::unique_ptr<Body> loss,
                                                torch::optim::Optimizer& optimizer,
                                                TrainOptions options) {
  return std::make_unique<Trainer>(std::move(loss), optimizer, std::move(options));
}

}  // namespace reprise::detail
