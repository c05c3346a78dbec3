#pragma once

#include <ATen/record_function.h>
#include <c10/cuda/CUDAGuard.h>

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cuda/dot.hpp"
#include "reprise/replay/call_copies.hpp"
#include "reprise/replay/captured.hpp"
#include "reprise/replay/direct_form.hpp"
#include "reprise/replay/draws.hpp"
#include "reprise/replay/halves.hpp"
#include "reprise/replay/liveness.hpp"
#include "reprise/replay/memory_nodes.hpp"
#include "reprise/replay/outputs.hpp"
#include "reprise/torch/write_watch.hpp"
#include "reprise/trace/windows.hpp"

namespace reprise::detail {

/// Launches a captured graph, with a copy kernel before it for the inputs and random seeds and one
/// after it for the outputs. It is destroyed under the `CaptureLock`.
class CudaExecutable final : public Executable {
 public:
  /// Takes the memory of `captured`, and adds the copy nodes to its graph. `writes` tells which
  /// copied inputs the body writes to. Unless it `uses_kernels`, plain copies serve.
  [[gnu::cold]] CudaExecutable(const Signature& signature, Captured& captured,
                               std::vector<bool> writes, bool uses_kernels)
      : Executable({signature,
                    std::move(captured.output_signature),
                    {},
                    std::move(captured.outputs),
                    std::move(writes)}),
        draws(std::move(captured.draws), captured.record, captured.draws_at_pause),
        frozen(captured.frozen),
        pool_(captured.pool),
        keep_alive_(std::move(captured.record.keep_alive)),
        preconditions_(std::move(captured.record.preconditions)),
        index_limits_(std::move(captured.record.index_limits)) {
    for (std::size_t i = 0; i < captured.inputs.size(); ++i) {
      const bool copied = input.slots[i].kind != LeafKind::in_place;
      input_buffers.push_back(copied ? captured.inputs[i].detach() : captured.inputs[i]);
    }
    captured.inputs.clear();
    input_effects = std::move(captured.input_effects);
    layout_uses = detail::layout_uses(captured.record, input, written);
    liveness.watch(captured.record);
    hid_gradients_ = !at::GradMode::is_enabled() && liveness.any_requires_grad();
    aliases_.emplace(*this, captured.record);
    // A result has eager's strides. Only a slice of outside memory, which costs an eager call
    // nothing however large its gaps are, gets compact ones.
    for (std::size_t i = 0; i < output_buffers.size(); ++i) {
      const at::Tensor& result = output_buffers[i];
      if (output.slots[i].staged() && !aliases_->is_outside(range_of(result)))
        output.slots[i].strides = result.strides();
    }
    report.unattributed_nodes = captured.attribution.unattributed;
    report.pool_bytes = pool_->bytes();
    report.staging_bytes = input.copied_bytes();
    stateful = aliases_->writes_state() || report.unattributed_nodes > 0;
    const CopyKernels* kernels =
        add_copy_nodes(captured.graph, captured.attribution.labels, uses_kernels);
    if (const auto& pause = captured.record.pause) halves_.emplace(*pause, input.device, kernels);
  }

  ~CudaExecutable() override {
    quietly([&] { order->drain(); });
    input_buffers.clear();  // They are the base class's, and would outlive the pool.
    input_effects.clear();
    output_buffers.clear();
  }

  [[nodiscard]] const std::shared_ptr<Pool>& pool() const { return pool_; }

  /// Launches in this form from now on.
  void use(std::shared_ptr<const Form> form) {
    form_ = std::move(form);
    copies_->follow(*form_);
  }

  /// Calls launch `form` with all its copies, until this is called with null.
  void try_out(std::shared_ptr<const Form> form) {
    if (form) {
      set_aside_ = form_;
    } else if (set_aside_) {
      form = std::exchange(set_aside_, nullptr);
    } else {
      return;
    }
    use(std::move(form));
    was_direct_ = false;
  }

  /// The buffers that calls copy to, or those that they copy from, with an empty range for each
  /// other leaf. None if the copy nodes of that side do more than a kernel could take over.
  [[nodiscard]] std::optional<std::vector<Range>> foldable(bool outputs) const {
    if (halves_ || std::ranges::count(written, true) > 0 || !input_effects.empty() ||
        (!outputs && draws.numbers() > 0))
      return std::nullopt;
    return foldable_buffers(*this, *aliases_, outputs);
  }

  /// From now on calls leave out those copies where they can, and so no longer fill the buffers.
  void fold(Folding folding) {
    report.folded_inputs = folding.inputs;
    report.folded_outputs = folding.outputs;
    direct_.emplace(*form_->graph, form_->prioritized, std::move(folding), copies_->ids(),
                    copies_->inputs.nodes());
  }

  /// Lets other graphs of the pool use the memory of the input and output buffers, and stops
  /// holding `InPlace` inputs, whose address each call brings along.
  void release_buffers() {
    const auto release = [](at::Tensor& tensor) { tensor = unowned(tensor); };
    shares_pool = true;
    std::for_each(input_buffers.begin(), input_buffers.end(), release);
    for (std::size_t i = 0; i < output_buffers.size(); ++i) {
      if (output.slots[i].kind != LeafKind::in_place || aliases_->passed_through(i)) {
        release(output_buffers[i]);
      }
    }
  }

  void call(const Flat& in, Bundled& results, const Cuts* cuts, Suspended* rest) override {
    const c10::cuda::CUDAGuard on_device{input.device};
    const auto alone = keep_backward_out();
    stage_inputs(in);
    results.extents = output.extents;
    Tensors& out = results.tensors;
    out.resize(halves_ ? halves_->results : output.slots.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      const auto source = aliases_->passed_through(i);
      if (output.slots[i].kind != LeafKind::in_place) {
        stage_output(i, out[i], cuts);
      } else {
        out[i] = source ? *in.leaves[*source].tensor : output_buffers[i];
      }
    }
    const bool direct = direct_ && !set_aside_ && direct_->serves(*this, in, out);
    if (direct) direct_->point(in, out);
    launch(&in, direct);
    if (!halves_) return;
    rest->starts = draws.pause();
    halves_->suspend(*rest);
  }

  Tensors finish(Suspended& rest, c10::ArrayRef<at::Tensor> seeds, const Cuts* cuts,
                 bool again) override {
    RECORD_USER_SCOPE("reprise::replay");
    const c10::cuda::CUDAGuard on_device{input.device};
    const std::scoped_lock alone{halves_->mutex};
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(input.device.index());
    const std::size_t first = halves_->results;
    copies_->clear();
    Tensors gradients(output.slots.size() - first);
    for (std::size_t i = 0; i < gradients.size(); ++i) stage_output(first + i, gradients[i], cuts);
    copies_->update(nullptr, form_->execs.back().get());

    order->join(input.device);
    halves_->take_up(rest, seeds, again);
    draws.resume(rest.starts, stream);
    order->submit(stream, [&] {
      enqueue(form_->execs.back().get(), stream);
      copies_->after();
    });
    return gradients;
  }

  void admit(const Flat& in) override {
    const c10::cuda::CUDAGuard on_device{input.device};
    const auto alone = keep_backward_out();
    stage_inputs(in);
    copies_->clear();
    check(&in);
  }

  void guard_gradients(const Flat& in, const Tensors& out) const override {
    if (at::GradMode::is_enabled())
      guard_outputs(output, hid_gradients_, in, [&](std::size_t i) { return &out[i]; });
  }

  void call_into(const Flat& in, const Flat& out) override {
    const c10::cuda::CUDAGuard on_device{input.device};
    stage_inputs(in);
    aliases_->check_destinations(in, out);
    for (std::size_t i = 0; i < output.slots.size(); ++i) {
      if (aliases_->is_copied_out(out, i))
        copies_->outputs.add({out.leaves[i].tensor, &output_buffers[i]});
    }
    launch(&in, /*direct=*/false);
    for (const Leaf& leaf : out.leaves) announce_write(*leaf.tensor);
    if (!at::GradMode::is_enabled()) return;
    guard_outputs(output, hid_gradients_, in, [&](std::size_t i) {
      const at::Tensor* to = out.leaves[i].tensor;
      return to->is_view() ? &static_cast<const at::Tensor&>(to->_base()) : to;
    });
  }

  void replay() override {
    const c10::cuda::CUDAGuard on_device{input.device};
    copies_->clear();
    // A disabled copy node would still be a node. Random operators need theirs, for the seeds.
    if (!bare_ && draws.numbers() == 0 && form_->graph->editable() && form_->graph->marks.empty()) {
      bare_ = form_->graph->instantiate_without(copies_->ids(), form_->prioritized);
    }
    launch(nullptr, /*direct=*/false);
  }

  [[nodiscard]] bool is_stale() const override {
    return !attempt(Errc::stale_tensor, "",
                    [&] { liveness.check(/*follows=*/false), draws.check(); });
  }

  [[nodiscard]] std::string dot() const override {
    return to_dot(form_->graph->topology(), *form_->labels);
  }

  Liveness liveness;
  Draws draws;
  std::shared_ptr<Frozen> frozen;
  /// For the calls of libraries that the optimizer has added.
  ScratchPool workspaces;
  /// For the copies that it has added.
  std::shared_ptr<const SpareBlock> spare;
  /// Keeps the kernels loaded that the optimizer has added.
  std::set<std::shared_ptr<const DeviceFunction>> generated;

 private:
  [[gnu::cold]] const CopyKernels* add_copy_nodes(Graph& graph,
                                                  std::vector<std::string_view>& labels,
                                                  bool uses_kernels) {
    const CopyKernels* kernels = nullptr;
    try {
      if (uses_kernels) kernels = &CopyKernels::on(input.device.index());
    } catch (const Exception& thrown) {
      report.notes.push_back(c10::str(
          "inputs and outputs are copied outside the graph, because NVRTC could not be used: ",
          thrown.what()));
    }
    report.staging_kernels = kernels != nullptr;
    if (kernels != nullptr) report.converted_nodes = memory_nodes_to_kernels(graph, *kernels);
    copies_.emplace(graph, *this, draws.numbers(), kernels);
    labels.insert(labels.end(), copies_->inputs.nodes(), "copy inputs");
    labels.insert(labels.end(), copies_->outputs.nodes(), "copy outputs");
    return kernels;
  }

  /// Makes `result` for an output that is copied.
  void stage_output(std::size_t i, at::Tensor& result, const Cuts* cuts) {
    const Slot& slot = output.slots[i];
    const bool whole = cuts == nullptr || (*cuts)[i] == slot.sizes;
    result = whole ? new_output(slot.sizes, slot.strides, slot.dtype)
                   : new_output_like(output_buffers[i], (*cuts)[i]);
    copies_->outputs.add({&result, &output_buffers[i]});
  }

  std::unique_lock<std::mutex> keep_backward_out() {
    return halves_ ? std::unique_lock{halves_->mutex} : std::unique_lock<std::mutex>{};
  }

  void stage_inputs(const Flat& in) {
    copies_->clear();
    copies_->add_inputs(in, *aliases_);
  }

  void check(const Flat* in) const {
    liveness.check();
    draws.check();
    if (in != nullptr) check_indices(*in);
    for (const Precondition& precondition : preconditions_) {
      if (auto error = precondition()) throw Exception{*std::move(error)};
    }
  }

  /// Throws for a `Value` that lies outside what it narrows, which would fail on the device.
  void check_indices(const Flat& in) const {
    for (const auto [i, extent, length] : index_limits_) {
      if (in.leaves[i].tensor != nullptr) continue;
      const Leaf& leaf = in.leaves[i];
      const std::size_t spare =
          c10::isSignedType(leaf.dtype) ? 64 - (8 * c10::elementSize(leaf.dtype)) : 0;
      const std::int64_t start = static_cast<std::int64_t>(leaf.bits << spare) >> spare;
      if (is_in_range(start, length, extent)) continue;
      raise(Errc::invalid_argument, input.name(i), " is ", start, ", but the body takes ", length,
            " of ", extent,
            " elements from there; pass a start at which those elements lie inside the tensor");
    }
  }

  /// Launches the graph, or its forward half. Without `in`, it works on its own buffers.
  void launch(const Flat* in, bool direct) {
    RECORD_USER_SCOPE("reprise::replay");
    check(in);
    if (halves_ || draws.enqueues()) order->join(input.device);
    if (halves_) halves_->vacate();
    draws.stage(copies_->inputs);
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(input.device.index());
    const bool bare = in == nullptr && bare_;
    cudaGraphExec_t exec = bare     ? bare_.get()
                           : direct ? direct_->exec()
                                    : form_->execs.front().get();
    if (std::exchange(was_direct_, direct) != direct) {
      direct ? copies_->follow(direct_->copy_nodes()) : copies_->follow(*form_);
    }
    if (!bare) copies_->update(exec, halves_ ? nullptr : exec);
    order->submit(stream, [&] {
      if (frozen) frozen->refresh(stream);
      copies_->before();
      enqueue(exec, stream);
      copies_->after(/*by_nodes=*/!halves_);
    });
    if (aliases_->writes_state()) WriteWatch::notify(aliases_->written_state().ranges());
    for (const std::size_t i : aliases_->versioned_inputs()) {
      announce_write(in != nullptr ? *in->leaves[i].tensor : input_buffers[i]);
    }
  }

  static void enqueue(cudaGraphExec_t exec, cudaStream_t stream) {
    if (exec != nullptr) check_cuda(cudaGraphLaunch(exec, stream), "launch the graph");
  }

  std::shared_ptr<Pool> pool_;
  std::vector<std::shared_ptr<const void>> keep_alive_;
  std::vector<Precondition> preconditions_;
  std::vector<IndexLimit> index_limits_;
  std::optional<AliasRules> aliases_;
  /// It was captured without grad mode, so its outputs do not tell whether they would have
  /// gradients.
  bool hid_gradients_ = false;
  std::optional<CallCopies> copies_;
  std::optional<Halves> halves_;
  std::shared_ptr<const Form> form_;
  std::shared_ptr<const Form> set_aside_;
  UniqueExec bare_;  ///< The same without copy nodes, made by the first `replay`.
  std::optional<DirectForm> direct_;
  bool was_direct_ = false;
};

}  // namespace reprise::detail
