#pragma once

// Convolutions are fastest where the channels of a pixel are neighbours. An image that only
// operations with rules ever see can have that layout within its own block. The same goes for a
// transposed matrix whose rows a norm reads: its columns count as channels.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "reprise/program/library_form.hpp"
#include "reprise/program/storages.hpp"

namespace reprise::detail {

/// A storage that holds planes of `pixels`, `channels` of them for each image.
struct Planes {
  Range range;
  std::int64_t channels = 0;
  std::int64_t pixels = 0;

  /// Where the elements of `tensor` lie once the channels are innermost, if strides can say that.
  [[nodiscard]] std::optional<Strided> moved(Strided tensor) const {
    const auto item = static_cast<std::int64_t>(c10::elementSize(tensor.dtype));
    const std::int64_t image = channels * pixels * item;
    const auto bytes = static_cast<std::int64_t>(range.size());
    View view{tensor.address, tensor.dtype, tensor.strides};
    for (std::int64_t& stride : view.strides) stride *= item;
    const Relation relation = relate(tensor.sizes, view, {pixels, channels, bytes / image},
                                     {range.begin, tensor.dtype, {item, pixels * item, image}});
    if (bytes % image != 0 || relation.kind != Relation::Kind::inside) return std::nullopt;
    view = relation.pull({range.begin, tensor.dtype, {channels * item, item, image}}, view);
    tensor.address = view.address;
    for (std::size_t d = 0; d < view.strides.size(); ++d) {
      if (tensor.sizes[d] > 1) tensor.strides[d] = view.strides[d] / item;
    }
    return tensor;
  }
};

/// The size of the planes that the last two dimensions of `tensor` are, or 0.
inline std::int64_t plane_of(const Strided& tensor) {
  if (tensor.sizes.size() < 4) return 0;
  const std::int64_t rows = tensor.sizes.end()[-2];
  const std::int64_t columns = tensor.sizes.back();
  const bool dense = (columns == 1 || tensor.strides.back() == 1) &&
                     (rows == 1 || tensor.strides.end()[-2] == columns);
  return dense && rows * columns > 1 ? rows * columns : 0;
}

class ChannelsLast {
 public:
  /// `is_free` is as for `storages_of`.
  ChannelsLast(const Program& program, c10::function_ref<bool(Time)> is_free)
      : program_(&program), storages_(storages_of(program, is_free)) {}

  /// It starts from the images of convolutions, and from what a norm would read across its rows.
  /// From there it spreads to the storages that meet those.
  std::map<const void*, Planes> choose() && {
    for (const Operation& operation : *program_) {
      if (operation.dead || !operation.restated || operation.statements.empty()) continue;
      const Call& call = *operation.call;
      if (is_convolution(call))
        call.for_each_tensor([&](const Strided& tensor) { add_image(tensor); });
      if (call.find("normalized_shape") == nullptr) continue;
      const Strided& in = call.arguments[0].tensors[0];
      if (in.sizes.size() > 1 && in.strides.end()[-2] == 1 && in.strides.back() > 1)
        waiting_.push_back({&in, in.sizes.back(), in.strides.back()});
    }
    while (!waiting_.empty()) {
      const Wish wish = waiting_.back();
      waiting_.pop_back();
      consider(wish);
    }
    return std::move(chosen_);
  }

 private:
  /// The storage of `tensor` is to be taken for such planes.
  struct Wish {
    const Strided* tensor;
    std::int64_t channels;
    std::int64_t pixels;
  };

  static bool are_alike(const Strided& a, const Strided& b) {
    for (std::size_t d = 0; a.sizes == b.sizes && d < a.sizes.size(); ++d) {
      if (a.sizes[d] > 1 && a.strides[d] != b.strides[d]) return false;
    }
    return a.sizes == b.sizes;
  }

  void add_image(const Strided& tensor) {
    const std::int64_t pixels = plane_of(tensor);
    const auto storage = storages_.find(tensor.storage);
    if (pixels == 0 || tensor.range().empty() || storage == storages_.end()) return;
    const auto elements =
        static_cast<std::int64_t>(storage->second.range.size() / c10::elementSize(tensor.dtype));
    waiting_.push_back(
        {&tensor, (tensor.sizes[0] > 1 ? tensor.strides[0] : elements) / pixels, pixels});
  }

  void consider(const Wish& wish) {
    const Strided& tensor = *wish.tensor;
    if (tensor.range().empty() || chosen_.contains(tensor.storage)) return;
    const StorageUses& storage = storages_.at(tensor.storage);
    const Planes planes{storage.range, wish.channels, wish.pixels};
    const auto follows = [&](const auto& use) {
      return use.second->dtype == tensor.dtype && planes.moved(*use.second);
    };
    if (planes.channels < 2 || !storage.is_private || !std::ranges::all_of(storage.uses, follows))
      return;
    chosen_.emplace(tensor.storage, planes);
    for (const auto& [now, own] : storage.uses) {
      (*program_)[now].call->for_each_tensor([&, &own = *own](const Strided& other) {
        if (plane_of(own) == planes.pixels && other.sizes.size() == own.sizes.size()) {
          add_image(other);
        } else if (are_alike(own, other)) {
          waiting_.push_back({&other, planes.channels, planes.pixels});
        }
      });
    }
  }

  const Program* program_;
  std::map<const void*, StorageUses> storages_;
  std::vector<Wish> waiting_;
  std::map<const void*, Planes> chosen_;
};

}  // namespace reprise::detail
