#pragma once

// Loads and launches the kernel of update_source.hpp.

#include <ATen/ops/empty.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "reprise/core/once.hpp"
#include "reprise/kernel/backend.hpp"
#include "reprise/trace/interceptor.hpp"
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

REPRISE_DECL at::Tensor launch_update(Formula formula, const Update& update,
                                      const at::Tensor& numbers, bool measures) {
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

}  // namespace reprise::detail
