#pragma once

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "reprise/cuda/generator_states.hpp"
#include "reprise/cuda/graph.hpp"
#include "reprise/cuda/pool.hpp"
#include "reprise/cuda/status.hpp"
#include "reprise/cuda/stream.hpp"

namespace reprise::detail {

/// The stream that the current device's graphs are captured on, under the `CaptureLock`; nothing
/// ever runs on it. The allocator caches blocks by stream, so a single one lets graphs share a
/// pool's memory.
inline c10::cuda::CUDAStream capture_stream() {
  const c10::Device device{c10::kCUDA, c10::cuda::current_device()};
  static auto* const streams = new std::map<c10::DeviceIndex, Stream>;
  auto found = streams->find(device.index());
  if (found == streams->end()) {
    require_driver(driver_for_graphs, "a graph", "the calls that edit it");
    found = streams->emplace(device.index(), or_throw(Stream::create(device))).first;
  }
  return c10::cuda::CUDAStream{found->second};
}

/// A generator that a graph draws from, and where the graph reads its seed and offset.
struct Draw {
  at::Generator source;
  at::Generator stand_in;
  std::int64_t* seed = nullptr;
  std::int64_t* offset = nullptr;
  /// How far one replay advances `source`.
  std::uint64_t distance = 0;
  /// Loops and branches may move the offset, and loops take up to so much more.
  bool shifts = false;
  std::uint64_t repeated = 0;
};

/// A thread-local capture into a pool, which leaves libtorch whole however it ends. The capture
/// stream is current for as long as this object lives.
/// `at::cuda::CUDAGraph` only keeps libtorch's books: it cannot end a broken capture, so this
/// class always ends the real one itself, and gives that object an empty one to finish.
class StreamCapture {
 public:
  explicit StreamCapture(Pool& pool) : pool_(&pool) {
    const c10::InferenceMode ordinary{false};
    // Made first: in the pool, it could be a block that the graph has used for something else.
    seeds_ = at::empty({2 * max_generators}, at::device(stream_.device()).dtype(at::kLong));
    on_stream_.emplace(stream_);
    states_.begin(pool.books.id, at::cuda::detail::getDefaultCUDAGenerator(stream_.device_index()));
    pool.divert([this, id = capture_info(stream_).id](cudaStream_t stream) {
      if (aside.load() == std::this_thread::get_id()) return false;
      const CaptureInfo info = capture_info(stream);
      return info.status == cudaStreamCaptureStatusActive && info.id == id;
    });
  }
  StreamCapture(StreamCapture&&) = delete;
  ~StreamCapture() {
    if (open_) quietly([&] { (void)close(); });
  }

  [[nodiscard]] c10::cuda::CUDAStream stream() const { return stream_; }

  /// A generator that only this graph draws from.
  at::Generator stand_in_for(const at::Generator& source) {
    if (const auto known = current_.find(source.unsafeGetGeneratorImpl());
        known != current_.end()) {
      return draws_[known->second].stand_in;
    }
    const auto index = static_cast<std::int64_t>(draws_.size());
    if (index == max_generators) {
      raise(Errc::limit_exceeded, "the body draws from more than ", max_generators,
            " generators; use fewer");
    }
    const GeneratorState state = states_.stand_in(source, seeds_.narrow(0, 2 * index, 1),
                                                  seeds_.narrow(0, (2 * index) + 1, 1));
    draws_.push_back(
        {source, at::make_generator<at::CUDAGeneratorImpl>(stream_.device_index(), state)});
    current_[source.unsafeGetGeneratorImpl()] = draws_.size() - 1;
    return draws_.back().stand_in;
  }

  /// Makes the next `stand_in_for(source)` a new one, with a `Draw` of its own after the others.
  void split(const at::Generator& source) { current_.erase(source.unsafeGetGeneratorImpl()); }

  /// The offset within the graph at which the next draw of a stand-in starts. Its source has one
  /// too, which only `get_state` and `set_state` use.
  [[nodiscard]] std::uint64_t position(const at::Generator& stand_in) const {
    const c10::cuda::CUDAStreamGuard capturing{stream_};
    return stand_in.get<at::CUDAGeneratorImpl>()->philox_offset_per_thread();
  }

  /// That position, with the places where the graph reads the stand-in's seed and offset.
  [[nodiscard]] at::PhiloxCudaState state_of(const at::Generator& stand_in) const {
    const c10::cuda::CUDAStreamGuard capturing{stream_};
    return stand_in.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
  }

  /// The `position` of each `Draw` so far.
  [[nodiscard]] std::vector<std::uint64_t> positions() const {
    std::vector<std::uint64_t> result;
    for (const Draw& draw : draws_) result.push_back(position(draw.stand_in));
    return result;
  }

  /// Sets `position`, to a multiple of four. The last position is the `Draw`'s distance.
  void seek(const at::Generator& stand_in, std::uint64_t offset) {
    const c10::cuda::CUDAStreamGuard capturing{stream_};
    stand_in.get<at::CUDAGeneratorImpl>()->set_philox_offset_per_thread(offset);
  }

  /// Call at the end of a capture that is still intact.
  std::vector<Draw> take_draws() {
    states_.require_no_stray_draw();
    for (Draw& draw : draws_) {
      const at::PhiloxCudaState state = state_of(draw.stand_in);
      draw.seed = state.seed_.ptr;
      draw.offset = state.offset_.ptr;
      draw.distance = state.offset_intragraph_;
    }
    current_.clear();
    return std::exchange(draws_, {});
  }

  /// What has to live as long as the graph.
  [[nodiscard]] std::shared_ptr<const void> keep_alive() const {
    return std::make_shared<std::pair<at::Tensor, std::shared_ptr<at::cuda::CUDAGraph>>>(seeds_,
                                                                                         books_);
  }

  /// Ends the capture. The graph is null unless the status is success.
  std::pair<UniqueGraph, cudaError_t> close() {
    open_ = false;
    const c10::cuda::CUDAStreamGuard on_stream{stream_};
    auto result = end_capture();
    pool_->end_diversion();
    states_.end();
    const Muted empty_graph;
    // Another thread that synchronizes the device can break even an empty capture.
    for (int tries = 1;; ++tries) {
      try {
        check_cuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed), "end a capture");
        books_->capture_end();
        break;
      } catch (const c10::Error&) {
        if (is_capturing(stream_)) (void)end_capture();
        (void)cudaGetLastError();
        if (tries == 1000) throw;
      }
    }
    if (!pool_->books.anchor) pool_->books.anchor = books_;
    return result;
  }

  /// A thread whose allocations another pool takes for now.
  std::atomic<std::thread::id> aside{};

 private:
  std::pair<UniqueGraph, cudaError_t> end_capture() {
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream_, &graph);
    UniqueGraph owned{graph};
    if (!succeeded(status)) owned.reset();
    return {std::move(owned), status};
  }

  Pool* pool_;
  c10::cuda::CUDAStream stream_ = capture_stream();
  std::optional<c10::cuda::CUDAStreamGuard> on_stream_;
  GeneratorStates states_;
  std::shared_ptr<at::cuda::CUDAGraph> books_ = states_.graph();
  at::Tensor seeds_;
  std::vector<Draw> draws_;
  std::map<const c10::GeneratorImpl*, std::size_t> current_;  ///< Each source's index in `draws_`.
  bool open_ = true;
};

}  // namespace reprise::detail
