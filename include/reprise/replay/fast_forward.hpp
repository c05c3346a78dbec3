#pragma once

// Where a guard fails, the body can take over from its graph: it runs from its start, but until it
// has caught up its operators do nothing, and give the tensors that the graph has computed.

#include <ATen/core/dispatch/Dispatcher.h>

#include <deque>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "reprise/trace/autograd.hpp"
#include "reprise/trace/breaks.hpp"
#include "reprise/trace/operators.hpp"

namespace reprise::detail {

/// Runs `work` with this thread's operators going to `interceptor`, until that says otherwise.
inline Bundled intercepted(std::shared_ptr<Interceptor> interceptor,
                           c10::function_ref<Bundled()> work) {
  const c10::DebugInfoGuard slot{interceptor_slot(), std::move(interceptor)};
  c10::impl::tls_set_dispatch_key_included(recording_key, true);
  const auto end =
      c10::make_scope_exit([] { c10::impl::tls_set_dispatch_key_included(recording_key, false); });
  return work();
}

class FastForward final : public Interceptor {
 public:
  /// `lend` gives the tensor that an operand of the `steps` stands for. `leaves` are all that they
  /// may have a gradient for.
  FastForward(c10::ArrayRef<Shortcut> steps, std::function<at::Tensor(const at::Tensor&)> lend,
              c10::ArrayRef<at::Tensor> leaves)
      : steps_(steps),
        lend_(std::move(lend)),
        history_(refusing_node(
            "reprise: the body runs backward after a guard, but did not in the call that was "
            "captured; capture with an example that does",
            leaves)) {}

  [[nodiscard]] bool has_caught_up() const { return steps_.empty(); }

  void on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) override {
    const c10::FunctionSchema& schema = op.schema();
    if (is_over() || is_transparent(schema.name())) return op.redispatchBoxed(keys, &stack);
    const Shortcut& step = next(&schema, schema.name());
    if (step.skipped) return answer(step, stack, schema.arguments().size());
    const Unrecorded unrecorded;
    op.redispatchBoxed(keys, &stack);
  }

  void on_launch(const Launch& launch, c10::function_ref<void()> enqueue) override {
    is_over() ? enqueue() : void(next(nullptr, launch.name));
  }

  Bundled on_region(const HostRegion& region, const Tensors& in) override {
    if (is_over()) return region.run(in);
    Stack stack;
    answer(next(region_schema(), region_name), stack, 0);
    return unboxed_results(stack);
  }

  [[noreturn, gnu::cold]] static void stray(std::string_view name) {
    raise(Errc::host_value_changes, "the body no longer does what was captured: it came to ", name,
          " where the graph did something else, so this call's effects are the graph's up to a "
          "break; name the state that it depends on in GraphedOptions::key, and capture again");
  }

 private:
  /// A guard of the body's, such as `InferenceMode`, may bring the key back when it ends.
  bool is_over() const {
    if (steps_.empty()) c10::impl::tls_set_dispatch_key_included(recording_key, false);
    return steps_.empty();
  }

  const Shortcut& next(const void* schema, std::string_view name) {
    const Shortcut& step = steps_.front();
    if (step.schema != schema) stray(name);
    steps_ = steps_.slice(1);
    return step;
  }

  void answer(const Shortcut& step, Stack& stack, std::size_t arguments) const {
    step.returned.replace_arguments(stack, arguments, [&](const at::Tensor& operand) {
      at::Tensor result = lend_(operand);
      if (step.tracked && at::GradMode::is_enabled() && !result.is_inference() &&
          (result.is_floating_point() || result.is_complex())) {
        set_gradient_function(result, history_);
      }
      return result;
    });
  }

  c10::ArrayRef<Shortcut> steps_;
  std::function<at::Tensor(const at::Tensor&)> lend_;
  NodePointer history_;
};

/// For a call that was undone after some of its regions had run: they give what they gave.
class RepeatedRegions final : public Interceptor {
 public:
  explicit RepeatedRegions(std::vector<Bundled> results)
      : results_(results.begin(), results.end()) {}

  void on_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) override {
    op.redispatchBoxed(keys, &stack);
  }

  Bundled on_region(const HostRegion& region, const Tensors& in) override {
    if (results_.empty()) return region.run(in);
    Bundled out = std::move(results_.front());
    results_.pop_front();
    if (results_.empty()) c10::impl::tls_set_dispatch_key_included(recording_key, false);
    return out;
  }

 private:
  std::deque<Bundled> results_;
};

}  // namespace reprise::detail
