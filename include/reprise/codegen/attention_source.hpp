#pragma once

// A loop with an attention over few enough keys that a block keeps the scores of 16 queries in
// shared memory. Its warps share out the keys for the scores, the queries for the softmax, and then
// both the features and the keys.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include "reprise/codegen/tile_source.hpp"

namespace reprise::detail {

class AttentionSource {
 public:
  AttentionSource(const LoopCode& code, const Matrix& matrix, std::int64_t warps)
      : code_(&code),
        loop_(&code.loop),
        fold_(folds_of(*loop_)[0]),
        matrix_(matrix),
        warps_(warps),
        rows_(count_of(loop_->shape, matrix.rows)),
        columns_(count_of(loop_->shape, matrix.columns)),
        features_(fold_->view.extents[0]),
        keys_(fold_->view.extents[1]),
        type_(device_type_name(operand(0).dtype)),
        wide_(operand(0).dtype == at::kFloat),
        chunk_(wide_ ? 4 : 8),
        key_tiles_(std::min<std::int64_t>(4, ceil_div(keys_, 8 * warps))),
        passes_(ceil_div(keys_, 8 * key_tiles_ * warps)),
        across_(
            std::min<std::int64_t>(warps, std::bit_ceil<std::uint64_t>(ceil_div(columns_, 16)))),
        column_tiles_(ceil_div(columns_, 8 * across_)),
        steps_(ceil_div(keys_, 4 * chunk_ * deep())),
        pitch_(std::max(passes_ * warps * 8 * key_tiles_, padded_keys()) + 8) {}

  [[nodiscard]] BlockCode write() const {
    const std::int64_t threads = 32 * warps_;
    const std::int64_t tiles = ceil_div(rows_, 16);
    const std::int64_t blocks = tiles * count_of(loop_->shape, matrix_.batch());
    const std::int64_t line = 8 * column_tiles_ * across_;
    const std::int64_t area = 16 * (line + 8);
    const std::int64_t elements = std::min<std::int64_t>(rows_, 16) * line;
    const LoopCode::Axis axis{
        (matrix_.columns & 1U) != 0
            ? width_for(loop_->shape[0], std::min<std::int64_t>(4, elements / threads))
            : 1,
        0};
    // clang-format off
    const std::string head = c10::str(
        "  float* const scores = reinterpret_cast<float*>(shared_bytes);\n"
        "  float* const room = scores + ", 16 * pitch_, ";\n"
        "  const uint32_t top = block % ", tiles, " * 16, warp = threadIdx.x / 32, lane = threadIdx.x % 32;\n",
        code_->indices(matrix_.batch(), c10::str("block / ", tiles)), prefetch(1), prefetch(2));
    const std::string folds = c10::str(
        scores(), "  __syncthreads();\n", softmax(), "  __syncthreads();\n", mixture(),
        "  spill<", line + 8, ", 1>(room + warp / ", across_, " * ", area, " + left, mixed);\n"
        "  __syncthreads();\n");
    const std::string locate = c10::str(
        "    const uint32_t at = (threadIdx.x + j * ", threads, ") * ", axis.width,
        ", row = top + at / ", line, ", column = at % ", line, ";\n"
        "    const bool ok = at < ", elements, " && row < ", rows_, " && column < ", columns_, ";\n",
        code_->indices(matrix_.rows, "row"), code_->indices(matrix_.columns, "column"));
    const std::string result = c10::str(
        "    const auto fold", fold_ - loop_->terms.data(), " = total<", axis.width, ", ", deep(), ", ",
        area, ">(room + at / ", line, " * ", line + 8, " + column);\n");
    // clang-format on
    return {c10::str(head, early_start,
                     code_->stores(axis, ceil_div(elements, threads * axis.width), locate, folds,
                                   result)),
            blocks, 4 * ((16 * pitch_) + (deep() * area))};
  }

 private:
  [[nodiscard]] const Term& operand(std::size_t n) const {
    return loop_->terms[fold_->operands[n]];
  }
  /// The warps that share out the keys for one result.
  [[nodiscard]] std::int64_t deep() const { return warps_ / across_; }
  [[nodiscard]] std::int64_t padded_keys() const { return steps_ * 4 * chunk_ * deep(); }
  [[nodiscard]] std::int64_t depth(std::int64_t steps, std::int64_t chunks) const {
    return std::clamp<std::int64_t>((warps_ > 8 ? 12 : 24) / chunks, 1, steps);
  }

  [[nodiscard]] std::string address(std::size_t n) const {
    const View& view = operand(n).view;
    return c10::str("from", fold_->operands[n], " + (", code_->offset(view),
                    LoopCode::fold_offset(view), ")");
  }

  /// The first line of each key's or value's features, which may have to come from far.
  [[nodiscard]] std::string prefetch(std::size_t n) const {
    return c10::str("  for (int k1 = threadIdx.x; top == 0 && k1 < ", keys_,
                    "; k1 += ", 32 * warps_, ") {\n    constexpr int k0 = 0;\n",
                    code_->indices(matrix_.columns, "0"), "    prefetch(", address(n),
                    ", true);\n  }\n");
  }

  [[nodiscard]] std::string scores() const {
    const std::int64_t steps = ceil_div(features_, 4 * chunk_);
    const auto load = [&](std::size_t n) {
      return c10::str("words<", type_, ", ", chunk_, ", ",
                      chunk_step(operand(n).view, *fold_, chunk_), ">(", address(n));
    };
    const std::string count = features_ % chunk_ == 0 ? "" : c10::str(", ", features_, " - k0");
    // clang-format off
    return c10::str(
        "#pragma unroll 1\n"
        "  for (int pass = 0; pass < ", passes_, "; ++pass) {\n"
        "    const int start = (pass * ", warps_, " + warp) * ", 8 * key_tiles_, ";\n"
        "    if (start >= ", keys_, ") break;\n"
        "    ", wide_ ? "double" : "float", " sums[1][", key_tiles_, "][4] = {};\n"
        "    multiply<", type_, ", ", steps, ", ", depth(steps, 2 + key_tiles_), ">(sums, [&](int step, auto& a, auto& b) {\n"
        "    const int k0 = (step * 4 + lane % 4) * ", chunk_, ";\n"
        "#pragma unroll\n"
        "    for (int u = 0; u < ", key_tiles_, "; ++u) {\n"
        "    const int k1 = start + 8 * u + lane / 4;\n"
        "    b[u] = ", load(1), ", k0 < ", features_, " && k1 < ", keys_, count, ");\n"
        "    }\n"
        "#pragma unroll\n"
        "    for (int u = 0; u < 2; ++u) {\n"
        "    const uint32_t row = top + 8 * u + lane / 4;\n", code_->indices(matrix_.rows, "row"),
        "    a[u] = ", load(0), ", k0 < ", features_, " && row < ", rows_, count, ");\n"
        "    }\n"
        "    });\n"
        "    spill<", pitch_, ", 1>(scores + start, sums);\n"
        "  }\n");
    // clang-format on
  }

  [[nodiscard]] std::string softmax() const {
    const Term& bias = operand(4);
    const std::string type = device_type_name(bias.dtype);
    const bool loaded = bias.kind == Term::Kind::load;
    const std::string visible = c10::str(
        "    const int k1 = lane + 32 * u;\n    const bool ok = k1 < ", keys_,
        fold_->operands.size() > 5 ? LoopCode::in_range(operand(5), code_->offset(operand(5).view))
                                   : "",
        ";\n");
    const std::int64_t each = ceil_div(padded_keys(), 32);
    const std::string all =
        c10::str("#pragma unroll\n    for (int u = 0; u < ", each, "; ++u) {\n");
    // clang-format off
    return c10::str(
        "#pragma unroll 1\n"
        "  for (uint32_t row = top + warp; row < min(top + 16, ", rows_, "u); row += ", warps_, ") {\n",
        code_->indices(matrix_.rows, "row"),
        "    float* const own = scores + (row - top) * ", pitch_, ";\n"
        "    float x[", each, "];\n"
        "    Words<", type, ", 1> added[", each, "];\n",
        loaded ? c10::str(all, visible, "    added[u] = words<", type, ", 1, 0>(", address(4), ", ok);\n    }\n") : "",
        "    auto most = filled<float, 1>(-INFINITY), sum = filled<float, 1>(0);\n", all, visible,
        "    x[u] = !ok ? -INFINITY : fma(own[k1], v", fold_->operands[3], ".value, as<float>(",
        loaded ? c10::str("element<", type, ">(added[u], 0)") : c10::str("v", fold_->operands[4]), "));\n"
        "    most.at[0] = Max::of(x[u], most[0]);\n"
        "    }\n"
        "    across<Max, 1, 32>(most, 0);\n"
        "    const bool blind = most[0] == -INFINITY;\n", all,
        "    sum.at[0] += x[u] = blind ? 0 : exp(x[u] - most[0]);\n"
        "    }\n"
        "    across<Sum, 1, 32>(sum, 0);\n"
        "    const float inverse = blind ? 0 : 1 / sum[0];\n", all,
        "    if (lane + 32 * u < ", padded_keys(), ") own[lane + 32 * u] = x[u] * inverse;\n"
        "    }\n"
        "  }\n");
    // clang-format on
  }

  /// How many values a block reads. A masked one gets the weight 0, so reading it matters only if
  /// it is not finite.
  [[nodiscard]] std::string values_read() const {
    if (fold_->bits == 0) return c10::str(keys_);
    return c10::str("min(int(top / ", fold_->bits, " + 1) * ", fold_->bits, ", ", keys_, ")");
  }

  [[nodiscard]] std::string mixture() const {
    // clang-format off
    return c10::str(
        "  const uint32_t left = warp % ", across_, " * ", 8 * column_tiles_, ";\n"
        "  ", wide_ ? "double" : "float", " mixed[1][", column_tiles_, "][4] = {};\n"
        "  multiply<", type_, ", ", steps_, ", ", depth(steps_, 2 + (column_tiles_ * chunk_ / 4)), ">(mixed, [&](int step, auto& a, auto& b) {\n"
        "    const int k1 = ((warp / ", across_, " * ", steps_, " + step) * 4 + lane % 4) * ", chunk_, ";\n"
        "#pragma unroll\n"
        "    for (int u = 0; u < ", column_tiles_, "; ++u) {\n"
        "    const uint32_t column = left + 8 * u + lane / 4;\n", code_->indices(matrix_.columns, "column"),
        "    b[u] = words<", type_, ", ", chunk_, ", ", operand(2).view.along[1], ">(", address(2),
        ", column < ", columns_, ", ", values_read(), " - k1);\n"
        "    }\n"
        "#pragma unroll\n"
        "    for (int u = 0; u < 2; ++u) a[u] = chunk_of<", type_, ">(scores + (8 * u + lane / 4) * ", pitch_, " + k1);\n"
        "  });\n");
    // clang-format on
  }

  const LoopCode* code_;
  const Loop* loop_;
  const Term* fold_;
  Matrix matrix_;
  std::int64_t warps_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::int64_t features_;
  std::int64_t keys_;
  const char* type_;
  bool wide_;
  std::int64_t chunk_;
  /// A warp scores this many times 8 keys in each pass.
  std::int64_t key_tiles_;
  std::int64_t passes_;
  /// The warps that share out the features of the results, each this many times 8.
  std::int64_t across_;
  std::int64_t column_tiles_;
  std::int64_t steps_;
  /// Of the scores.
  std::int64_t pitch_;
};

}  // namespace reprise::detail
