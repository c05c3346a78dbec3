#pragma once

// A TorchScript type as extents: its kind, and then what that kind is made of.

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/core/extents.hpp"
#include "reprise/core/result.hpp"

namespace reprise::detail {

[[noreturn, gnu::cold]] inline void refuse_script_part(const std::string& part) {
  raise(Errc::invalid_argument, "an IValue, List or Dict in a bundle holds ", part,
        ", but only tensors, None, bool, int, float, str, and tuples, lists and dicts of them can "
        "pass through a graph; pass its tensors, or keep it in the body's lambda capture");
}

inline void put_kind(Extents& extents, c10::TypeKind kind) {
  extents.push_back(static_cast<std::int64_t>(kind));
}

inline c10::TypeKind read_kind(ExtentReader& words) {
  return static_cast<c10::TypeKind>(words.word());
}

/// The only type of `kind`, or null. What a tensor type says about shapes is left to the slots.
inline c10::TypePtr simple_type(c10::TypeKind kind) {
  using Kind = c10::TypeKind;
  if (kind == Kind::TensorType) return c10::TensorType::get();
  if (kind == Kind::NoneType) return c10::NoneType::get();
  if (kind == Kind::BoolType) return c10::BoolType::get();
  if (kind == Kind::IntType) return c10::IntType::get();
  if (kind == Kind::FloatType) return c10::FloatType::get();
  if (kind == Kind::NumberType) return c10::NumberType::get();
  if (kind == Kind::StringType) return c10::StringType::get();
  if (kind == Kind::AnyType) return c10::AnyType::get();
  if (kind == Kind::AnyTupleType) return c10::AnyTupleType::get();
  return nullptr;
}

inline void put_type(Extents& extents, const c10::Type& type) {
  using Kind = c10::TypeKind;
  const Kind kind = type.kind();
  put_kind(extents, kind);
  if (simple_type(kind)) return;
  if (kind == Kind::TupleType || kind == Kind::UnionType) {
    put_count(extents, type.containedTypes().size());
  } else if (kind != Kind::ListType && kind != Kind::DictType && kind != Kind::OptionalType) {
    refuse_script_part("the type " + type.repr_str());
  }
  for (const c10::TypePtr& part : type.containedTypes()) put_type(extents, *part);
  if (const auto* tuple = type.castRaw<c10::TupleType>()) {
    const auto fields = tuple->names();
    extents.push_back(fields ? 1 : 0);
    if (!fields) return;
    put_text(extents, tuple->name() ? std::string_view{tuple->name()->qualifiedName()} : "");
    for (const std::string_view field : *fields) put_text(extents, field);
  }
}

inline c10::TypePtr read_type(ExtentReader& words) {
  using Kind = c10::TypeKind;
  const Kind kind = read_kind(words);
  if (c10::TypePtr type = simple_type(kind)) return type;
  if (kind == Kind::ListType) return c10::ListType::create(read_type(words));
  if (kind == Kind::OptionalType) return c10::OptionalType::create(read_type(words));
  std::vector<c10::TypePtr> parts(kind == Kind::DictType ? 2 : words.count());
  for (c10::TypePtr& part : parts) part = read_type(words);
  // With UndefinedBehaviorSanitizer, `DictType::create` needs a symbol that libtorch hides.
  if (kind == Kind::DictType)
    return c10::getTypePtr<c10::Dict<std::int64_t, at::Tensor>>()->createWithContained(
        std::move(parts));
  if (kind == Kind::UnionType) return c10::UnionType::create(std::move(parts));
  if (words.word() == 0) return c10::TupleType::create(std::move(parts));
  std::optional<c10::QualifiedName> name;
  if (const std::string text{words.text()}; !text.empty()) name.emplace(text);
  std::vector<std::string_view> fields(parts.size());
  for (std::string_view& field : fields) field = words.text();
  return c10::TupleType::createNamed(name, fields, parts);
}

/// None unless `type` is a named tuple. They point into it.
inline std::vector<std::string_view> fields_of(const c10::Type& type) {
  const auto* tuple = type.castRaw<c10::TupleType>();
  if (tuple == nullptr || !tuple->schema()) return {};
  return *tuple->names();
}

/// As in Python, but with the fields of a named tuple, since two of them may share a name.
inline std::string spell_type(const c10::Type& type) {
  return type.annotation_str([](const c10::Type& part) -> std::optional<std::string> {
    if (part.kind() == c10::TypeKind::AnyTupleType) return "tuple";
    const std::vector<std::string_view> fields = fields_of(part);
    if (fields.empty()) return std::nullopt;
    const auto& name = part.castRaw<c10::TupleType>()->name();
    std::string text = name ? name->qualifiedName() : "NamedTuple";
    for (std::size_t i = 0; i < fields.size(); ++i) {
      text.append(i == 0 ? "(" : ", ").append(fields[i]).append(": ");
      text.append(spell_type(*part.containedTypes()[i]));
    }
    return text + ')';
  });
}

inline std::string describe_type(ExtentReader& words) {
  return "type " + spell_type(*read_type(words));
}

}  // namespace reprise::detail
