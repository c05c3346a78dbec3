#pragma once

#include "reprise/cuda/status.hpp"

#if REPRISE_HAS_CUDA
#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDAGuard.h>

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/graph/aliasing.hpp"
#include "reprise/graph/attribution.hpp"
#include "reprise/graph/draws.hpp"
#include "reprise/graph/executable.hpp"
#include "reprise/graph/memory_nodes.hpp"
#include "reprise/graph/staging.hpp"
#include "reprise/graph/workbench.hpp"
#include "reprise/trace/dot.hpp"
#include "reprise/trace/liveness.hpp"

namespace reprise::detail {

/// One arrangement of a graph's nodes, ready to launch.
struct Form {
  Form(std::shared_ptr<const Graph> arranged, bool priorities)
      : graph(std::move(arranged)), exec(graph->instantiate(priorities)), prioritized(priorities) {}

  std::shared_ptr<const Graph> graph;
  UniqueExec exec;
  bool prioritized;
};

/// Launches a captured graph, with a copy kernel before it for the inputs and random seeds and one
/// after it for the outputs. It is destroyed under the `CaptureLock`.
class Replayer final : public Executable {
 public:
  /// `writes` tells which copied inputs the body writes to.
  [[gnu::cold]] Replayer(const Signature& signature, Captured captured, std::vector<bool> writes)
      : Executable(signature, std::move(captured.output_signature)),
        draws(std::move(captured.draws), captured.record),
        pool_(std::move(captured.pool)),
        keep_alive_(std::move(captured.record.keep_alive)),
        preconditions_(std::move(captured.record.preconditions)),
        attribution_(attribute(captured)) {
    keep_alive_.push_back(std::move(captured.keepsake));
    written = std::move(writes);
    output_buffers = std::move(captured.outputs.tensors);
    for (std::size_t i = 0; i < captured.inputs.size(); ++i) {
      const bool copied = input.slots[i].kind != LeafKind::in_place;
      input_buffers.push_back(copied ? captured.inputs[i].detach() : captured.inputs[i]);
    }
    liveness.watch(captured.record);
    hid_gradients_ = !at::GradMode::is_enabled() && liveness.any_requires_grad();
    aliases_.emplace(*this, captured.record);
    has_unseen_work = attribution_.unattributed > 0;
    stateful = aliases_->writes_state() || has_unseen_work;
    find_stride_followers(*this, captured.record);
    add_copy_nodes(captured.graph);
    chain = std::make_shared<const Graph>(std::move(captured.graph));
    report.unattributed_nodes = attribution_.unattributed;
    report.blockers = std::move(attribution_.blockers);
    report.pool_bytes = pool_->bytes();
    report.staging_bytes = input.copied_bytes();
  }

  ~Replayer() override {
    quietly([&] { order->drain(); });
    input_buffers.clear();  // They are the base class's, and would outlive the pool.
    output_buffers.clear();
  }

  [[nodiscard]] const std::shared_ptr<Pool>& pool() const { return pool_; }
  [[nodiscard]] const Attribution& attribution() const { return attribution_; }

  /// Launches in this form from now on.
  void use(std::shared_ptr<const Form> form) {
    form_ = std::move(form);
    for (Side* side : {&in_, &out_}) {
      side->stage.forget();
      side->nodes.clear();
      for (const NodeId id : side->ids) side->nodes.push_back(form_->graph->node(id));
    }
  }

  /// Drops what only tuning needed.
  void finish_tuning() {
    report.nodes = form_->graph->size();
    report.longest_path = longest_path(form_->graph->topology()).size();
    report.overlapped = form_->graph != chain;
    report.prioritized = form_->prioritized;
    chain.reset();
    attribution_.tasks = {};
    draws.start_of = {};
  }

  /// Lets other graphs of the pool use the memory of the input and output buffers, and stops
  /// holding `InPlace` inputs, whose address each call brings along.
  void release_buffers() {
    const auto release = [&](at::Tensor& tensor) {
      tensor = at::for_blob(tensor.data_ptr(), tensor.sizes())
                   .strides(tensor.strides())
                   .options(tensor.options())
                   .target_device(input.device)
                   .make_tensor();
    };
    const c10::InferenceMode ordinary{false};
    shares_pool = true;
    std::for_each(input_buffers.begin(), input_buffers.end(), release);
    for (std::size_t i = 0; i < output_buffers.size(); ++i) {
      if (output.slots[i].kind != LeafKind::in_place || aliases_->passed_through(i)) {
        release(output_buffers[i]);
      }
    }
  }

  void call(const Flat& in, Tensors& out, const Cuts* cuts) override {
    const c10::cuda::CUDAGuard on_device{input.device};
    stage_inputs(in);
    out.resize(output.slots.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      const Slot& slot = output.slots[i];
      if (slot.kind == LeafKind::in_place) {
        const auto source = aliases_->passed_through(i);
        out[i] = source ? *in.leaves[*source].tensor : output_buffers[i];
        continue;
      }
      const bool whole = cuts == nullptr || (*cuts)[i] == slot.sizes;
      out[i] = whole ? allocate(slot.sizes, slot.strides, slot.dtype)
                     : allocate_like(output_buffers[i], (*cuts)[i]);
      out_.stage.add({&out[i], &output_buffers[i]});
    }
    launch(&in);
    guard_gradients(in, out);
  }

  void admit(const Flat& in) override {
    const c10::cuda::CUDAGuard on_device{input.device};
    stage_inputs(in);
    temporaries_.clear();
    check();
  }

  void guard_gradients(const Flat& in, const Tensors& out) const override {
    if (at::GradMode::is_enabled()) guard_each(in, [&](std::size_t i) { return &out[i]; });
  }

  void call_into(const Flat& in, const Flat& out) override {
    const c10::cuda::CUDAGuard on_device{input.device};
    stage_inputs(in);
    aliases_->check_destinations(in, out);
    for (std::size_t i = 0; i < output.slots.size(); ++i) {
      if (aliases_->is_copied_out(out, i))
        out_.stage.add({out.leaves[i].tensor, &output_buffers[i]});
    }
    launch(&in);
    for (const Leaf& leaf : out.leaves) bump_version(*leaf.tensor);
    if (!at::GradMode::is_enabled()) return;
    guard_each(in, [&](std::size_t i) {
      const at::Tensor* to = out.leaves[i].tensor;
      return to->is_view() ? &static_cast<const at::Tensor&>(to->_base()) : to;
    });
  }

  void replay() override {
    const c10::cuda::CUDAGuard on_device{input.device};
    in_.stage.clear();
    out_.stage.clear();
    // A disabled copy node would still be a node. Random operators need theirs, for the seeds.
    if (!bare_ && draws.numbers() == 0 && form_->graph->editable()) {
      std::vector<NodeId> copies = in_.ids;
      copies.insert(copies.end(), out_.ids.begin(), out_.ids.end());
      bare_ = form_->graph->instantiate_without(copies, form_->prioritized);
    }
    launch(nullptr);
  }

  [[nodiscard]] bool is_stale() const override {
    return !attempt(Errc::stale_tensor, "", [&] { liveness.check(), draws.check(); });
  }

  [[nodiscard]] std::string dot() const override {
    return to_dot(form_->graph->topology(),
                  {attribution_.labels.begin(), attribution_.labels.end()});
  }

  /// Whether an eager call in grad mode would give output `i` a gradient function.
  [[nodiscard]] bool is_differentiable(std::size_t i, bool input_requires_grad) const {
    const Slot& slot = output.slots[i];
    return slot.kind != LeafKind::in_place &&
           (c10::isFloatingType(slot.dtype) || c10::isComplexType(slot.dtype)) &&
           (slot.requires_grad || input_requires_grad || hid_gradients_);
  }

  Liveness liveness;
  /// The graph as captured, until tuning is over.
  std::shared_ptr<const Graph> chain;
  Draws draws;

 private:
  struct Side {
    Stage stage;
    std::vector<NodeId> ids;
    std::vector<cudaGraphNode_t> nodes;
  };

  static void bump_version(const at::Tensor& tensor) {
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    if (impl->version_counter().enabled()) impl->bump_version();
  }

  /// As `at::empty_strided`, without the dispatcher.
  static at::Tensor allocate(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                             at::ScalarType dtype) {
    return at::detail::empty_strided_generic(sizes, strides, allocator::get(),
                                             c10::DispatchKeySet{c10::DispatchKey::CUDA}, dtype);
  }

  /// With other sizes than `like`, in its memory format.
  static at::Tensor allocate_like(const at::Tensor& like, c10::IntArrayRef sizes) {
    const at::ScalarType dtype = like.scalar_type();
    if (!like.is_contiguous()) return allocate(sizes, dense_strides(like, sizes), dtype);
    return at::detail::empty_generic(sizes, allocator::get(),
                                     c10::DispatchKeySet{c10::DispatchKey::CUDA}, dtype, {});
  }

  [[gnu::cold]] void add_copy_nodes(Graph& graph) {
    std::string why_not;
    const CopyKernels* kernels = CopyKernels::get(input.device.index(), why_not);
    report.staging_kernels = kernels != nullptr;
    if (kernels == nullptr) {
      report.notes.push_back("plain copies serve, as NVRTC could not be used: " + why_not);
    } else {
      report.converted_nodes = memory_nodes_to_kernels(graph, *kernels);
    }

    std::vector<std::int64_t> in_ranks;
    std::vector<std::int64_t> out_ranks;
    for (std::size_t i = 0; i < input.slots.size(); ++i) {
      const Slot& slot = input.slots[i];
      if (slot.kind == LeafKind::in_place) continue;
      in_ranks.insert(in_ranks.end(), std::max<std::size_t>(slot.pads.size(), 1),
                      std::ssize(slot.sizes));
      if (written[i]) out_ranks.push_back(std::ssize(slot.sizes));
    }
    in_ranks.insert(in_ranks.end(), draws.numbers(), 0);
    for (const Slot& slot : output.slots) {
      if (slot.kind != LeafKind::in_place) out_ranks.push_back(std::ssize(slot.sizes));
    }
    in_.stage = Stage{kernels, in_ranks};
    out_.stage = Stage{kernels, out_ranks};
    for (std::size_t i = 0; i < in_.stage.nodes(); ++i) {
      in_.ids.push_back(graph.add_first(in_.stage.params(i)));
      attribution_.labels.emplace_back("copy inputs");
    }
    for (std::size_t i = 0; i < out_.stage.nodes(); ++i) {
      out_.ids.push_back(graph.add_last(out_.stage.params(i)));
      attribution_.labels.emplace_back("copy outputs");
    }
  }

  void stage_inputs(const Flat& in) {
    in_.stage.clear();
    out_.stage.clear();
    temporaries_.clear();
    aliases_->check_written_inputs(in);
    for (std::size_t i = 0; i < in.leaves.size(); ++i) {
      const Leaf& leaf = in.leaves[i];
      const at::Tensor& buffer = input_buffers[i];
      if (leaf.kind == LeafKind::in_place) continue;
      if (leaf.tensor == nullptr) {
        in_.stage.add_number(buffer.mutable_data_ptr(), leaf.bits, buffer.element_size());
        continue;
      }
      const at::Tensor* from = leaf.tensor;
      const bool own = aliases_->check_source(in, i);
      if (own && is_view_of(*from, buffer) && !from->is_conj() && !from->is_neg()) continue;
      if (written[i]) {
        out_.stage.add({from, &buffer});
      } else if (own || from->is_conj() || from->is_neg() || from->_is_zerotensor()) {
        from = &temporaries_.emplace_back(from->detach().clone());
      }
      const std::vector<Pad>& pads = input.slots[i].pads;
      if (pads.size() > 1) {
        stage_padded(buffer, *from, pads);
      } else {
        in_.stage.add({&buffer, from, pads.empty() ? nullptr : &pads.front().value});
      }
    }
  }

  /// A copy has one pad value, so each change of value splits off a slab.
  void stage_padded(const at::Tensor& buffer, const at::Tensor& from,
                    const std::vector<Pad>& pads) {
    const at::Tensor* rest = &buffer;
    for (std::size_t k = 0; k + 1 < pads.size(); ++k) {
      const std::int64_t dim = pads[k].dim;
      const auto differs = [&](const Pad& later) {
        return later.value.toComplexDouble() != pads[k].value.toComplexDouble();
      };
      if (from.size(dim) == buffer.size(dim) ||
          std::none_of(pads.begin() + static_cast<std::ptrdiff_t>(k), pads.end(), differs)) {
        continue;
      }
      const at::Tensor& slab = temporaries_.emplace_back(rest->slice(dim, from.size(dim)));
      in_.stage.add({&slab, &temporaries_.emplace_back(from.slice(dim, 0, 0)), &pads[k].value});
      rest = &temporaries_.emplace_back(rest->slice(dim, 0, from.size(dim)));
    }
    in_.stage.add({rest, &from, &pads.back().value});
  }

  void check() const {
    liveness.check();
    draws.check();
    for (const Precondition& precondition : preconditions_) {
      if (auto error = precondition()) throw Exception{*std::move(error)};
    }
  }

  void launch(const Flat* in) {
    RECORD_USER_SCOPE("reprise::replay");
    check();
    if (draws.enqueues()) order->join(input.device);
    draws.stage(in_.stage);

    const c10::DeviceIndex device = input.device.index();
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    const bool bare = in == nullptr && bare_;
    cudaGraphExec_t exec = bare ? bare_.get() : form_->exec.get();
    if (!bare) {
      in_.stage.update(exec, in_.nodes);
      out_.stage.update(exec, out_.nodes);
    }
    order->submit(stream, [&] {
      if (!report.staging_kernels) in_.stage.run_plainly(device);
      check_cuda(cudaGraphLaunch(exec, stream), "launch the graph");
      if (!report.staging_kernels) out_.stage.run_plainly(device);
    });
    temporaries_.clear();
    for (const std::size_t i : aliases_->changed_inputs()) {
      bump_version(in != nullptr ? *in->leaves[i].tensor : input_buffers[i]);
    }
  }

  void guard_each(const Flat& in, c10::function_ref<const at::Tensor*(std::size_t)> result) const {
    const bool tracked = std::any_of(in.leaves.begin(), in.leaves.end(), [](const Leaf& leaf) {
      return leaf.tensor != nullptr && leaf.tensor->requires_grad();
    });
    c10::SmallVector<const at::Tensor*, 8> results;
    for (std::size_t i = 0; i < output.slots.size(); ++i) {
      if (is_differentiable(i, tracked) && !result(i)->is_inference()) results.push_back(result(i));
    }
    forbid_backward(results);
  }

  std::shared_ptr<Pool> pool_;
  std::vector<std::shared_ptr<const void>> keep_alive_;
  std::vector<Precondition> preconditions_;
  Attribution attribution_;
  std::optional<AliasRules> aliases_;
  /// It was captured without grad mode, so its outputs do not tell whether they would have
  /// gradients.
  bool hid_gradients_ = false;
  Side in_;
  Side out_;
  std::deque<at::Tensor> temporaries_;
  std::shared_ptr<const Form> form_;
  UniqueExec bare_;  ///< The same without copy nodes, made by the first `replay`.
};

/// Gives `replayer` to an owner who may drop it at any time, on any thread.
inline std::shared_ptr<Executable> publish(std::unique_ptr<Replayer> replayer) {
  replayer->finish_tuning();
  replayer->order->drain();
  return {replayer.release(), [](Replayer* dropped) {
            // Another thread may be capturing in CUDA's global mode, unknown to reprise.
            using Relaxed = c10::cuda::CUDAStreamCaptureModeGuard;
            bool possible = true;
            quietly([&] {
              // Even if freeing has to wait: the caller may now free memory that the graph uses.
              const Relaxed relaxed{cudaStreamCaptureModeRelaxed};
              if (dropped->order->can_drain()) dropped->order->drain();
              possible = !inside_capture(dropped->input.device) && dropped->order->can_drain();
            });
            CaptureLock::when_idle(
                [dropped] {
                  const Relaxed relaxed{cudaStreamCaptureModeRelaxed};
                  delete dropped;
                },
                possible);
          }};
}

}  // namespace reprise::detail
#endif
