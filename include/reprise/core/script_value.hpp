#pragma once

// The three walks of bundle.hpp for an `IValue`, whose form is known only at run time. Its extents
// are its type, and then a constant's value, or a length or the keys, and then each element's.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "reprise/core/leaf.hpp"
#include "reprise/core/script_type.hpp"

namespace reprise::detail {

/// False, with nothing written, unless `value` is `None`, a bool, an int, a float or a string.
inline bool put_constant(Extents& extents, const c10::IValue& value) {
  const auto put = [&](c10::TypeKind kind, std::int64_t word) {
    put_kind(extents, kind);
    extents.push_back(word);
  };
  if (value.isString()) {
    put_kind(extents, c10::TypeKind::StringType);
    put_text(extents, value.toStringView());
  } else if (value.isNone()) {
    put_kind(extents, c10::TypeKind::NoneType);
  } else if (value.isInt()) {
    put(c10::TypeKind::IntType, value.toInt());
  } else if (value.isBool()) {
    put(c10::TypeKind::BoolType, value.toBool() ? 1 : 0);
  } else if (value.isDouble()) {
    put(c10::TypeKind::FloatType, std::bit_cast<std::int64_t>(value.toDouble()));
  } else {
    return false;
  }
  return true;
}

inline c10::IValue read_constant(ExtentReader& words) {
  const c10::TypeKind kind = read_kind(words);
  if (kind == c10::TypeKind::StringType) return std::string{words.text()};
  if (kind == c10::TypeKind::IntType) return words.word();
  if (kind == c10::TypeKind::BoolType) return words.word() != 0;
  if (kind == c10::TypeKind::FloatType) return std::bit_cast<double>(words.word());
  return {};
}

inline std::string spell_constant(ExtentReader& words) {
  const c10::IValue value = read_constant(words);
  return value.isString() ? in_quotes(value.toStringView()) : c10::str(value);
}

/// The type of a named tuple. Null for a plain one, whose elements say all.
inline c10::TupleTypePtr named_type(const c10::ivalue::Tuple& tuple) {
  // A plain tuple stores its type when first asked, and threads may share a bundle.
  static std::mutex mutex;
  const std::lock_guard lock{mutex};
  try {
    c10::TupleTypePtr type = tuple.type();
    return type->schema() ? type : nullptr;
  } catch (const c10::Error&) {  // An element has no type; it is refused later, by its name.
    return nullptr;
  }
}

/// The leaves point into the lists, dicts and tuples that `value` shares, or at `value`'s tensor.
inline void flatten_script(const c10::IValue& value, Flat& flat, int depth = 0) {
  Extents& extents = flat.extents;
  const auto put_elements = [&](c10::ArrayRef<c10::IValue> elements) {
    put_count(extents, elements.size());
    for (const c10::IValue& element : elements) flatten_script(element, flat, depth + 1);
  };
  if (depth > 1000) {
    raise(Errc::invalid_argument,
          "an IValue in a bundle holds itself, or is nested more than 1000 deep; pass its tensors");
  }
  if (value.isTensor()) {
    put_kind(extents, c10::TypeKind::TensorType);
    flat.leaves.push_back(leaf_of<LeafKind::tensor>(value.toTensor()));
  } else if (value.isList()) {
    put_kind(extents, c10::TypeKind::ListType);
    put_type(extents, *value.toList().elementType());
    put_elements(value.toListRef());
  } else if (value.isTuple()) {
    if (const c10::TupleTypePtr named = named_type(value.toTupleRef())) {
      put_type(extents, *named);
    } else {
      put_kind(extents, c10::TypeKind::AnyTupleType);
    }
    put_elements(value.toTupleRef().elements().asArrayRef());
  } else if (value.isGenericDict()) {
    const c10::impl::GenericDict dict = value.toGenericDict();
    put_kind(extents, c10::TypeKind::DictType);
    put_type(extents, *dict.keyType());
    put_type(extents, *dict.valueType());
    put_count(extents, dict.size());
    for (const auto& entry : dict) {
      if (put_constant(extents, entry.key())) continue;
      raise(Errc::invalid_argument, "a dict in a bundle has a key of kind ", entry.key().tagKind(),
            "; use str, int, float or bool keys");
    }
    for (const auto& entry : dict) flatten_script(entry.value(), flat, depth + 1);
  } else if (!put_constant(extents, value)) {
    refuse_script_part("a value of kind " + value.tagKind());
  }
}

/// Uses up tensors and words.
inline c10::IValue build_script(at::Tensor*& tensor, ExtentReader& words) {
  using Kind = c10::TypeKind;
  const ExtentReader start = words;
  const Kind kind = read_kind(words);
  if (kind == Kind::TensorType) return std::move(*tensor++);
  if (kind == Kind::ListType) {
    c10::impl::GenericList list{read_type(words)};
    const std::size_t length = words.count();
    list.reserve(length);
    while (list.size() < length) list.push_back(build_script(tensor, words));
    return list;
  }
  if (kind == Kind::DictType) {
    c10::TypePtr key_type = read_type(words);
    c10::impl::GenericDict dict{std::move(key_type), read_type(words)};
    std::vector<c10::IValue> keys(words.count());
    for (c10::IValue& key : keys) key = read_constant(words);
    dict.reserve(keys.size());
    for (c10::IValue& key : keys) dict.insert(std::move(key), build_script(tensor, words));
    return dict;
  }
  words = start;
  if (kind != Kind::TupleType && kind != Kind::AnyTupleType) return read_constant(words);
  c10::TypePtr type = read_type(words);
  std::vector<c10::IValue> elements(words.count());
  for (c10::IValue& element : elements) element = build_script(tensor, words);
  if (kind == Kind::AnyTupleType) return c10::ivalue::Tuple::create(std::move(elements));
  return c10::ivalue::Tuple::createNamed(std::move(elements), std::move(type));
}

/// A constant and its type are one item, so that a message can give both.
inline std::string describe_script(ExtentReader& words) {
  using Kind = c10::TypeKind;
  ExtentReader ahead = words;
  const Kind kind = read_kind(ahead);
  if (kind != Kind::NoneType && kind != Kind::BoolType && kind != Kind::IntType &&
      kind != Kind::FloatType && kind != Kind::StringType) {
    return describe_type(words);
  }
  return "the value " + spell_constant(words);
}

inline void walk_script(PathWriter& writer, const std::string& path) {
  using Kind = c10::TypeKind;
  ExtentReader item = writer.take(path, &describe_script);
  const c10::TypePtr type = read_type(item);
  const Kind kind = type->kind();
  if (kind == Kind::TensorType) {
    writer.paths.leaves.push_back(path);
  } else if (kind == Kind::NoneType) {
    writer.paths.empty.push_back(path);
  } else if (kind == Kind::DictType) {
    for (const auto& entry : writer.take_keys<&spell_constant>(path)) walk_script(writer, entry);
  } else if (kind == Kind::ListType || kind == Kind::TupleType || kind == Kind::AnyTupleType) {
    const std::vector<std::string_view> fields = fields_of(*type);
    const std::size_t length = writer.take_length(path);
    for (std::size_t i = 0; i < length; ++i) {
      walk_script(writer, child_path(path, i, i < fields.size() ? fields[i] : ""));
    }
  }
}

}  // namespace reprise::detail
