#pragma once

// From loops to the CUDA source of a kernel, and its parameters. Each block of a kernel works on
// one of its loops.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iomanip>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "reprise/codegen/attention.hpp"
#include "reprise/codegen/dispatch.hpp"
#include "reprise/codegen/pipeline.hpp"
#include "reprise/codegen/pointwise.hpp"
#include "reprise/codegen/rows.hpp"
#include "reprise/codegen/shared_folds.hpp"
#include "reprise/codegen/sorting.hpp"
#include "reprise/codegen/tall.hpp"
#include "reprise/codegen/templates/attention.hpp"
#include "reprise/codegen/templates/epilogue.hpp"
#include "reprise/codegen/templates/hopper.hpp"
#include "reprise/codegen/templates/pipeline.hpp"
#include "reprise/codegen/templates/pipelined_attention.hpp"
#include "reprise/codegen/templates/rows.hpp"
#include "reprise/codegen/templates/scatter.hpp"
#include "reprise/codegen/templates/softmax.hpp"
#include "reprise/codegen/templates/sorting.hpp"
#include "reprise/codegen/templates/tall.hpp"
#include "reprise/codegen/templates/tiles.hpp"
#include "reprise/codegen/tiles.hpp"

namespace reprise::detail {

/// How a kernel runs its loops with folds. Those that no other member covers are run as rows.
struct Tactic {
  std::int64_t threads = 256;
  RowTactic rows{};
  /// At most one of these two is set. It covers the loops that are matrix products.
  std::optional<Tiling> tiling{};
  std::optional<Pipeline> pipeline{};
  std::optional<AttentionTiling> attention{};
  /// The compiler keeps to few enough registers that a processor has room for this many blocks.
  std::int64_t resident = 1;
  /// It covers the tall products, in the place of `tiling` or `pipeline`.
  std::optional<TallTiling> tall{};

  [[nodiscard]] std::int64_t cluster() const {
    return tiling      ? tiling->cluster
           : pipeline  ? (pipeline->is_paired ? 2 : pipeline->cluster)
           : attention ? attention->cluster
                       : rows.cluster;
  }
};

/// Whether some kind of kernel computes the loop well.
inline bool has_tactic(const Loop& loop) {
  if (has_attention(loop)) return as_attention(loop).has_value();
  const std::vector<const Term*> folds = folds_of(loop);
  const auto needs_pipeline = [](const Term* fold) { return fold->needs_pipeline(); };
  if (std::ranges::any_of(folds, needs_pipeline)) return suits_pipeline(loop);
  const auto is_listed = [](const Term* fold) { return fold->is_listed(); };
  if (std::ranges::any_of(folds, is_listed) && !std::ranges::all_of(folds, is_listed)) return false;
  const auto has_other_order = [&](const Term* fold) { return fold->order != folds[0]->order; };
  if (!needs_tiles(loop)) return std::ranges::none_of(folds, has_other_order);
  if (folds.size() > max_tall_dots && is_tall(loop)) return false;
  const std::optional<Matrix> matrix = as_matrix(loop);
  return matrix && matrix->narrower_side(loop.shape) > few_rows;
}

/// Such as `reprise_addmm_gelu_5c1e07`. The digits tell kernels for the same operators apart.
inline std::string kernel_name(const std::vector<Loop>& loops, std::string_view code) {
  constexpr std::size_t most_operators = 5;
  std::vector<std::string_view> operators;
  for (const Loop& loop : loops) {
    for (const Term& term : loop.terms) {
      if (!term.origin.empty() && std::ranges::count(operators, term.origin) == 0)
        operators.push_back(term.origin);
    }
  }
  operators.resize(std::min(operators.size(), most_operators));
  std::ostringstream name;
  name << "reprise_" << (operators.empty() ? "copy" : c10::Join("_", operators)) << '_' << std::hex
       << std::setfill('0') << std::setw(6) << (digest_of(code) & 0xffffffU);
  return name.str();
}

inline PlannedLoop plan_folds(const Loop& loop, const Tactic& tactic, Formulas& formulas) {
  if (has_fold(loop, Fold::sorting)) return plan_sorting(loop, formulas);
  if (const std::optional<Matrix> matrix = as_attention(loop))
    return AttentionPlanner{loop, formulas, *matrix, tactic.attention.value()}.plan();
  if (const std::optional<Matrix> matrix = as_matrix(loop)) {
    if (tactic.pipeline) return PipelinePlanner{loop, formulas, *tactic.pipeline}.plan();
    if (tactic.tall && is_tall(loop)) return plan_tall(loop, formulas, *matrix, *tactic.tall);
    if (tactic.tiling) return plan_tiles(loop, formulas, *matrix, *tactic.tiling);
  }
  return RowsPlanner{loop, formulas, tactic.threads, tactic.rows}.plan();
}

/// The templates that the loops of a kernel with folds need.
inline std::string templates_for(const std::vector<PlannedLoop>& planned) {
  std::string text{shared_memory_support};
  const auto add = [&](std::string_view part, std::initializer_list<std::string_view> users) {
    if (std::ranges::find_first_of(planned, users, {}, &PlannedLoop::function) != planned.end())
      text += part;
  };
  add(rows_template, {"rows"});
  add(sorting_template, {"sorting"});
  add(epilogue_template, {"tiles", "tall", "pipeline", "attention", "pipelined_attention"});
  add(hopper_support, {"pipeline", "pipelined_attention"});
  add(softmax_template, {"attention", "pipelined_attention"});
  add(tiles_template, {"tiles", "tall"});
  add(tall_template, {"tall"});
  add(pipeline_template, {"pipeline"});
  add(attention_template, {"attention"});
  add(pipelined_attention_template, {"pipelined_attention"});
  return text;
}

/// Loops without any fold have no use for the tactic.
inline FusedLaunch plan_launch(const std::vector<Loop>& loops, const Tactic& tactic = {}) {
  const bool folds = has_folds(loops);
  std::int64_t elements = 0;
  for (const Loop& loop : loops) elements += loop.elements();
  const std::int64_t cluster = folds ? tactic.cluster() : 1;
  Formulas formulas;
  std::vector<PlannedLoop> planned;
  for (const Loop& loop : with_shared_folds(loops)) {
    planned.push_back(folds ? plan_folds(loop, tactic, formulas)
                            : plan_pointwise(loop, elements, formulas));
    planned.back().blocks = round_up(planned.back().blocks, cluster);
  }
  // Long blocks start first, and equal loops share their code.
  std::ranges::stable_sort(planned, std::greater{}, [](const PlannedLoop& each) {
    return std::tuple{each.shared_bytes, std::string_view{each.members}};
  });

  FusedLaunch launch = dispatched(planned, /*has_fixed_blocks=*/folds);
  launch.threads = static_cast<int>(folds ? tactic.threads : elementwise_threads);
  launch.is_heavy = folds && (tactic.pipeline || tactic.attention || tactic.tall);
  launch.has_no_weights = !has_dots(loops);
  const std::string attributes =
      c10::str("__launch_bounds__(", launch.threads, folds ? c10::str(", ", tactic.resident) : "",
               ")", cluster > 1 ? c10::str(" __cluster_dims__(", cluster, ")") : "");
  const bool scatters = std::ranges::any_of(loops, [](const Loop& loop) {
    return std::ranges::any_of(loop.stores,
                               [](const Store& store) { return store.choice.has_value(); });
  });
  const std::string code =
      c10::str(scatters ? scatter_support : "",
               folds ? templates_for(planned) : std::string{pointwise_template},
               formulas.definitions(), launch.source);
  const std::string name = kernel_name(loops, attributes + code);
  launch.source = c10::str("// ", name, "\n", code, entry_point(name, attributes));
  return launch;
}

}  // namespace reprise::detail
