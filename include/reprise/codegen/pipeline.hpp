#pragma once

// Describes a loop of products to templates/pipeline.hpp, which explains the roles of its warps.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/codegen/operand_maps.hpp"
#include "reprise/codegen/wgmma.hpp"

namespace reprise::detail {

struct Pipeline {
  /// The groups of multipliers, each of which takes 64 rows.
  std::int64_t groups = 1;
  /// Of a tile, for each dot. It is a multiple of 8.
  std::int64_t columns = 64;
  std::int64_t helpers = 0;
  /// The blocks that share out the sum.
  std::int64_t cluster = 1;
  /// The most tiles that a block computes. More than one need helpers, and no cluster.
  std::int64_t tiles_in_block = 1;
  /// The shared memory that a block may take.
  std::int64_t budget = 1 << 16;
  /// Two blocks with the same rows take turns to copy the left operand for both. That needs a
  /// `cluster` of 1.
  bool is_paired = false;

  [[nodiscard]] std::int64_t warps() const { return (4 * groups) + helpers + 1; }
};

/// What the loop needs of a pipeline, whatever its tiles are.
struct Passes {
  /// Gives nothing unless the folds of the loop are dots that `wgmma` can take.
  static std::optional<Passes> of(const Loop& loop) {
    const std::optional<Matrix> matrix = as_matrix(loop);
    if (!matrix) return std::nullopt;
    Passes all{fold_terms(loop)};
    const Term& lead = loop.terms[all.dots[0]];
    const View& left = loop.terms[lead.operands[0]].view;
    const View& right = loop.terms[lead.operands[1]].view;
    all.sides = {ordered(matrix->rows, left.strides), ordered(matrix->columns, right.strides),
                 ordered(matrix->batch(), loop)};
    all.item = left.item();
    all.depth = (lead.view.extents[0] * all.item <= 64 ? 64 : 128) / all.item;
    bool shares_left = true;
    for (const std::uint32_t i : all.dots) {
      const Term& dot = loop.terms[i];
      const bool skips_padding = !dot.multiplies_padding() && dot.operands.size() > 2;
      if ((all.item != 2 && dot.fold != Fold::tf32_dot) || skips_padding || dot.order == 1)
        return std::nullopt;
      // Sums with one tap or few channels are taken in the same order with steps of any depth.
      const Along& extents = dot.view.extents;
      if (dot.order != 0 && extents[0] > 32 && count_of(extents) > extents[0])
        all.depth = dot.order;
      shares_left = shares_left && dot.operands[0] == lead.operands[0] &&
                    dot.view.extents == lead.view.extents &&
                    loop.terms[dot.operands[1]].view.along[0] == right.along[0];
    }
    all.stack = shares_left ? std::ssize(all.dots) : 1;
    return all;
  }

  [[nodiscard]] std::int64_t count() const { return std::ssize(dots) / stack; }
  [[nodiscard]] std::int64_t line_bytes() const { return depth * item; }
  [[nodiscard]] std::int64_t steps(const Term& dot) const {
    return ceil_div(dot.view.extents[0], depth) * dot.view.extents[1] * dot.view.extents[2];
  }

  /// Whether the operands on one `side` can be copied in tiles of `size` rows or columns.
  [[nodiscard]] bool has_maps(const Loop& loop, std::size_t side, std::int64_t size) const {
    const auto has_map = [&](std::uint32_t dot) {
      return OperandMapper{loop, sides, loop.terms[dot], side, size, depth}.map().has_value();
    };
    const auto [answer, is_new] = answers.try_emplace({side, size});
    if (is_new) answer->second = std::ranges::all_of(dots, has_map);
    return answer->second;
  }

  Terms dots;
  Sides sides{};
  /// The dots in each pass. They have the same left operand.
  std::int64_t stack = 1;
  std::int64_t item = 2;
  /// The terms of the sum in one step.
  std::int64_t depth = 64;
  /// Those that `has_maps` has given. Ranking the pipelines asks the same many times.
  mutable std::map<std::pair<std::size_t, std::int64_t>, bool> answers{};
};

/// The tiles and the shared memory of a loop in a certain pipeline.
struct PipelineLayout {
  static constexpr std::int64_t barrier_bytes = 1024;

  /// Gives nothing if the operands cannot be copied in such tiles, or if those do not fit.
  static std::optional<PipelineLayout> of(const Loop& loop, const Passes& passes,
                                          const Pipeline& pipeline) {
    const std::int64_t most = 64 * pipeline.groups;
    const std::int64_t rows = count_in(loop, passes.sides.rows);
    if (passes.stack * pipeline.columns > 256 || !passes.has_maps(loop, 1, pipeline.columns))
      return std::nullopt;
    // A box may have to end where the innermost dimension of the rows does.
    const std::int64_t inner = passes.sides.rows.empty() ? 1 : loop.shape[passes.sides.rows[0]];
    for (const std::int64_t height : {std::min(most, rows), most, most / inner * inner}) {
      if (height == 0 || !passes.has_maps(loop, 0, height)) continue;
      const PipelineLayout layout{loop, passes, pipeline, height};
      const bool fits = layout.slots >= std::min<std::int64_t>(2, layout.steps) &&
                        layout.shared_bytes() <= pipeline.budget;
      const bool has_partner = !pipeline.is_paired || layout.tile.across() % 2 == 0;
      return fits && has_partner && layout.fewest_steps > 0 ? std::optional{layout} : std::nullopt;
    }
    return std::nullopt;
  }

  [[nodiscard]] std::int64_t shared_bytes() const { return barriers_offset + barrier_bytes; }

  TileLayout tile;
  std::int64_t tiles_at_once;
  /// Of all passes in one block, and of the shortest one.
  std::int64_t steps = 0;
  std::int64_t fewest_steps = INT32_MAX;
  std::int64_t left_bytes;
  std::int64_t right_bytes;
  /// All tiles of a block have the same right operand, which then stays behind the ring.
  bool keeps_right = false;
  std::int64_t slot_bytes;
  std::int64_t slots = 0;
  /// How many tiles of sums may wait for the helpers.
  std::int64_t stagings = 1;
  std::int64_t staging_offset = 0;
  std::int64_t barriers_offset = 0;

 private:
  PipelineLayout(const Loop& loop, const Passes& passes, const Pipeline& pipeline,
                 std::int64_t height)
      : tile(layout_for(loop, passes, pipeline, height)),
        tiles_at_once(
            round_up(ceil_div(tile.tiles, pipeline.tiles_in_block), 2 - (tile.across() % 2))),
        left_bytes(round_up(height * passes.line_bytes(), 1024)),
        right_bytes(round_up(passes.stack * pipeline.columns * passes.line_bytes(), 1024)),
        slot_bytes(left_bytes + right_bytes) {
    constexpr std::int64_t most_slots = 32;
    for (std::int64_t pass = 0; pass < passes.count(); ++pass) {
      const std::int64_t own = passes.steps(loop.terms[passes.dots[pass * passes.stack]]);
      steps += ceil_div(own, pipeline.cluster);
      fewest_steps = std::min(fewest_steps, own / pipeline.cluster);
    }
    const bool is_single = tiles_at_once == tile.tiles;
    const bool overlays = is_single && passes.count() == 1;
    const std::int64_t staging = 4 * std::ssize(passes.dots) * tile.area();
    std::int64_t room = pipeline.budget - barrier_bytes;
    keeps_right = !is_single && passes.count() == 1 && passes.sides.batch.empty() &&
                  tiles_at_once % tile.across() == 0 &&
                  (steps * right_bytes) + (2 * staging) + (4 * left_bytes) <= room;
    const std::int64_t kept_bytes = keeps_right ? steps * right_bytes : 0;
    if (keeps_right) slot_bytes = left_bytes;
    room -= kept_bytes;

    if (!is_single &&
        (2 * staging) + (std::clamp<std::int64_t>(steps + 1, 2, 4) * slot_bytes) <= room)
      stagings = 2;
    slots = std::min({most_slots, steps * pipeline.tiles_in_block,
                      (room - (overlays ? 0 : stagings * staging)) / slot_bytes});
    staging_offset = overlays ? 0 : (slots * slot_bytes) + kept_bytes;

    // The tensor cores read 64 rows even where the tile has fewer, and those have to exist.
    const std::int64_t read =
        ((slots - 1) * slot_bytes) + (64 * pipeline.groups * passes.line_bytes());
    barriers_offset = std::max({slots * slot_bytes, staging_offset + (stagings * staging), read});
  }

  static TileLayout layout_for(const Loop& loop, const Passes& passes, const Pipeline& pipeline,
                               std::int64_t height) {
    const auto with = [&](std::int64_t warps) {
      return TileLayout{loop, passes.sides, height, pipeline.columns, 32 * warps, pipeline.cluster};
    };
    const TileLayout joined = with(pipeline.warps() - 1);
    return pipeline.tiles_in_block > 1 && joined.tiles > 1 ? with(pipeline.helpers) : joined;
  }
};

/// Whether a card with pipelines can compute the loop in one.
inline bool suits_pipeline(const Loop& loop) {
  const std::optional<Passes> passes = Passes::of(loop);
  const auto fits = [&](std::int64_t columns) {
    return PipelineLayout::of(loop, *passes, {.columns = columns, .budget = 200 << 10}).has_value();
  };
  return passes && (fits(64) || fits(8));
}

class PipelinePlanner {
 public:
  /// The `pipeline` must have a layout for the loop.
  PipelinePlanner(const Loop& loop, Formulas& formulas, const Pipeline& pipeline)
      : emit_(loop, formulas),
        pipeline_(pipeline),
        passes_(Passes::of(loop).value()),
        layout_(PipelineLayout::of(loop, passes_, pipeline).value()) {}

  PlannedLoop plan() && {
    describe_epilogue(emit_, layout_.tile, passes_.dots, 64 * pipeline_.groups);
    for (std::int64_t pass = 0; pass < passes_.count(); ++pass)
      emit_.structure(c10::str("Pass", pass), [&] { describe_pass(pass); });
    emit_.visitor("each_pass", "Pass", passes_.count());
    emit_.constants({{"groups", pipeline_.groups},
                     {"readers", 4 * pipeline_.groups},
                     {"helpers", pipeline_.helpers},
                     {"stack", passes_.stack},
                     {"tiles_at_once", layout_.tiles_at_once},
                     {"line_bytes", passes_.line_bytes()},
                     {"left_bytes", layout_.left_bytes},
                     {"right_bytes", layout_.right_bytes},
                     {"slot_bytes", layout_.slot_bytes},
                     {"slots", layout_.slots},
                     {"stagings", layout_.stagings},
                     {"staging_offset", layout_.staging_offset},
                     {"barriers_offset", layout_.barriers_offset},
                     {"maps", std::ssize(emit_.parameters.maps)},
                     {"first_map", emit_.parameters.maps[0].word}});
    emit_.flags({{"is_paired", pipeline_.is_paired}, {"keeps_right", layout_.keeps_right}});
    return std::move(emit_).finish("pipeline", layout_.tiles_at_once * pipeline_.cluster,
                                   layout_.shared_bytes());
  }

 private:
  void describe_pass(std::int64_t number) {
    const auto dots =
        c10::ArrayRef<std::uint32_t>{passes_.dots}.slice(number * passes_.stack, passes_.stack);
    const Term& lead = emit_.loop.terms[dots[0]];
    const Along& extents = lead.view.extents;
    const auto is_constant = [&](std::uint32_t dot) {
      return emit_.loop.terms[emit_.loop.terms[dot].operands[1]].view.is_constant;
    };
    emit_.constants({{"number", number},
                     {"steps", passes_.steps(lead)},
                     {"left_bytes", layout_.tile.tile_rows * passes_.line_bytes()},
                     {"right_bytes", passes_.stack * pipeline_.columns * passes_.line_bytes()}});
    // Like cuDNN, this takes all taps of some channels before it goes on to the next channels.
    emit_.placement("place_taps", {{"at.k[1]", extents[1]},
                                   {"at.k[2]", extents[2]},
                                   {"at.k[0]", ceil_div(extents[0], passes_.depth)}});
    emit_.line("static void place_step(At& at, uint32_t step) { place_taps(at, step); at.k[0] *= ",
               passes_.depth, "; }");
    const bool left = describe_copies("copy_left", dots.slice(0, 1), 0, layout_.tile.tile_rows);
    const bool right = describe_copies("copy_right", dots, 1, pipeline_.columns);
    emit_.flags({{"has_constant_right", std::ranges::all_of(dots, is_constant)},
                 {"is_left_transposed", left},
                 {"is_right_transposed", right}});
    Wgmma{emit_.loop.terms[lead.operands[0]].dtype, passes_.stack * pipeline_.columns, left, right}
        .describe(emit_, "wgmma");
  }

  /// Tells whether the operands are transposed.
  bool describe_copies(std::string_view name, c10::ArrayRef<std::uint32_t> dots, std::size_t side,
                       std::int64_t count) {
    bool is_transposed = false;
    const auto copy = [&](const Term& dot, std::int64_t first_line) {
      OperandMap found =
          OperandMapper{emit_.loop, passes_.sides, dot, side, count, passes_.depth}.map().value();
      const std::size_t word = emit_.add_map(dot.operands[side], found.map);
      is_transposed = found.is_transposed;
      for (std::int64_t done = 0; done < count; done += is_transposed ? 64 : count) {
        emit_.line("Copy<", side == 0 && pipeline_.is_paired, ">{word + ", word, ", to + ",
                   (first_line + done) * passes_.line_bytes(), ", done}.",
                   found.map.windows ? "pixels(" : "box(", done, " + ",
                   c10::Join(", ", found.coordinates), ");");
      }
    };
    emit_.braces(c10::str("static void ", name,
                          "(const uint64_t* word, const At& at, uint32_t to, Barrier done)"),
                 [&] {
                   for (std::int64_t n = 0; n < std::ssize(dots); ++n)
                     copy(emit_.loop.terms[dots[n]], n * count);
                 });
    return is_transposed;
  }

  Emitter emit_;
  Pipeline pipeline_;
  Passes passes_;
  PipelineLayout layout_;
};

}  // namespace reprise::detail
