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

#include "reprise/autograd/lineage.hpp"
#include "reprise/capture/backend.hpp"
#include "reprise/trial/recorded_call.hpp"

namespace reprise::detail {

/// All that it takes to repeat one call.
class SavedCall {
 public:
  /// What is copied rather than referred to, since it may change before backward comes.
  enum class Copies : std::uint8_t { nothing, written_inputs, written, all };

  /// What a backward pass through the call has computed. Any entry may be undefined.
  struct Gradients {
    /// One for each source of the lineage.
    std::vector<at::Tensor> of_sources;
    /// One for each result, where the pass has ended at those.
    std::vector<at::Tensor> of_results;
  };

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
      if (copies == Copies::all || (copies != Copies::nothing && lineage.written[i]))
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
    for (std::size_t i = 0; copies >= Copies::written && i < lineage.state.size(); ++i) {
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

  /// Whether all inputs and weights are as the call found them.
  [[nodiscard]] bool is_intact() const {
    return in_place_intact() && copied_.now() == copied_then_ && lineage_->read.now() == read_;
  }

  /// Runs `body` again with no effect, and then its backward pass from `seeds`, one for each
  /// result. The `edges` are those of the lineage's sources. `cut_at_results` is as for `Subgraph`.
  [[gnu::cold]] Gradients differentiate(Body& body, const torch::autograd::edge_list& edges,
                                        c10::ArrayRef<at::Tensor> seeds, bool create_graph,
                                        bool cut_at_results) {
    if (!is_intact()) refuse("an input or a weight has been modified in place since the call");
    Tensors inputs = inputs_;
    for (std::size_t j = 0; j < edges.size(); ++j) {
      if (const auto i = lineage_->sources[j].input) inputs[*i] = linked(inputs[*i], edges[j]);
    }
    for (std::size_t i = 0; i < inputs.size(); ++i)
      flat_.leaves[i].tensor = inputs[i].defined() ? &inputs[i] : nullptr;

    const Signature signature =
        lineage_->padded.value_or(signature_of("input", flat_, body.input_paths, lineage_->device));
    RecordedCall call{open_context(lineage_->device), /*undoable=*/true};
    const std::shared_ptr<void> past = go_back();
    const auto undo = finally([&] { call.undo(); });
    const BackwardOnThisThread backward_here;
    Tensors results(seeds.size());
    Tensors whole_seeds(seeds.size());
    modes_.run([&] {
      const Tensors buffers = Example{signature, flat_}.copy_with_history();
      call.run(body, flat_, buffers);
      for (const Given& given : results_) {
        const std::size_t i = given.index;
        if (i < lineage_->results.size() && lineage_->results[i].input) {
          results[i] = buffers[*lineage_->results[i].input];
        } else if (i < call.outputs.tensors.size()) {
          results[i] = call.outputs.tensors[i];
        }
        require_same(given, results[i], call.record);
      }
    });
    for (std::size_t i = 0; i < seeds.size(); ++i) {
      if (seeds[i].defined()) whole_seeds[i] = padded_like(seeds[i], results[i]);
    }
    Subgraph graph{results, inputs, call.record, cut_at_results};
    return in_order(graph.sources(), graph.gradients(whole_seeds, create_graph), seeds.size());
  }

  /// That it keeps alive.
  std::size_t bytes = 0;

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

  /// The part of a padded `tensor` that has the sizes of `like`.
  static at::Tensor cut_like(at::Tensor tensor, const at::Tensor& like) {
    for (std::int64_t d = 0; d < std::min(tensor.dim(), like.dim()); ++d)
      tensor = tensor.slice(d, 0, like.size(d));
    return tensor;
  }

  /// A seed with zeros for the padding of its `result`.
  static at::Tensor padded_like(const at::Tensor& seed, const at::Tensor& result) {
    if (seed.sizes() == result.sizes()) return seed;
    const at::Tensor whole = seed.new_zeros(result.sizes());
    cut_like(whole, seed).copy_(seed);
    return whole;
  }

  /// Throws unless the body has `again` made the result that the caller was `given`.
  static void require_same(const Given& given, at::Tensor again, const Record& record) {
    const at::NoGradGuard no_grad;
    const at::Tensor& value = given.value;
    if (again.defined()) again = cut_like(again, value);
    if (!again.defined() || again.sizes() != value.sizes() || again.dtype() != value.dtype() ||
        (value._version() == given.version &&
         relative_gap(value, again.resolve_conj()) > 10 * precision_of(record))) {
      refuse("the body now gives other results, so something that it depends on has changed");
    }
  }

  /// Sorts the `gradients` of the sources that the run has `found`. The call has so many `results`.
  [[nodiscard]] Gradients in_order(const std::vector<Subgraph::Source>& found,
                                   const std::vector<at::Tensor>& gradients,
                                   std::size_t results) const {
    const std::vector<Lineage::Source>& known = lineage_->sources;
    Gradients ordered{std::vector<at::Tensor>(known.size()), std::vector<at::Tensor>(results)};
    for (std::size_t k = 0; k < found.size(); ++k) {
      if (const auto i = found[k].result) {
        const at::Tensor& value = std::ranges::find(results_, *i, &Given::index)->value;
        if (gradients[k].defined()) ordered.of_results[*i] = cut_like(gradients[k], value);
        continue;
      }
      const auto same = std::ranges::find_if(known, [&](const Lineage::Source& source) {
        return source.input == found[k].input &&
               (source.input ||
                source.weight._unsafe_get_target() == found[k].tensor.unsafeGetTensorImpl());
      });
      if (same != known.end()) ordered.of_sources[same - known.begin()] = gradients[k];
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
