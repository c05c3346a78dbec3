#pragma once

#include <algorithm>
#include <mutex>

#include "reprise/trace/generators.hpp"
#include "reprise/trace/transfer_recorder.hpp"

namespace reprise::detail {

/// The part of the `Recorder` that has random operators draw from stand-ins.
class DrawRecorder : public TransferRecorder {
 public:
  using TransferRecorder::TransferRecorder;

  /// For code that draws outside any operator: the caller swaps the default generator throughout.
  void leave_default_generator() { swaps_default_ = false; }

 protected:
  /// Runs an operator on the device `where`, by calling `work`.
  void with_generators(Frame& frame, const OperatorFacts& facts,
                       c10::ArrayRef<c10::IValue> arguments, c10::Device where,
                       c10::function_ref<void()> work) {
    const bool draws = facts.draws(arguments);
    const bool may_draw = draws || (facts.base_name.empty() && where.is_cuda());
    frame.drew |= where == device_ && draws;
    if (!may_draw || (!where.is_cpu() && where != device_)) return work();
    frame.step.random = true;
    const c10::IValue* named = facts.find(arguments, "generator");
    const bool custom = named != nullptr && named->isGenerator();
    draw(frame, custom ? named->toGenerator() : default_generator(where), work);
  }

 private:
  /// Runs an operator that may draw from `source`, with that swapped for its stand-in.
  void draw(Frame& frame, const at::Generator& source, c10::function_ref<void()> work) {
    const c10::GeneratorImpl* id = source.unsafeGetGeneratorImpl();
    if (std::find(frame.swapped.begin(), frame.swapped.end(), id) != frame.swapped.end()) {
      return work();
    }
    std::unique_lock lock{process().random, std::defer_lock};
    if (swaps_default_) lock.lock();
    at::Generator stand_in;
    hook([&] { stand_in = hooks_->stand_in_for(source); });
    if (!source.device().is_cuda() || stand_in == source ||
        (!swaps_default_ && source == default_generator(device_))) {
      lock = {};
      return work();
    }
    hook([&] { hooks_->begin_draw(source); });
    {
      const GeneratorSwap swap{source, stand_in};
      frame.swapped.push_back(id);
      const auto unmark = c10::make_scope_exit([&] { frame.swapped.pop_back(); });
      work();
    }
    hook([&] { hooks_->end_draw(source); });
  }

  bool swaps_default_ = true;
};

}  // namespace reprise::detail
