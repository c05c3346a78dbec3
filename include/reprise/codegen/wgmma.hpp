#pragma once

// The one instruction that the emitter has to write out.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/codegen/emitter.hpp"

namespace reprise::detail {

/// Writes the function `name(sums, left, right)` with one wgmma instruction for this many
/// `columns`. The instruction names each of its sums, so no template can stand for it. `left` is a
/// descriptor, unless it `has_left_in_registers`.
struct Wgmma {
  void describe(Emitter& emit, std::string_view name) const {
    const std::int64_t count = columns / 2;
    std::vector<std::string> places;
    std::vector<std::string> sums;
    for (std::int64_t i = 0; i < count; ++i) {
      places.push_back(c10::str('%', i));
      sums.push_back(c10::str(adds ? "\"+f\"" : "\"=f\"", "(sums[", i, "])"));
    }
    const std::string_view form = dtype == at::kFloat  ? "k8.f32.tf32.tf32"
                                  : dtype == at::kHalf ? "k16.f32.f16.f16"
                                                       : "k16.f32.bf16.bf16";
    const std::string left =
        has_left_in_registers
            ? c10::str("{%", count + 1, ", %", count + 2, ", %", count + 3, ", %", count + 4, "}")
            : c10::str('%', count + 1);
    std::string turns;
    if (dtype != at::kFloat && !has_left_in_registers) turns += c10::str(", ", is_left_transposed);
    if (dtype != at::kFloat) turns += c10::str(", ", is_right_transposed);
    const std::string head = c10::str(
        "static void ", name, "(float* sums, ",
        has_left_in_registers ? "const uint32_t* left" : "uint64_t left", ", uint64_t right)");
    emit.braces(head, [&] {
      emit.line("asm volatile(\"wgmma.mma_async.sync.aligned.m64n", columns, form, " {",
                c10::Join(", ", places), "}, ", left, ", %", count, ", ", adds, ", 1, 1", turns,
                ";\"");
      emit.line("    : ", c10::Join(", ", sums));
      emit.line(R"(    : "l"(right), )",
                has_left_in_registers
                    ? R"("r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]));)"
                    : R"("l"(left));)");
    });
  }

  at::ScalarType dtype;
  std::int64_t columns;
  bool is_left_transposed = false;
  bool is_right_transposed = false;
  bool has_left_in_registers = false;
  /// Otherwise it overwrites the sums.
  bool adds = true;
};

}  // namespace reprise::detail
