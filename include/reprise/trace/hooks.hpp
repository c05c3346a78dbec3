#pragma once

#include <ATen/core/Generator.h>

#include <functional>
#include <memory>
#include <optional>

#include "reprise/cuda/marks.hpp"
#include "reprise/torch/operators.hpp"
#include "reprise/trace/call.hpp"
#include "reprise/trace/record.hpp"

namespace reprise::detail {

class Rollback;

/// Sees the values that go into and come out of the operators of eager runs.
class Inspector {
 public:
  /// With `repeat`, it has the inputs of the run before.
  virtual void begin_run(bool repeat) = 0;
  /// It may throw, to keep the operator from running.
  virtual void before(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> arguments,
                      bool top_level) = 0;
  /// Only for top-level operators.
  virtual void after(const OperatorFacts& facts, c10::ArrayRef<c10::IValue> results) = 0;

 protected:
  ~Inspector() = default;
};

/// What a warm-up or a capture adds to recording. Operators that a hook calls are not recorded.
class Hooks {
 public:
  Hooks() = default;
  Hooks(Hooks&&) = delete;
  virtual ~Hooks() = default;

  /// What `source` draws from instead of its own state; itself, to draw for real.
  virtual at::Generator stand_in_for(const at::Generator& source) = 0;

  /// Around an operator for which the CUDA generator `source` is swapped for its stand-in.
  virtual void begin_draw(const at::Generator& /*source*/) {}
  virtual void end_draw(const at::Generator& /*source*/) {}
  /// Between those two, before that operator and before each one inside it that may draw.
  virtual void on_draw(const at::Generator& /*source*/) {}

  /// Enqueues a copy between pinned and device memory in libtorch's place, if it tells so.
  virtual bool copy_pinned(const at::Tensor& /*to*/, const at::Tensor& /*from*/) { return false; }
  /// The run has come to a tensor from outside for the first time.
  virtual void on_owner(const at::Tensor& /*tensor*/) {}
  /// Outside memory is about to be used.
  virtual void on_access(const at::Tensor& /*tensor*/, const Buffer& /*buffer*/, Access /*how*/) {}
  virtual void begin_step(c10::Stream /*stream*/) {}
  /// The step is about to use device memory, for the first time.
  virtual std::optional<Obstacle> on_device_work(const Step& /*step*/) { return std::nullopt; }
  /// The step is about to call cuBLAS.
  virtual void on_product(const Step& /*step*/) {}
  /// Whether `begin_call` and `end_call` are wanted.
  [[nodiscard]] virtual bool logs_calls() const { return false; }
  /// Whether the operator is to be described to `begin_call`.
  [[nodiscard]] virtual bool has_rule(const OperatorFacts& /*facts*/) const { return false; }
  /// Around each operator, nested or not. `results` is null if it threw.
  virtual void begin_call(const Step& /*step*/, const std::shared_ptr<Call>& /*call*/,
                          bool /*view*/) {}
  virtual void end_call(const Step& /*step*/, const c10::ArrayRef<c10::IValue>* /*results*/) {}
  /// In a run that is judged on the CPU, an operator is about to run on that device.
  virtual void on_device(c10::Device /*where*/) {}
  /// Ends the forward half of the graph.
  virtual void cut() {}
  /// Begins or ends a clause of the graph.
  virtual void mark(const Mark& /*mark*/) {}
  /// Whether the clause has nothing in it so far.
  [[nodiscard]] virtual bool is_at_mark() const { return false; }
  /// Before a clause that is to be undone: saves in `memory` what it may write unseen. The result
  /// takes back what it has drawn.
  virtual std::function<void()> checkpoint(Rollback& /*memory*/) { return {}; }

  /// A copy of the CPU tensor `values` on the device, for as long as the graph lives. Undefined if
  /// the upload is to be made.
  virtual at::Tensor constant(const at::Tensor& /*values*/) { return {}; }
  /// The step is over, and will be the next in the record.
  virtual std::optional<Obstacle> end_step(Step& /*step*/) { return std::nullopt; }

  Inspector* inspector = nullptr;
};

}  // namespace reprise::detail
