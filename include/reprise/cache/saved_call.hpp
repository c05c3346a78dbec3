#pragma once

// Until backward has run through a result, nothing tells training from inference that merely lacks
// a `NoGradGuard`. So the graph keeps no activations, and that first backward pass runs the body
// again.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "reprise/cache/lineage.hpp"
#include "reprise/cache/recorded_call.hpp"
#include "reprise/capture/backend.hpp"

namespace reprise::detail {

/// All that it takes to repeat one call.
class SavedCall {
 public:
  /// What is copied rather than referred to, since it may change before backward comes.
  enum class Copies : std::uint8_t { nothing, written, all };

  /// Before the call.
  SavedCall(const Lineage& lineage, const Flat& in, Copies copies)
      : lineage_(&lineage), flat_(in), read_(lineage.read.now()) {
    for (std::size_t i = 0; i < in.leaves.size(); ++i) {
      at::Tensor& saved = inputs_.emplace_back();
      if (in.leaves[i].tensor == nullptr) continue;
      saved = in.leaves[i].tensor->tensor_data();
      if (in.leaves[i].kind == LeafKind::in_place) {
        if (!lineage.written[i]) in_place_.add(saved);
        continue;
      }
      if (copies == Copies::all || (copies == Copies::written && lineage.written[i]))
        saved = saved.clone();
      copied_.add(saved);
      bytes += saved.nbytes();
    }
    in_place_then_ = in_place_.now();
    copied_then_ = copied_.now();
    for (const auto& weak : lineage.generators) {
      at::Generator source{weak.lock()};
      starts_.push_back(source.defined() ? reserve(source, 0) : Philox{});
    }
    for (std::size_t i = 0; copies != Copies::nothing && i < lineage.state.size(); ++i) {
      const c10::Storage storage{lineage.state[i].lock()};
      if (!storage) continue;
      const at::Tensor memory =
          at::empty({0}, at::device(storage.device()).dtype(at::kByte)).set_(storage);
      state_.emplace_back(memory, memory.clone());
      bytes += storage.nbytes();
    }
  }

  /// After the call.
  void add_result(std::size_t index, const at::Tensor& result) {
    results_.push_back({index, result.tensor_data(), result._version()});
    bytes += result.nbytes();
  }

  /// Whether the `InPlace` inputs that the body only reads are as they were.
  [[nodiscard]] bool in_place_intact() const { return in_place_.now() == in_place_then_; }

  /// Runs `body` again with no effect, and then its backward pass from `seeds`, one for each
  /// result. Gives a gradient for each of the `edges`, which are those of the lineage's sources.
  [[gnu::cold]] std::vector<at::Tensor> differentiate(Body& body,
                                                      const torch::autograd::edge_list& edges,
                                                      c10::ArrayRef<at::Tensor> seeds,
                                                      bool create_graph) {
    if (!in_place_intact() || copied_.now() != copied_then_ || lineage_->read.now() != read_)
      refuse("an input or a weight has been modified in place since");
    Tensors inputs = inputs_;
    for (std::size_t j = 0; j < edges.size(); ++j) {
      if (const auto i = lineage_->sources[j].input) inputs[*i] = linked(inputs[*i], edges[j]);
    }
    for (std::size_t i = 0; i < inputs.size(); ++i)
      flat_.leaves[i].tensor = inputs[i].defined() ? &inputs[i] : nullptr;

    const Signature signature =
        lineage_->padded.value_or(signature_of("input", flat_, body.input_paths, lineage_->device));
    RecordedCall call{open_context(lineage_->device), true, {.waits = true, .windows = false}};
    const std::shared_ptr<void> past = go_back();
    const auto undo = finally([&] { call.undo(); });
    const BackwardOnThisThread backward_here;
    Tensors results(seeds.size());
    modes_.run([&] {
      call.run(body, flat_, Example{signature, flat_}.copy_with_history());
      for (const Given& given : results_) results[given.index] = matching(given, call);
    });
    Subgraph graph{results, inputs, call.record};
    return in_order(graph.sources(), graph.gradients(seeds, create_graph));
  }

  /// That it keeps alive.
  std::size_t bytes = 0;
  /// The body has finished the call, and may have used other weights than its graph.
  bool resumed = false;

  [[noreturn, gnu::cold]] static void refuse(const char* cause) {
    raise(Errc::invalid_state,
          "reprise: backward through this result of a replayed graph has to run its body again, "
          "but ",
          cause, "; calls from now on keep what backward needs, so repeat the step");
  }

 private:
  struct Given {
    std::size_t index;
    at::Tensor value;
    std::int64_t version;
  };

  /// Until the result is gone, generators and state are as the call found them.
  std::shared_ptr<void> go_back() {
    struct Past {
      std::scoped_lock<std::recursive_mutex> lock{process().random};
      std::list<GeneratorSwap> swaps;
      std::vector<std::pair<at::Tensor, at::Tensor>> present;
      ~Past() {
        for (const auto& each : present) quietly([&] { each.first.copy_(each.second); });
      }
    };
    const auto past = std::make_shared<Past>();
    for (std::size_t i = 0; i < starts_.size(); ++i) {
      at::Generator source{lineage_->generators[i].lock()};
      if (!source.defined()) continue;
      at::Generator then = source.clone();
      then.set_current_seed(starts_[i].seed);
      then.set_offset(starts_[i].offset);
      past->swaps.emplace_back(source, then);
    }
    for (const auto& [memory, then] : state_) {
      past->present.emplace_back(memory, memory.clone());
      memory.copy_(then);
    }
    return past;
  }

  /// What `call` has made for a result that the caller was `given`.
  static at::Tensor matching(const Given& given, const RecordedCall& call) {
    const Tensors& outputs = call.outputs.tensors;
    const at::Tensor& value = given.value;
    at::Tensor again = given.index < outputs.size() ? outputs[given.index] : at::Tensor{};
    for (std::int64_t d = 0; again.defined() && d < std::min(again.dim(), value.dim()); ++d)
      again = again.slice(d, 0, value.size(d));
    const at::NoGradGuard no_grad;
    if (!again.defined() || again.sizes() != value.sizes() || again.dtype() != value.dtype() ||
        (value._version() == given.version &&
         relative_gap(value, again.resolve_conj()) > 10 * precision_of(call.record))) {
      refuse("that now gives other results, so something that it depends on has changed");
    }
    return again;
  }

  /// The `gradients` of the sources that the run has `found`, in the order of the lineage's.
  [[nodiscard]] std::vector<at::Tensor> in_order(const std::vector<Subgraph::Source>& found,
                                                 const std::vector<at::Tensor>& gradients) const {
    const std::vector<Lineage::Source>& known = lineage_->sources;
    std::vector<at::Tensor> ordered(known.size());
    for (std::size_t k = 0; k < found.size(); ++k) {
      const auto same = std::ranges::find_if(known, [&](const Lineage::Source& source) {
        return source.input == found[k].input &&
               (source.input ||
                source.weight._unsafe_get_target() == found[k].tensor.unsafeGetTensorImpl());
      });
      if (same != known.end()) {
        ordered[same - known.begin()] = gradients[k];
      } else if (resumed) {
        refuse("after a guard that used a weight which the graph does not");
      }
    }
    return ordered;
  }

  const Lineage* lineage_;
  Flat flat_;  ///< Its pointers are set anew before they are used.
  Tensors inputs_;
  Versions copied_, in_place_;
  std::uint64_t read_, copied_then_ = 0, in_place_then_ = 0;
  Modes modes_;
  std::vector<Philox> starts_;
  /// Each with a copy from before the call.
  std::vector<std::pair<at::Tensor, at::Tensor>> state_;
  c10::SmallVector<Given, 2> results_;
};

}  // namespace reprise::detail
