#pragma once

// What is known of the kernels for a program's groups: whether they compile, whether they are
// right, and how each runs fastest. Every answer comes through the workshop.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "reprise/optimize/platform.hpp"
#include "reprise/optimize/tuner.hpp"

namespace reprise::detail {

class Examiner {
 public:
  /// `program` may change between the calls. Unless it `searches`, a group gets its likeliest
  /// tactic.
  Examiner(const Program& program, const Platform& platform, Workshop& workshop, bool searches)
      : program_(&program),
        platform_(&platform),
        workshop_(&workshop),
        tuner_(workshop, program),
        most_alternatives_(searches ? 8 * Background::workers() : 0) {}

  /// The likeliest source of a generated group. It is empty if the group needs none.
  std::string source_of(const Group& group) {
    if (!group.folds()) return group.launch().source;
    const std::vector<std::string>& sources = choices_of(group).sources;
    return sources.empty() ? "" : sources[0];
  }

  /// Has all cores compile the `needed` sources, and some other tactics of the `costliest` groups.
  [[gnu::cold]] void compile_ahead(std::vector<std::string> needed,
                                   const std::vector<const Group*>& costliest) {
    for (std::size_t rank = 1, more = 1; std::exchange(more, 0) > 0; ++rank) {
      for (const Group* group : costliest) {
        const Choices& choices = choices_of(*group);
        if (rank >= choices.sources.size()) continue;
        ++more;
        if (alternatives_.size() < most_alternatives_ && !kernel_store().find(choices.key) &&
            alternatives_.insert(choices.sources[rank]).second)
          needed.push_back(choices.sources[rank]);
      }
    }
    workshop_->in_parallel(needed.size(), [&](std::size_t i) {
      (void)compile_fused(needed[i], platform_->card.architecture);
    });
  }

  /// For a group with folds.
  [[gnu::cold]] Result<Tuned> tune(const Group& group) {
    const Choices& choices = choices_of(group);
    Result<Tuned> tuned = workshop_->recall(choices.key, [&]() -> Tuned {
      if (const auto form = group.library(*program_)) return tuner_.tune_library(group, *form);
      if (choices.tactics.empty()) return {.obstacle = "needs tensor cores that this card lacks"};
      or_throw(compiled(choices.sources[0]));
      std::vector<Tactic> ready{choices.tactics[0]};
      for (std::size_t i = 1; i < choices.tactics.size(); ++i) {
        if (alternatives_.contains(choices.sources[i]) && compiled(choices.sources[i]))
          ready.push_back(choices.tactics[i]);
      }
      return tuner_.tune_tactics(group, ready);
    });
    if (!tuned || !tuned->tactic) return tuned;
    const Result<void> kernel = compiled(plan_launch(group.loops(), *tuned->tactic).source);
    return kernel ? tuned : Failure{kernel.error()};
  }

  /// How the likeliest kernel of a group has failed its check, or an empty text. It has to give
  /// eager's bits if it `is_exact`, and otherwise to be as accurate.
  [[gnu::cold]] Result<std::string> fault_of(const Group& group, bool is_exact) {
    const std::string source = source_of(group);
    if (source.empty()) return std::string{"has no tactic on this card"};
    if (Result<void> kernel = compiled(source); !kernel) return Failure{kernel.error()};
    const Tactic tactic = group.folds() ? choices_of(group).tactics[0] : Tactic{};
    const auto check = [&](Sampler& sampler) {
      return fault_of_kernel(sampler, *program_, group, tactic, is_exact).value_or("");
    };
    const auto key =
        platform_->key<std::string>("check", group.digest(*program_), digest_of(source), is_exact);
    return workshop_->recall(key, [&] { return workshop_->on_device(check); });
  }

  /// Call this before any group with folds is examined.
  void assume(const TuningConditions& conditions) { tuner_.conditions = conditions; }

 private:
  /// The ways to run a group with folds, the likeliest first. A library's group has none here.
  struct Choices {
    std::vector<Tactic> tactics;
    std::vector<std::string> sources;
    StoreKey<Tuned> key;
  };

  const Choices& choices_of(const Group& group) {
    const std::uint64_t digest = group.digest(*program_);
    if (const auto known = choices_.find(digest); known != choices_.end()) return known->second;
    const std::vector<Loop> loops = group.loops();
    const std::optional<LibraryForm> form = group.library(*program_);
    std::vector<Tactic> tactics;
    std::vector<std::string> sources;
    std::uint64_t texts = 0;
    for (const Tactic& tactic :
         form ? std::vector<Tactic>{} : tactics_for(loops, platform_->card)) {
      FusedLaunch launch = plan_launch(loops, tactic);
      if (std::cmp_greater(launch.shared_bytes, platform_->card.shared_bytes) ||
          std::ranges::count(sources, launch.source) > 0)
        continue;
      texts = mix(texts, digest_of(launch.source));
      tactics.push_back(tactic);
      sources.push_back(std::move(launch.source));
    }
    auto key = platform_->key<Tuned>("tuning", digest, texts, tactics, form && form->call->tf32,
                                     tuner_.conditions, most_alternatives_ > 0);
    return choices_.emplace(digest, Choices{std::move(tactics), std::move(sources), std::move(key)})
        .first->second;
  }

  /// Fails unless the store has the kernel of `source`.
  Result<void> compiled(const std::string& source) {
    if (const auto known = kernels_.find(source); known != kernels_.end()) return known->second;
    const int architecture = platform_->card.architecture;
    const auto key = attempt(Errc::library_not_found, "NVRTC could not be used",
                             [&] { return fused_kernel_key(source, architecture); });
    const Result<CompiledSource> kernel =
        key ? workshop_->recall(*key, [&] { return compile_fused(source, architecture); })
            : Failure{key.error()};
    return kernels_[source] = kernel ? Result<void>{} : Failure{kernel.error()};
  }

  const Program* program_;
  const Platform* platform_;
  Workshop* workshop_;
  Tuner tuner_;
  std::map<std::uint64_t, Choices> choices_;
  std::map<std::string, Result<void>> kernels_;
  /// The sources of tactics other than the likeliest that have been compiled. They take each core a
  /// few seconds at most.
  std::set<std::string> alternatives_;
  std::size_t most_alternatives_;
};

}  // namespace reprise::detail
