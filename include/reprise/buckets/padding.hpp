#pragma once

// Finding out whether padding and narrowing are harmless.

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/buckets/buckets.hpp"
#include "reprise/buckets/cut_rule.hpp"
#include "reprise/buckets/probe.hpp"
#include "reprise/buckets/trial_values.hpp"
#include "reprise/trial/warm_up.hpp"

namespace reprise::detail {

/// Whether an integer input holds its pad value. A padded index then names the same place as a real
/// one, and the real write may hide the padding's.
[[gnu::cold]] inline bool holds_pad_value(const Signature& padded, const Flat& in) {
  for (std::size_t i = 0; i < padded.slots.size(); ++i) {
    if (!c10::isIntegralType(padded.slots[i].dtype, false)) continue;
    for (const Pad& pad : padded.slots[i].pads) {
      if (in.leaves[i].tensor->size(pad.dim) == padded.slots[i].sizes[pad.dim]) continue;
      if (pad.last || in.leaves[i].tensor->eq(pad.value).any().item<bool>()) return true;
    }
  }
  return false;
}

/// Whether the run has read its `input` only to look things up with.
[[gnu::cold]] inline bool only_looks_up(const Record& record, std::size_t input) {
  return std::ranges::all_of(record.steps, [&](const Step& step) {
    const auto is_it = [&](std::uint32_t index) {
      const Buffer& buffer = record.buffers[index];
      return buffer.origin == Origin::input && ~buffer.identity == input;
    };
    return step.reads.empty() || std::ranges::none_of(step.buffers, is_it) ||
           is_any_of(step.name, {"aten::embedding", "aten::embedding_bag", "aten::index_select",
                                 "aten::index", "aten::gather"});
  });
}

inline constexpr const char* by_remedy =
    "have Buckets::by name a number above every index, such as position + 1";

struct PaddingVerdict {
  CutRule rule;
  /// It holds for this call, but another's values could show more.
  bool doubtful;
  /// Values of other signs and sizes have been tried, as far as the body allows that.
  bool values_tried = false;
};

/// What the checks of padding have shown for one kind of call.
struct PaddingHistory {
  /// Later checks than these come out of the budget.
  static constexpr std::size_t free_checks = 16;

  std::optional<Obstacle> failure{};
  std::vector<CutRule> rules{};
  /// The checks that calls have caused, and those of them that were doubtful.
  std::size_t checks = 0;
  std::size_t doubtful_checks = 0;
  /// A check has tried values of other signs and sizes.
  bool values_tried = false;

  /// For runs of that `kind`, or of any. It matters only where there is something to cut.
  [[nodiscard]] const CutRule* rule_for(const Fit& fit,
                                        std::optional<std::uint64_t> kind = {}) const {
    const auto found = std::find_if(rules.begin(), rules.end(), [&](const CutRule& rule) {
      return (rule.kind == kind.value_or(rule.kind) || !fit.padded()) && rule.covers(fit);
    });
    return found == rules.end() ? nullptr : &*found;
  }

  /// Keeps the rule for later calls, unless those are to be checked for themselves.
  void learn(const PaddingVerdict& verdict) {
    constexpr std::size_t most_doubtful_checks = 4;
    values_tried |= verdict.values_tried;
    if (verdict.doubtful && ++doubtful_checks < most_doubtful_checks) return;
    if (rules.size() == 1024) rules.clear();
    rules.push_back(verdict.rule);
  }
};

/// Compares a call as its graph sees it with the same call unpadded, and less narrowed. Running the
/// graph's shapes with other padding tells exactly whether that reaches the results. The unpadded
/// run then tells whether it is neutral there, and whether the padded length enters them.
class PaddingCheck {
 public:
  /// `whole` is the call before it was narrowed. `probe` inspects the runs of `warm_up`.
  PaddingCheck(WarmUp& warm_up, PaddingProbe& probe, const BucketPlan& plan, Flat whole, Fit fit)
      : warm_up_(&warm_up),
        probe_(&probe),
        plan_(&plan),
        whole_(std::move(whole)),
        fit_(std::move(fit)) {}

  /// Throws if they differ, or if the body keeps state of its own. With `tries_values` it also
  /// compares them on `TrialValues`. Gives nothing if others wrote to what the body reads
  /// meanwhile.
  [[gnu::cold]] std::optional<PaddingVerdict> run(bool allow_random, bool tries_values = true) {
    allow_random_ = allow_random;
    probe_->notes = true;
    warm_up_->body().gradients.emplace();
    const auto end = finally([&] {
      probe_->notes = false, probe_->follow(nullptr);
      warm_up_->body().gradients.reset();
    });
    const Pair call = pair_for(whole_);
    const c10::Device device = warm_up_->context().device();
    const PathsOf paths = warm_up_->body().input_paths;
    exact_ = signature_of("input", call.exact, paths, device);
    padded_ =
        plan_->padded(signature_of("input", call.padded, paths, device), call.padded, fit_.buckets);

    std::optional<std::string> mismatch = compare(call, false);
    const auto bland = [](const Leaf& leaf) {
      return VariedCall::varies(leaf) && is_bland(*leaf.tensor);
    };
    // Zeros that are mixed with zeros, or written over zeros, show nothing.
    if (!mismatch && compares_ && (writes_ || std::ranges::any_of(whole_.leaves, bland))) {
      const VariedCall other{whole_};
      mismatch = compare(pair_for(other.flat), writes_);
      if (mismatch) *mismatch += ", with other values than this call's in the inputs and the state";
    }
    tries_values = tries_values && compares_ && fit_.padded();
    if (!mismatch && tries_values) mismatch = compare_on_trial_values(call);
    if (mismatch && warm_up_->disturbance()) return std::nullopt;
    if (mismatch) refuse(*mismatch);
    if (fit_.narrowed && !fit_.at_edge) {
      Flat edge = call.padded;
      plan_->set_lengths(edge, fit_.lengths);
      rule_->edge_holds = runs(edge);
    }
    return PaddingVerdict{*std::move(rule_), writes_ && holds_pad_value(padded_, call.padded),
                          tries_values};
  }

 private:
  struct Pair {
    Flat exact;
    Flat padded;
    Views views{};
  };

  [[nodiscard]] Pair pair_for(const Flat& whole) const {
    Pair pair{whole, whole};
    Fit::Sizes wider;
    for (const std::int64_t length : fit_.lengths) wider.push_back(2 * length);
    plan_->narrow(pair.exact, wider, pair.views);
    plan_->narrow(pair.padded, fit_.lengths, pair.views);
    return pair;
  }

  std::optional<std::string> compare(const Pair& call, bool vary_state) {
    probe_->follow(nullptr);
    const bool is_first_run = !warm_up_->has_run();
    is_first_run ? warm_up_->require_repeatable({exact_, call.exact})
                 : warm_up_->run({exact_, call.exact}, false, vary_state);
    const Run repeat = warm_up_->last();
    const OperatorUses lead = std::move(probe_->uses);
    const Leeway rounding{precision_of(repeat.record)};
    probe_->follow(&lead, rounding.precision.value_or(0));
    run_padded(call.padded, vary_state);
    const Run wide = warm_up_->last();
    const Cuts cuts = cuts_between(repeat, wide);
    // Other values may take another route, whose shapes say nothing of this call's.
    if (!rule_) begin_rule(call.padded, lead, repeat, wide, cuts);
    probe_->follow(nullptr);
    if (!compares_) return std::nullopt;

    const std::vector<Observed> results = checked(wide, cuts);
    const auto is_defined = [](const Observed& each) { return each.value.defined(); };
    writes_ = std::any_of(results.end() - std::ssize(wide.state), results.end(), is_defined);
    Reference reference;
    reference.update(checked(repeat, cuts), false);
    if (!writes_ && !reference.mismatch(results, rounding)) return std::nullopt;

    // Once more, for the noise of eager runs, and now that all the state which either shape writes
    // is known.
    warm_up_->run({exact_, call.exact}, false, vary_state);
    reference.update(checked(warm_up_->last(), cuts), true);
    return reference.mismatch(results, rounding);
  }

  std::optional<std::string> compare_on_trial_values(const Pair& call) {
    const Record record = warm_up_->last().record;
    for (const TrialValues kind : {TrialValues::beyond_pad, TrialValues::small}) {
      const TrialCall trial{whole_, padded_, record, kind};
      const bool is_first = kind == TrialValues::beyond_pad;
      if (!trial.differs() || (is_first && may_index_unchecked(record, call))) break;
      const Pair other = pair_for(trial.flat);
      if (!is_valid(other.exact)) continue;
      if (const auto mismatch = compare(other, false))
        return *mismatch + ", with values of another sign or size than this call's";
    }
    return std::nullopt;
  }

  /// Only libtorch's own operators are kept from failing on indices that come from made-up values.
  bool may_index_unchecked(const Record& record, const Pair& call) {
    const auto indexes = [&](const Step& step) { return has_indices(record, step); };
    const auto foreign = [&](const Step& step) {
      return !step.name.starts_with("aten::") && !step.writes.empty() && !step.marks &&
             indexes(step);
    };
    return std::ranges::any_of(record.steps, foreign) ||
           (exact_.device.is_cuda() && std::ranges::any_of(record.steps, indexes) &&
            warm_up_->context().has_unseen_work(*warm_up_, {exact_, call.exact}));
  }

  /// Whether the body is defined for these inputs. Without padding it may throw, or take the
  /// logarithm of a negative number.
  bool is_valid(const Flat& in) {
    const auto result = attempt(Errc::body_threw, "", [&] { warm_up_->run({exact_, in}, false); });
    if (!result && result.error().code() != Errc::body_threw) throw Exception{result.error()};
    const auto has_nan = [](const at::Tensor& output) {
      return output.is_floating_point() && output.isnan().any().item<bool>();
    };
    return result && std::ranges::none_of(warm_up_->last().outputs.tensors, has_nan);
  }

  void run_padded(const Flat& in, bool vary_state) {
    try {
      warm_up_->run({padded_, in}, false, vary_state);
    } catch (const Exception&) {
      if (!probe_->refused) throw;
      raise(Errc::invalid_argument, "after ", change(), ", ", *probe_->refused,
            ", which would fail an assert on the device; ",
            fit_.padded() ? "give that field a valid pad in Buckets::pads, such as "
                            "reprise::last_element for offsets"
                          : by_remedy);
    }
  }

  /// Whether the body gets through these inputs in the graph's shapes.
  bool runs(const Flat& in) {
    const auto result = attempt(Errc::body_threw, "", [&] { warm_up_->run({padded_, in}, false); });
    if (!result && result.error().code() != Errc::body_threw) throw Exception{result.error()};
    return result.has_value();
  }

  /// The sizes that both runs have in each output.
  [[nodiscard]] Cuts cuts_between(const Run& exact, const Run& wide) const {
    if (wide.outputs.extents != exact.outputs.extents) refuse("the number of outputs differs");
    Cuts cuts;
    for (std::size_t i = 0; i < wide.outputs.tensors.size(); ++i) {
      const at::Tensor& wanted = exact.outputs.tensors[i];
      const auto both = common_corners(wanted, wide.outputs.tensors[i]);
      if (!both || (both->first.sizes() != wanted.sizes() && !fit_.narrowed)) {
        refuse(c10::str(exact.output_signature->name(i), " has shape ",
                        wide.outputs.tensors[i].sizes(), ", which cannot be cut to ",
                        wanted.sizes()));
      }
      cuts.emplace_back(both->first.sizes());
    }
    return cuts;
  }

  /// The last run was `wide`, on `in`.
  void begin_rule(const Flat& in, const OperatorUses& lead, const Run& exact, const Run& wide,
                  const Cuts& cuts) {
    const bool other_numbers = (exact.is_random() || wide.is_random()) &&
                               (exact.draws != wide.draws || draws_differ(lead, probe_->uses));
    if (other_numbers && !allow_random_) {
      raise(Errc::invalid_argument, "the body draws random numbers for a shape that ", change(),
            " changes, and so gets other ones; draw for unpadded shapes only, or accept that with "
            "GraphedOptions::pad_random");
    }
    compares_ = !other_numbers && warm_up_->can_undo();
    const Signature& outputs = wide.output_signature.value();
    require_known(outputs.paths);
    Cuts sizes;
    for (const Slot& slot : outputs.slots) sizes.push_back(slot.sizes);
    rule_.emplace(fit_, cuts, sizes);
    rule_->kind = kind_of_run(wide.record.steps, outputs);
    rule_->settled = shapes_are_settled(lead, probe_->uses);
    if (compares_) reached_ = reaches(in, wide, cuts);
    rule_->reached = reached_.value_or(false);
  }

  /// Whether other padding changes any bit of the results. No answer if none is known to be valid.
  std::optional<bool> reaches(Flat in, const Run& wide, const Cuts& cuts) {
    const Tensors buffers = Example{padded_, in}.copy();
    bool any = false;
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      const at::NoGradGuard no_grad;
      const at::Tensor* given = in.leaves[i].tensor;
      for (const Pad& pad : padded_.slots[i].pads) {
        const at::Tensor padding = buffers[i].slice(pad.dim, given->size(pad.dim));
        const bool index = c10::isIntegralType(padding.scalar_type(), false) && !pad.last &&
                           only_looks_up(wide.record, i);
        if (padding.numel() == 0 || (!padding.is_floating_point() && !index)) continue;
        padding.copy_(index ? padding == 0 : varied(padding));
        in.leaves[i].tensor = &buffers[i];
        any = true;
      }
    }
    if (!any) return std::nullopt;
    if (!runs(in)) return true;
    const Run& other = warm_up_->last();
    if (rule_->kind != kind_of_run(other.record.steps, other.output_signature.value())) return true;
    Reference reference;
    reference.update(checked(wide, cuts), false);
    return reference.mismatch(checked(other, cuts)).has_value();
  }

  /// The results that the caller gets to see, without those that the user has left out.
  [[nodiscard]] std::vector<Observed> checked(Run run, const Cuts& cuts) const {
    const Paths& outputs = run.output_signature->paths;
    for (std::size_t i = 0; i < cuts.size(); ++i) {
      at::Tensor& output = run.outputs.tensors[i];
      const c10::IntArrayRef sizes = output.sizes();
      if (is_unchecked(outputs.leaves[i])) {
        output.reset();
      } else if (std::ranges::equal(cuts[i], sizes, std::less_equal<>{})) {
        output = corner(output, cuts[i]);
      }
    }
    const std::size_t own = warm_up_->body().output_paths(run.outputs.extents).leaves.size();
    for (std::size_t i = own; i < cuts.size(); ++i)
      run.gradients.push_back(std::exchange(run.outputs.tensors[i], {}));
    for (std::size_t i = 0; i < run.inputs.size(); ++i) {
      if (is_unchecked(exact_.paths.leaves[i])) run.inputs[i].reset();
      if (!run.inputs[i].defined()) continue;
      for (std::int64_t d = 0; d < run.inputs[i].dim(); ++d) {
        run.inputs[i] = run.inputs[i].slice(
            d, 0, std::min(exact_.slots[i].sizes[d], padded_.slots[i].sizes[d]));
      }
    }
    std::vector<Observed> results = warm_up_->results_of(run, exact_);
    for (std::size_t s = 0; s < run.state.size(); ++s) {
      Observed& state = results[results.size() - run.state.size() + s];
      for (std::size_t i = 0; i < whole_.leaves.size(); ++i) {
        if (whole_.leaves[i].kind != LeafKind::in_place ||
            !range_of(*whole_.leaves[i].tensor).contains(warm_up_->state().memory.range(s))) {
          continue;
        }
        state.label = exact_.name(i);
        if (is_unchecked(exact_.paths.leaves[i])) state.value.reset();
      }
    }
    for (const InputEffect& effect : run.input_effects) {
      if (!effect.gradient.defined() || is_unchecked("gradients")) continue;
      results.insert(results.begin() + static_cast<std::ptrdiff_t>(own),
                     {"the gradient of " + exact_.name(effect.input),
                      corner(effect.gradient, exact_.slots[effect.input].sizes)});
    }
    const bool unordered =
        std::ranges::any_of(run.record.steps, [](auto& step) { return step.unordered; });
    results.insert(results.begin() + static_cast<std::ptrdiff_t>(own),
                   {"the gradient",
                    is_unchecked("gradients") ? at::Tensor{} : joined(run.gradients), unordered});
    return results;
  }

  /// One that is 0 but for rounding has no scale of its own to be compared by.
  [[nodiscard]] at::Tensor joined(const Tensors& gradients) const {
    std::vector<at::Tensor> parts;
    for (const at::Tensor& gradient : gradients) {
      if (gradient.defined() && gradient.device() == exact_.device)
        parts.push_back(numbers_of(gradient.to_dense()));
    }
    return parts.empty() ? at::Tensor{} : at::cat(parts);
  }

  [[nodiscard]] bool is_unchecked(const std::string& path) const {
    return std::ranges::any_of(plan_->unchecked(),
                               [&](const std::string& field) { return path_covers(field, path); });
  }

  void require_known(const Paths& outputs) const {
    for (const std::string& field : plan_->unchecked()) {
      const auto has = [&](const Paths& paths) {
        return is_absent(paths, field) || std::ranges::any_of(paths.leaves, [&](auto& path) {
                 return path_covers(field, path);
               });
      };
      if (has(exact_.paths) || has(outputs) || field == "gradients") continue;
      raise(Errc::invalid_argument, "`unchecked` names `", field,
            "`, which is no field; correct that path. The input's fields are: ",
            c10::Join(", ", exact_.paths.leaves),
            ". The output's fields are: ", c10::Join(", ", outputs.leaves));
    }
  }

  [[nodiscard]] std::string change() const {
    const std::string padding = c10::str("padding from ", c10::IntArrayRef{fit_.sizes}, " to ",
                                         c10::IntArrayRef{fit_.buckets});
    const std::string narrowing = c10::str("narrowing to ", c10::IntArrayRef{fit_.lengths});
    return !fit_.narrowed ? padding : fit_.padded() ? padding + " and " + narrowing : narrowing;
  }

  [[noreturn]] void refuse(const std::string& what) const {
    const char* remedy =
        !fit_.padded()
            ? "have the body mask out all elements from the length in Buckets::by onwards"
        : reached_ == false
            ? "the padding's values seem to play no part, but its length does, so have the body "
              "take the real length from Buckets::true_size"
            : "mask the padding out with Buckets::mask or true_size, or choose another pad value";
    raise(
        Errc::replay_mismatch, change(), " changes the answer: ", what, "; ", remedy,
        ". If nobody reads what differs, name that output or InPlace input in Buckets::unchecked");
  }

  WarmUp* warm_up_;
  PaddingProbe* probe_;
  const BucketPlan* plan_;
  Flat whole_;
  Fit fit_;
  Signature exact_;
  Signature padded_;
  bool allow_random_ = false;
  std::optional<CutRule> rule_;
  std::optional<bool> reached_;
  /// Both runs get the same random numbers, and start from the same state.
  bool compares_ = false;
  /// The body writes state that is checked.
  bool writes_ = false;
};

}  // namespace reprise::detail
