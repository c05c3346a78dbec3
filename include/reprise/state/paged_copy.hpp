#pragma once

#include <ATen/ATen.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "reprise/torch/extent.hpp"

namespace reprise::detail {

/// Views that make up the bytes `memory`, each small enough for temporaries.
inline std::vector<at::Tensor> pieces_of(const at::Tensor& memory) {
  constexpr std::int64_t most = std::int64_t{16} << 20U;
  if (memory.numel() <= most) return {memory};
  std::int64_t dim = 0;
  while (memory.size(dim) == 1) ++dim;
  const std::int64_t each = std::max<std::int64_t>(most / (memory.numel() / memory.size(dim)), 1);
  std::vector<at::Tensor> pieces;
  for (const at::Tensor& part : memory.split(each, dim)) {
    for (at::Tensor& piece : pieces_of(part)) pieces.push_back(std::move(piece));
  }
  return pieces;
}

/// A copy of large memory of which little is written, such as a KV cache. It takes none of the
/// device's: pages that are not all zeros are kept on the host, and digests tell which have
/// changed. Each function takes the same bytes as the constructor, and makes the host wait.
class PagedCopy {
 public:
  static constexpr std::int64_t page = 8192;

  [[gnu::cold]] explicit PagedCopy(const at::Tensor& memory) : device_(memory.device()) {
    std::mt19937_64
        random;  // NOLINT(cert-*): any weights do that have nothing to do with the data.
    Numbers weights(page / 4);
    std::ranges::generate(weights, [&] { return static_cast<std::int64_t>(random()); });
    weights_ = at::tensor(weights).to(device_);
    for (const at::Tensor& piece : pieces_of(memory))
      firsts_.push_back(firsts_.back() + ((piece.numel() + page - 1) / page));

    start_ = original_ = digests(memory);
    const Numbers filled = unlike(original_, Numbers(original_.size()));
    kept_ = at::empty({std::ssize(filled) + 1, page}, at::kByte);
    kept_[0].zero_();
    rows_.resize(original_.size());
    for (std::size_t i = 0; i < filled.size(); ++i)
      rows_[filled[i]] = static_cast<std::int64_t>(i) + 1;
    visit(memory, filled, false, [&](const at::Tensor& pages, const Part& part) {
      kept_.narrow(0, part.places.front() + 1, std::ssize(part.places))
          .copy_(pages.index_select(0, part.index));
    });
  }

  [[nodiscard]] bool differs(const at::Tensor& memory) const {
    return digests(memory) != original_;
  }

  void restore(const at::Tensor& memory) {
    Numbers changed = unlike(digests(memory), original_);
    const auto rest = std::ranges::partition(changed, [&](auto i) { return rows_[i] == 0; });
    const Numbers filled(rest.begin(), rest.end());
    changed.erase(rest.begin(), rest.end());
    visit(memory, changed, true,
          [](const at::Tensor& pages, const Part& part) { pages.index_fill_(0, part.index, 0); });
    visit(memory, filled, true, [&](const at::Tensor& pages, const Part& part) {
      pages.index_copy_(0, part.index, saved(filled, part.places).to(device_));
    });
    start_ = original_;
  }

  /// Gives the zeros among its elements another value, until `restore`.
  void vary(const at::Tensor& memory, at::ScalarType dtype) {
    dtype = c10::toRealValueType(dtype);
    const std::size_t size = c10::elementSize(dtype);
    const auto word = size == 8   ? at::kLong
                      : size == 4 ? at::kInt
                      : size == 2 ? at::kShort
                                  : at::kByte;
    const at::Scalar bits =
        at::scalar_tensor(c10::isFloatingType(dtype) ? 0.375 : 1, dtype).view(word).item();
    for (const at::Tensor& piece : pieces_of(memory)) {
      with_pages(piece, true, [&](const at::Tensor& pages) {
        const at::Tensor words = pages.view(word);
        words.masked_fill_(words == 0, bits);
      });
    }
    start_ = digests(memory);
  }

  /// The bytes of all pages that any run so far has changed. Later results have more at their end.
  [[nodiscard]] at::Tensor changes(const at::Tensor& memory) {
    ever_.resize(original_.size());
    for (const std::int64_t i : unlike(digests(memory), start_)) {
      if (!ever_[i]) touched_.push_back(i);
      ever_[i] = true;
    }
    const at::Tensor all = at::empty({std::ssize(touched_), page}, kept_.options().device(place()));
    visit(memory, touched_, false, [&](const at::Tensor& pages, const Part& part) {
      const at::Tensor found = pages.index_select(0, part.index).to(all.device());
      all.view(at::kLong).index_copy_(0, at::tensor(part.places).to(all.device()),
                                      found.view(at::kLong));
    });
    return all.view(-1);
  }

  /// Earlier `changes` of any dtype, made comparable with the latest.
  [[nodiscard]] at::Tensor completed(const at::Tensor& changes) const {
    Numbers missing;
    for (auto i = static_cast<std::int64_t>(changes.nbytes()) / page; i < std::ssize(touched_); ++i)
      missing.push_back(i);
    if (missing.empty()) return changes;
    const at::Tensor rest = saved(touched_, missing).view(-1).view(changes.scalar_type());
    return at::cat({changes.to(place()), rest.to(place())});
  }

  /// Writes what `changes` gave.
  void apply(const at::Tensor& memory, const at::Tensor& changes) const {
    const at::Tensor all = completed(changes).view(at::kByte).view({std::ssize(touched_), page});
    visit(memory, touched_, true, [&](const at::Tensor& pages, const Part& part) {
      const at::Tensor places = at::tensor(part.places).to(all.device());
      pages.index_copy_(0, part.index, all.index_select(0, places).to(device_));
    });
  }

 private:
  using Numbers = std::vector<std::int64_t>;

  /// Those of a list of pages that lie in one piece.
  struct Part {
    Numbers places;    ///< In the list.
    at::Tensor index;  ///< In the piece; on its device.
  };

  static Numbers unlike(const Numbers& a, const Numbers& b) {
    Numbers found;
    for (std::int64_t i = 0; i < std::ssize(a); ++i) {
      if (a[i] != b[i]) found.push_back(i);
    }
    return found;
  }

  /// Gives `use` the bytes of `piece`, a page in each row.
  static void with_pages(const at::Tensor& piece, bool writes,
                         c10::function_ref<void(const at::Tensor&)> use) {
    if (piece.is_contiguous() && piece.numel() % page == 0 &&
        address_of(piece.const_data_ptr()) % 8 == 0 && piece.storage_offset() % 8 == 0) {
      return use(piece.view({-1, page}));
    }
    const at::Tensor pages = at::empty({(piece.numel() + page - 1) / page, page}, piece.options());
    pages[-1].zero_();
    const at::Tensor copy = pages.view(-1).narrow(0, 0, piece.numel()).view(piece.sizes());
    copy.copy_(piece);
    use(pages);
    if (writes) piece.copy_(copy);
  }

  void visit(const at::Tensor& memory, const Numbers& list, bool writes,
             c10::function_ref<void(const at::Tensor&, const Part&)> use) const {
    std::map<std::size_t, std::pair<Numbers, Numbers>> parts;
    for (std::int64_t i = 0; i < std::ssize(list); ++i) {
      const auto first = std::ranges::upper_bound(firsts_, list[i]) - 1;
      auto& [places, index] = parts[first - firsts_.begin()];
      places.push_back(i);
      index.push_back(list[i] - *first);
    }
    const std::vector<at::Tensor> pieces = pieces_of(memory);
    for (auto& [piece, numbers] : parts) {
      const Part part{std::move(numbers.first), at::tensor(numbers.second).to(device_)};
      with_pages(pieces[piece], writes, [&](const at::Tensor& pages) { use(pages, part); });
    }
  }

  /// Sums of 32-bit words with random 64-bit weights. Whatever the change, the chance that one
  /// stays as it is is below 2^-32. A page of zeros has 0.
  [[nodiscard]] Numbers digests(const at::Tensor& memory) const {
    std::vector<at::Tensor> sums;
    for (const at::Tensor& piece : pieces_of(memory)) {
      with_pages(piece, false, [&](const at::Tensor& pages) {
        sums.push_back((pages.view(at::kInt) * weights_).sum(1));
      });
    }
    const at::Tensor all = at::cat(sums).cpu();
    return {all.const_data_ptr<std::int64_t>(), all.const_data_ptr<std::int64_t>() + all.numel()};
  }

  /// What the pages at those `places` of `list` held; on the host.
  [[nodiscard]] at::Tensor saved(const Numbers& list, const Numbers& places) const {
    Numbers rows;
    for (const std::int64_t i : places) rows.push_back(rows_[list[i]]);
    return kept_.index_select(0, at::tensor(rows));
  }

  /// A capture holds the changes of several runs at once.
  [[nodiscard]] c10::Device place() const {
    return touched_.size() <= std::max<std::size_t>(original_.size() / 32, 64) ? device_
                                                                               : c10::kCPU;
  }

  c10::Device device_;
  at::Tensor weights_;
  Numbers firsts_{0};  ///< The first page of each piece, and then their number.
  Numbers original_;
  Numbers start_;  ///< As this run found them.
  at::Tensor kept_;
  Numbers rows_;  ///< Where each page is in `kept_`, whose first row is zeros.
  Numbers touched_;
  std::vector<bool> ever_;
};

}  // namespace reprise::detail
