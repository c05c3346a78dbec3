#pragma once

// Encodes copies for the kernel of copy_kernel.hpp. This runs on every call, and does not allocate
// for tensors of up to seven dimensions.

#include <ATen/core/TensorBase.h>
#include <c10/core/Scalar.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/replay/copy_kernel.hpp"

namespace reprise::detail {

/// One element's bytes, repeated.
class Pattern {
 public:
  Pattern() = default;

  /// `size` divides 16.
  Pattern(const void* element, std::size_t size) {
    std::memcpy(words_.data(), element, size);
    for (; size < sizeof(copy_kernel::Word); size *= 2) words_[0] |= words_[0] << (size * 8);
    if (size < sizeof words_) words_[1] = words_[0];
  }

  Pattern(const c10::Scalar& value, c10::ScalarType dtype) {
    switch (dtype) {
#define REPRISE_PATTERN_OF(Type, name)       \
  case c10::ScalarType::name: {              \
    const auto element = value.to<Type>();   \
    *this = Pattern{&element, sizeof(Type)}; \
    break;                                   \
  }
      AT_FORALL_SCALAR_TYPES_WITH_COMPLEX(REPRISE_PATTERN_OF)
      REPRISE_PATTERN_OF(std::uint16_t, UInt16)
      REPRISE_PATTERN_OF(std::uint32_t, UInt32)
      REPRISE_PATTERN_OF(std::uint64_t, UInt64)
#undef REPRISE_PATTERN_OF
      default:
        if (value.toComplexDouble() == 0.0) break;
        raise(Errc::invalid_argument, "a tensor of dtype ", dtype,
              " holds no plain numbers, so it can be padded only with 0");
    }
  }

  /// Turned so that, with an element at `start`, each address gets byte `address % 16`.
  [[nodiscard]] std::array<copy_kernel::Word, 2> words(copy_kernel::Word start) const {
    auto [low, high] = words_;
    if (start % 16 >= 8) std::swap(low, high);
    const copy_kernel::Word bits = start % 8 * 8;
    if (bits == 0) return {low, high};
    return {(low << bits) | (high >> (64 - bits)), (high << bits) | (low >> (64 - bits))};
  }

 private:
  std::array<copy_kernel::Word, 2> words_{};
};

/// The argument of one launch of the copy kernel. Its entries run in no particular order.
class CopyTable {
 public:
  using Word = copy_kernel::Word;

  /// Strides are in bytes. Indices from `present` on are not in the source, and get the padding.
  struct Dimension {
    Word size, present, to_stride, from_stride;
  };

  static constexpr std::size_t max_room = copy_kernel::capacities.back() - 1;

  /// The most room that a tensor of this rank can take; rank 0 also stands for a number.
  [[nodiscard]] static constexpr std::size_t worst_case(std::size_t rank) noexcept {
    using namespace copy_kernel;
    return entry_words + (rank == 0 ? 0 : pad_words + ((rank + 1) * dimension_words));
  }

  /// Has room for at least `room` words, which is at most `max_room`.
  explicit CopyTable(std::size_t room) : words_(copy_kernel::capacities.at(class_for(1 + room))) {
    layouts_.reserve(words_.size());
  }

  void clear() noexcept {
    end_ = 1;
    blocks_ = 0;
    layouts_.clear();
  }

  [[nodiscard]] bool empty() const noexcept { return end_ == 1; }
  [[nodiscard]] std::size_t room() const noexcept { return words_.size() - used(); }
  [[nodiscard]] unsigned blocks() const noexcept { return std::max(blocks_, 1U); }
  /// Which of the kernel's capacities is the smallest that holds this table.
  [[nodiscard]] std::size_t size_class() const noexcept { return class_for(used()); }

  /// The words in use. Memory stays readable after them, up to the capacity of `size_class()`.
  [[nodiscard]] c10::ArrayRef<Word> finish() {
    words_[0] = end_ / copy_kernel::entry_words;
    std::copy(layouts_.begin(), layouts_.end(), words_.data() + end_);
    return {words_.data(), used()};
  }

  void add_bytes(void* to, const void* from, std::size_t bytes) {
    add_flat(address(to), address(from), bytes);
  }

  /// Writes the low `bytes` bytes of `bits`: 1, 2, 4 or 8.
  void add_number(void* to, std::uint64_t bits, std::size_t bytes) {
    add_fill(address(to), std::rotl(bits, static_cast<int>(address(to) % 8 * 8)), bytes);
  }

  /// Fills `rows` stretches of `bytes` bytes, which start `pitch` apart. Takes the room of rank 1.
  void add_rows(void* to, const Pattern& pattern, Word bytes, Word rows, Word pitch) {
    if (bytes == 0 || rows == 0) return;
    Dimensions dimensions{{bytes, bytes, 1, 0}};
    if (rows > 1) append(dimensions, {rows, rows, pitch, 0});
    dimensions.back().present = 0;
    add_layout(address(to), 0, dimensions, pattern);
  }

  /// The tensors have one dtype and rank. Where `to` is smaller the source is cut, and where it is
  /// larger the rest becomes `pad`, or zero bytes if that is null.
  void add(const at::TensorBase& to, const at::TensorBase& from, const c10::Scalar* pad) {
    if (to.is_conj() != from.is_conj() || to.is_neg() != from.is_neg() || from._is_zerotensor()) {
      raise(Errc::invalid_argument,
            "a lazily conjugated, negated or zero tensor cannot be copied byte for byte; pass its "
            "clone()");
    }
    if (to.numel() == 0) return;
    if (!share_rows(to, from)) return add_general(to, from, pad);
    const Word bytes = to.nbytes();
    const Word present = from.nbytes();
    if (present >= bytes) return add_bytes(to.mutable_data_ptr(), from.const_data_ptr(), bytes);
    const Word start = address(to.mutable_data_ptr());
    const auto padding =
        (pad != nullptr ? Pattern{*pad, to.scalar_type()} : Pattern{}).words(start);
    if (padding[0] != padding[1]) return add_general(to, from, pad);
    add_flat(start, address(from.const_data_ptr()), present);
    add_fill(start + present, padding[0], bytes - present);
  }

 private:
  /// Innermost first; the first counts bytes.
  using Dimensions = c10::SmallVector<Dimension, 8>;

  /// Enough to fill any GPU many times over. The blocks of a larger entry loop.
  static constexpr Word max_blocks = 16384;

  static Word address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

  /// Whether one tensor's bytes are the start of the other's, as when only the batch size differs.
  static bool share_rows(const at::TensorBase& a, const at::TensorBase& b) {
    return a.is_contiguous() && b.is_contiguous() && b.numel() > 0 &&
           (a.dim() == 0 || a.sizes().slice(1) == b.sizes().slice(1));
  }

  static std::size_t class_for(std::size_t words) noexcept {
    const auto& all = copy_kernel::capacities;
    return static_cast<std::size_t>(std::lower_bound(all.begin(), all.end(), words) - all.begin());
  }

  [[nodiscard]] std::size_t used() const noexcept { return end_ + layouts_.size(); }

  /// Adds an outer dimension, as part of the last one if it continues that on both sides.
  static void append(Dimensions& dimensions, const Dimension& outer) {
    Dimension& inner = dimensions.back();
    if (inner.present == inner.size && outer.to_stride == inner.size * inner.to_stride &&
        (outer.present == 1 || outer.from_stride == inner.size * inner.from_stride)) {
      inner.present *= outer.present;
      inner.size *= outer.size;
    } else {
      dimensions.push_back(outer);
    }
  }

  void add_general(const at::TensorBase& to, const at::TensorBase& from, const c10::Scalar* pad) {
    const Word element = to.itemsize();
    const bool no_source = from.numel() == 0;
    bool padded = no_source;
    Dimensions given;
    for (std::int64_t d = 0; d < to.dim(); ++d) {
      const auto size = static_cast<Word>(to.size(d));
      if (size == 1 || to.stride(d) == 0) continue;  // An expanded target is written once.
      const Word present = no_source ? size : std::min(size, static_cast<Word>(from.size(d)));
      padded = padded || present < size;
      given.push_back({size, present, static_cast<Word>(to.stride(d)) * element,
                       no_source ? 0 : static_cast<Word>(from.stride(d)) * element});
    }
    // In the target's order, so that neighbouring threads write neighbouring bytes.
    std::sort(given.begin(), given.end(),
              [](const Dimension& a, const Dimension& b) { return a.to_stride < b.to_stride; });
    Dimensions dimensions{{element, element, 1, no_source ? 0U : 1U}};
    for (const Dimension& dimension : given) append(dimensions, dimension);
    if (no_source) dimensions.back().present = 0;
    add_layout(address(to.mutable_data_ptr()), no_source ? 0 : address(from.const_data_ptr()),
               dimensions, padded && pad != nullptr ? Pattern{*pad, to.scalar_type()} : Pattern{});
  }

  void add_layout(Word to, Word from, Dimensions& dimensions, const Pattern& pattern) {
    const std::array<Word, 2> pad = pattern.words(to);
    Dimension& bytes = dimensions.front();
    if (dimensions.size() == 1 && pad[0] == pad[1]) {
      add_flat(to, from, bytes.present);
      add_fill(to + bytes.present, pad[0], bytes.size - bytes.present);
      return;
    }

    // The widest piece that is aligned everywhere and never half padding.
    Word boundaries = 16 | to | from | bytes.size | bytes.present;
    for (const Dimension& outer : c10::ArrayRef<Dimension>{dimensions}.slice(1)) {
      boundaries |= outer.to_stride | outer.from_stride;
    }
    const Word width = Word{1} << std::countr_zero(boundaries);
    bytes = {bytes.size / width, bytes.present / width, width, width};
    if (bytes.size == 1 && bytes.present == 1) dimensions.erase(dimensions.begin());

    const Word layout = layouts_.size();
    Word pieces = 1;
    layouts_.insert(layouts_.end(), pad.begin(), pad.end());
    for (const auto& [size, present, to_stride, from_stride] : dimensions) {
      layouts_.insert(layouts_.end(), {size, present, to_stride, from_stride});
      pieces *= size;
    }
    add_entry(to, from, pieces, 1,
              details(copy_kernel::strided, width) |
                  (Word{dimensions.size()} << copy_kernel::rank_shift) |
                  (layout << copy_kernel::layout_shift));
  }

  void add_flat(Word to, Word from, Word bytes) {
    const Word skew = to - from;
    const Word narrow = skew % 4 == 0 ? 4 : 1;
    const Word width = skew % 16 == 0 ? 16 : narrow;
    add_entry(to, from, bytes, width * copy_kernel::unroll, details(copy_kernel::flat, width));
  }

  void add_fill(Word to, Word pattern, Word bytes) {
    add_entry(to, pattern, bytes, Word{16} * copy_kernel::unroll, details(copy_kernel::fill, 16));
  }

  static Word details(copy_kernel::Kind kind, Word width) {
    return (Word{kind} << copy_kernel::kind_shift) | (width << copy_kernel::width_shift);
  }

  /// `per_thread` is a power of two: how much of `amount` a thread takes at a time.
  void add_entry(Word to, Word from, Word amount, Word per_thread, Word fields) {
    if (amount == 0) return;
    if (used() + copy_kernel::entry_words > words_.size()) {
      clear();
      raise(Errc::limit_exceeded, "a call has more to copy than its graph was built for");
    }
    Word* entry = words_.data() + end_;
    entry[0] = to;
    entry[1] = from;
    entry[2] = amount;
    entry[3] = fields | blocks_;
    end_ += copy_kernel::entry_words;
    const Word blocks = ((amount - 1) >> std::countr_zero(per_thread * copy_kernel::threads)) + 1;
    blocks_ += static_cast<unsigned>(std::min(blocks, max_blocks));
  }

  std::vector<Word> words_;
  std::vector<Word> layouts_;
  std::size_t end_ = 1;
  unsigned blocks_ = 0;
};

}  // namespace reprise::detail
