#pragma once

#include <c10/core/Scalar.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace reprise {

/// As a pad, it repeats a field's last element.
struct LastElement {};
inline constexpr LastElement last_element;

/// The padding of one field, and of all beneath it.
struct FieldPad {
  std::string field;
  std::variant<c10::Scalar, LastElement> value;
};

/// The dimension that one field, and all beneath it, has in the place of `Buckets::dim`.
struct FieldDim {
  std::string field;
  std::int64_t dim;
};

/// One dimension that is padded up to the next listed size, so that few graphs serve many shapes.
struct Buckets {
  /// Negative values count from the last dimension.
  std::int64_t dim = 0;
  std::vector<std::int64_t> sizes{};
  /// Paths such as "tokens" or "past"; one stands for all beneath it. Empty means every copied
  /// tensor that has the dimension.
  std::vector<std::string> fields{};
  c10::Scalar pad = 0;
  /// The path of an integer `Value` that is given the unpadded size.
  std::string true_size{};
  /// The path of an integer `Value`. Nothing is padded then: the `fields`, or all `InPlace`s, are
  /// narrowed to the first size that is at least that value.
  std::string by{};
  /// The fields may differ in size, and all go to the bucket of the longest. `true_size` and `mask`
  /// then name one for each.
  bool ragged = false;
  /// For fields that do not take `pad`.
  std::vector<FieldPad> pads{};
  /// The path of a tensor that is given a bool for each place along `dim`: false for padding.
  std::string mask{};
  /// The paths of written inputs and of outputs that padding may change.
  std::vector<std::string> unchecked{};
  /// For fields that have the dimension elsewhere than at `dim`.
  std::vector<FieldDim> dims{};
};

/// One `Buckets`, or a list of them.
class BucketList {
 public:
  BucketList() = default;
  BucketList(Buckets one) : list_{std::move(one)} {}
  BucketList(std::initializer_list<Buckets> several) : list_(several) {}
  BucketList(std::vector<Buckets> several) : list_(std::move(several)) {}

  [[nodiscard]] bool empty() const { return list_.empty(); }
  [[nodiscard]] auto begin() const { return list_.begin(); }
  [[nodiscard]] auto end() const { return list_.end(); }

 private:
  std::vector<Buckets> list_;
};

}  // namespace reprise
