#pragma once

// The decisions of a capture, apart from the work: what to try first, and what after a failure.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/core/result.hpp"
#include "reprise/replay/report.hpp"
#include "reprise/trial/options.hpp"

namespace reprise::detail {

/// Why a pass through the pipeline gave no graph, where another pass might.
enum class Cause : std::uint8_t {
  out_of_memory,
  fused_late,      ///< TorchScript fused kernels after runs that agreed.
  raw_draw,        ///< The body draws from the default generator outside any operator.
  overlap_lost,    ///< The chain was no slower, and would take less memory.
  disturbed,       ///< Others wrote to what the body reads, so a replay could not be compared.
  mismatch,        ///< A replay differed from eager.
  fusion_lost,     ///< The captured nodes were faster than the generated ones.
  fast_failed,     ///< The fast graph could not be made, or was further from eager than rounding.
  kernel_refused,  ///< A kernel that has passed its check could not be put into the graph.
};

/// Thrown by a stage. Its error is the capture's, unless `revised` knows another way.
struct Setback : Exception {
  Setback(Cause why, Error last_resort, Report so_far = {})
      : Exception(std::move(last_resort)), cause(why), report(std::move(so_far)) {}

  Cause cause;
  Report report;
};

/// What one pass through the pipeline is to do.
struct Plan {
  /// What is done before the pass.
  enum class First : std::uint8_t { nothing, empty_cache, warm_up, swap_generator, measure_noise };

  First first = First::nothing;
  Overlap overlap = Overlap::off;
  bool fuse = false;
  bool fast = false;
  bool freeze = false;
  bool time = false;
  bool verify = false;
  /// A launch can be rolled back.
  bool can_undo = false;
  /// The user has named what raw launches write, so timing may repeat those.
  bool state_named = false;
  /// Otherwise they are still being compiled, and plain copies serve.
  bool has_copy_kernels = true;
  /// The memory for the copies of operands that may be made ahead of their use.
  std::size_t spare_capacity = 0;
  /// The report starts from this: what earlier passes timed, and why `overlap` is off.
  Report known{};
  std::array<int, 9> setbacks{};

  [[nodiscard]] int count(Cause cause) const {
    return setbacks.at(static_cast<std::size_t>(cause));
  }

  void drop_overlap(std::vector<std::string> reasons) {
    overlap = Overlap::off;
    known.blockers = std::move(reasons);
  }

  /// Gives up fast numerics first.
  void drop_fusion(const std::string& reason) {
    if (std::exchange(fast, false)) {
      known.notes.push_back("fast numerics are not used: " + reason);
      known.unfused_us = known.fused_us = std::nullopt;
      return;
    }
    fuse = freeze = false;
    known.notes.push_back("not fused: " + reason);
  }
};

/// Passes that may be disturbed, and that may differ from eager, before the capture gives up.
inline constexpr int most_comparisons = 3;

inline constexpr const char* fused_graph_differed = "the fused graph differed from eager";

inline std::string too_many_nodes() {
  return c10::str("the graph has more than ", overlap_node_limit, " nodes");
}

/// For a body with `steps` operators that read memory. `can_undo` tells whether a launch can be
/// rolled back.
inline Plan first_plan(const CaptureOptions& options, std::size_t steps, bool can_undo) {
  Plan plan{.overlap = options.overlap,
            .fuse = options.fuse,
            .fast = options.fuse && options.numerics == Numerics::fast,
            .freeze = options.fuse && options.freeze,
            .verify = options.verify && can_undo,
            .can_undo = can_undo,
            .state_named = !options.state.empty(),
            .spare_capacity = options.overlap_memory / 4};
  // With overlap on and no verifying the graph is never launched, which collectives rely on.
  plan.time = options.overlap == Overlap::automatic || plan.verify;
  if (options.overlap == Overlap::off) {
    plan.drop_overlap({"overlap is switched off"});
  } else if (steps > 2 * overlap_node_limit) {
    plan.drop_overlap({too_many_nodes()});
  } else if (options.overlap == Overlap::automatic && !can_undo) {
    plan.drop_overlap(
        {"timing the graph needs rollback; set Overlap::on to overlap without timing"});
  }
  if (options.verify && !can_undo) {
    plan.known.notes = {"not compared with eager: rollback is off and the body writes state"};
  }
  if (!options.fuse && (options.freeze || options.numerics == Numerics::fast))
    plan.known.notes.emplace_back("fast numerics and `freeze` do nothing without `fuse`");
  return plan;
}

/// For the stages after the optimizer, if the graph only stands in for a better one. It is not
/// worth timing, and so has branches only if the user insists on them.
inline Plan stopgap_plan(Plan plan) {
  plan.time = false;
  if (plan.overlap == Overlap::automatic) plan.overlap = Overlap::off;
  return plan;
}

/// For a `GraphCapture`, which has no body to run again and so launches nothing.
inline Plan scope_plan(const CaptureOptions& options) {
  Plan plan{.overlap = options.overlap};
  if (options.overlap != Overlap::on)
    plan.drop_overlap({"a GraphCapture is not timed; set Overlap::on to overlap without timing"});
  return plan;
}

/// The plan for the pass after `setback`, if there is to be one.
inline std::optional<Plan> revised(Plan plan, const Setback& setback) {
  using enum Plan::First;
  const int times = ++plan.setbacks.at(static_cast<std::size_t>(setback.cause));
  if (setback.report.chain_us) {
    plan.known.chain_us = setback.report.chain_us;
    plan.known.overlapped_us = setback.report.overlapped_us;
  }
  if (setback.report.unfused_us) {
    plan.known.unfused_us = setback.report.unfused_us;
    plan.known.fused_us = setback.report.fused_us;
  }
  const bool fused = !setback.report.fusions.empty() || setback.report.dropped_operators > 0 ||
                     setback.report.frozen_operators > 0;
  plan.first = nothing;
  switch (setback.cause) {
    case Cause::out_of_memory:
      if (times == 1) {
        plan.first = empty_cache;  // The allocator cannot do that by itself during a capture.
      } else if (plan.overlap != Overlap::off) {
        plan.drop_overlap({"there is no memory for it"});
      } else if (plan.fuse) {
        plan.drop_fusion("there is no memory for it");
      } else {
        return std::nullopt;
      }
      break;
    case Cause::fused_late:
    case Cause::raw_draw:
      if (times > 1) return std::nullopt;
      plan.first = setback.cause == Cause::raw_draw ? swap_generator : warm_up;
      break;
    case Cause::overlap_lost:
      plan.drop_overlap(setback.report.blockers);
      break;
    case Cause::disturbed:
      plan.first = warm_up;
      break;
    case Cause::mismatch:
      if (times == most_comparisons) return std::nullopt;
      if (times == 2 && fused) {
        plan.drop_fusion(fused_graph_differed);
        --plan.setbacks.at(static_cast<std::size_t>(Cause::mismatch));  // Overlap gets its turn.
      } else if (times == 2 && setback.report.overlapped) {
        plan.drop_overlap(
            {"the overlapped form differed from eager, so some operator has hidden state"});
      }
      plan.first = measure_noise;  // Eager runs that agreed may have done so by chance.
      break;
    case Cause::fusion_lost:
      plan.drop_fusion("libtorch's own kernels were faster");
      break;
    case Cause::fast_failed:
    case Cause::kernel_refused:
      plan.drop_fusion(setback.error().message());
      break;
  }
  return plan;
}

struct Choice {
  std::size_t form;
  double overlapped_us;
};

/// From the times of the chain and then of the branched forms, the simplest first. Branches cost
/// memory and host time, so a tie goes to the simpler form, unless the user `insists`.
inline Choice choose_form(c10::ArrayRef<double> times, bool insists) {
  std::size_t best = 1;
  for (std::size_t i = 2; i < times.size(); ++i) {
    if (times[i] < 0.99 * times[best]) best = i;
  }
  return {insists || times[best] < 0.98 * times[0] ? best : 0, times[best]};
}

/// Microseconds for some calls of one form, in rising order.
using Samples = std::vector<double>;

/// The lower quartile. Whatever disturbs a call only makes it slower, so that is steadier than the
/// median. A form without samples is never chosen.
inline double typical(const Samples& samples) {
  return samples.empty() ? std::numeric_limits<double>::infinity() : samples[samples.size() / 4];
}

/// Whether more samples would hardly change `typical`. One outlier does not count.
inline bool is_steady(const Samples& samples) {
  return samples.empty() || (samples.size() >= 5 && samples.end()[-2] <= 1.01 * samples.front());
}

/// Fewer nodes are the simpler form, so they lose only by more than the noise of a busy GPU.
inline bool fusion_loses(const Samples& fused, const Samples& unfused) {
  return fused.front() > 1.02 * unfused[(unfused.size() - 1) * 3 / 4];
}

}  // namespace reprise::detail
