#pragma once

// The kernel that tells conditional nodes whether to run.

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "reprise/codegen/templates/memory.hpp"
#include "reprise/core/once.hpp"
#include "reprise/cuda/marks.hpp"
#include "reprise/kernel/device_function.hpp"
#include "reprise/replay/copy_table.hpp"

namespace reprise::detail {

/// The kernel's argument.
struct Decision {
  /// Kernels draw at fixed distances from a generator's offset. So that they get an eager call's
  /// numbers, it moves on for a clause that runs again, and back for one that is left out.
  struct Shift {
    std::int64_t* offset = nullptr;
    std::array<std::int64_t, 2> by{};  ///< If the answer is no, and if it is yes.
  };

  /// The answer is yes without one.
  const void* predicate = nullptr;
  /// Of a loop, as in `Mark`.
  std::int64_t* count = nullptr;
  std::int64_t most = 0;
  std::int64_t starts = 0;
  /// The nodes to run if the answer is no, and if it is yes, where they are `used`.
  std::array<cudaGraphConditionalHandle, 2> handles{};
  std::array<std::int64_t, 2> used{};
  std::array<Shift, 8> shifts{};
  /// A `CopyTable` for all of the kernel's blocks but the first, and their number.
  std::array<copy_kernel::Word, 1 + (Mark::most_copies * copy_kernel::entry_words)> table{};
  std::int64_t copying_blocks = 0;

  /// Has the kernel make `copies`, whatever the answer.
  void add(const std::vector<Mark::Copy>& copies) {
    CopyTable work{table.size() - 1};
    for (const auto& [to, from, bytes] : copies) work.add_bytes(to, from, bytes);
    std::ranges::copy(work.finish(), table.begin());
    copying_blocks = work.empty() ? 0 : work.blocks();
  }

  /// For that `answer`, moves the generators as far as the captured run did from one mark `to`
  /// another.
  void shift(bool answer, const Mark& from, const Mark& to) {
    for (std::size_t i = 0; i < from.positions.size(); ++i) {
      const auto [offset, start] = from.positions[i];
      if (start == to.positions[i].reached) continue;
      const auto* const place = std::ranges::find_if(shifts, [wanted = offset](const Shift& shift) {
        return shift.offset == wanted || shift.offset == nullptr;
      });
      if (place == shifts.end()) {
        raise(Errc::limit_exceeded, "a loop or a cond draws from more than ", shifts.size(),
              " generators; use fewer");
      }
      Shift& shift = shifts.at(static_cast<std::size_t>(place - shifts.begin()));
      shift.offset = offset;
      shift.by.at(answer ? 1 : 0) = static_cast<std::int64_t>(to.positions[i].reached - start);
    }
  }

  [[nodiscard]] bool is_needed() const {
    return used[0] != 0 || used[1] != 0 || shifts[0].offset != nullptr || copying_blocks > 0;
  }
};

static_assert(sizeof(Decision) == 94 * 8, "the source below has the same fields");

inline constexpr const char* decision_kernel_name = "reprise_decide";

inline std::string decision_source() {
  return std::string{copy_kernel::shared_source} + std::string{early_start_support} + R"cuda(
extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned);
struct Decision {
  const unsigned char* predicate;
  long long* count;
  long long most, starts;
  unsigned long long handles[2];
  long long used[2];
  struct { long long* offset; long long by[2]; } shifts[8];
  Word table[61];
  long long copying_blocks;
};
__global__ void reprise_decide(const __grid_constant__ Decision d) {
  await_inputs();
  if (blockIdx.x > 0) return run(d.table, blockIdx.x - 1, gridDim.x - 1, threadIdx.x);
  if (threadIdx.x > 0) return;
  const long long done = d.count != nullptr && !d.starts ? *d.count + 1 : 0;
  bool yes = d.predicate == nullptr || *d.predicate != 0;
  if (d.count != nullptr) {
    *d.count = done;
    yes = yes && done < d.most;
  }
  if (d.used[0]) cudaGraphSetConditional(d.handles[0], !yes);
  if (d.used[1]) cudaGraphSetConditional(d.handles[1], yes);
  for (int i = 0; i < 8 && d.shifts[i].offset != nullptr; ++i) *d.shifts[i].offset += d.shifts[i].by[yes];
}
)cuda";
}

inline const DeviceFunction& decision_kernel(c10::DeviceIndex device) {
  return once_per_process<DeviceFunction>(c10::str("decide on ", int{device}), [&] {
    return DeviceFunction{decision_source(), decision_kernel_name, device};
  });
}

}  // namespace reprise::detail
