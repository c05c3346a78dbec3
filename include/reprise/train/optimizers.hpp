#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reprise/train/fused.hpp"
#include "reprise/train/rules.hpp"

namespace reprise {
namespace detail {

/// A stock optimizer whose step counts live on the device and whose update is one fused kernel.
template <class Rule>
class Fused : public Rule::Stock, public FusedOptimizer {
  using Stock = typename Rule::Stock;
  using Options = typename Rule::Options;
  using StockState = typename Rule::State;

 public:
  using Stock::Stock;

  /// Enqueues the update on the current stream; the host does not wait.
  at::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override {
    at::Tensor loss;
    if (closure) {
      const c10::AutoGradMode with_grad{true};
      loss = closure();
    }
    update([](const at::Tensor& param) { return Gradient{param.grad()}; }, std::nullopt, nullptr);
    return loss;
  }

  /// Writes the stock optimizer's format. The host waits for the step counts.
  void save(torch::serialize::OutputArchive& archive) const override {
    Stock plain{this->param_groups_, static_cast<const Options&>(*this->defaults_)};
    for (std::size_t group = 0; group < this->param_groups_.size(); ++group) {
      static_cast<Options&>(plain.param_groups()[group].options()) = options_of(group);
    }
    for (const auto& [key, entry] : this->state_) {
      auto copy = std::make_unique<StockState>(static_cast<const StockState&>(*entry));
      if (const auto* state = dynamic_cast<const State*>(entry.get())) {
        const auto steps = state->steps.template item<std::int64_t>();
        if (steps == 0) continue;  // The stock optimizer has no state before a first step.
        Rule::set_steps(*copy, steps);
      }
      plain.state()[key] = std::move(copy);
    }
    plain.save(archive);
  }

  /// Reads the stock optimizer's format into the existing state tensors, so graphs stay valid.
  /// Throws `invalid_argument`, with nothing changed, if the archive does not fit.
  void load(torch::serialize::InputArchive& archive) override {
    const c10::NoGradGuard no_grad;
    const std::unique_ptr<Stock> saved = read(archive);
    std::unordered_map<State*, StockState*> sources;
    for (std::size_t group = 0; group < this->param_groups_.size(); ++group) {
      const std::vector<at::Tensor>& params = this->param_groups_[group].params();
      for (std::size_t i = 0; i < params.size(); ++i) {
        void* key = saved->param_groups()[group].params()[i].unsafeGetTensorImpl();
        auto* source = static_cast<StockState*>(saved->state()[key].get());
        std::size_t moments = 0;
        if (source != nullptr) {
          for (const at::Tensor* moment : Rule::moments(*source)) {
            if (!moment->defined()) break;
            ++moments;
            if (moment->sizes() == params[i].sizes()) continue;
            raise(Errc::invalid_argument, "parameter ", i, " of group ", group, " has shape ",
                  params[i].sizes(), " but the checkpoint's state for it has shape ",
                  moment->sizes(), "; load a checkpoint of this model");
          }
        } else if (this->state_.count(params[i].unsafeGetTensorImpl()) != 0) {
          moments = 1;
        }
        // New state is all zeros, which is the same as none: a later refusal has changed nothing.
        if (State* state = state_of(params[i], moments)) sources.emplace(state, source);
      }
    }
    for (const auto& [state, source] : sources) assign(*state, source);
    for (std::size_t group = 0; group < this->param_groups_.size(); ++group) {
      static_cast<Options&>(this->param_groups_[group].options()) =
          static_cast<const Options&>(saved->param_groups()[group].options());
    }
  }

 private:
  struct State : StockState {
    State(const StockState& stock, at::Tensor count) : StockState(stock), steps(std::move(count)) {}
    [[nodiscard]] std::unique_ptr<torch::optim::OptimizerParamState> clone() const override {
      return std::make_unique<State>(*this);
    }
    at::Tensor steps;
  };

  [[nodiscard]] const Options& options_of(std::size_t group) const {
    return static_cast<const Options&>(this->param_groups_[group].options());
  }

  [[nodiscard]] const torch::optim::Optimizer& stock() const override { return *this; }

  [[nodiscard]] Formula formula_of(std::size_t group) const override {
    return Rule::formula(options_of(group));
  }
  [[nodiscard]] Numbers numbers_of(std::size_t group) const override {
    return Rule::numbers(options_of(group));
  }

  /// While SGD's momentum is 0 a graph keeps a buffer for it, if that is small or has been used.
  [[nodiscard]] std::size_t moments_of(std::size_t group) const override {
    const std::size_t needed = Rule::moments_needed(options_of(group));
    if (needed > 0 || lacks_kernel_) return needed;
    constexpr std::size_t small = std::size_t{64} << 20U;
    std::size_t bytes = 0;
    for (const at::Tensor& param : this->param_groups_[group].params()) {
      if (!param.is_cuda()) return 0;
      if (this->state_.count(param.unsafeGetTensorImpl()) != 0) return 1;
      bytes += param.nbytes();
    }
    return bytes <= small ? 1 : 0;
  }

  void make_state() override {
    for (std::size_t group = 0; group < this->param_groups_.size(); ++group) {
      std::optional<std::size_t> moments;
      for (const at::Tensor& param : this->param_groups_[group].params()) {
        if (!param.requires_grad()) continue;
        if (param.is_cuda()) device_numbers(group, param);
        if (!moments) moments = moments_of(group);
        state_of(param, *moments);
      }
    }
  }

  /// The parameter's state with its first `needed` moments, on its device and in its dtype.
  State* state_of(const at::Tensor& param, std::size_t needed) {
    if (needed == 0) return nullptr;
    const auto fits = [&](const at::Tensor* moment) {
      return moment->defined() && moment->device() == param.device() &&
             moment->dtype() == param.dtype() && moment->sizes() == param.sizes();
    };
    const auto found = this->state_.find(param.unsafeGetTensorImpl());
    auto* known =
        found == this->state_.end() ? nullptr : static_cast<StockState*>(found->second.get());
    auto* state = dynamic_cast<State*>(known);
    if (state != nullptr) {
      const auto moments = Rule::moments(*state);
      if (std::all_of(moments.begin(), moments.begin() + needed, fits)) return state;
    }

    refuse_during_capture(param.device(), "state");
    const OutsideTheBody outside;  // Zeros stand for no state, so there is nothing to roll back.
    const auto counter = param.options().dtype(at::kFloat);
    auto made = std::make_unique<State>(
        known != nullptr ? *known : StockState{},
        state != nullptr ? state->steps.to(counter)
                         : at::full({}, known != nullptr ? Rule::steps(*known) : 0, counter));
    std::size_t index = 0;
    for (at::Tensor* moment : Rule::moments(*made)) {
      if (index++ >= needed && !moment->defined()) break;
      if (!moment->defined()) {
        *moment = at::zeros_like(param);
      } else if (moment->sizes() != param.sizes()) {
        raise(Errc::invalid_state, "a parameter has shape ", param.sizes(), " but its ", Rule::name,
              " state has shape ", moment->sizes(),
              "; erase that entry of the optimizer's state()");
      } else if (!fits(moment)) {
        *moment = at::empty_like(param).copy_(*moment);
      }
    }
    state = made.get();
    this->state_[param.unsafeGetTensorImpl()] = std::move(made);
    return state;
  }

  struct Batch {
    std::size_t group;
    /// Undefined unless it goes into a graph.
    at::Tensor numbers;
    std::size_t moments;
    /// Its parameters have been listed before.
    bool again;
    Update update{};
  };

  /// The parameters that have a gradient, sorted into those that one call can update.
  std::vector<Batch> batches_of(c10::function_ref<Gradient(const at::Tensor&)> gradient_of,
                                const std::optional<at::Tensor>& divisor) {
    std::vector<Batch> batches;
    std::map<std::tuple<std::size_t, int, at::ScalarType, std::size_t, const void*>, std::size_t>
        positions;
    std::unordered_map<const void*, int> listings;
    for (std::size_t group = 0; group < this->param_groups_.size(); ++group) {
      for (const at::Tensor& param : this->param_groups_[group].params()) {
        auto [grad, skip] = gradient_of(param);
        if (!grad.defined() || param.numel() == 0) continue;
        if (grad.layout() != at::kStrided) grad = grad.to_dense();
        // A tied weight that is listed twice is stepped twice, as by the stock optimizer.
        const int listing = listings[param.unsafeGetTensorImpl()]++;
        if (listing > 0 && divisor) grad = grad.clone();
        const auto [position, fresh] = positions.try_emplace(
            {group, listing, param.scalar_type(), std::hash<c10::Device>{}(param.device()),
             skip.unsafeGetTensorImpl()},
            batches.size());
        if (fresh) {
          const bool graph = param.is_cuda() && (recording() || is_capturing(param.device()));
          batches.push_back({group,
                             graph ? device_numbers(group, param) : at::Tensor{},
                             graph ? moments_of(group) : Rule::moments_needed(options_of(group)),
                             listing > 0,
                             {.divisor = divisor}});
        }
        Batch& batch = batches[position->second];
        if (skip.defined()) batch.update.skip = skip;
        batch.update.params.push_back(param);
        batch.update.grads.push_back(grad);
        State* state = state_of(param, batch.moments);
        if (state != nullptr) batch.update.steps.push_back(state->steps);
        for (std::size_t i = 0; i < batch.moments; ++i)
          batch.update.moments.at(i).push_back(*Rule::moments(*state).at(i));
      }
    }
    return batches;
  }

  void update(c10::function_ref<Gradient(const at::Tensor&)> gradient_of,
              const std::optional<at::Tensor>& divisor, std::vector<at::Tensor>* norms) override {
    const c10::NoGradGuard no_grad;
    std::vector<at::Tensor> of_blocks;
    for (Batch& batch : batches_of(gradient_of, divisor)) {
      const Options& options = options_of(batch.group);
      const bool measures = norms != nullptr && !batch.again;
      apply_conformed(std::move(batch.update), [&](const Update& update) {
        if (batch.numbers.defined() && !lacks_kernel_) {
          at::Tensor norm = launch_update(Rule::formula(options), update, batch.numbers, measures);
          if (measures) of_blocks.push_back(std::move(norm));
          return;
        }
        if (measures) norms->insert(norms->end(), update.grads.begin(), update.grads.end());
        batch.numbers.defined() ? Rule::apply(options, update, batch.numbers[0].to(at::kFloat))
                                : Rule::apply(options, update, options.lr());
      });
    }
    if (!of_blocks.empty())
      norms->push_back(of_blocks.size() > 1 ? at::cat(of_blocks) : of_blocks[0]);
    watch_options();
  }

  /// The archive, as a stock optimizer over placeholders that are grouped like our parameters.
  [[nodiscard]] std::unique_ptr<Stock> read(torch::serialize::InputArchive& archive) const {
    std::vector<torch::optim::OptimizerParamGroup> groups;
    for (const auto& group : this->param_groups_) {
      std::vector<at::Tensor> placeholders(group.params().size());
      for (at::Tensor& placeholder : placeholders) placeholder = at::empty({0});
      groups.emplace_back(std::move(placeholders));
    }
    auto saved = std::make_unique<Stock>(groups, Options{0.0});
    const Result<void> loaded = attempt(Errc::invalid_argument, "libtorch says", [&] {
      c10::IValue version;
      TORCH_CHECK(archive.try_read("pytorch_version", version), "it holds no optimizer");
      saved->load(archive);
    });
    if (!loaded) {
      raise(Errc::invalid_argument, "the checkpoint is not that of this ", Rule::name,
            " and its parameter groups; load one that was saved from the same kind of optimizer "
            "and the same model (",
            loaded.error().message(), ")");
    }
    return saved;
  }

  static void assign(State& state, StockState* source) {
    state.steps.fill_(source != nullptr ? Rule::steps(*source) : 0);
    const auto moments = Rule::moments(state);
    for (std::size_t i = 0; i < moments.size() && moments.at(i)->defined(); ++i) {
      if (source != nullptr && Rule::moments(*source).at(i)->defined()) {
        moments.at(i)->copy_(*Rule::moments(*source).at(i));
      } else {
        moments.at(i)->zero_();
      }
    }
  }
};

#ifdef REPRISE_SEPARATE_COMPILATION
extern template class Fused<SgdRule>;
extern template class Fused<AdamRule>;
extern template class Fused<AdamWRule>;
#endif

}  // namespace detail

/// `torch::optim::SGD`, safe to capture: the same constructors, options, results and checkpoints.
class SGD : public detail::Fused<detail::SgdRule> {
 public:
  using Fused::Fused;
};

/// `torch::optim::Adam`, safe to capture: the same constructors, options, results and checkpoints.
class Adam : public detail::Fused<detail::AdamRule> {
 public:
  using Fused::Fused;
};

/// `torch::optim::AdamW`, safe to capture: the same constructors, options, results and checkpoints.
class AdamW : public detail::Fused<detail::AdamWRule> {
 public:
  using Fused::Fused;
};

}  // namespace reprise
