#pragma once

// Runs one test on the CPU and on the GPU. On the CPU, a `Graphed` follows its body as it does on a
// GPU, and its graphs call the operators of their scripts again. The graph of a snapshot has no
// script, so it runs the body itself, and only the cache around it is tested.

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/cache/segment_graph.hpp"
#include "reprise/replay/liveness.hpp"
#include "reprise/reprise.hpp"
#include "support/test.hpp"

namespace test {

/// Does what a CUDA graph does for a call, with eager operators: it copies and pads the inputs,
/// computes from those copies, and gives copies of the results without any history.
class CpuExecutable final : public reprise::detail::Executable {
  using Flat = reprise::detail::Flat;
  using Bundled = reprise::detail::Bundled;
  using Tensors = reprise::detail::Tensors;
  using Cuts = reprise::detail::Cuts;
  using Suspended = reprise::detail::Suspended;

 public:
  CpuExecutable(reprise::detail::WarmUp& warm_up, reprise::detail::Example example)
      : Executable({example.signature, {}}) {
    using namespace reprise::detail;
    warm_up.run(example, /*repeat=*/false);
    const Run& run = warm_up.last();
    body_ = &warm_up.body().untraced();
    written = run.written();
    input_buffers = example.allocate();
    layout_uses = reprise::detail::layout_uses(run.record, input, written);
    liveness_.watch(run.record);
    for (const Buffer& buffer : run.record.buffers) {
      if (buffer.origin >= Origin::in_place && buffer.written() && !buffer.storage.expired())
        state_.push_back(buffer.range);
      if (buffer.origin >= Origin::in_place && !buffer.storage.expired())
        used_.push_back(buffer.range);
    }
    stateful = !state_.empty();
    report.nodes = run.record.steps.size();
  }

  void call(const Flat& in, Bundled& out, const Cuts* cuts, Suspended* /*rest*/) override {
    using namespace reprise::detail;
    liveness_.check(/*follows=*/false);
    require_no_aliases(in);
    Modes::plain(/*grad=*/false).run([&] {
      const Tensors copies = Example{input, in}.copy();
      const TrackedInputs tracked{input, copies};
      out = body_->run(copies, in.extents);
      for (std::size_t i = 0; i < out.tensors.size(); ++i) {
        if (out.kinds[i] == LeafKind::in_place) continue;
        at::Tensor& result = out.tensors[i];
        if (cuts != nullptr) result = corner(result, (*cuts)[i]).contiguous();
        const at::Tensor copy = at::empty_strided(result.sizes(), result.strides(), result.dtype());
        copy_elements(copy, std::exchange(result, copy).detach());
        set_version(*copy.unsafeGetTensorImpl(), 0);
      }
      for (std::size_t i = 0; i < copies.size(); ++i) {
        if (!written[i]) continue;
        const at::Tensor& given = *in.leaves[i].tensor;
        const c10::InferenceMode any_tensor{given.is_inference()};
        given.detach().copy_(corner(copies[i], given.sizes()).detach());
      }
    });
  }

  [[nodiscard]] bool is_stale() const override {
    using namespace reprise::detail;
    return !attempt(reprise::Errc::stale_tensor, "", [&] { liveness_.check(/*follows=*/false); });
  }

  void admit(const Flat& in) override {
    liveness_.check(/*follows=*/false);
    require_no_aliases(in);
  }

  // A `Graphed` on the CPU needs none of the rest.
  Tensors finish(Suspended&, c10::ArrayRef<at::Tensor>, const Cuts*, bool) override { unused(); }
  void call_into(const Flat&, const Flat&) override { unused(); }
  void replay() override { unused(); }
  void guard_gradients(const Flat&, const Tensors&) const override { unused(); }
  [[nodiscard]] std::string dot() const override { unused(); }

 private:
  [[noreturn]] static void unused() { TORCH_CHECK(false, "a graph on the CPU cannot do this"); }

  /// A copy cannot show a write through another tensor on the same memory.
  void require_no_aliases(const Flat& in) const {
    using namespace reprise::detail;
    for (std::size_t i = 0; i < in.leaves.size(); ++i) {
      if (in.leaves[i].kind != LeafKind::tensor) continue;
      const Range range = range_of(*in.leaves[i].tensor);
      bool shares = RangeSet{written[i] ? used_ : state_}.overlaps(range);
      for (std::size_t k = 0; k < in.leaves.size(); ++k)
        shares = shares || (k != i && written[k] && range_of(*in.leaves[k].tensor).overlaps(range));
      if (shares)
        raise(reprise::Errc::invalid_argument, input.name(i), " shares memory that is written");
    }
  }

  reprise::detail::Body* body_;
  reprise::detail::Liveness liveness_;
  /// The outside memory that it writes, and all that it uses.
  std::vector<reprise::detail::Range> state_;
  std::vector<reprise::detail::Range> used_;
};

/// While it lives, calls on CPU tensors are followed and replayed.
struct GraphsOnCpu {
  GraphsOnCpu() {
    device_type() = at::kCPU;
    reprise::detail::cpu_graphs_for_testing() = [](reprise::detail::WarmUp& warm_up,
                                                   reprise::detail::Example example,
                                                   const reprise::detail::Effort& effort) {
      using namespace reprise::detail;
      auto graph = std::make_shared<CpuExecutable>(warm_up, example);
      // A first graph waits for one errand, as it would for the check of a kernel.
      const auto check = [](Workshop& shop) { shop.on_device([](Sampler&) { return true; }); };
      if (!at_once_for_testing() && !effort.earlier)
        graph->optimization = std::make_shared<Optimization>(check, nullptr);
      return graph;
    };
  }
  GraphsOnCpu(GraphsOnCpu&&) = delete;
  ~GraphsOnCpu() {
    device_type() = at::kCUDA;
    reprise::detail::cpu_graphs_for_testing() = nullptr;
  }
};

}  // namespace test

#define REPRISE_TEST_ON_DEVICES(name, function)            \
  static void function(c10::Device device);                \
  TEST_CASE(name " (on the CPU)") {                        \
    const test::GraphsOnCpu graphs;                        \
    function(c10::kCPU);                                   \
  }                                                        \
  GPU_TEST(name) { function(c10::Device{c10::kCUDA, 0}); } \
  static void function([[maybe_unused]] const c10::Device device)

/// Defines two tests, for the CPU and for the GPU, whose body has the variable `device`.
#define DEVICE_TEST(name) REPRISE_TEST_ON_DEVICES(name, DOCTEST_ANONYMOUS(on_device_))
