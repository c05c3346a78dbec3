#pragma once

#include <algorithm>
#include <mutex>

#include "reprise/torch/generators.hpp"
#include "reprise/trace/record_builder.hpp"

namespace reprise::detail {

/// Has the random operators of a recorded run draw from stand-ins for their generators.
class DrawRecorder {
 public:
  explicit DrawRecorder(RecordBuilder& builder) : builder_(&builder) {}

  /// For code that draws outside any operator: the caller swaps the default generator throughout.
  void leave_default_generator() { swaps_default_ = false; }

  /// Runs an operator on the device `where`, by calling `work`.
  void run(Frame& frame, const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments,
           c10::Device where, c10::function_ref<void()> work) {
    const bool may_draw = facts.draws(arguments) || (facts.base_name.empty() && where.is_cuda());
    if (!may_draw || (!where.is_cpu() && where != builder_->device)) return work();
    frame.step.random = true;
    const c10::IValue* named = facts.find(arguments, "generator");
    const bool custom = named != nullptr && named->isGenerator();
    draw(frame, custom ? named->toGenerator() : default_generator(where), work);
  }

 private:
  /// Runs an operator that may draw from `source`, with that swapped for its stand-in.
  void draw(Frame& frame, const at::Generator& source, c10::function_ref<void()> work) {
    const c10::GeneratorImpl* id = source.unsafeGetGeneratorImpl();
    Hooks& hooks = *builder_->hooks;
    const auto announced_work = [&] {
      builder_->hook([&] { hooks.on_draw(source); });
      work();
    };
    if (std::ranges::count(frame.swapped, id) > 0) return announced_work();
    std::unique_lock lock{process().random, std::defer_lock};
    if (swaps_default_) lock.lock();
    at::Generator stand_in;
    builder_->hook([&] { stand_in = hooks.stand_in_for(source); });
    if (!source.device().is_cuda() || stand_in == source ||
        (!swaps_default_ && source == default_generator(builder_->device))) {
      lock = {};
      return work();
    }
    builder_->hook([&] { hooks.begin_draw(source); });
    {
      const GeneratorSwap swap{source, stand_in};
      frame.swapped.push_back(id);
      const auto unmark = c10::make_scope_exit([&] { frame.swapped.pop_back(); });
      announced_work();
    }
    builder_->hook([&] { hooks.end_draw(source); });
  }

  RecordBuilder* builder_;
  bool swaps_default_ = true;
};

}  // namespace reprise::detail
