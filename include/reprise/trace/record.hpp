#pragma once

// What one run of a body did.

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/torch/digest.hpp"
#include "reprise/torch/interceptor.hpp"
#include "reprise/torch/modes.hpp"
#include "reprise/torch/operands.hpp"
#include "reprise/trace/breaks.hpp"

namespace reprise::detail {

enum class Origin : std::uint8_t {
  local,     ///< Allocated during the run.
  input,     ///< Holds a copied input.
  in_place,  ///< An `InPlace` input.
  outside,
};

/// One storage that the run saw. It is not kept alive.
struct Buffer {
  WeakStorage storage;
  Range range;
  c10::Device device;
  Origin origin;
  /// The same in every run of an unchanging body, unlike a local address.
  std::uint64_t identity;
  /// The tensor and operator through which it was first seen.
  at::ScalarType dtype;
  at::DimVector sizes;
  std::string_view first_operator;

  /// Outside tensors that point at it.
  std::vector<WeakTensor> owners{};
  /// The parts of a CPU buffer whose values the host read.
  std::vector<Range> read_by_host{};
  /// The first operator that wrote to it.
  std::string_view writer{};
  /// Some write to it is one that autograd notices.
  bool versioned = false;
  /// Wraps memory that libtorch does not own, as `from_blob` does.
  bool borrowed = false;
  bool used = false;
  /// Its first use replaced all of it, so what it held before does not matter.
  bool scratch = false;
  bool written_by_host = false;
  /// A 0-dim CPU tensor that would stay on the host if the body ran on a GPU.
  bool constant = false;
  /// The dropout state of cuDNN's recurrent networks, which libtorch replaces when it sees fit.
  bool rnn_dropout = false;
  /// A region of `eagerly` made it for itself.
  bool of_region = false;
  /// The loop or `cond` that has made it, in a clause that has ended, and has not handed it on.
  std::string_view clause{};
  /// An eager call would not have run that clause.
  bool in_vain = false;

  [[nodiscard]] bool written() const { return !writer.empty(); }
  [[nodiscard]] const c10::StorageImpl* id() const { return storage._unsafe_get_target(); }
  [[nodiscard]] std::string describe() const {
    return c10::str(dtype, " tensor of shape ", c10::IntArrayRef{sizes}, " on ", device,
                    ", first used by ", first_operator);
  }
};

/// The host's part in one argument: all that a graph would freeze.
struct Argument {
  std::string_view name;
  std::uint64_t digest = 0;
  /// Of the outside memory behind it, or 0.
  std::uint64_t address = 0;
  /// The value, where it is small enough to print.
  c10::IValue shown{};
};

/// One top-level operator or announced launch, with everything it called.
struct Step {
  std::string_view name;
  std::vector<Argument> arguments{};
  std::vector<Range> reads{};
  std::vector<Range> writes{};
  /// Indices into `Record::buffers`.
  std::vector<std::uint32_t> buffers{};
  /// Why nothing may run beside it; empty if anything may.
  std::string_view barrier{};
  /// A fused TorchScript kernel: it writes what it allocates, and reads what its launch names.
  bool fused = false;
  /// It may add floating-point numbers in no fixed order.
  bool unordered = false;
  /// Those of its writes that are cuBLAS's workspaces.
  std::vector<Range> workspaces{};
  /// It may draw from a generator.
  bool random = false;
  /// A digest of what the host has learned in it. This is 0 unless it is a break or the pause.
  std::uint64_t learned = 0;
  /// It adds a `Mark`, and so many steps are in the clause after that. 0 if that did not run.
  bool marks = false;
  std::size_t inside = 0;
  bool in_clause = false;
  /// As `Clauses::place_of`.
  std::uint64_t place = 0;
};

/// What stands against a capture.
struct Obstacle {
  Errc code;
  std::string subject;
  std::string remedy;
  CallSite site{};
  int cuda_status = 0;

  static Obstacle of(const Error& error) {
    return {error.code(), error.message(), {}, {}, error.cuda_status()};
  }

  [[nodiscard]] Error error(const std::string& place = {}) const {
    return {code,
            subject + (place.empty() ? "" : " (at " + place + ")") + (remedy.empty() ? "" : "; ") +
                remedy,
            cuda_status};
  }
  /// With the user's file and line. Finding those takes up to seconds, so hold no lock.
  [[nodiscard]] Error located() const { return error(site.describe()); }
};

/// The last sentence of each message that a decoder with a growing cache can cause.
inline constexpr const char* growing_cache_remedy =
    "If it is a cache that grows, use a cache of fixed length instead: one tensor that the body "
    "writes with index_copy_, or a StaticCache in transformers";

/// An obstacle in flight.
struct Refusal : DeferredException {
  explicit Refusal(Obstacle cause) : DeferredException(cause.error()), obstacle(std::move(cause)) {}
  [[nodiscard]] Error full_error() const override { return obstacle.located(); }

  Obstacle obstacle;
};

/// As `current_error`, but quick.
[[gnu::cold]] inline Obstacle current_obstacle() {
  try {
    throw;
  } catch (const Refusal& thrown) {
    return thrown.obstacle;
  } catch (...) {
    return Obstacle::of(current_error(Errc::capture_failed, "the capture failed"));
  }
}

/// What cuDNN's recurrent networks drew their dropout masks from.
struct RnnDropoutUse {
  WeakTensor state;
  double rate;
};

/// The place between the forward and the backward pass of a body, at which a call returns.
struct Pause {
  std::size_t step;
  /// How many of the outputs are the forward pass's. The others are gradients.
  std::size_t results;
  /// Makes up gradients for those results, to try the backward pass with.
  std::function<Tensors()> make_seeds;
  /// Where the run has had those gradients. These tensors do not own their memory.
  Tensors seeds{};
  /// The device memory that the run has filled and still holds.
  std::vector<Range> alive{};
};

/// The numbers that an input `Value` may have as the start of a window.
struct IndexLimit {
  std::size_t input;
  std::int64_t extent;
  std::int64_t length;
};

struct Record {
  std::vector<Step> steps;
  std::vector<Buffer> buffers;
  std::vector<c10::Stream> streams;
  std::vector<Obstacle> obstacles;
  std::vector<Precondition> preconditions;
  std::vector<std::shared_ptr<const void>> keep_alive;
  bool backward = false;
  /// That has given some leaf its `grad()`.
  bool accumulates = false;
  std::optional<RnnDropoutUse> rnn_dropout;
  /// The generator had been reseeded, so libtorch made that state anew.
  bool rnn_dropout_rebuilt = false;
  std::vector<RecordedBreak> breaks;
  std::optional<Pause> pause;
  /// Some views whose place a device number decides were replaced by copies.
  bool windows = false;
  std::vector<IndexLimit> index_limits;
  /// Some operator has thrown.
  bool has_failed_operator = false;
  /// A loop or a `cond` that an exception has left.
  std::string_view torn;
};

/// The storages whose contents depend on a step that adds in no fixed order.
[[gnu::cold]] inline std::unordered_set<const c10::StorageImpl*> unordered_storages(
    const Record& record) {
  std::unordered_set<const c10::StorageImpl*> found;
  for (std::size_t i = 0; i < record.steps.size(); ++i) {
    const Step& step = record.steps[i];
    const auto known = [&](std::uint32_t index) {
      return found.contains(record.buffers[index].id());
    };
    if (!step.unordered && std::none_of(step.buffers.begin(), step.buffers.end(), known)) continue;
    for (const std::uint32_t index : step.buffers) {
      const Buffer& buffer = record.buffers[index];
      const auto hits = [&](Range range) { return range.overlaps(buffer.range); };
      if ((buffer.origin == Origin::local && buffer.identity == i) ||
          std::any_of(step.writes.begin(), step.writes.end(), hits)) {
        found.insert(buffer.id());
      }
    }
  }
  return found;
}

/// Whether some tensor of `step` may hold indices.
inline bool has_indices(const Record& record, const Step& step) {
  return std::ranges::any_of(step.buffers, [&](std::uint32_t index) {
    return record.buffers[index].dtype == at::kLong || record.buffers[index].dtype == at::kInt;
  });
}

/// Whether the run has called an operator outside `aten::`, which may do more than its schema says.
inline bool has_foreign_operators(const Record& record) {
  return std::ranges::any_of(record.steps, [](const Step& step) {
    return !step.barrier.empty() && !step.barrier.starts_with("aten::") && !step.marks;
  });
}

inline bool any_fused(const std::vector<Step>& steps) {
  return std::any_of(steps.begin(), steps.end(), [](const Step& step) { return step.fused; });
}

/// Whether the run made it on a GPU, and something still holds it.
inline bool is_leftover(const Buffer& buffer) {
  return buffer.origin == Origin::local && buffer.device.is_cuda() && !buffer.range.empty() &&
         !buffer.storage.expired();
}

/// Null if the run has not seen `tensor`.
inline const Buffer* buffer_of(const Record& record, const at::Tensor& tensor) {
  const auto found = std::find_if(record.buffers.begin(), record.buffers.end(), [&](auto& buffer) {
    return buffer.id() == tensor.storage().unsafeGetStorageImpl();
  });
  return found != record.buffers.end() ? &*found : nullptr;
}

inline bool was_written(const Record& record, const at::Tensor& tensor) {
  const Buffer* buffer = buffer_of(record, tensor);
  return buffer != nullptr && buffer->written();
}

/// Calls `visit` with each tensor that owns outside memory of the run, and is still there.
inline void for_each_owner(const Record& record,
                           c10::function_ref<void(const at::Tensor&, const Buffer&)> visit) {
  for (const Buffer& buffer : record.buffers) {
    for (const WeakTensor& owner : buffer.owners) {
      auto tensor = buffer.origin == Origin::outside ? owner.lock() : nullptr;
      if (tensor) visit(at::Tensor{std::move(tensor)}, buffer);
    }
  }
}

inline bool is_read(const Record& record, Range range) {
  return std::any_of(record.steps.begin(), record.steps.end(), [&](const Step& step) {
    return std::any_of(step.reads.begin(), step.reads.end(),
                       [&](Range read) { return read.overlaps(range); });
  });
}

/// The host waits for the streams that the run used.
inline void synchronize_streams(const Record& record) {
  for (const c10::Stream stream : record.streams) {
    if (stream.device().is_cuda()) stream.synchronize();
  }
}

}  // namespace reprise::detail
