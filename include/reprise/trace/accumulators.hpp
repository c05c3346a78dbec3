#pragma once

// A leaf has one gradient accumulator for all threads: the node that adds to its `grad()`. That
// node remembers the stream on which it was made. A backward pass that is being captured must not
// reach a node of another stream, and no other thread must ever reach a node of the capture stream.
// So the leaf keeps its accumulator, and only the backward passes of the recorded run are sent
// elsewhere.

#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/torch/autograd.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// The backward pass that this thread is running. libtorch hands out only some of its members.
inline torch::autograd::GraphTask* current_backward_pass() {
  using torch::autograd::GraphTask;
  const auto* member =
      reinterpret_cast<const char*>(torch::autograd::get_current_graph_task_exec_info());
  if (member == nullptr) return nullptr;
  C10_DIAGNOSTIC_PUSH_AND_IGNORED_IF_DEFINED("-Winvalid-offsetof")
  constexpr std::size_t offset = offsetof(GraphTask, exec_info_);
  C10_DIAGNOSTIC_POP()
  auto* pass = reinterpret_cast<GraphTask*>(const_cast<char*>(member - offset));
  TORCH_CHECK(&pass->nodes_in_graph_ == torch::autograd::get_current_graph_task_nodes_in_graph(),
              "reprise was compiled with the headers of another libtorch; build the program again "
              "with the libtorch that it loads");
  return pass;
}

/// Decides where the backward passes of one run put the gradients of leaves.
class Accumulators {
 public:
  /// A gradient that a backward pass would have added to the `grad()` of `leaf`.
  struct Collected {
    at::Tensor leaf;
    at::Tensor gradient;
  };

  /// The run is about to be captured on the stream `captured`, for a thread whose own is `caller`.
  /// A custom autograd function takes the accumulators of its inputs before any operator shows
  /// those, so the leaves that an `earlier` run has used are held at once.
  void begin_capture(c10::Stream caller, c10::Stream captured, const Record* earlier) {
    streams_ = {caller, captured};
    if (earlier == nullptr || !(at::GradMode::is_enabled() || earlier->backward)) return;
    for_each_owner(*earlier, [&](const at::Tensor& tensor, const Buffer&) { hold(tensor); });
  }

  /// Keeps a captured run from making the accumulator of `tensor` on the capture stream. It is made
  /// on the caller's stream instead, as an eager call would make it.
  void hold(const at::Tensor& tensor) {
    if (!streams_ || !tensor.requires_grad() || !tensor.is_leaf()) return;
    const c10::StreamGuard on_callers{streams_->caller};
    held_.insert(torch::autograd::impl::grad_accumulator(tensor));
  }

  /// Until `take_collected`, what would be added to the `grad()` of these leaves is set aside.
  void collect_for(std::unordered_set<const c10::TensorImpl*> leaves) {
    collects_ = std::move(leaves);
  }

  std::vector<Collected> take_collected() {
    collects_.clear();
    return std::exchange(*collected_, {});
  }

  void release() { held_.clear(); }

  /// Call this before each node of a backward pass runs. At the first node of a pass, when the
  /// engine has planned all and run nothing, it puts stand-ins in the place of the accumulators.
  [[gnu::cold]] void before_node() {
    torch::autograd::GraphTask* pass = current_backward_pass();
    if (pass == nullptr || !seen_passes_.insert(pass->id_).second) return;
    const auto edges = std::make_shared<RedirectedEdges>();
    std::unordered_map<Node*, NodePointer> stand_ins;
    std::vector<Node*> nodes(pass->nodes_in_graph_.begin(), pass->nodes_in_graph_.end());
    if (Node* root = torch::autograd::get_current_node().get();
        !pass->nodes_in_graph_.contains(root))
      nodes.push_back(root);

    for (Node* node : nodes) {
      for (std::size_t i = 0; i < node->num_outputs(); ++i) {
        auto* shared = dynamic_cast<AccumulateGrad*>(node->next_edge(i).function.get());
        if (shared == nullptr) continue;
        const auto [entry, fresh] = stand_ins.try_emplace(shared);
        if (fresh) entry->second = stand_in_for(*shared, *pass);
        if (entry->second) edges->redirect(*node, i, {entry->second, 0});
      }
    }

    {
      const std::scoped_lock lock{pass->mutex_};
      for (const auto& [shared, own] : stand_ins) {
        if (!own) continue;
        rename(pass->dependencies_, shared, own.get());
        rename(pass->exec_info_, shared, own.get());
        pass->nodes_in_graph_.insert(own.get());
      }
    }
    // A later pass over the same graph looks for the leaves' own accumulators again.
    torch::autograd::Engine::get_default_engine().queue_callback([edges] { edges->restore(); });
  }

 private:
  using Node = torch::autograd::Node;
  using AccumulateGrad = torch::autograd::AccumulateGrad;

  class Collector final : public Node {
   public:
    Collector(at::Tensor leaf, std::shared_ptr<std::vector<Collected>> collected)
        : Node(/*sequence_nr=*/UINT64_MAX),
          leaf_(std::move(leaf)),
          collected_(std::move(collected)) {
      add_input_metadata(leaf_);
    }

    [[nodiscard]] std::string name() const override { return "CollectGradient"; }

   private:
    torch::autograd::variable_list apply(torch::autograd::variable_list&& incoming) override {
      if (incoming[0].defined()) collected_->push_back({leaf_, std::move(incoming[0])});
      return {};
    }

    at::Tensor leaf_;
    std::shared_ptr<std::vector<Collected>> collected_;
  };

  class BorrowedPreHook final : public torch::autograd::FunctionPreHook {
   public:
    explicit BorrowedPreHook(FunctionPreHook& hook) : hook_(&hook) {}

    torch::autograd::variable_list operator()(
        const torch::autograd::variable_list& incoming) override {
      return (*hook_)(incoming);
    }

   private:
    FunctionPreHook* hook_;
  };

  /// Null if `shared` itself can serve in `pass`.
  NodePointer stand_in_for(AccumulateGrad& shared, const torch::autograd::GraphTask& pass) const {
    const at::Tensor& leaf = shared.variable;
    const auto plan = pass.exec_info_.find(&shared);
    const bool only_returned = plan != pass.exec_info_.end() && plan->second.captures_;
    const bool collected = collects_.contains(leaf.unsafeGetTensorImpl()) && !only_returned;
    const bool foreign = streams_ && leaf.device() == streams_->captured.device() &&
                         shared.stream() != streams_->captured;
    if (!collected && !foreign) return {};

    const c10::OptionalStreamGuard on_captured{foreign ? std::optional{streams_->captured}
                                                       : std::nullopt};
    if (collected) return make_node<Collector>(leaf, collected_);
    // An accumulator finds the hooks of its leaf by itself, but not those that were put on the
    // node.
    NodePointer own = make_node<AccumulateGrad>(leaf);
    for (const auto& hook : shared.pre_hooks())
      own->add_pre_hook(std::make_unique<BorrowedPreHook>(*hook));
    for (const auto& hook : shared.post_hooks())
      own->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(std::ref(*hook)));
    return own;
  }

  template <class Map>
  static void rename(Map& map, Node* from, Node* to) {
    auto entry = map.extract(from);
    if (!entry) return;
    entry.key() = to;
    map.insert(std::move(entry));
  }

  struct Streams {
    c10::Stream caller;
    c10::Stream captured;
  };

  std::optional<Streams> streams_;
  std::unordered_set<NodePointer> held_;
  std::unordered_set<std::uint64_t> seen_passes_;
  std::unordered_set<const c10::TensorImpl*> collects_;
  std::shared_ptr<std::vector<Collected>> collected_ = std::make_shared<std::vector<Collected>>();
};

}  // namespace reprise::detail
