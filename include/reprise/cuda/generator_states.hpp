#pragma once

// What a generator does during a capture, which differs from release to release. On all of them a
// stand-in reads its seed and offset from memory that the graph fills in, and a draw from any other
// generator is refused, since every replay would repeat its numbers.

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <torch/version.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "reprise/cuda/allocator.hpp"
#include "reprise/cuda/status.hpp"

namespace reprise::detail {

inline constexpr std::int64_t max_generators = 256;

using GeneratorState = c10::intrusive_ptr<at::CUDAGeneratorState>;

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 12
/// A generator has one state for all captures, and libtorch refuses to draw from one that is not
/// marked as capturing.
class GeneratorStates {
 public:
  /// For libtorch's books. Its capture is begun by `begin` and ended after `end`.
  [[nodiscard]] std::shared_ptr<at::cuda::CUDAGraph> graph() const { return graph_; }

  /// Begins a thread-local capture on the current stream. `shared` is the default generator.
  void begin(PoolId pool, at::Generator shared) {
    // `capture_begin` would lock every other thread out of the default generator, and launch two
    // fills for it. This one counts as registered already, and has its numbers on the CPU.
    auto state = c10::make_intrusive<at::CUDAGeneratorState>();
    state->registered_graphs_.insert(graph_.get());
    state->seed_extragraph_ = state->offset_extragraph_ = at::empty({1}, at::kLong);
    const std::scoped_lock lock{shared.mutex()};
    const at::Generator real = shared.graphsafe_get_state();
    shared.graphsafe_set_state(
        at::make_generator<at::CUDAGeneratorImpl>(shared.device().index(), state));
    const auto put_back = c10::make_scope_exit([&] { shared.graphsafe_set_state(real); });
    graph_->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
  }

  /// The state of a stand-in for `source`, whose kernels read `seed` and `offset`.
  static GeneratorState stand_in(const at::Generator& /*source*/, const at::Tensor& seed,
                                 const at::Tensor& offset) {
    auto state = c10::make_intrusive<at::CUDAGeneratorState>();
    state->capturing_ = true;
    state->seed_extragraph_ = seed;
    state->offset_extragraph_ = offset;
    return state;
  }

  /// Throws for a draw that could not be refused when it was made.
  static void require_no_stray_draw() {}
  static void end() {}

 private:
  std::shared_ptr<at::cuda::CUDAGraph> graph_ = std::make_shared<at::cuda::CUDAGraph>(true);
};
#else
using CaptureState = c10::intrusive_ptr<at::CUDAGeneratorCaptureState>;

/// `is_raw_draw` looks for the last words, which are also those of libtorch 2.11.
inline constexpr const char* stray_draw =
    "random numbers are drawn outside any operator, from a CUDA generator not in capture mode";

inline CaptureState capture_state(const at::Tensor& seed, const at::Tensor& offset) {
  auto state = c10::make_intrusive<at::CUDAGeneratorCaptureState>();
  state->rng_state_seed_extragraph_ = seed;
  state->rng_state_offset_extragraph_ = offset;
  return state;
}

/// A tensor that throws `stray_draw` when asked for its address. With it for a seed a generator
/// cannot draw, while `get_state` and `set_state` still work.
inline at::Tensor refusing_seed() {
  at::Tensor seed = at::empty({1}, at::kLong);
  seed.unsafeGetTensorImpl()->release_storage_and_set_meta_custom_data_ptr_error_msg_(stray_draw);
  return seed;
}

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 16
/// libtorch has no getter for a generator's state, but an explicit instantiation may name a private
/// member.
const GeneratorState& state_of(const at::Generator& generator);
template <GeneratorState at::CUDAGeneratorImpl::* Member>
struct StateAccess {
  friend const GeneratorState& state_of(const at::Generator& generator) {
    return generator.get<at::CUDAGeneratorImpl>()->*Member;
  }
};
template struct StateAccess<&at::CUDAGeneratorImpl::state_>;

/// A generator has a table with an entry for each capture. Where that is missing, 2.12 and 2.13
/// throw, and 2.14 and 2.15 make one that only their own replay would fill in.
class GeneratorStates {
 public:
  [[nodiscard]] std::shared_ptr<at::cuda::CUDAGraph> graph() const { return graph_; }

  void begin(PoolId pool, at::Generator shared) {
    graph_->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
    refuse(shared);
  }

  GeneratorState stand_in(const at::Generator& source, const at::Tensor& seed,
                          const at::Tensor& offset) {
    require_no_stray_draw();  // `refuse` would wipe out its trace.
    refuse(source);
    auto state = c10::make_intrusive<at::CUDAGeneratorState>();
    enter(state, capture_state(seed, offset));
    return state;
  }

  void require_no_stray_draw() const {
    for (const auto& [state, distance] : graph_->captured_generator_states_) {
      if (is_entered(state)) continue;
      const std::scoped_lock lock{state->capture_states_mutex_};
      const auto entry = state->capture_states_.find(graph_->capture_id_);
      if (entry != state->capture_states_.end() && entry->second->offset_intragraph_ != 0) {
        raise(Errc::capture_failed, stray_draw,
              "; draw from the default generator, or pass this one to an operator");
      }
    }
  }

  void end() {
    for (const GeneratorState& state : entered_) {
      const std::scoped_lock lock{state->capture_states_mutex_};
      state->capture_states_.erase(graph_->capture_id_);
    }
    entered_.clear();
  }

 private:
  struct Books : at::cuda::CUDAGraph {
    Books() : CUDAGraph(true) {}
    using CUDAGraph::capture_id_;
    using CUDAGraph::captured_generator_states_;
  };

  [[nodiscard]] bool is_entered(const GeneratorState& state) const {
    return std::find(entered_.begin(), entered_.end(), state) != entered_.end();
  }

  void enter(const GeneratorState& state, CaptureState entry) {
    entered_.push_back(state);
    const std::scoped_lock lock{state->capture_states_mutex_};
    state->capture_states_[graph_->capture_id_] = std::move(entry);
  }

  void refuse(at::Generator generator) {
    std::unique_lock lock{generator.mutex()};
    const GeneratorState state = state_of(generator);
    lock.unlock();
    if (!is_entered(state)) enter(state, capture_state(refusing_, refusing_));
  }

  std::shared_ptr<Books> graph_ = std::make_shared<Books>();
  at::Tensor refusing_ = refusing_seed();
  std::vector<GeneratorState> entered_;
};
#else
/// The graph has a list of entries, and a generator takes the first free one when it is first used.
/// Here stand-ins bring their own, and the free ones refuse to draw.
class GeneratorStates {
 public:
  [[nodiscard]] std::shared_ptr<at::cuda::CUDAGraph> graph() const { return graph_; }

  void begin(PoolId pool, const at::Generator& /*shared*/) {
    const at::Tensor refusing = refusing_seed();
    graph_->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
    const std::scoped_lock lock{graph_->captured_generator_states_mutex_};
    graph_->captured_generator_states_.resize(max_generators);
    for (auto& entry : graph_->captured_generator_states_) {
      entry.capture_state = capture_state(refusing, refusing);
    }
  }

  GeneratorState stand_in(const at::Generator& /*source*/, const at::Tensor& seed,
                          const at::Tensor& offset) {
    auto state = c10::make_intrusive<at::CUDAGeneratorState>();
    const std::scoped_lock lock{graph_->captured_generator_states_mutex_};
    auto& entries = graph_->captured_generator_states_;
    // Those that are taken have to come first.
    entries.insert(entries.begin(), {capture_state(seed, offset), state, graph_->capture_id_, 0});
    return state;
  }

  static void require_no_stray_draw() {}

  void end() {
    const std::scoped_lock lock{graph_->captured_generator_states_mutex_};
    graph_->captured_generator_states_.clear();
    graph_->captured_generator_states_.shrink_to_fit();
  }

 private:
  struct Books : at::cuda::CUDAGraph {
    Books() : CUDAGraph(true, /*num_rng_states=*/0) {}
    using CUDAGraph::capture_id_;
    using CUDAGraph::captured_generator_states_;
    using CUDAGraph::captured_generator_states_mutex_;
  };

  std::shared_ptr<Books> graph_ = std::make_shared<Books>();
};
#endif
#endif

}  // namespace reprise::detail
