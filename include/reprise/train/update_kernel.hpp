#pragma once

// Loads and launches the kernel of update_source.hpp.

#include <ATen/ops/empty.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "reprise/core/once.hpp"
#include "reprise/kernel/backend.hpp"
#include "reprise/torch/interceptor.hpp"
#include "reprise/train/update_source.hpp"

namespace reprise::detail {

inline const DeviceFunction& update_kernel(Formula formula, const at::Tensor& param) {
  const std::string name = update_kernel_name(formula, param.scalar_type());
  return once_per_process<DeviceFunction>(c10::str(name, param.device()), [&] {
    return DeviceFunction{update_source(), name, param.device().index()};
  });
}

REPRISE_DECL bool load_update_kernel(Formula formula, const at::Tensor& param) {
  return attempt(Errc::compile_failed, "", [&] { (void)update_kernel(formula, param); })
      .has_value();
}

inline at::Tensor enqueue_update(Formula formula, const Update& update, const at::Tensor& numbers,
                                 bool measures) {
  const DeviceFunction& kernel = update_kernel(formula, update.params.front());
  // Without momentum, SGD leaves its state as it is.
  const bool pauses = formula.family == Formula::sgd && !update.steps.empty();
  update.count(pauses ? std::optional{numbers[2].ne(0).to(at::kFloat)} : std::nullopt);

  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> blocks_before{0};
  for (const at::Tensor& param : update.params) {
    sizes.push_back(param.numel());
    blocks_before.push_back(blocks_before.back() + 1 +
                            ((sizes.back() - 1) / UpdateTable::per_block));
  }
  at::Tensor norms;
  if (measures) norms = at::empty({blocks_before.back()}, numbers.options().dtype(at::kFloat));

  std::size_t begin = 0;
  for (const std::size_t end : launch_ends(sizes)) {
    std::vector<at::Tensor> reads;
    std::vector<at::Tensor> writes;
    const auto read = [&](const at::Tensor& x) { return reads.emplace_back(x).const_data_ptr(); };
    const auto write = [&](const at::Tensor& x) { return writes.emplace_back(x).data_ptr(); };
    UpdateTable table{.numbers = read(numbers),
                      .decoupled = formula.family == Formula::adamw,
                      .variant = formula.variant};
    if (update.divisor) table.divisor = read(*update.divisor);
    if (update.skip) table.skip = read(*update.skip);
    if (measures) table.norms = write(norms.slice(0, blocks_before[begin], blocks_before[end]));
    for (std::size_t i = begin; i < end; ++i) {
      UpdateTable::Entry& entry = table.entries.at(table.count++);
      entry = {{write(update.params[i]), read(update.grads[i])},
               update.steps.empty() ? nullptr : read(update.steps[i]),
               sizes[i],
               blocks_before[i] - blocks_before[begin]};
      for (std::size_t m = 0; m < update.moments.size() && !update.moments.at(m).empty(); ++m)
        entry.arrays.at(2 + m) = write(update.moments.at(m)[i]);
    }
    const std::string host_bytes = c10::str(int{formula.family}, formula.variant);
    announce({.name = "reprise::update",
              .reads = reads,
              .writes = writes,
              .host_bytes = host_bytes,
              .writes_all = true},
             [&] {
               void* argument = &table;
               kernel.launch({blocks_before[end] - blocks_before[begin], UpdateTable::threads},
                             &argument);
             });
    begin = end;
  }
  return norms;
}

/// The stack has what `launch_update` puts there.
inline void enqueue_boxed_update(std::vector<c10::IValue>& stack) {
  const Update update{
      .params = stack[4].toTensorVector(),
      .grads = stack[5].toTensorVector(),
      .moments = {stack[6].toTensorVector(), stack[7].toTensorVector(), stack[8].toTensorVector()},
      .steps = stack[9].toTensorVector(),
      .divisor = stack[10].toOptional<at::Tensor>(),
      .skip = stack[11].toOptional<at::Tensor>()};
  const Formula formula{static_cast<Formula::Family>(stack[0].toInt()), stack[1].toBool()};
  const at::Tensor norms = enqueue_update(formula, update, stack[2].toTensor(), stack[3].toBool());
  stack.assign(1, norms);
}

REPRISE_DECL at::Tensor launch_update(Formula formula, const Update& update,
                                      const at::Tensor& numbers, bool measures) {
  static constexpr Routine routine{"reprise::update", &enqueue_boxed_update};
  if (!is_taken(routine)) return enqueue_update(formula, update, numbers, measures);
  std::vector<c10::IValue> stack{std::int64_t{formula.family},
                                 formula.variant,
                                 numbers,
                                 measures,
                                 update.params,
                                 update.grads,
                                 update.moments[0],
                                 update.moments[1],
                                 update.moments[2],
                                 update.steps,
                                 update.divisor,
                                 update.skip};
  call_routine(routine, stack);
  return stack[0].toTensor();
}

}  // namespace reprise::detail
