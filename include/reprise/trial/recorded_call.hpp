#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "reprise/state/checkpoint.hpp"
#include "reprise/trial/context.hpp"
#include "reprise/trial/leaf_gradients.hpp"

namespace reprise::detail {

/// An eager call under the recorder. Unlike a warm-up run it counts: it draws from the real
/// generators, and its effects stay unless `undo` is called. The host waits at its end.
class RecordedCall final : private Hooks {
 public:
  /// With `undoable`, what operators write is saved first, as far as there is memory for it.
  RecordedCall(std::unique_ptr<CaptureContext> context, bool undoable)
      : context_(std::move(context)), undoable_(undoable) {}

  /// Throws what the body throws.
  [[gnu::cold]] void run(Body& body, const Flat& in, const Tensors& inputs) {
    const auto recorder = std::make_shared<Recorder>(context_->device(), static_cast<Hooks&>(*this),
                                                     OnObstacle::note);
    recorder->opens_windows = opens_windows;
    recorder->make_real();
    std::vector<std::size_t> holders;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      recorder->add_input(inputs[i], in.leaves[i].kind, i);
      holders.push_back(holders_of(inputs[i]));
    }
    {
      const auto finish = c10::make_scope_exit([&] {
        recorded_call() = nullptr;
        record = recorder->finish();
      });
      recorded_call() = &interruption_;
      const auto allocations = context_->report_allocations(*recorder);
      const BackwardOnThisThread backward_here;
      const RecordingScope scope{recorder};
      outputs = body.run(inputs, in.extents);
      Bundled resolved = outputs;
      const auto accepted = attempt(Errc::invalid_argument, "", [&] {
        (void)accept_outputs(resolved, body.output_paths, context_->device());
        recorder->add_outputs(resolved);
      });
      if (!accepted) bad_output_ = Obstacle::of(accepted.error());
    }
    std::ranges::move(obstacles_after(record, context_->device()),
                      std::back_inserter(record.obstacles));
    find_kept(inputs, holders);
  }

  /// The first thing that would stand against serving such calls, where `waits` are allowed or not.
  [[nodiscard]] std::optional<Obstacle> obstacle(bool waits) const {
    if (interruption_) return Obstacle::of(*interruption_);
    const std::vector<Obstacle> found = obstacles_of(record, waits);
    return found.empty() ? bad_output_ : found.front();
  }

  [[nodiscard]] Outline outline() const { return outline_of(record, context_->stream_handle()); }

  /// Tells whether all that operators did could be undone.
  bool undo() {
    synchronize_streams(record);
    if (undoable_) checkpoint_.restore();
    return undoable_;
  }

  /// A call that writes into more bytes than this by index, as into a KV cache, cannot be undone.
  std::size_t most_in_part = std::numeric_limits<std::size_t>::max();
  /// As in the `Recorder`.
  bool opens_windows = false;
  Bundled outputs;
  Record record;
  /// The tensors of this call that the body has kept on the host, as far as that can be told.
  std::vector<WeakStorage> kept;

 private:
  at::Generator stand_in_for(const at::Generator& source) override {
    if (undoable_) checkpoint_.save(source);
    return source;
  }

  void on_access(const at::Tensor& tensor, const Buffer& buffer, Access how) override {
    if (!undoable_ || buffer.origin < Origin::in_place || how < Access::write) return;
    if (how == Access::write_part && tensor.has_storage() &&
        (in_part_.insert(range_of(tensor).begin).second &&
         (in_part_bytes_ += tensor.nbytes()) > most_in_part)) {
      undoable_ = false;
      return;
    }
    try {
      checkpoint_.save(tensor, Access::write);
    } catch (const c10::OutOfMemoryError&) {
      undoable_ = false;
    }
  }

  static std::size_t holders_of(const at::Tensor& tensor) {
    return tensor.use_count() + tensor.storage().use_count();
  }

  void find_kept(const Tensors& inputs, const std::vector<std::size_t>& holders) {
    const auto storage_of = [](const at::Tensor& tensor) {
      return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                      : nullptr;
    };
    std::unordered_map<const c10::StorageImpl*, std::vector<const at::Tensor*>> returned;
    bool tracked = false;  // Autograd then holds inputs and intermediate results.
    for (const at::Tensor& output : outputs.tensors) {
      returned[storage_of(output)].push_back(&output);
      tracked = tracked || (output.defined() && output.requires_grad());
    }
    const auto gradients =
        record.backward ? gradients_in(record) : decltype(gradients_in(record)){};
    for (const Buffer& buffer : record.buffers) {
      if (buffer.origin != Origin::local || gradients.contains(buffer.id()) || buffer.rnn_dropout ||
          buffer.of_region || buffer.storage.expired())
        continue;
      const auto found = returned.find(buffer.id());
      const bool held = found == returned.end()
                            ? !tracked
                            : found->second.size() == 1 && found->second.front()->use_count() > 1;
      if (held) kept.push_back(buffer.storage);
    }
    for (std::size_t i = 0; i < inputs.size() && !tracked; ++i) {
      if (holders_of(inputs[i]) <= holders[i] || returned.contains(storage_of(inputs[i]))) continue;
      kept.push_back(inputs[i].storage().getWeakStorageImpl());
    }
  }

  std::unique_ptr<CaptureContext> context_;
  Checkpoint checkpoint_;
  std::optional<Error> interruption_;
  std::optional<Obstacle> bad_output_;
  bool undoable_;
  std::unordered_set<std::uintptr_t> in_part_;
  std::size_t in_part_bytes_ = 0;
};

}  // namespace reprise::detail
