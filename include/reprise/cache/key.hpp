#pragma once

// What selects the graph for a call of a `Graphed`.

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <thread>
#include <utility>
#include <vector>

#include "reprise/buckets/buckets.hpp"
#include "reprise/cache/options.hpp"
#include "reprise/torch/settings.hpp"

namespace reprise::detail {

/// Throws for an input that no call could take.
inline void require_valid(const Flat& in, const Body& body) {
  for (std::size_t i = 0; i < in.leaves.size(); ++i) {
    const at::Tensor* tensor = in.leaves[i].tensor;
    if (tensor != nullptr && !tensor->defined()) {
      raise(Errc::input_mismatch, field_name("input", body.input_paths(in.extents).leaves[i]),
            " is undefined; pass a tensor, or make the field a std::optional");
    }
  }
}

/// With nothing to compute there is nothing to capture.
inline bool is_graphable(const Flat& in) {
  bool any = false;
  for (const Leaf& leaf : in.leaves) {
    if (leaf.tensor == nullptr) continue;
    if (leaf.tensor->is_nested() || leaf.tensor->numel() > 0) return true;
    any = true;
  }
  return !any;
}

/// How many words a key has for the user's `key`, and for that and the `modules`.
struct HostWords {
  std::size_t of_key = 0;
  std::size_t all = 0;
};

/// Begins a key with the user's, and the flags of the `modules`.
inline HostWords append_host_state(CacheKey& key, const GraphedOptions& options) {
  options.key.append_to(key);
  const std::size_t of_key = key.size();
  // A model has hundreds of flags, and mostly they are equal, so only their changes are listed.
  std::int64_t count = 0;
  bool last = false;
  for (const ModuleRef& model : options.modules) {
    model.for_each_mode([&](bool training) {
      if (std::exchange(last, training) != training) key.push_back(count);
      ++count;
    });
  }
  return {of_key, key.size()};
}

/// What the words of a key stand for, from `begin` to the next part.
struct KeyPart {
  enum Kind : std::uint8_t { modes, extents, type, sizes, layout, place, buckets } kind;
  std::size_t begin;
  std::size_t leaf;
};

/// Adds libtorch's settings, the signature of `in` without the sizes that buckets decide, and then
/// those buckets. It lists the `parts`, if those are wanted.
inline void append_call(CacheKey& key, const Flat& in, const BucketPlan* plan, const Fit& fit,
                        std::vector<KeyPart>* parts = nullptr) {
  const auto begin = [&](KeyPart::Kind kind, std::size_t leaf = 0) {
    if (parts != nullptr) parts->push_back({kind, key.size(), leaf});
  };
  key.push_back(std::ssize(key));
  begin(KeyPart::modes);
  key.push_back(static_cast<std::int64_t>(Settings{}.digest()));
  key.push_back(0);  // For `set_variant`.
  begin(KeyPart::extents);
  key.append(in.extents.begin(), in.extents.end());
  for (std::size_t i = 0; i < in.leaves.size(); ++i) {
    if (in.leaves[i].kind == LeafKind::value) continue;
    const at::Tensor& tensor = *in.leaves[i].tensor;
    const bool plain = is_plain(tensor);
    begin(KeyPart::type, i);
    key.push_back(static_cast<std::int64_t>(tensor.scalar_type()) + (tensor.dim() << 8U) +
                  ((tensor.get_device() + 1) << 16U) + (tensor.requires_grad() ? 1 << 30U : 0) +
                  (plain ? 0 : 1 << 29U));
    if (!plain) continue;
    begin(KeyPart::sizes, i);
    for (const std::int64_t size : tensor.sizes()) key.push_back(size);
    if (plan != nullptr) plan->blank(i, fit, key.end() - tensor.dim(), tensor.dim());
    if (in.leaves[i].kind == LeafKind::in_place) {
      begin(KeyPart::place, i);
      key.append(tensor.strides().begin(), tensor.strides().end());
      key.push_back(static_cast<std::int64_t>(address_of(tensor.const_data_ptr())));
    } else {
      begin(KeyPart::layout, i);
      const bool resized = plan != nullptr && plan->resizes(i);
      key.push_back(
          static_cast<std::int64_t>(resized ? order_class(tensor) : layout_class(tensor)));
    }
  }
  begin(KeyPart::buckets);
  key.append(fit.buckets);
  key.append(fit.lengths);
}

/// Makes a `digest` of autograd's state one of the modes.
inline void set_variant(CacheKey& key, HostWords host, std::uint64_t digest) {
  key[host.all + 2] = static_cast<std::int64_t>(digest);
}

/// Streams take the instances of a graph in turn, and keep theirs.
class InstanceOfStream {
 public:
  std::size_t find(c10::Device device, std::size_t count) {
    if (count == 1) return 0;
    const c10::Stream current = c10::impl::VirtualGuardImpl{device.type()}.getStream(device);
    // The id of `cudaStreamPerThread`, which names another stream in each thread.
    const bool per_thread = current.id() == 2;
    const std::pair stream{current, per_thread ? std::this_thread::get_id() : std::thread::id{}};
    auto found = std::find(streams_.begin(), streams_.end(), stream);
    if (found == streams_.end()) {
      if (streams_.size() == 256) streams_.clear();
      found = streams_.insert(streams_.end(), stream);
    }
    return static_cast<std::size_t>(found - streams_.begin()) % count;
  }

 private:
  std::vector<std::pair<c10::Stream, std::thread::id>> streams_;
};

}  // namespace reprise::detail
