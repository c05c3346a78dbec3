#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "reprise/cache/novelty.hpp"
#include "reprise/script/guide.hpp"

namespace reprise::detail {

/// The first thing in a call that has kept it from being replayed, in words for the user.
class Trouble {
 public:
  /// The body has called `callee` where the script has `expected`.
  [[gnu::cold]] void on_mismatch(const Op& expected, const Callee& callee,
                                 c10::ArrayRef<c10::IValue> arguments, Mismatch mismatch) {
    if (first_) return;
    if (mismatch.kind == Mismatch::other_operator) {
      return note(c10::str("the body's operators keep changing: it has called ", callee.name(),
                           " where it called ", expected.callee.name(), " before"),
                  "make that choice on the device, with at::where or reprise::cond");
    }
    if (mismatch.kind == Mismatch::circumstances) {
      return note(c10::str(callee.name(),
                           " runs with other settings of libtorch from call to call, or something "
                           "else keeps drawing from its random generator"),
                  "keep the settings the same, and give each thread a generator of its own");
    }
    const c10::IValue& before = expected.arguments[mismatch.argument];
    const c10::IValue& now = arguments[mismatch.argument];
    const std::string subject =
        c10::str(argument_name(callee, mismatch.argument), " of ", callee.name());
    if (is_printable(before) && is_printable(now)) {
      return note(c10::str(subject, " keeps changing (", before, ", then ", now, ")"),
                  varying_remedy);
    }
    if (mismatch.kind == Mismatch::cpu_tensor) {
      return note(subject + " is a CPU tensor whose values keep changing",
                  "keep that tensor on the device, or pass it in");
    }
    note(subject + " keeps changing its shape or its place in memory",
         c10::str("keep its shape fixed, and mask out the part that is not in use. ",
                  growing_cache_remedy));
  }

  void on_break(std::string_view name, BreakCause cause) {
    if (first_ || !unskipped_.empty()) return;
    unskipped_ = name;
    cause_ = cause;
  }

  [[gnu::cold]] void on_unseen_work(const Script& script, const Suspects& suspects) {
    note(c10::str("the body seems to launch kernels of its own, or to wait for the device, after "
                  "most operators, beginning with ",
                  script.ops[suspects.front()].callee.name()),
         snapshot_remedy);
  }

  [[gnu::cold]] void on_stale(const std::string& cause) {
    staleness_ = cause;
    if (!first_) first_ = too_costly("graphs keep going stale: " + cause, "");
  }

  /// Why a graph of this call has gone stale, or nothing.
  [[nodiscard]] const std::string& staleness() const { return staleness_; }

  /// The call would need a graph again that is gone. `staleness` is that of an earlier call.
  [[gnu::cold]] void on_lost_graph(const std::string& staleness) {
    if (first_) return;
    if (!staleness.empty()) return on_stale(staleness);
    first_ = too_costly("graphs go stale or are dropped before they come again",
                        "if weights are replaced, update them in place with copy_ instead. If "
                        "stats().evictions rises, raise GraphedOptions::max_graphs or max_bytes");
  }

  /// What to tell the user. A break is the likeliest cause only if there is no other.
  [[nodiscard, gnu::cold]] std::optional<Obstacle> explain() const {
    if (first_ || unskipped_.empty()) return first_;
    if (cause_ == BreakCause::varies)
      return Obstacle{Errc::host_value_changes,
                      c10::str("the arguments of ", unskipped_, " keep changing"), varying_remedy};
    if (cause_ == BreakCause::extension) {
      return Obstacle{Errc::host_value_changes,
                      c10::str(unskipped_, " is an extension's operator, so it runs in each call"),
                      snapshot_remedy};
    }
    return Obstacle{Errc::host_value_changes, c10::str("no graph can hold ", unskipped_),
                    "replace it with operators on dense GPU tensors, or move it out of the body"};
  }

 private:
  static constexpr const char* varying_remedy =
      "pass the changing number in as a reprise::Value, and use an operator that takes it as a "
      "tensor, such as index_select instead of select";
  static constexpr const char* snapshot_remedy =
      "if the body launches the same kernels in each call, set GraphedOptions::recheck to 0";

  static std::string argument_name(const Callee& callee, std::size_t position) {
    if (callee.op() == nullptr) return "an argument";
    return c10::str("argument `", callee.op()->schema().arguments()[position].name(), "`");
  }

  void note(std::string subject, std::string remedy) {
    if (!first_) first_ = Obstacle{Errc::host_value_changes, std::move(subject), std::move(remedy)};
  }

  std::optional<Obstacle> first_;
  std::string staleness_;
  /// The first operator that has run on the host although it does not wait.
  std::string_view unskipped_;
  BreakCause cause_ = BreakCause::unfit;
};

}  // namespace reprise::detail
