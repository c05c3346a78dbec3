#pragma once

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>

#include <cstdint>
#include <optional>

#include "reprise/torch/extent.hpp"
#include "reprise/torch/interceptor.hpp"

namespace reprise::detail {

/// The settings of a thread that decide what an operator does. A new object has the present ones.
struct Modes {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  bool grad = c10::AutogradState::get_tls_state().get_grad_mode();
  bool inference = c10::AutogradState::get_tls_state().get_inference_mode();
  at::ScalarType autocast = at::autocast::get_autocast_dtype(at::kCUDA);
  bool no_tf32 = at::NoTF32Guard::should_disable_tf32();

  /// The modes of a new thread, but for grad mode.
  static Modes plain(bool grad) {
    Modes modes;
    modes.keys.included_ = c10::default_included_set;
    modes.keys.excluded_ = c10::default_excluded_set;
    modes.grad = grad;
    modes.inference = false;
    return modes;
  }

  bool operator==(const Modes& other) const {
    return keys.included_ == other.keys.included_ && keys.excluded_ == other.keys.excluded_ &&
           grad == other.grad && inference == other.inference && autocast == other.autocast &&
           no_tf32 == other.no_tf32;
  }

  [[nodiscard]] std::uint64_t digest() const {
    const int flags = (grad ? 1 : 0) + (inference ? 2 : 0) + (no_tf32 ? 4 : 0);
    return mix(mix(keys.included_.raw_repr(), keys.excluded_.raw_repr()),
               (8 * static_cast<int>(autocast)) + flags);
  }

  /// Runs `work` under these modes. An interceptor sees its operators only if it is `intercepted`.
  void run(c10::function_ref<void()> work, bool intercepted = false) const {
    const auto back = c10::make_scope_exit([before = Modes{}] { before.apply(); });
    apply();
    c10::impl::tls_set_dispatch_key_included(recording_key, intercepted);
    std::optional<at::NoTF32Guard> precise;
    if (no_tf32) precise.emplace();
    work();
  }

 private:
  void apply() const {
    c10::impl::_force_tls_local_dispatch_key_set(keys);
    c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
    autograd.set_grad_mode(grad);
    autograd.set_inference_mode(inference);
    at::autocast::set_autocast_dtype(at::kCUDA, autocast);
  }
};

}  // namespace reprise::detail
