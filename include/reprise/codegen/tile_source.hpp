#pragma once

// A loop whose dots are computed by tensor cores, a tile for each block. Small products are bound
// by latency, so operands go straight into registers, and warps share out the sum as well as the
// tile. Their parts meet in shared memory, in a fixed order.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "reprise/codegen/loop_code.hpp"

namespace reprise::detail {

struct Tiling {
  /// A warp's part of the tile, in steps of 16 rows and 8 columns.
  std::int64_t m = 1;
  std::int64_t n = 1;
  /// The warps of a block along the rows, the columns and the sum.
  std::int64_t down = 1;
  std::int64_t across = 1;
  std::int64_t deep = 1;
  /// The blocks that share out the sum further.
  std::int64_t cluster = 1;

  [[nodiscard]] std::int64_t warps() const { return down * across * deep; }
  [[nodiscard]] std::int64_t rows() const { return 16 * m * down; }
  [[nodiscard]] std::int64_t columns() const { return 8 * n * across; }
};

/// What a dot asks of each warp.
struct WarpWork {
  WarpWork(const Loop& loop, const Term& dot, const Tiling& tiling)
      : item(loop.terms[dot.operands[0]].view.item()),
        chunk(item == 2 ? 8 : 4),
        wide(item == 8 || (item == 4 && dot.fold == Fold::dot)),
        chunks{ceil_div(dot.view.extents[0], chunk), dot.view.extents[1], dot.view.extents[2]},
        steps(ceil_div(count_of(chunks), 4 * tiling.deep * tiling.cluster)),
        sum_registers(tiling.m * tiling.n * (wide ? 8 : 4)),
        step_registers(((2 * tiling.m) + tiling.n) * (item == 8 ? 8 : 4)) {
    const std::int64_t registers = tiling.warps() > 8 ? 80 : sum_registers > 32 ? 168 : 96;
    depth = std::clamp<std::int64_t>((registers - sum_registers) / step_registers, 1,
                                     std::min<std::int64_t>(steps, 6));
  }

  std::int64_t item;
  /// The elements that a lane loads at once. Four lanes share a row.
  std::int64_t chunk;
  /// It adds in double, which is the tensor cores' only way to multiply floats in full.
  bool wide;
  Along chunks;
  std::int64_t steps;
  std::int64_t sum_registers;
  std::int64_t step_registers;
  /// The steps whose loads are under way at once.
  std::int64_t depth = 1;
};

/// As `LoopCode::step_of`, for the chunks of a dot's operand.
inline std::int64_t chunk_step(const View& view, const Term& dot, std::int64_t chunk) {
  const std::int64_t step = LoopCode::step_of(view, {chunk});
  return step == 0 && dot.view.extents[0] % chunk != 0 ? view.item() : step;
}

class TileSource {
 public:
  TileSource(const LoopCode& code, const Matrix& matrix, const Tiling& tiling)
      : code_(&code),
        loop_(&code.loop),
        matrix_(matrix),
        tiling_(tiling),
        rows_(count_of(loop_->shape, matrix.rows)),
        columns_(count_of(loop_->shape, matrix.columns)),
        by_rows_((matrix.rows & 1U) != 0),
        line_(by_rows_ ? tiling.rows() : tiling.columns()),
        // With these, the lanes of a warp write to different banks.
        pitch_(line_ + (by_rows_     ? 4
                        : line_ == 8 ? 0
                                     : 8)),
        area_(pitch_ * (by_rows_ ? tiling.columns() : tiling.rows())) {}

  [[nodiscard]] BlockCode write() const {
    const Tiling& t = tiling_;
    const std::int64_t threads = 32 * t.warps();
    const std::int64_t tiles_down = ceil_div(rows_, t.rows());
    const std::int64_t tiles_across = ceil_div(columns_, t.columns());
    const std::int64_t share = t.rows() * t.columns() / t.cluster;
    const LoopCode::Axis axis{
        (matrix_.batch() & 1U) != 0
            ? 1
            : width_for(loop_->shape[0], std::min<std::int64_t>(4, share / threads)),
        0};
    const at::ScalarType dtype = folds_of(*loop_)[0]->dtype;

    std::string ahead;
    std::string multiply;
    std::string spill;
    std::string send;
    std::string results;
    std::int64_t used = 0;
    for (std::size_t i = 0; i < loop_->terms.size(); ++i) {
      if (!loop_->terms[i].is_dot()) continue;
      multiply += dot(i, ahead);
      spill += c10::str("  spill<", by_rows_ ? 1 : pitch_, ", ", by_rows_ ? pitch_ : 1, ">(room + ",
                        used, " + corner, sums", i, ");\n");
      std::string sum = c10::str("total<", axis.width, ", ", t.deep, ", ", area_, ">(room + ", used,
                                 " + at / ", line_, " * ", pitch_, " + at % ", line_, ")");
      used += t.deep * area_;
      if (t.cluster > 1) {
        send += c10::str("    put<0>(in_block(room + ", used, " + rank * ", share, " + at % ",
                         share, ", at / ", share, "), ", sum, ");\n");
        sum = c10::str("total<", axis.width, ", ", t.cluster, ", ", share, ">(room + ", used,
                       " + own)");
        used += t.cluster * share;
      }
      results += c10::str("    auto fold", i, " = ", sum, ";\n", without_padding(i, axis.width));
    }

    // clang-format off
    const std::string head = c10::str(
        "  auto* const room = reinterpret_cast<", device_type_name(dtype), "*>(shared_bytes);\n"
        "  const uint32_t rank = block % ", t.cluster, ", tile = block / ", t.cluster, ";\n"
        "  const uint32_t left = tile % ", tiles_across, " * ", t.columns(),
        ", top = tile / ", tiles_across, " % ", tiles_down, " * ", t.rows(), ";\n",
        code_->indices(matrix_.batch(), c10::str("tile / ", tiles_across * tiles_down)),
        "  const uint32_t warp = threadIdx.x / 32, layer = warp / ", t.down * t.across, ";\n"
        "  const uint32_t down = warp / ", t.across, " % ", t.down, " * ", 16 * t.m,
        ", across = warp % ", t.across, " * ", 8 * t.n, ";\n"
        "  const uint32_t corner = layer * ", area_, " + down * ", by_rows_ ? 1 : pitch_,
        " + across * ", by_rows_ ? pitch_ : 1, ";\n",
        // A block's shared memory may be written only once it has started.
        t.cluster > 1 ? "  asm volatile(\"barrier.cluster.arrive.relaxed;\");\n" : "");
    const std::string exchange = t.cluster == 1 ? "" : c10::str(
        "  asm volatile(\"barrier.cluster.wait;\" ::: \"memory\");\n"
        "#pragma unroll\n"
        "  for (uint32_t j = 0; j < ", ceil_div(share * t.cluster, threads * axis.width), "; ++j) {\n"
        "    const uint32_t at = (threadIdx.x + j * ", threads, ") * ", axis.width, ";\n"
        "    if (at >= ", share * t.cluster, ") break;\n", send,
        "  }\n"
        "  asm volatile(\"barrier.cluster.arrive; barrier.cluster.wait;\" ::: \"memory\");\n");
    const std::string locate = c10::str(
        "    const uint32_t own = (threadIdx.x + j * ", threads, ") * ", axis.width,
        ", at = rank * ", share, " + own;\n"
        "    const uint32_t row = top + at ", by_rows_ ? "% " : "/ ", line_,
        ", column = left + at ", by_rows_ ? "/ " : "% ", line_, ";\n"
        "    const bool ok = own < ", share, " && row < ", rows_, " && column < ", columns_, ";\n",
        code_->indices(matrix_.rows, "row"), code_->indices(matrix_.columns, "column"));
    // clang-format on
    const std::string folds = c10::str(multiply, spill, "  __syncthreads();\n", exchange);
    return {c10::str(
                head, ahead, early_start,
                code_->stores(axis, ceil_div(share, threads * axis.width), locate, folds, results)),
            tiles_down * tiles_across * count_of(loop_->shape, matrix_.batch()) * t.cluster,
            used * static_cast<std::int64_t>(c10::elementSize(dtype))};
  }

 private:
  /// Tensor cores multiply the padding like any other element. For a dot `i` that is to skip it,
  /// this code takes each sum that has come out as NaN again, one term at a time.
  [[nodiscard]] std::string without_padding(std::size_t i, std::int64_t width) const {
    const Term& term = loop_->terms[i];
    if (term.multiplies_padding() || term.operands.size() == 2) return "";
    std::string inside = "true";
    for (const std::uint32_t o : c10::ArrayRef<std::uint32_t>{term.operands}.slice(2))
      inside += LoopCode::in_range(loop_->terms[o], code_->offset(loop_->terms[o].view));
    const auto factor = [&](std::size_t side) {
      const View& view = loop_->terms[term.operands[side]].view;
      return c10::str("widen(*reinterpret_cast<const ", device_type_name(view.dtype), "*>(from",
                      term.operands[side], " + (", code_->offset(view), LoopCode::fold_offset(view),
                      ")))");
    };
    // clang-format off
    return c10::str(
        "#pragma unroll\n"
        "    for (int e = 0, corner0 = i0; e < ", width, "; ++e) {\n"
        "      auto& sum = fold", i, ".at[e];\n"
        "      if (sum == sum) continue;\n"
        "      const int i0 = corner0 + e;\n"
        "      sum = 0;\n"
        "#pragma unroll 1\n"
        "      for (uint32_t tap = 0; tap < ", count_of(term.view.extents), "; ++tap) {\n",
        LoopCode::indices(term.view.extents, "tap"),
        "        if (", inside, ") sum += ", factor(0), " * ", factor(1), ";\n"
        "      }\n"
        "    }\n");
    // clang-format on
  }

  /// The code that leaves a warp's part of the dot `i` in `sums<i>`. What is added to `ahead` finds
  /// each lane's rows and columns, and fetches weights into the cache, before the previous kernel
  /// has ended.
  std::string dot(std::size_t i, std::string& ahead) const {
    const Tiling& t = tiling_;
    const Term& term = loop_->terms[i];
    const WarpWork work{*loop_, term, t};
    const std::string_view type = device_type_name(loop_->terms[term.operands[0]].dtype);
    std::string inside;
    for (std::size_t o = 0; o < term.operands.size(); ++o) {
      const Term& operand = loop_->terms[term.operands[o]];
      const std::string name = c10::str("place", i, "_", o);
      const std::int64_t count = o == 1 ? t.n : 2 * t.m;
      const std::string flat =
          c10::str("min(", o == 1 ? "left + across" : "top + down",
                   " + threadIdx.x % 32 / 4 + 8 * u, ", (o == 1 ? columns_ : rows_) - 1, "u)");
      ahead += c10::str("  int ", name, "[", count,
                        "];\n#pragma unroll\n  for (uint32_t u = 0; u < ", count, "; ++u) {\n",
                        code_->indices(o == 1 ? matrix_.columns : matrix_.rows, flat), "    ", name,
                        "[u] = ", code_->offset(operand.view), ";\n  }\n");
      if (o > 1) inside += LoopCode::in_range(operand, name + "[u]");
    }

    const std::int64_t padded = work.chunks[0] * work.chunk;
    const bool whole = work.steps * 4 * t.deep * t.cluster == count_of(work.chunks);
    const std::string position = c10::str(
        "    const uint32_t at = (((rank * ", t.deep, " + layer) * ", work.steps,
        " + step) * 4 + threadIdx.x % 4) * ", work.chunk, ";\n",
        LoopCode::indices({padded, work.chunks[1], work.chunks[2]}, "at"), "    const bool ok = ",
        whole ? "true" : c10::str("at < ", count_of(work.chunks) * work.chunk), ";\n");
    const auto each = [&](std::size_t side) {
      return c10::str("#pragma unroll\n    for (int u = 0; u < ", side == 1 ? t.n : 2 * t.m,
                      "; ++u) ");
    };
    const auto address = [&](std::size_t side) {
      return c10::str("from", term.operands[side], " + (place", i, "_", side, "[u]",
                      LoopCode::fold_offset(loop_->terms[term.operands[side]].view), ")");
    };
    const auto load = [&](std::size_t side, std::string_view condition) {
      const std::int64_t step =
          chunk_step(loop_->terms[term.operands[side]].view, term, work.chunk);
      const std::int64_t size = term.view.extents[0];
      return c10::str(each(side), side == 1 ? "b" : "a", "[u] = words<", type, ", ", work.chunk,
                      ", ", step, ">(", address(side), ", ok", condition, ", ",
                      padded == size ? c10::str(work.chunk) : c10::str(size, " - k0"), ");\n");
    };
    ahead +=
        c10::str("#pragma unroll 2\n  for (int step = 0; top + down == 0 && step < ", work.steps,
                 "; ++step) {\n", position, each(1), "prefetch(", address(1), ", ok);\n  }\n");
    return c10::str("  ", work.wide ? "double" : "float", " sums", i, "[", t.m, "][", t.n,
                    "][4] = {};\n  multiply<", type, ", ", work.steps, ", ", work.depth, ">(sums",
                    i, ", [&](int step, auto& a, auto& b) {\n", position, load(1, ""),
                    load(0, inside), "  });\n");
  }

  const LoopCode* code_;
  const Loop* loop_;
  Matrix matrix_;
  Tiling tiling_;
  std::int64_t rows_;
  std::int64_t columns_;
  /// Neighbours in a column are neighbours in the results.
  bool by_rows_;
  /// Of a tile in shared memory.
  std::int64_t line_;
  std::int64_t pitch_;
  std::int64_t area_;
};

}  // namespace reprise::detail
