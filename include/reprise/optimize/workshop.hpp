#pragma once

// Where the optimizer gets what is slow to find out. It runs twice for a new graph: in the
// background with an *open* workshop, which fills the kernel store, and then within a capture with
// a *closed* one, which only reads that store.

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "reprise/kernel/background.hpp"
#include "reprise/optimize/rehearsal.hpp"
#include "reprise/store/store.hpp"

namespace reprise::detail {

class Workshop {
 public:
  /// What the workshops for one graph have in common. A failure may pass, as a lack of memory does,
  /// so it is kept here and not in the store.
  struct Notebook {
    /// By the names of their entries.
    std::map<std::string, Error> failures{};
    /// Set by whoever serves an errand.
    Sampler* sampler = nullptr;
    /// Set if an errand has ended CUDA's context. Every later call would fail and get the blame.
    std::optional<Error> device_fault{};
  };

  /// A closed workshop throws this for an entry that has yet to be made.
  struct Unknown {};

  /// An open one, for the function of a job.
  Workshop(Notebook& notebook, Job::Control& control) : notebook_(&notebook), control_(&control) {}

  /// A closed one. If it `is_last`, no open one will follow, so a missing entry counts as failed.
  Workshop(Notebook& notebook, bool is_last) : notebook_(&notebook), is_last_(is_last) {}

  [[nodiscard]] bool is_open() const { return control_ != nullptr; }

  /// The entry of `key`, or why `make` could not give it. Only `make` may use `on_device`.
  template <class Value>
  Result<Value> recall(const StoreKey<Value>& key,
                       c10::function_ref<std::type_identity_t<Value>()> make) {
    if (const auto failed = notebook_->failures.find(key.name); failed != notebook_->failures.end())
      return Failure{failed->second};
    std::optional<Stored<Value>> stored = kernel_store().find(key);
    if (!stored && !is_open()) {
      if (!is_last_) throw Unknown{};
      return Failure{make_error(Errc::limit_exceeded, "each capture has needed other kernels")};
    }
    if (!stored) {
      Result<Value> made = attempt(Errc::cuda_error, "trying a kernel failed", make);
      control_->end_if_cancelled();
      if (!made) return notebook_->failures.emplace(key.name, made.error()), made;
      stored = kernel_store().keep(key, *made);
    }
    used[key.name] = std::move(stored->provenance);
    return std::move(stored->value);
  }

  /// Has one of the program's threads run `errand` on its current stream, and waits for that.
  template <class F>
  auto on_device(const F& errand) {
    std::optional<std::invoke_result_t<const F&, Sampler&>> result;
    control_->hand_over([&] {
      Sampler& sampler = *notebook_->sampler;
      const auto check_device = finally([&] {
        const Result<void> finished =
            attempt(Errc::cuda_error, "", [&] { sampler.context().synchronize("try " + subject); });
        if (!finished) notebook_->device_fault = finished.error();
      });
      result.emplace(errand(sampler));
    });
    return *std::move(result);
  }

  /// Has all cores call `work` with each number below `count`. A closed workshop does nothing.
  void in_parallel(std::size_t count, c10::function_ref<void(std::size_t)> work) const {
    if (is_open()) control_->in_parallel(count, work);
  }

  /// What the next errands try, for the message about a fault on the device.
  std::string subject = "one of libtorch's kernels";
  /// The entries that have been recalled, by their names.
  std::map<std::string, Provenance> used;

 private:
  Notebook* notebook_;
  Job::Control* control_ = nullptr;
  bool is_last_ = false;
};

}  // namespace reprise::detail
