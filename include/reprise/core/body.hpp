#pragma once

// The user's function, with its types erased.

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "reprise/core/bundle.hpp"
#include "reprise/core/result.hpp"

namespace reprise::detail {

using PathsOf = Paths (*)(c10::IntArrayRef);

/// A flattened bundle that owns its tensors.
struct Bundled {
  Tensors tensors;
  Extents extents;
  c10::SmallVector<LeafKind, 8> kinds{};
};

template <class B>
Flat flat_of(const B& bundle) {
  Flat flat;
  flatten(bundle, flat);
  return flat;
}

template <class B>
B unflatten(Bundled&& bundled) {
  return unflatten<B>(bundled.tensors.data(), bundled.extents);
}

inline Bundled own(const Flat& flat) {
  Bundled result{{}, flat.extents, {}};
  for (const Leaf& leaf : flat.leaves) {
    result.tensors.push_back(*leaf.tensor);
    result.kinds.push_back(leaf.kind);
  }
  return result;
}

/// "input `past[2].key`", or "the input" for a bare tensor.
inline std::string field_name(std::string_view role, const std::string& path) {
  return path.empty() ? c10::str("the ", role) : c10::str(role, " `", path, "`");
}

/// For `count` leaves. Those beyond the bundle's are gradients that reprise has appended.
inline Paths paths_for(PathsOf paths_of, c10::IntArrayRef extents, std::size_t count) {
  Paths paths = paths_of(extents);
  for (std::size_t i = 0; paths.leaves.size() < count; ++i)
    paths.leaves.push_back(child_path("gradients", i));
  return paths;
}

class Body {
 public:
  Body(PathsOf inputs, PathsOf outputs) : input_paths(inputs), output_paths(outputs) {}
  Body(Body&&) = delete;
  virtual ~Body() = default;

  /// Throws an `Exception`, whatever the body threw.
  Bundled run(Tensors inputs, c10::IntArrayRef extents) {
    try {
      return invoke(inputs, extents);
    } catch (...) {
      throw Exception{current_error(Errc::body_threw, "the body threw")};
    }
  }

  /// The body that this one wraps in order to trace its history, or else itself.
  virtual Body& untraced() { return *this; }

  /// Whether it only calls recorded operators again, and so has no code of the user's.
  [[nodiscard]] virtual bool is_script() const { return false; }

  PathsOf input_paths;
  PathsOf output_paths;
  /// Set while padding is checked. A training step then puts its gradients here, and does not
  /// update.
  std::optional<Tensors> gradients;

 private:
  virtual Bundled invoke(Tensors& inputs, c10::IntArrayRef extents) = 0;
};

template <class F, class In>
using OutputOf = std::remove_cvref_t<std::invoke_result_t<F&, const In&>>;

/// Uses up `inputs`.
template <class In, class F>
Bundled invoke_flat(F& function, Tensors& inputs, c10::IntArrayRef extents) {
  const In in = unflatten<In>(inputs.data(), extents);
  if constexpr (std::is_void_v<OutputOf<F, In>>) {
    std::invoke(function, in);
    return {};
  } else {
    const OutputOf<F, In>& out = std::invoke(function, in);
    return own(flat_of(out));
  }
}

template <class In, class F>
class TypedBody final : public Body {
  using Out = OutputOf<F, In>;

 public:
  explicit TypedBody(F function)
      : Body(&paths_of<In>, &paths_of<Out>), function_(std::move(function)) {}

 private:
  Bundled invoke(Tensors& inputs, c10::IntArrayRef extents) override {
    return invoke_flat<In>(function_, inputs, extents);
  }

  F function_;
};

template <class In, class F>
std::unique_ptr<Body> make_body(F function) {
  return std::make_unique<TypedBody<In, F>>(std::move(function));
}

/// True, or else one `static_assert` says what is wrong with `Out` as a body's result.
template <class Out>
consteval bool require_output() {
  if constexpr (std::is_void_v<Out>) {
    return true;
  } else if constexpr (!Bundle<Out>) {
    static_assert(Bundle<Out>, "reprise: the body must return a bundle of tensors or void");
    return false;
  } else {
    static_assert(!holds_value<Out>,
                  "reprise: a Value cannot be an output, so return its tensor() instead");
    return !holds_value<Out>;
  }
}

/// As `require_output`, for a body and its input.
template <class F, class In>
consteval bool require_body() {
  if constexpr (!require_bundle<In>()) {
    return false;
  } else if constexpr (!std::is_invocable_v<F&, const In&>) {
    static_assert(std::is_invocable_v<F&, const In&>,
                  "reprise: the body must take the input bundle by const reference or by value");
    return false;
  } else {
    return require_output<OutputOf<F, In>>();
  }
}

}  // namespace reprise::detail
