#pragma once

// Between a typed bundle and its list of leaves. All three walks visit in declaration order.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "reprise/core/bundle_traits.hpp"
#include "reprise/core/leaf.hpp"
#include "reprise/core/reflect.hpp"

namespace reprise::detail {

/// Appends to `flat`. Its leaves point into `bundle`, and no reference count is touched.
template <class B>
void flatten(const B& bundle, Flat& flat) {
  constexpr BundleForm form = Anatomy<B>::form;
  [[maybe_unused]] const auto each = [&](const auto&... parts) {
    (detail::flatten(parts, flat), ...);
  };
  if constexpr (form == BundleForm::leaf) {
    flat.leaves.push_back(LeafTraits<B>::view(bundle));
  } else if constexpr (form == BundleForm::optional) {
    flat.extents.push_back(bundle.has_value() ? 1 : 0);
    if (bundle.has_value()) each(*bundle);
  } else if constexpr (form == BundleForm::tuple) {
    std::apply(each, bundle);
  } else if constexpr (form == BundleForm::plain_struct) {
    detail::with_fields(bundle, each);
  } else {
    if constexpr (form == BundleForm::vector) {
      flat.extents.push_back(static_cast<std::int64_t>(bundle.size()));
    }
    for (const auto& element : bundle) each(element);
  }
}

/// Uses up tensors and extents. Parts are always built inside braces, which fix their order.
struct BundleBuilder {
  at::Tensor* tensor;
  const std::int64_t* extent;

  template <class Part, class B = std::remove_const_t<Part>>
  B build() {
    constexpr BundleForm form = Anatomy<B>::form;
    if constexpr (form == BundleForm::leaf) {
      return LeafTraits<B>::bind(std::move(*tensor++));
    } else if constexpr (form == BundleForm::optional) {
      return *extent++ != 0 ? B{std::in_place, build<typename B::value_type>()} : B{};
    } else if constexpr (form == BundleForm::vector) {
      const auto length = static_cast<std::size_t>(*extent++);
      B elements;
      elements.reserve(length);
      while (elements.size() < length) elements.push_back(build<typename B::value_type>());
      return elements;
    } else if constexpr (form == BundleForm::array) {
      return build_array<B>(std::make_index_sequence<std::tuple_size_v<B>>{});
    } else {
      return build_from<B>(typename Anatomy<B>::Parts{});
    }
  }

  template <class B, std::size_t... I>
  B build_array(std::index_sequence<I...> /*positions*/) {
    return B{{(static_cast<void>(I), build<typename B::value_type>())...}};
  }

  template <class B, class... Parts>
  B build_from(TypeList<Parts...> /*parts*/) {
    return B{build<Parts>()...};
  }
};

/// Moves one of `tensors` into each leaf, unchecked. `extents` are those of a flattened `B`.
template <class B>
B unflatten([[maybe_unused]] at::Tensor* tensors, [[maybe_unused]] c10::IntArrayRef extents) {
  if constexpr (!std::is_void_v<B>) return BundleBuilder{tensors, extents.data()}.build<B>();
}

inline std::string child_path(const std::string& parent, std::size_t position,
                              std::string_view name = {}) {
  if (name.empty()) return parent + '[' + std::to_string(position) + ']';
  return parent + (parent.empty() ? "" : ".") + std::string{name};
}

struct PathWalker {
  const std::int64_t* extent;
  Paths paths;

  std::size_t take_extent(const std::string& path) {
    paths.extents.push_back(path);
    return static_cast<std::size_t>(*extent++);
  }

  template <class Part, class B = std::remove_const_t<Part>>
  void walk(const std::string& path) {
    constexpr BundleForm form = Anatomy<B>::form;
    if constexpr (form == BundleForm::leaf) {
      paths.leaves.push_back(path);
    } else if constexpr (form == BundleForm::optional) {
      if (take_extent(path) != 0) walk<typename B::value_type>(path);
    } else if constexpr (form == BundleForm::vector) {
      walk_elements<typename B::value_type>(path, take_extent(path));
    } else if constexpr (form == BundleForm::array) {
      walk_elements<typename B::value_type>(path, std::tuple_size_v<B>);
    } else {
      walk_parts<B, 0>(path, typename Anatomy<B>::Parts{});
    }
  }

  template <class Element>
  void walk_elements(const std::string& path, std::size_t length) {
    for (std::size_t i = 0; i < length; ++i) walk<Element>(child_path(path, i));
  }

  template <class B, std::size_t I>
  void walk_parts(const std::string& /*path*/, TypeList<> /*parts*/) {}

  template <class B, std::size_t I, class Part, class... Rest>
  void walk_parts(const std::string& path, TypeList<Part, Rest...> /*parts*/) {
    std::string_view name;
    if constexpr (Anatomy<B>::form == BundleForm::plain_struct) name = field_name<B, I>();
    walk<Part>(child_path(path, I, name));
    walk_parts<B, I + 1>(path, TypeList<Rest...>{});
  }
};

/// The paths of the leaves and extents of a `B` that was flattened to `extents`.
template <class B>
Paths paths_of(c10::IntArrayRef extents) {
  PathWalker walker{extents.data(), {}};
  if constexpr (!std::is_void_v<B>) walker.walk<B>({});
  return std::move(walker.paths);
}

}  // namespace reprise::detail
