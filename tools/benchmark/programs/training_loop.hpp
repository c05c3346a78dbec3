// What the contenders of a training loop share.
#pragma once

#include <torch/nn/modules/container/sequential.h>

#include "with_reprise.hpp"

namespace bench {

/// As `draw_weights` in twins.py, since libtorch's own initial values differ from Python's.
inline void draw_weights(const torch::nn::Module& model) {
  at::manual_seed(0);
  for (const auto& named : model.named_parameters()) {
    const at::Tensor data = named.value().detach();
    if (data.dim() > 1) data.normal_(0, 1 / std::sqrt(data[0].numel()));
    if (named.key().ends_with("bias")) data.zero_();
  }
}

/// libtorch's own first calls, which need not wait for a turn.
inline void load_libraries(torch::nn::Sequential model, const at::Tensor& input) {
  model->forward(input).sum().backward();
  model->zero_grad();
}

/// The losses of some laps of `batches`, which show a stale batch, and how each has changed since
/// the lap before, which shows a wrong update. Nothing waits in between, so a race shows too.
inline Tensors first_losses(const Body& step, const std::vector<Tensors>& batches, int laps = 9) {
  at::manual_seed(2);
  std::vector<Tensors> outputs;
  for (int lap = 0; lap < laps; ++lap) {
    for (const Tensors& batch : batches) outputs.push_back(step(batch));
  }
  Tensors losses;
  for (const Tensors& each : outputs) losses.push_back(at::stack(each));
  const at::Tensor all = at::stack(losses).unflatten(0, {laps, -1});
  return {all, all.diff(1, 0)};
}

/// Reports `results`, and has steps timed as they follow each other in a loop.
inline void compete_in_loop(Contender& self, const Tensors& results, const Body& step,
                            const std::vector<Tensors>& batches) {
  self.compete(results, in_rotation(step, batches), Timing::loop);
}

/// Throws unless each call of `graphs` during `work` is a replay.
template <class Graphs>
void require_replays(const Graphs& graphs, const Call& work) {
  const reprise::GraphedStats before = graphs.stats();
  work();
  const reprise::GraphedStats after = graphs.stats();
  TORCH_CHECK(after.captures == before.captures && after.eager_calls == before.eager_calls,
              "the timed steps had ", after.captures - before.captures, " captures and ",
              after.eager_calls - before.eager_calls, " eager calls");
}

}  // namespace bench
