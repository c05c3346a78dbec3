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
#include <vector>

#include "reprise/core/bundle_traits.hpp"
#include "reprise/core/leaf.hpp"
#include "reprise/core/map_keys.hpp"
#include "reprise/core/reflect.hpp"
#include "reprise/core/script_value.hpp"

namespace reprise::detail {

/// Appends to `flat`. Its leaves point into `bundle`, and no tensor's reference count is touched.
/// Throws `invalid_argument` for an `IValue` that holds what no graph can take.
template <class B>
void flatten(const B& bundle, Flat& flat) {
  constexpr BundleForm form = Anatomy<B>::form;
  [[maybe_unused]] const auto each = [&](const auto&... parts) {
    (detail::flatten(parts, flat), ...);
  };
  if constexpr (form == BundleForm::leaf) {
    flat.leaves.push_back(LeafTraits<B>::view(bundle));
  } else if constexpr (form == BundleForm::constant) {
    detail::put_static(flat.extents, bundle.value());
  } else if constexpr (form == BundleForm::optional) {
    flat.extents.push_back(bundle.has_value() ? 1 : 0);
    if (bundle.has_value()) each(*bundle);
  } else if constexpr (form == BundleForm::tuple) {
    std::apply(each, bundle);
  } else if constexpr (form == BundleForm::plain_struct) {
    detail::with_fields(bundle, each);
  } else if constexpr (form == BundleForm::example) {
    each(bundle.data);
    if constexpr (!std::is_void_v<typename B::TargetType>) each(bundle.target);
  } else if constexpr (form == BundleForm::map) {
    const auto entries = detail::ordered_entries(bundle);
    put_count(flat.extents, entries.size());
    for (const auto* entry : entries) detail::put_key(flat.extents, entry->first);
    for (const auto* entry : entries) each(entry->second);
  } else if constexpr (form == BundleForm::script) {
    flatten_script(bundle, flat);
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
  ExtentReader words;

  template <class Part, class B = std::remove_const_t<Part>>
  B build() {
    constexpr BundleForm form = Anatomy<B>::form;
    if constexpr (form == BundleForm::leaf) {
      return LeafTraits<B>::bind(std::move(*tensor++));
    } else if constexpr (form == BundleForm::constant) {
      return B{read_static<typename B::value_type>(words)};
    } else if constexpr (form == BundleForm::optional) {
      return words.word() != 0 ? B{std::in_place, build<typename B::value_type>()} : B{};
    } else if constexpr (form == BundleForm::vector) {
      const std::size_t length = words.count();
      B elements;
      elements.reserve(length);
      while (elements.size() < length) elements.push_back(build<typename B::value_type>());
      return elements;
    } else if constexpr (form == BundleForm::array) {
      return build_array<B>(std::make_index_sequence<std::tuple_size_v<B>>{});
    } else if constexpr (form == BundleForm::map) {
      return build_map<B>();
    } else if constexpr (form == BundleForm::script) {
      return build_script(tensor, words).template to<B>();
    } else {
      return build_from<B>(typename Anatomy<B>::Parts{});
    }
  }

  template <class B>
  B build_map() {
    c10::SmallVector<typename B::key_type, 8> keys(words.count());
    for (auto& key : keys) key = read_key<typename B::key_type>(words);
    B map;
    for (auto& key : keys) map.emplace(std::move(key), build<typename B::mapped_type>());
    return map;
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
  if constexpr (!std::is_void_v<B>) return BundleBuilder{tensors, {extents.data()}}.build<B>();
}

/// A `B` without tensors. `B{}` would not do: a `List` or `Dict` has an explicit default
/// constructor, and none if its elements are `IValue`s.
template <class Part, class B = std::remove_const_t<Part>>
B blank() {
  constexpr BundleForm form = Anatomy<B>::form;
  if constexpr (std::is_same_v<B, c10::impl::GenericList>) {
    return B{c10::AnyType::get()};
  } else if constexpr (std::is_same_v<B, c10::impl::GenericDict>) {
    return B{c10::AnyType::get(), c10::AnyType::get()};
  } else if constexpr (form == BundleForm::tuple || form == BundleForm::plain_struct ||
                       form == BundleForm::example) {
    return []<class... Parts>(TypeList<Parts...>) {
      return B{blank<Parts>()...};
    }(typename Anatomy<B>::Parts{});
  } else {
    return B();
  }
}

struct PathWalker : PathWriter {
  template <class Part, class B = std::remove_const_t<Part>>
  void walk(const std::string& path) {
    constexpr BundleForm form = Anatomy<B>::form;
    if constexpr (form == BundleForm::leaf) {
      paths.leaves.push_back(path);
    } else if constexpr (form == BundleForm::constant) {
      take(path, &describe_static<typename B::value_type>);
    } else if constexpr (form == BundleForm::optional) {
      if (take_length(path) != 0) walk<typename B::value_type>(path);
    } else if constexpr (form == BundleForm::vector) {
      walk_elements<typename B::value_type>(path, take_length(path));
    } else if constexpr (form == BundleForm::array) {
      walk_elements<typename B::value_type>(path, std::tuple_size_v<B>);
    } else if constexpr (form == BundleForm::map) {
      for (const std::string& entry : take_keys<&spell_key<typename B::key_type>>(path)) {
        walk<typename B::mapped_type>(entry);
      }
    } else if constexpr (form == BundleForm::script) {
      walk_script(*this, path);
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
    if constexpr (Anatomy<B>::form == BundleForm::example) name = I == 0 ? "data" : "target";
    walk<Part>(child_path(path, I, name));
    walk_parts<B, I + 1>(path, TypeList<Rest...>{});
  }
};

/// The paths of the leaves and extents of a `B` that was flattened to `extents`.
template <class B>
Paths paths_of(c10::IntArrayRef extents) {
  PathWalker walker{{{extents.data()}, {}}};
  if constexpr (!std::is_void_v<B>) walker.walk<B>({});
  return std::move(walker.paths);
}

}  // namespace reprise::detail
