#pragma once

// Describes a loop with an attention to templates/attention.hpp or
// templates/pipelined_attention.hpp. templates/softmax.hpp defines the word "layer".

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/codegen/operand_maps.hpp"
#include "reprise/codegen/wgmma.hpp"

namespace reprise::detail {

struct AttentionTiling {
  /// The warps of a block along the queries, of which each has 16, and along the keys.
  std::int64_t down = 1;
  std::int64_t layers = 1;
  /// The keys that a warp takes in one step.
  std::int64_t warp_keys = 64;
  /// The blocks that share out the keys further.
  std::int64_t cluster = 1;
  /// The most steps of each layer whose copies are under way while it works on another.
  std::int64_t ahead = 1;
  /// `down` is then a multiple of four.
  bool is_pipelined = false;

  [[nodiscard]] std::int64_t warps() const { return down * layers; }
  [[nodiscard]] std::int64_t threads() const { return 32 * (warps() + (is_pipelined ? 1 : 0)); }
  [[nodiscard]] std::int64_t rows() const { return 16 * down; }
  [[nodiscard]] std::int64_t step_keys() const { return layers * warp_keys; }
};

/// A loop's attention, as one of the two kernels sees it.
struct AttentionOperands {
  AttentionOperands(const Loop& of, const Matrix& matrix, bool is_pipelined)
      : loop(&of), fold(folds_of(of)[0]), item(view(0).item()) {
    // A causal mask needs the rows in the order of the queries.
    sides = {ordered(matrix.rows, view(is_causal() ? 5 : 0).strides),
             ordered(matrix.columns, view(2).strides), ordered(matrix.batch(), of)};
    // A box has only one run of rows. So heads that share their keys go back to the batch.
    if (is_pipelined && !is_causal() && digits_of(of, view(0), sides.rows).size() > 1) {
      const auto longest =
          std::ranges::max_element(sides.rows, {}, [&](auto d) { return of.shape[d]; });
      sides.batch = ordered(matrix.batch() | (matrix.rows & ~(Dimensions{1} << *longest)), of);
      sides.rows = {*longest};
    }
  }

  [[nodiscard]] const View& view(std::size_t operand) const {
    return loop->terms[fold->operands[operand]].view;
  }
  [[nodiscard]] bool is_causal() const { return fold->operands.size() > 5; }
  [[nodiscard]] std::int64_t features() const { return fold->view.extents[0]; }
  [[nodiscard]] std::int64_t keys() const { return fold->view.extents[1]; }

  /// For the queries, the keys and the values, if the tensor memory accelerator can copy them. The
  /// first index of the fold stands for the values' features too.
  [[nodiscard]] std::optional<std::array<OperandMap, 3>> maps(const AttentionTiling& tiling) const {
    const std::vector<Digit> rows = digits_of(*loop, view(0), sides.rows);
    const std::vector<Digit> columns = digits_of(*loop, view(2), sides.columns);
    if (item != 2 || rows.size() != 1 || columns.size() != 1) return std::nullopt;
    std::array<OperandMap, 3> all;
    for (std::size_t i = 0; i < all.size(); ++i) {
      OperandMap& own = all.at(i);
      own.map = {view(i).address, view(i).dtype};
      own.add({i == 2 ? columns[0].size : features(), item, "at.k[0]"}, 64);
      const Digit lines = i == 0 ? rows[0] : Digit{keys(), view(i).along[1], "at.k[1]"};
      own.add(lines, i == 0 ? tiling.rows() : tiling.warp_keys);
      own.add_outer(digits_of(*loop, view(i), sides.batch));
      if (!own.is_valid() || lines.stride == 0) return std::nullopt;
    }
    return all;
  }

  const Loop* loop;
  const Term* fold;
  std::int64_t item;
  Sides sides;
};

/// The tiles and the shared memory of an attention in a certain tiling.
struct AttentionLayout {
  AttentionLayout(const AttentionOperands& operands, const AttentionTiling& tiling)
      : tile(*operands.loop, operands.sides,
             std::min(tiling.rows(), count_in(*operands.loop, operands.sides.rows)),
             breadth_for(operands, tiling), 32 * tiling.warps(), tiling.cluster,
             /*may_turn=*/false),
        key_bytes(round_up(operands.features() * operands.item, tiling.is_pipelined ? 128 : 32)),
        value_bytes(tile.tile_columns * operands.item),
        turns(ceil_div(operands.keys(), tiling.step_keys() * tiling.cluster)),
        ahead(std::min(tiling.ahead, turns)),
        slots(std::min(ahead + 1, turns)),
        pushes(tiling.cluster > 1 && tile.tile_rows <= 16 && !tiling.is_pipelined) {
    if (tiling.is_pipelined) {
      slots *= 2 * tiling.layers;
      slot_bytes = tiling.warp_keys * std::max(key_bytes, value_bytes);
      operands_end = (slots * slot_bytes) + (tiling.rows() * key_bytes);
    } else {
      slot_bytes = tiling.step_keys() * (key_bytes + value_bytes + 32);
      operands_end = (slots * slot_bytes) + (tiling.rows() * (key_bytes + 16));
    }
    staging_offset = pushes ? operands_end : 0;
    barriers_offset = std::max(operands_end, staging_offset + (4 * tiling.layers * tile.area()));
    shared_bytes = barriers_offset + (tiling.is_pipelined ? 8 * ((2 * slots) + 1) : 0);
  }

  TileLayout tile;
  /// Of a query or a key, and of a tile's part of a value.
  std::int64_t key_bytes;
  std::int64_t value_bytes;
  /// The steps that one layer of a block takes at most.
  std::int64_t turns;
  std::int64_t ahead;
  std::int64_t slots;
  /// As for `Staging` in templates/epilogue.hpp.
  bool pushes;
  std::int64_t slot_bytes = 0;
  std::int64_t operands_end = 0;
  std::int64_t staging_offset = 0;
  std::int64_t barriers_offset = 0;
  std::int64_t shared_bytes = 0;

 private:
  /// Wider values do not fit into the registers, and so take several tiles.
  static std::int64_t breadth_for(const AttentionOperands& operands,
                                  const AttentionTiling& tiling) {
    const std::int64_t columns = count_in(*operands.loop, operands.sides.columns);
    return round_up(ceil_div(columns, ceil_div(columns * operands.item, 256)),
                    tiling.is_pipelined ? 64 : 16);
  }
};

class AttentionPlanner {
 public:
  AttentionPlanner(const Loop& loop, Formulas& formulas, const Matrix& matrix,
                   const AttentionTiling& tiling)
      : emit_(loop, formulas),
        tiling_(tiling),
        operands_(loop, matrix, tiling.is_pipelined),
        layout_(operands_, tiling) {}

  PlannedLoop plan() && {
    emit_.type("Element", device_type_name(operands_.view(0).dtype));
    emit_.type("Total", operands_.item == 4 ? "double" : "float");
    emit_.constants({{"warps", tiling_.warps()},
                     {"down", tiling_.down},
                     {"layers", tiling_.layers},
                     {"warp_keys", tiling_.warp_keys},
                     {"keys", operands_.keys()},
                     {"features", operands_.features()},
                     {"slots", layout_.slots},
                     {"staging_offset", layout_.staging_offset}});
    emit_.flags({{"pushes", layout_.pushes}});
    describe_scores();
    describe_epilogue(emit_, layout_.tile, fold_terms(emit_.loop), tiling_.rows());
    tiling_.is_pipelined ? describe_pipeline() : describe_warps();
    return std::move(emit_).finish(tiling_.is_pipelined ? "pipelined_attention" : "attention",
                                   layout_.tile.tiles * tiling_.cluster, layout_.shared_bytes);
  }

 private:
  /// The scale, the bias and the causal mask.
  void describe_scores() {
    const Term& fold = *operands_.fold;
    const bool has_bias = emit_.loop.terms[fold.operands[4]].kind == Term::Kind::load;
    const View& bias = operands_.view(has_bias ? 4 : 0);
    const auto moves_bias = [&](std::int64_t d) { return has_bias && bias.strides[d] != 0; };
    const std::int64_t step = Axis{2, std::nullopt, 1}.step_of(bias);
    emit_.flags({{"has_bias", has_bias},
                 {"has_bias_for_each_row", std::ranges::any_of(operands_.sides.rows, moves_bias)}});
    emit_.operand("Bias", fold.operands[has_bias ? 4 : 0],
                  step == 0 && operands_.keys() % 2 != 0 ? bias.item() : step);
    emit_.line("static float scale(const uint64_t* word) { return ", emit_.number(fold.operands[3]),
               ".value; }");

    std::string seen = "keys";
    std::string read = "keys";
    if (operands_.is_causal()) {
      const std::string position = "(" + emit_.coordinate(fold.operands[5]) + ")";
      seen = position + " + 1";
      // A value that is masked gets the weight 0, so reading it matters only if it is not finite.
      if (fold.bits != 0)
        read = c10::str("min((", position, " / ", fold.bits, " + 1) * ", fold.bits, ", keys)");
    }
    emit_.line("static int keys_seen(const At& at) { return ", seen, "; }");
    emit_.line("static int keys_read(const At& at) { return ", read, "; }");
  }

  void describe_warps() {
    // With so few queries, the keys and values are most likely a cache from earlier calls.
    const bool is_cache = layout_.tile.rows <= 16 && operands_.keys() > layout_.tile.rows;
    emit_.type("Factor", operands_.item == 4 ? "double" : "uint32_t");
    emit_.constants({{"threads", tiling_.threads()},
                     {"key_bytes", layout_.key_bytes},
                     {"value_bytes", layout_.value_bytes},
                     {"turns", layout_.turns},
                     {"ahead", layout_.ahead},
                     {"prefetched_keys", is_cache ? layout_.ahead * tiling_.step_keys() : 0}});
    emit_.operand("Query", operands_.fold->operands[0]);
    emit_.operand("Key", operands_.fold->operands[1]);
    emit_.operand("Value", operands_.fold->operands[2]);
  }

  void describe_pipeline() {
    const std::array<OperandMap, 3> maps = operands_.maps(tiling_).value();
    const std::array names{"queries", "keys", "values"};
    for (std::size_t i = 0; i < maps.size(); ++i) {
      emit_.line("static void copy_", names.at(i),
                 "(const uint64_t* word, const At& at, uint32_t to, Barrier done) { Copy<>{word + ",
                 emit_.add_map(operands_.fold->operands[i], maps.at(i).map), ", to, done}.box(",
                 c10::Join(", ", maps.at(i).coordinates), "); }");
    }
    emit_.constants({{"readers", tiling_.down},
                     {"key_panels", layout_.key_bytes / 128},
                     {"value_panels", layout_.value_bytes / 128},
                     {"slot_bytes", layout_.slot_bytes},
                     {"queries_offset", layout_.slots * layout_.slot_bytes},
                     {"barriers_offset", layout_.barriers_offset},
                     {"maps", std::ssize(maps)},
                     {"first_map", emit_.parameters.maps[0].word}});
    emit_.flags({{"is_paired", false}});
    const at::ScalarType dtype = operands_.view(0).dtype;
    Wgmma{.dtype = dtype, .columns = tiling_.warp_keys, .adds = false}.describe(emit_,
                                                                                "start_scores");
    Wgmma{.dtype = dtype, .columns = tiling_.warp_keys}.describe(emit_, "add_scores");
    Wgmma{.dtype = dtype,
          .columns = layout_.tile.tile_columns,
          .is_right_transposed = true,
          .has_left_in_registers = true}
        .describe(emit_, "add_values");
  }

  Emitter emit_;
  AttentionTiling tiling_;
  AttentionOperands operands_;
  AttentionLayout layout_;
};

}  // namespace reprise::detail
