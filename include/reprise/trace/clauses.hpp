#pragma once

// A *clause* is a branch of `cond`, or one iteration of `while_loop`.

#include <ATen/SequenceNumber.h>

#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/state/rollback.hpp"
#include "reprise/torch/autograd.hpp"
#include "reprise/trace/hooks.hpp"
#include "reprise/trace/obstacles.hpp"

namespace reprise::detail {

/// Stands in autograd's graph for a loop or a `cond`.
struct FlowBackward final : torch::autograd::Error {
  explicit FlowBackward(torch::autograd::edge_list sources)
      : Error("reprise: " + backward_through_flow().error().message(), std::move(sources)) {}
};

/// The history that autograd has made since this was constructed. It is that of the captured
/// clauses, and not of the path that a call takes, so nothing may run backward through it.
class FalseHistory {
 public:
  [[nodiscard]] bool has(const torch::autograd::Node* node) const {
    return node != nullptr && node->sequence_nr() >= first_ &&
           node->sequence_nr() < at::sequence_number::peek();
  }

  /// Notes where the gradient of `tensor` would leave it. Tells whether there would be one.
  bool add(const at::Tensor& tensor) {
    if (!at::GradMode::is_enabled() || !tensor.requires_grad()) return false;
    std::unordered_set<const torch::autograd::Node*> seen;
    for (torch::autograd::edge_list waiting{torch::autograd::impl::gradient_edge(tensor)};
         !waiting.empty();) {
      const torch::autograd::Edge edge = std::move(waiting.back());
      waiting.pop_back();
      if (!has(edge.function.get())) {
        if (edge.is_valid() && std::ranges::count(sources_, edge) == 0) sources_.push_back(edge);
      } else if (seen.insert(edge.function.get()).second) {
        std::ranges::copy(edge.function->next_edges(), std::back_inserter(waiting));
      }
    }
    return true;
  }

  /// Makes every backward pass throw that would go from `tensor` to those places.
  void refuse(const at::Tensor& tensor) const {
    set_gradient_function(tensor, make_node<FlowBackward>(sources_));
  }

 private:
  std::uint64_t first_ = at::sequence_number::peek();
  torch::autograd::edge_list sources_;
};

/// The clauses that a run is in, and what they do to the memory around them.
class Clauses {
 public:
  explicit Clauses(Record& record) : record_(&record) {}

  [[nodiscard]] std::size_t depth() const { return open_.size(); }

  /// An eager call would not have come here, so the values may be anything.
  [[nodiscard]] bool in_vain() const { return vain_ || astray; }

  /// The same for a step in each run, whichever clauses before it were left out.
  [[nodiscard]] std::uint64_t place_of(std::uint64_t step) const {
    const std::vector<Step>& steps = record_->steps;
    return step < steps.size() ? steps[step].place : step == steps.size() ? step - hidden_ : step;
  }

  /// The clause follows the latest step. One that is not `taken` will be undone.
  void enter(std::string_view name, bool taken, Hooks& hooks) {
    open_.push_back({name, record_->steps.size(), record_->buffers.size(), hidden_});
    if (taken || vain_) return;
    constexpr std::size_t whole_copies = std::size_t{32} << 20U;
    const auto allocate = [](std::size_t bytes, c10::Device on) {
      return at::empty({static_cast<std::int64_t>(bytes)}, at::device(on).dtype(at::kByte));
    };
    synchronize_streams(*record_);
    vain_.emplace(Vain{depth(), Rollback{allocate, whole_copies}});
    vain_->give_back = hooks.checkpoint(vain_->memory);
  }

  /// `tensor` lies in the buffer at `index`, on the run's `device` or not.
  void before_write(const at::Tensor& tensor, std::size_t index, Access how, c10::Device device) {
    const Buffer& buffer = record_->buffers[index];
    const auto is_older = [&](const Open& clause) {
      return buffer.origin != Origin::local || index < clause.first_buffer;
    };
    if (open_.empty() || !is_older(open_.back())) return;
    const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
    std::vector<WeakTensor>& written = open_.back().written;
    if (WeakTensor weak{base.getIntrusivePtr()};
        at::GradMode::is_enabled() && std::ranges::count(written, weak) == 0) {
      written.push_back(std::move(weak));
    }
    // What the host counts in a tensor of its own has to show in the next iteration.
    if (vain_ && is_older(open_[vain_->depth - 1]) &&
        (tensor.device() == device || buffer.origin != Origin::local)) {
      vain_->memory.save(tensor, [] { return std::string{}; }, how == Access::write_part);
    }
  }

  /// What the clause has made is of no use from now on. A `real` one has the right history.
  void leave(bool real) {
    const Open clause = std::move(open_.back());
    const bool undone = vain_ && vain_->depth == depth();
    open_.pop_back();
    const std::size_t steps = record_->steps.size() - clause.first_step;
    record_->steps[clause.first_step - 1].inside = steps;
    hidden_ = clause.hidden + steps;
    for (std::size_t i = clause.first_buffer; i < record_->buffers.size(); ++i) {
      Buffer& buffer = record_->buffers[i];
      if (buffer.origin != Origin::local) continue;
      if (buffer.clause.empty()) buffer.clause = clause.name;
      buffer.in_vain |= in_vain();
    }
    for (const WeakTensor& weak : clause.written) {
      const at::Tensor tensor{weak.lock()};
      if (real || !tensor.defined() || !clause.history.has(tensor.grad_fn().get())) continue;
      const at::AutoGradMode tracked{true};
      FalseHistory history = clause.history;
      history.add(tensor);
      history.refuse(tensor);
      bump_version(tensor);  // Its views then follow.
    }
    if (!undone) return;
    const Vain vain = *std::exchange(vain_, std::nullopt);
    synchronize_streams(*record_);
    vain.memory.restore();
    if (vain.give_back) vain.give_back();
  }

  /// Takes the clause after step `mark` out of the record, so that another can have its place.
  std::vector<Step> take_back(std::size_t mark) {
    std::vector<Step>& steps = record_->steps;
    std::vector<Step> taken(steps.begin() + static_cast<std::ptrdiff_t>(mark + 1), steps.end());
    steps.resize(mark + 1);
    hidden_ -= taken.size();
    std::erase_if(record_->breaks, [&](const RecordedBreak& each) { return each.step > mark; });
    return taken;
  }

  /// The whole run is in vain.
  bool astray = false;

 private:
  struct Open {
    std::string_view name;
    std::size_t first_step;
    std::size_t first_buffer;
    std::size_t hidden;
    FalseHistory history{};
    std::vector<WeakTensor> written{};  ///< Of the tensors from before it.
  };

  /// The outermost clause that is not taken.
  struct Vain {
    std::size_t depth;
    Rollback memory;
    std::function<void()> give_back{};
  };

  Record* record_;
  std::vector<Open> open_;
  std::optional<Vain> vain_;
  std::size_t hidden_ = 0;  ///< The steps of the clauses that have ended.
};

}  // namespace reprise::detail
