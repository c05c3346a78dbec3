#pragma once

// A generated kernel with all that it takes to launch it.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/codegen/view.hpp"

namespace reprise::detail {

/// What the tensor memory accelerator needs to know of a tensor, and of the boxes that it copies.
struct TensorMap {
  /// The driver encodes it in this many words, which have to start at a multiple of eight.
  static constexpr std::size_t words = 16;

  /// How a window moves over the dimensions 1 and 2, where a box is one tap of many windows.
  struct Windows {
    /// The corner of the first window, and how far that of the last lies from the image's end.
    std::array<int, 2> lower{};
    std::array<int, 2> upper{};
    std::array<int, 2> stride{};
  };

  std::uintptr_t address = 0;
  at::ScalarType dtype = at::kHalf;
  /// The innermost dimension comes first. The strides are in bytes.
  Shape sizes{};
  Shape strides{};
  /// With `windows`, this has only the numbers of channels and of windows.
  Shape box{};
  std::optional<Windows> windows{};
  /// Where it goes among the parameters.
  std::size_t word = 0;
};

/// The parameters of a kernel, or of one of its loops.
struct Parameters {
  /// A word that holds where a load or a store begins.
  struct Address {
    std::size_t word;
    Range range;
    std::size_t stored;  ///< Bytes.
    /// A tensor map has this address too, so changing the word is not enough to move it.
    bool is_mapped = false;
  };

  std::vector<std::uint64_t> words{};
  std::vector<Address> addresses{};
  std::vector<TensorMap> maps{};

  void append(const Parameters& other) {
    for (const Address& address : other.addresses)
      addresses.emplace_back(address).word += words.size();
    for (const TensorMap& map : other.maps) maps.emplace_back(map).word += words.size();
    words.insert(words.end(), other.words.begin(), other.words.end());
  }
};

/// One loop of a kernel.
struct PlannedLoop : Parameters {
  /// The function template that runs one of its blocks.
  std::string_view function;
  /// The members of the struct that this template is given.
  std::string members;
  std::int64_t blocks = 0;
  std::int64_t shared_bytes = 0;
};

struct FusedLaunch : Parameters {
  /// It has no addresses or numbers, and no sizes unless it has folds, so that like regions share
  /// it. Its first line is a comment with the kernel's name.
  std::string source;
  std::int64_t blocks = 0;
  int threads = 0;
  std::size_t shared_bytes = 0;
  /// It is a pipeline, an attention or a tall product. Those are much slower if some processor gets
  /// more than its share of their blocks.
  bool is_heavy = false;
  /// It has no product, and so gains little from starting early.
  bool has_no_weights = false;
};

inline std::string kernel_name_of(std::string_view source) {
  constexpr std::size_t start = std::string_view{"// "}.size();
  return std::string{source.substr(start, source.find('\n') - start)};
}

}  // namespace reprise::detail
