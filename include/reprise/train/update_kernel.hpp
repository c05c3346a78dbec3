#pragma once

// libtorch's fused optimizers take all options but the rate from the host, where a graph freezes
// them. This kernel reads them on the device.

#include <ATen/ops/empty.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/core/once.hpp"
#include "reprise/kernel/backend.hpp"
#include "reprise/program/device_code.hpp"
#include "reprise/trace/interceptor.hpp"
#include "reprise/train/update.hpp"

namespace reprise::detail {

/// The kernel's argument, which its source repeats.
struct UpdateTable {
  static constexpr std::int64_t threads = 256;
  static constexpr std::int64_t per_block = 8 * threads;

  struct Entry {
    /// The parameter, its gradient and its moments.
    std::array<const void*, 5> arrays;
    const void* step;
    std::int64_t size, first_block;
  };

  const void* numbers = nullptr;
  const void* divisor = nullptr;
  const void* skip = nullptr;
  /// One for each block.
  void* norms = nullptr;
  std::int32_t count = 0;
  std::int16_t decoupled = 0, variant = 0;
  std::array<Entry, update_capacity> entries{};
};

inline constexpr std::string_view update_source = R"cuda(
using namespace reprise;
struct Entry { void* arrays[5]; const float* step; int64_t size, first_block; };
struct Table {
  const double* numbers;
  const float* divisor;
  const float* skip;
  float* norms;
  int count;
  short decoupled, variant;
  Entry entries[48];
};

// Each takes one element of the five arrays. `step` counts this update too.
template <class R> struct Sgd {
  R rate, decay, momentum, kept;
  bool first, nesterov;
  int arrays;
  Sgd(const Table& table, const Entry& entry)
      : rate(table.numbers[0]), decay(table.numbers[1]), momentum(table.numbers[2]),
        kept(1 - table.numbers[3]), first(entry.step && *entry.step == 1), nesterov(table.variant),
        arrays(entry.step && table.numbers[2] != 0 ? 3 : 2) {}
  void operator()(R (&x)[5]) const {
    R change = decay != 0 ? x[1] + decay * x[0] : x[1];
    if (arrays == 3) {
      x[2] = first ? change : momentum * x[2] + kept * change;
      change = nesterov ? change + momentum * x[2] : x[2];
    }
    x[0] -= rate * change;
  }
};

template <class R> struct Adam {
  R rate, decay, beta1, beta2, rest1, rest2, epsilon, size, root;
  bool decoupled;
  int arrays;
  Adam(const Table& table, const Entry& entry)
      : rate(table.numbers[0]), decay(table.numbers[1]), beta1(table.numbers[2]),
        beta2(table.numbers[3]), rest1(1 - table.numbers[2]), rest2(1 - table.numbers[3]),
        epsilon(table.numbers[4]), size(rate / -expm1(*entry.step * log1p(-rest1))),
        root(sqrt(-expm1(*entry.step * log1p(-rest2)))), decoupled(table.decoupled),
        arrays(table.variant ? 5 : 4) {}
  void operator()(R (&x)[5]) const {
    R gradient = x[1];
    if (decay != 0 && decoupled) x[0] -= rate * decay * x[0];
    if (decay != 0 && !decoupled) gradient += decay * x[0];
    x[2] = beta1 * x[2] + rest1 * gradient;
    x[3] = beta2 * x[3] + rest2 * gradient * gradient;
    if (arrays == 5) x[4] = snippet::max(x[4], x[3]);
    x[0] -= size * x[2] / (sqrt(arrays == 5 ? x[4] : x[3]) / root + epsilon);
  }
};

// Updates `width` elements, and gives the sum of their squared gradients.
template <class T, int width, class R, class Rule>
R update_at(int64_t at, const Entry& entry, const Rule& rule, R divisor) {
  struct alignas(width * sizeof(T)) Pack { T values[width]; };
  Pack packs[5] = {};
#pragma unroll
  for (int k = 0; k < 5; ++k)
    if (k < rule.arrays) packs[k] = *(const Pack*)((const T*)entry.arrays[k] + at);
  R squares = 0;
#pragma unroll
  for (int i = 0; i < width; ++i) {
    R x[5];
    for (int k = 0; k < 5; ++k) x[k] = widen(packs[k].values[i]);
    squares += x[1] * x[1];
    if (divisor != 1) x[1] /= divisor;
    rule(x);
    for (int k = 0; k < 5; ++k) packs[k].values[i] = convert<T>(x[k]);
  }
#pragma unroll
  for (int k = 0; k < 5; ++k)
    if (k < rule.arrays && k != 1) *(Pack*)((T*)entry.arrays[k] + at) = packs[k];
  return squares;
}

template <class T, template <class> class Rule>
__global__ void __launch_bounds__(256) reprise_update(const __grid_constant__ Table table) {
  using R = decltype(widen(T{}));
  int index = 0;
  for (int stride = 32; stride > 0; stride /= 2) {
    if (index + stride < table.count && table.entries[index + stride].first_block <= blockIdx.x)
      index += stride;
  }
  const Entry& entry = table.entries[index];
  R squares = 0;
  if (!table.skip || *table.skip == 0) {
    const Rule<R> rule{table, entry};
    const R divisor = table.divisor ? *table.divisor : 1;
    const int64_t begin = (blockIdx.x - entry.first_block) * 2048;
    const int64_t end = min(begin + 2048, entry.size);
    uint64_t addresses = 0;
    for (int k = 0; k < 5; ++k) addresses |= uint64_t(entry.arrays[k]);
    const int64_t packed = addresses % (4 * sizeof(T)) == 0 ? end / 4 * 4 : begin;
    for (int64_t at = begin + 4 * threadIdx.x; at < packed; at += 1024)
      squares += update_at<T, 4>(at, entry, rule, divisor);
    for (int64_t at = packed + threadIdx.x; at < end; at += 256)
      squares += update_at<T, 1>(at, entry, rule, divisor);
  }
  if (!table.norms) return;
  __shared__ R of_warp[8];
  for (int stride = 16; stride > 0; stride /= 2) squares += __shfl_down_sync(~0u, squares, stride);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < 8; ++warp) squares += of_warp[warp];
  table.norms[blockIdx.x] = sqrt(squares);
}
)cuda";

inline std::string update_kernel_name(Formula formula, at::ScalarType dtype) {
  const at::ScalarType real = c10::toRealValueType(dtype);
  return c10::str("reprise_update<",
                  real == at::kFloat    ? "float"
                  : real == at::kDouble ? "double"
                                        : c10::toString(real),
                  formula.family == Formula::sgd ? ", Sgd>" : ", Adam>");
}

inline const DeviceFunction& update_kernel(Formula formula, const at::Tensor& param) {
  const std::string name = update_kernel_name(formula, param.scalar_type());
  return once_per_process<DeviceFunction>(c10::str(name, param.device()), [&] {
    return DeviceFunction{c10::str(formula_support, update_source), name, param.device().index()};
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
