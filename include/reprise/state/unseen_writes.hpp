#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "reprise/state/rollback.hpp"

namespace reprise::detail {

/// Finds out who changed memory that no operator writes: a raw launch of the body's, or another
/// thread or stream. Nothing is undone unless the body has work that could have done it.
class UnseenWrites {
 public:
  /// `restore` puts back what is known to be the body's in `memory`.
  UnseenWrites(Rollback& memory, std::function<void()> restore)
      : memory_(&memory), restore_(std::move(restore)) {}

  /// Leaves no suspect. `run` runs the body once more, on other input values if it is given true.
  [[gnu::cold]] void judge(bool has_unseen_work, bool on_gpu, c10::function_ref<void(bool)> run) {
    disturbed_ = memory_->suspect();
    dismiss_restless(on_gpu);
    if (!memory_->suspect()) return;

    if (has_unseen_work) {
      memory_->undo_suspects();
      const auto end = finally([&] {
        if (auto missed = memory_->confirm_suspects()) missed_ = std::move(missed);
        restore_();
      });
      disturbed_.reset();
      return run(false);
    }
    // What changes with each run, and never in between, is written on a stream that no graph has.
    for (int i = 0; i < 4 && memory_->suspect(); ++i) {
      run(i % 2 == 0);
      memory_->dismiss_suspects(/*changed=*/false);
      dismiss_restless(on_gpu);
    }
    if (const auto stray = memory_->suspect()) {
      raise(Errc::replay_mismatch, "each run of the body changes ", *stray,
            ", but the graph would not, and that was not rolled back; launch the raw work that "
            "writes it on the current stream");
    }
  }

  /// The label of memory that the body reads, if others have changed it since the last question.
  std::optional<std::string> disturbance() {
    auto label = memory_->find_disturbance();
    return label ? label : std::exchange(disturbed_, std::nullopt);
  }

  /// The label of memory that the body wrote once before it could be saved.
  [[nodiscard]] const std::optional<std::string>& missed() const { return missed_; }

 private:
  /// What changes while no body runs is somebody else's. Nothing tells of a raw write, so only
  /// time can show that.
  void dismiss_restless(bool on_gpu) {
    if (on_gpu && memory_->suspect()) std::this_thread::sleep_for(std::chrono::milliseconds{20});
    memory_->dismiss_suspects(/*changed=*/true);
  }

  Rollback* memory_;
  std::function<void()> restore_;
  std::optional<std::string> disturbed_;
  std::optional<std::string> missed_;
};

}  // namespace reprise::detail
