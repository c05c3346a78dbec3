#pragma once

#include <ATen/ATen.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "reprise/replay/executable.hpp"
#include "reprise/replay/staging.hpp"
#include "reprise/torch/sharing.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

/// What lies between the forward and the backward pass of a graph. The latest call has its
/// activations in the graph's memory, so with one call for each backward pass nothing is copied.
/// Those of earlier calls move out when that memory is needed, and back in their turn.
///
/// All is enqueued on the current stream, which has joined the graph's `LaunchOrder`.
class Halves {
 public:
  [[gnu::cold]] Halves(const Pause& pause, c10::Device device, const CopyKernels* kernels)
      : results(pause.results),
        device_(device),
        activations_(RangeSet{pause.alive}.ranges()),
        seeds_(pause.seeds) {
    for (const Range range : activations_) bytes_ += room_for(range);
    std::vector<std::int64_t> ranks;
    for (const at::Tensor& seed : seeds_) ranks.push_back(seed.dim());
    copies_in_ = CopyStage{kernels, ranks};
    moves_ = CopyStage{kernels, std::vector<std::int64_t>(activations_.size(), 1)};
  }

  /// The graph's memory has the activations of `call`.
  void suspend(Suspended& call) { resident_ = call.weak_from_this(); }

  /// Before the graph's memory is overwritten.
  void vacate() {
    if (const auto call = std::exchange(resident_, {}).lock()) save(*call);
  }

  /// Gives the graph all that the backward pass of `call` reads.
  void take_up(Suspended& call, c10::ArrayRef<at::Tensor> seeds, bool again) {
    if (resident_.lock().get() != &call) {
      vacate();
      move(call.memory, /*out=*/false);
    }
    resident_.reset();
    if (again) save(call);

    c10::SmallVector<at::Tensor, 4> given;
    given.reserve(seeds_.size());
    copies_in_.clear();
    for (std::size_t i = 0; i < seeds_.size(); ++i) {
      const at::Tensor& seed = seeds[i];
      if (seeds_[i].scalar_type() == at::kLong) {  // It tells which results have gradients.
        copies_in_.add_number(seeds_[i].mutable_data_ptr(), *seed.const_data_ptr<std::int64_t>(),
                              8);
        continue;
      }
      const bool plain = seed.defined() && seed.is_cuda() && is_plain(seed) && !seed.is_conj() &&
                         !seed.is_neg() && !seed._is_zerotensor();
      given.push_back(plain            ? seed
                      : seed.defined() ? seed.to_dense().to(device_).clone()
                                       : at::zeros({}, seeds_[i].options()).expand_as(seeds_[i]));
      copies_in_.add({&seeds_[i], &given.back()});
    }
    copies_in_.launch(device_.index());
  }

  /// How many of the graph's outputs are those of the forward pass.
  std::size_t results;
  /// Held while either half is enqueued, since backward passes come from autograd's threads.
  std::mutex mutex;

 private:
  static std::int64_t room_for(Range range) {
    return static_cast<std::int64_t>((range.size() + 15) / 16 * 16);
  }

  void save(Suspended& call) {
    if (call.memory.defined()) return;
    const c10::InferenceMode ordinary{false};
    call.memory = at::empty({bytes_}, at::device(device_).dtype(at::kByte));
    move(call.memory, /*out=*/true);
  }

  void move(const at::Tensor& memory, bool out) {
    memory.record_stream(c10::cuda::getCurrentCUDAStream());
    moves_.clear();
    auto* outside = memory.data_ptr<std::uint8_t>();
    for (const Range range : activations_) {
      void* const inside = pointer_to(range.begin);
      moves_.add_bytes(out ? outside : inside, out ? inside : outside, range.size());
      outside += room_for(range);
    }
    moves_.launch(device_.index());
  }

  c10::Device device_;
  std::vector<Range> activations_;
  std::int64_t bytes_ = 0;
  Tensors seeds_;
  CopyStage copies_in_;
  CopyStage moves_;
  std::weak_ptr<Suspended> resident_;
};

}  // namespace reprise::detail
