#pragma once

// The pipelines that are worth timing for templates/pipeline.hpp.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/codegen/card.hpp"
#include "reprise/codegen/ranking.hpp"

namespace reprise::detail {

/// About how many instructions the epilogue of a loop takes for each element.
inline double epilogue_instructions(const Loop& loop) {
  const std::vector<Dependence> dependences = dependences_of(loop);
  double count = 4;
  for (const std::uint32_t i : terms_for(loop, stored_terms(loop))) {
    const Term& term = loop.terms[i];
    if (term.kind != Term::Kind::apply || dependences[i].depth == 0) continue;
    const auto calls = [&](std::string_view name) {
      return term.formula.find(name) != std::string_view::npos;
    };
    const bool is_brief = may_be_brief(loop, term);
    if (calls("gelu") || calls("silu(")) {
      count += is_brief ? 16 : 30;
    } else {
      count += calls("erf(") || calls("tanh(") || calls("exp") || calls("sigmoid(") ? 24 : 3;
    }
  }
  return count;
}

/// Estimates the time of pipelines for the products of one kernel.
class PipelineRanker {
 public:
  /// Gives nothing unless the card has pipelines, and they can compute all the products.
  static std::optional<PipelineRanker> of(const std::vector<Loop>& loops, const Card& card) {
    if (!card.has_pipelines()) return std::nullopt;
    PipelineRanker ranker{card};
    for (const Loop& loop : loops) {
      if (!as_matrix(loop)) continue;
      std::optional<Passes> passes = Passes::of(loop);
      if (!passes) return std::nullopt;
      ranker.keeps_order_ |= loop.terms[passes->dots[0]].order != 0;
      ranker.products_.push_back({&loop, *std::move(passes), epilogue_instructions(loop)});
    }
    if (ranker.products_.empty()) return std::nullopt;
    return ranker;
  }

  [[nodiscard]] std::vector<Tactic> best(std::size_t most) && {
    for (const std::int64_t groups : {1, 2, 3}) {
      for (const std::int64_t columns :
           {8, 16, 24, 32, 48, 64, 72, 80, 96, 112, 128, 144, 160, 192, 256}) {
        for (const std::int64_t resident : {1, 2, 3}) consider_all(groups, columns, resident);
      }
    }
    return std::move(ranking_).best(most);
  }

 private:
  struct Product {
    const Loop* loop;
    Passes passes;
    /// Of its epilogue.
    double instructions;
  };
  using Layouts = std::vector<PipelineLayout>;

  explicit PipelineRanker(const Card& card) : card_(card) {}

  /// `resident` blocks are to fit into one processor.
  void consider_all(std::int64_t groups, std::int64_t columns, std::int64_t resident) {
    Pipeline pipeline{.groups = groups, .columns = columns, .budget = card_.shared_share(resident)};
    const Layouts plain = layouts_for(pipeline);
    if (plain.empty()) return;
    for (pipeline.cluster = keeps_order_ ? 1 : 8; pipeline.cluster > 0; pipeline.cluster /= 2) {
      for (const std::int64_t helpers : {0, 4}) consider(with(pipeline, helpers), resident);
    }

    // Otherwise each block stays, and takes as many tiles as it has to.
    pipeline.cluster = 1;
    while (blocks_of(plain, pipeline) > card_.processors * resident) {
      const std::int64_t tiles = blocks_of(plain, {});
      pipeline.tiles_in_block =
          std::max(pipeline.tiles_in_block + 1, tiles / (card_.processors * resident));
    }
    if (pipeline.tiles_in_block == 1) return;
    for (const std::int64_t helpers : {8, 4}) consider(with(pipeline, helpers), resident);
  }

  static Pipeline with(Pipeline pipeline, std::int64_t helpers) {
    pipeline.helpers = helpers;
    return pipeline;
  }

  /// One for each product. There are none if one does not fit, or would leave its warps idle.
  [[nodiscard]] Layouts layouts_for(const Pipeline& pipeline) const {
    Layouts layouts;
    for (const Product& product : products_) {
      std::optional<PipelineLayout> layout =
          PipelineLayout::of(*product.loop, product.passes, pipeline);
      if (!layout || layout->tile.tile_rows <= 64 * (pipeline.groups - 1) ||
          (pipeline.columns > 64 && pipeline.columns >= 2 * layout->tile.columns))
        return {};
      layouts.push_back(*std::move(layout));
    }
    return layouts;
  }

  static std::int64_t blocks_of(const Layouts& layouts, const Pipeline& pipeline) {
    std::int64_t blocks = 0;
    for (const PipelineLayout& layout : layouts)
      blocks += ceil_div(layout.tile.tiles, pipeline.tiles_in_block) * pipeline.cluster;
    return blocks;
  }

  void consider(Pipeline pipeline, std::int64_t resident) {
    constexpr std::int64_t steps_for_pairs = 24;
    const Layouts layouts = layouts_for(pipeline);
    const std::optional<double> cycles = cycles_of(layouts, pipeline, resident);
    if (!cycles) return;

    // The gain of pairs shows in a graph, and hardly in a rehearsal. So the estimate decides on
    // them, and they do not change which tiles are timed.
    Pipeline paired = pipeline;
    paired.is_paired = pipeline.cluster == 1 && layouts[0].steps >= steps_for_pairs;
    if (paired.is_paired &&
        cycles_of(layouts_for(paired), paired, resident).value_or(*cycles) < *cycles)
      pipeline = paired;
    ranking_.add(
        *cycles,
        {pipeline.groups, pipeline.columns, pipeline.cluster, pipeline.tiles_in_block > 1 ? 1 : 0},
        {.threads = 32 * pipeline.warps(),
         .rows = {512 * card_.processors},
         .pipeline = pipeline,
         .resident = resident});
  }

  /// Of the slowest product. This gives nothing if the `resident` blocks do not fit.
  [[nodiscard]] std::optional<double> cycles_of(const Layouts& layouts, const Pipeline& pipeline,
                                                std::int64_t resident) const {
    const std::int64_t blocks = blocks_of(layouts, pipeline);
    std::optional<double> cycles;
    for (std::size_t i = 0; i < layouts.size(); ++i) {
      const std::int64_t registers = registers_of(products_[i], layouts[i], pipeline);
      if (card_.resident_blocks(pipeline.warps(), registers, pipeline.budget) < resident)
        return std::nullopt;
      cycles = std::max(cycles.value_or(0),
                        cycles_of(products_[i], layouts[i], pipeline, blocks, resident));
    }
    return cycles;
  }

  /// About how many a thread takes, either as a multiplier or in the epilogue.
  static std::int64_t registers_of(const Product& product, const PipelineLayout& layout,
                                   const Pipeline& pipeline) {
    const TileLayout& tile = layout.tile;
    const std::int64_t sums = product.passes.stack * pipeline.columns / 2;
    const std::int64_t runs = std::ssize(tile.of_every_line) + std::ssize(product.passes.dots);
    return std::max(32 + sums + (pipeline.tiles_in_block > 1 ? 0 : tile.load_registers),
                    36 + tile.load_registers + (runs * tile.axis.width));
  }

  /// The weights were fitted to the times of 1,500 kernels of real models on an H200. The best of
  /// the four that they rank highest was on average within 1% of the best of all.
  [[nodiscard]] double cycles_of(const Product& product, const PipelineLayout& layout,
                                 const Pipeline& pipeline, std::int64_t blocks,
                                 std::int64_t resident) const {
    const TileLayout& tile = layout.tile;
    const std::int64_t each = ceil_div(blocks, card_.processors);
    const double together = real(std::min(each, resident));
    const double waves = real(each) / together;
    const double staged = real(tile.area() * std::ssize(product.passes.dots));

    // A narrow instruction is bound by reading its left operand.
    const std::int64_t columns = product.passes.stack * pipeline.columns;
    const double instructions = real(pipeline.groups * product.passes.line_bytes() / 32);
    const bool has_all_slots = layout.slots >= layout.steps * pipeline.tiles_in_block;
    const std::int64_t copied =
        layout.slot_bytes - (pipeline.is_paired ? layout.left_bytes / 2 : 0);
    const double step = std::max(
        {together * instructions * real(std::max(columns / 2, 16 + (columns / 4))) * 0.94,
         together * real(copied) / 63, 245.0, has_all_slots ? 0 : 1630 / real(layout.slots)});
    const double sum = (step * real(layout.steps)) + (staged / 16);

    const std::int64_t waits =
        tile.of_each_line.empty() ? 0 : ceil_div(tile.rounds(), tile.batch) - 1;
    const double epilogue =
        (together * real(tile.own_lines() * tile.length()) * product.instructions / 100) +
        real((200 * tile.rounds()) + (730 * waits));

    const double block =
        sum + epilogue + (real(pipeline.tiles_in_block - 1) * std::max(sum, epilogue + 850)) +
        (pipeline.cluster > 1 ? 2400 + (staged / 12) : 0) + (pipeline.is_paired ? 1800 : 0);
    // A block that leaves no room for one of the next kernel's keeps that from starting early.
    const double start =
        (3100 * std::sqrt(waves)) + (layout.shared_bytes() > card_.shared_share(2) ? 850 : 0);
    return ((block * waves) + start) * crowding(blocks, pipeline.cluster, resident, card_);
  }

  Card card_;
  std::vector<Product> products_;
  /// No cluster may share out a sum.
  bool keeps_order_ = false;
  Ranking ranking_;
};

inline std::vector<Tactic> pipeline_tactics(const std::vector<Loop>& loops, const Card& card,
                                            std::size_t most) {
  std::optional<PipelineRanker> ranker = PipelineRanker::of(loops, card);
  return ranker ? std::move(*ranker).best(most) : std::vector<Tactic>{};
}

}  // namespace reprise::detail
