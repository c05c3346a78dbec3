#pragma once

// The kernel that moves a call's tensors and numbers. All its work is listed in a table of words
// passed by value, so one update of a graph node repoints every copy:
//
//   count       one word: the number of entries
//   entries     four words each, in the order of their blocks
//   layouts     for each strided entry, 16 bytes of padding and four words per dimension

#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace reprise::detail::copy_kernel {

// The text goes both to NVRTC and to the host's compiler, so the encoder shares its constants and
// tests can run it without a GPU.
#define REPRISE_ALSO_AS_TEXT(...) \
  __VA_ARGS__                     \
  inline constexpr std::string_view shared_source = #__VA_ARGS__;

// NOLINTBEGIN(performance-no-int-to-ptr, modernize-avoid-c-arrays)
// clang-format off
REPRISE_ALSO_AS_TEXT(

using Word = unsigned long long;
struct alignas(16) Wide { Word low, high; };

inline constexpr unsigned threads = 256;
/// How many accesses each thread of a flat copy or a fill has in flight.
inline constexpr unsigned unroll = 4;

/// An entry is: target, source, amount, details.
///   flat      `amount` adjacent bytes
///   fill      `amount` adjacent bytes; the source word is the pattern, byte `address % 8` of it
///   strided   `amount` pieces of `width` bytes, placed by a layout
enum Kind : unsigned char { flat, fill, strided };
inline constexpr unsigned entry_words = 4;

/// The details hold the entry's first block in their low half, and then these bit fields.
inline constexpr unsigned kind_shift = 32;    // 2 bits
inline constexpr unsigned width_shift = 34;   // 5 bits
inline constexpr unsigned rank_shift = 39;    // 9 bits
inline constexpr unsigned layout_shift = 48;  // 16 bits: words from the end of the entries

/// A dimension is: size, how much of it the source has, target stride, source stride.
inline constexpr unsigned pad_words = 2;
inline constexpr unsigned dimension_words = 4;

template <class T>
T& at(Word address) { return *reinterpret_cast<T*>(address); }

/// One thread's part in an entry.
struct Worker {
  Word block, blocks;
  unsigned thread;
};

/// Writes `bytes` bytes in aligned pieces of `T`, and the ragged ends byte by byte.
template <class T, class Source>
void write_flat(Word to, Word bytes, Source source, Worker worker) {
  const Word to_boundary = (0 - to) % sizeof(T);
  const Word head = to_boundary < bytes ? to_boundary : bytes;
  const Word tail = bytes - ((bytes - head) % sizeof(T));
  constexpr Word row = threads * sizeof(T);
  for (Word first = head + (worker.block * unroll * row) + (worker.thread * sizeof(T));
       first < tail; first += worker.blocks * unroll * row) {
    T held[unroll] = {};
    for (unsigned i = 0; i < unroll; ++i) {
      if (first + (i * row) < tail) source.read(held[i], first + (i * row));
    }
    for (unsigned i = 0; i < unroll; ++i) {
      if (first + (i * row) < tail) at<T>(to + first + (i * row)) = held[i];
    }
  }
  const Word ragged = worker.thread < head ? worker.thread : worker.thread - head + tail;
  if (sizeof(T) > 1 && worker.block == 0 && ragged < bytes) {
    source.read(at<unsigned char>(to + ragged), ragged);
  }
}

struct FromMemory {
  Word from;
  template <class T>
  void read(T& value, Word offset) const { value = at<T>(from + offset); }
};

struct FromPattern {
  Word to, pattern;
  void read(Wide& value, Word) const { value = Wide{pattern, pattern}; }
  void read(unsigned char& value, Word offset) const {
    value = static_cast<unsigned char>(pattern >> ((to + offset) % 8 * 8));
  }
};

template <class T>
void write_piece(Word to, Word from, bool inside, Word pad) {
  at<T>(to) = inside ? at<T>(from) : static_cast<T>(pad);
}

inline void write_strided(const Word* entry, const Word* layout, Worker worker) {
  const unsigned width = (entry[3] >> width_shift) % 32;
  const unsigned rank = (entry[3] >> rank_shift) % 512;
  for (Word piece = (worker.block * threads) + worker.thread; piece < entry[2];
       piece += worker.blocks * threads) {
    Word to = entry[0];
    Word from = entry[1];
    Word rest = piece;
    bool inside = true;
    const Word* dimension = layout + pad_words;
    for (unsigned left = rank; left != 0; --left, dimension += dimension_words) {
      // The compiler divides in 32 bits wherever both numbers fit.
      const Word outer = left == 1 ? 0 : rest / dimension[0];
      const Word index = rest - (outer * dimension[0]);
      inside = inside && index < dimension[1];
      to += index * dimension[2];
      from += index * dimension[3];
      rest = outer;
    }
    const Word pad = (to % 16 < 8 ? layout[0] : layout[1]) >> (to % 8 * 8);
    switch (width) {
      case 1: write_piece<unsigned char>(to, from, inside, pad); break;
      case 2: write_piece<unsigned short>(to, from, inside, pad); break;
      case 4: write_piece<unsigned>(to, from, inside, pad); break;
      case 8: write_piece<Word>(to, from, inside, pad); break;
      default: {
        Wide value{layout[0], layout[1]};
        if (inside) value = at<Wide>(from);
        at<Wide>(to) = value;
      }
    }
  }
}

/// All that one thread does.
inline void run(const Word* table, unsigned block, unsigned blocks, unsigned thread) {
  const auto count = static_cast<unsigned>(table[0]);
  if (count == 0) return;
  const auto entry_at = [table](unsigned index) { return table + 1 + (Word{index} * entry_words); };
  const auto first_block = [&](unsigned index) { return static_cast<unsigned>(entry_at(index)[3]); };

  // Every entry has a block, so none after the `block`th can be ours, and among small ones that is.
  unsigned high = block < count ? block : count - 1;
  unsigned low = first_block(high) <= block ? high : 0;
  while (low < high) {
    const unsigned middle = (low + high + 1) / 2;
    if (first_block(middle) <= block) low = middle; else high = middle - 1;
  }

  const Word* entry = entry_at(low);
  const unsigned end = low + 1 < count ? first_block(low + 1) : blocks;
  const Worker worker{block - first_block(low), end - first_block(low), thread};
  const unsigned kind = (entry[3] >> kind_shift) % 4;
  const unsigned width = (entry[3] >> width_shift) % 32;
  if (kind == flat && width == 16) {
    write_flat<Wide>(entry[0], entry[2], FromMemory{entry[1]}, worker);
  } else if (kind == fill) {
    write_flat<Wide>(entry[0], entry[2], FromPattern{entry[0], entry[1]}, worker);
  } else if (kind == strided) {
    write_strided(entry, entry_at(count) + (entry[3] >> layout_shift), worker);
  } else if (width == 4) {
    write_flat<unsigned>(entry[0], entry[2], FromMemory{entry[1]}, worker);
  } else {
    write_flat<unsigned char>(entry[0], entry[2], FromMemory{entry[1]}, worker);
  }
}

)
// clang-format on
// NOLINTEND(performance-no-int-to-ptr, modernize-avoid-c-arrays)
#undef REPRISE_ALSO_AS_TEXT

/// The table sizes, in words, that the kernel is compiled for. The driver copies a whole table on
/// each update, so the smallest that fits is used. A kernel's parameters may have 32,764 bytes.
inline constexpr std::array<std::size_t, 4> capacities{64, 128, 500, 4000};

[[nodiscard]] inline std::string source() {
  return std::string{shared_source} + R"(
template <int capacity> struct Table { Word words[capacity]; };
template <int capacity>
__global__ void __launch_bounds__(threads) reprise_copy(const __grid_constant__ Table<capacity> table) {
  run(table.words, blockIdx.x, gridDim.x, threadIdx.x);
})";
}

/// The name expression of the kernel for each of `capacities`.
[[nodiscard]] inline std::vector<std::string> names() {
  std::vector<std::string> all;
  for (const std::size_t words : capacities)
    all.push_back("reprise_copy<" + std::to_string(words) + '>');
  return all;
}

}  // namespace reprise::detail::copy_kernel
