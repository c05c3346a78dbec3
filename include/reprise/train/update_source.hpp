#pragma once

// libtorch's fused optimizers take all options but the rate from the host, where a graph freezes
// them. This kernel reads them on the device.

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "reprise/codegen/templates/formulas.hpp"
#include "reprise/train/update.hpp"

namespace reprise::detail {

/// The kernel's argument.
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

inline constexpr std::string_view update_code = R"cuda(
using namespace reprise;
struct Entry { void* arrays[5]; const float* step; int64_t size, first_block; };
struct Table {
  const double* numbers;
  const float* divisor;
  const float* skip;
  float* norms;
  int count;
  short decoupled, variant;
  Entry entries[capacity];
};
static_assert(sizeof(Table) == table_bytes);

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
__global__ void __launch_bounds__(threads) reprise_update(const __grid_constant__ Table table) {
  using R = decltype(widen(T{}));
  int index = 0;
  static_assert(capacity <= 64);
  for (int stride = 32; stride > 0; stride /= 2) {
    if (index + stride < table.count && table.entries[index + stride].first_block <= blockIdx.x)
      index += stride;
  }
  const Entry& entry = table.entries[index];
  R squares = 0;
  if (!table.skip || *table.skip == 0) {
    const Rule<R> rule{table, entry};
    const R divisor = table.divisor ? *table.divisor : 1;
    const int64_t begin = (blockIdx.x - entry.first_block) * per_block;
    const int64_t end = min(begin + per_block, entry.size);
    uint64_t addresses = 0;
    for (int k = 0; k < 5; ++k) addresses |= uint64_t(entry.arrays[k]);
    const int64_t packed = addresses % (4 * sizeof(T)) == 0 ? end / 4 * 4 : begin;
    for (int64_t at = begin + 4 * threadIdx.x; at < packed; at += 4 * threads)
      squares += update_at<T, 4>(at, entry, rule, divisor);
    for (int64_t at = packed + threadIdx.x; at < end; at += threads)
      squares += update_at<T, 1>(at, entry, rule, divisor);
  }
  if (!table.norms) return;
  __shared__ R of_warp[threads / 32];
  for (int stride = 16; stride > 0; stride /= 2) squares += __shfl_down_sync(~0u, squares, stride);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < threads / 32; ++warp) squares += of_warp[warp];
  table.norms[blockIdx.x] = sqrt(squares);
}
)cuda";

inline std::string update_source() {
  return c10::str(formula_support, "constexpr int capacity = ", update_capacity,
                  ", threads = ", UpdateTable::threads, ", per_block = ", UpdateTable::per_block,
                  ", table_bytes = ", sizeof(UpdateTable), ";", update_code);
}

inline std::string update_kernel_name(Formula formula, at::ScalarType dtype) {
  const at::ScalarType real = c10::toRealValueType(dtype);
  return c10::str("reprise_update<",
                  real == at::kFloat    ? "float"
                  : real == at::kDouble ? "double"
                                        : c10::toString(real),
                  formula.family == Formula::sgd ? ", Sgd>" : ", Adam>");
}

}  // namespace reprise::detail
