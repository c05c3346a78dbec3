#pragma once

// What `while_loop` and `cond` mean, as plain host code. A graph keeps their tensors in buffers of
// its own, so here too those share memory with nothing, and have the strides of such buffers.

#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/torch/extent.hpp"
#include "reprise/torch/interceptor.hpp"

namespace reprise::detail {

inline constexpr std::string_view loop_name = "reprise::while_loop";
inline constexpr std::string_view cond_name = "reprise::cond";

inline void require_predicate(const at::Tensor& predicate, std::string_view construct) {
  if (predicate.defined() && is_plain(predicate) && predicate.scalar_type() == at::kBool &&
      predicate.numel() == 1) {
    return;
  }
  raise(Errc::invalid_argument, "the predicate of ", construct, " is ",
        predicate.defined() ? c10::str("a ", predicate.toString(), " of shape ", predicate.sizes())
                            : "undefined",
        "; make it one bool, with a comparison and any() or all()");
}

/// All that stays the same from iteration to iteration, or from branch to branch.
class BundleLayout {
 public:
  /// `role` names the bundle in errors. Unless it `keeps_strides`, its tensors are to be
  /// contiguous.
  BundleLayout(const Bundled& bundle, PathsOf paths, std::string_view role, bool keeps_strides)
      : paths_(paths), role_(role), extents_(bundle.extents) {
    for (std::size_t i = 0; i < bundle.tensors.size(); ++i) {
      const at::Tensor& tensor = bundle.tensors[i];
      require_strided(tensor, i);
      const bool in_place = bundle.kinds[i] == LeafKind::in_place;
      fields_.push_back({tensor.options(), at::DimVector{tensor.sizes()},
                         in_place || keeps_strides ? at::DimVector{tensor.strides()}
                                                   : c10::contiguous_strides(tensor.sizes()),
                         in_place ? std::optional{range_of(tensor)} : std::nullopt});
    }
  }

  [[nodiscard]] std::size_t size() const { return fields_.size(); }
  [[nodiscard]] bool is_in_place(std::size_t i) const { return fields_[i].memory.has_value(); }

  [[nodiscard]] std::string name(std::size_t i) const {
    return field_name(role_, paths_(extents_).leaves[i]);
  }

  /// Such as "state `x` has shape [2] before a step, and [3] after", for those two `occasions`.
  [[nodiscard]] std::optional<std::string> difference(
      const Bundled& other, std::pair<const char*, const char*> occasions) const {
    const auto differs = [&](const std::string& subject, const char* what, const auto& mine,
                             const auto& theirs) {
      return c10::str(subject, what, mine, " ", occasions.first, ", and ", theirs, " ",
                      occasions.second);
    };
    if (c10::IntArrayRef{other.extents} != c10::IntArrayRef{extents_}) {
      const auto [path, theirs, mine] = first_difference(paths_(extents_), other.extents, extents_);
      return differs(field_name(role_, path), " has ", mine, theirs);
    }
    for (std::size_t i = 0; i < size(); ++i) {
      const at::Tensor& tensor = other.tensors[i];
      const Field& field = fields_[i];
      require_strided(tensor, i);
      if (tensor.sizes() != c10::IntArrayRef{field.sizes})
        return differs(name(i), " has shape ", c10::IntArrayRef{field.sizes}, tensor.sizes());
      if (tensor.dtype() != field.options.dtype())
        return differs(name(i), " has dtype ", field.options.dtype(), tensor.dtype());
      if (tensor.device() != field.options.device())
        return differs(name(i), " is on ", field.options.device(), tensor.device());
      if (field.memory && (range_of(tensor) != field.memory || !has_strides(tensor, i)))
        return differs(name(i), " is InPlace, but is ", "one tensor", "another");
    }
    return std::nullopt;
  }

  [[nodiscard]] bool has_strides(const at::Tensor& tensor, std::size_t i) const {
    return tensor.strides() == c10::IntArrayRef{fields_[i].strides} && !tensor.is_conj() &&
           !tensor.is_neg();
  }

  [[nodiscard]] at::Tensor allocate(std::size_t i) const {
    return at::empty_strided(fields_[i].sizes, fields_[i].strides, fields_[i].options);
  }

  /// Copies each tensor that has other strides, or memory that something else can reach. Under a
  /// recorder it copies all, since who holds a tensor may differ from run to run.
  void isolate(Tensors& tensors) const {
    for (std::size_t i = 0; i < size(); ++i) {
      at::Tensor& tensor = tensors[i];
      const bool alone = !recording() && tensor.use_count() == 1 && !tensor._is_zerotensor() &&
                         tensor.storage().use_count() == 1 && tensor.storage_offset() == 0 &&
                         tensor.storage().allocator() != nullptr;
      if (!is_in_place(i) && !(alone && has_strides(tensor, i))) tensor = allocate(i).copy_(tensor);
    }
  }

 private:
  struct Field {
    at::TensorOptions options;
    at::DimVector sizes, strides;
    std::optional<Range> memory;  ///< Of an `InPlace`.
  };

  void require_strided(const at::Tensor& tensor, std::size_t i) const {
    if (tensor.defined() && is_plain(tensor)) return;
    raise(Errc::invalid_argument, name(i), " is ",
          tensor.defined() ? "a " + tensor.toString() : "undefined",
          ", but reprise::while_loop and cond take strided tensors only; give it a dense tensor");
  }

  PathsOf paths_;
  std::string_view role_;
  Extents extents_;
  c10::SmallVector<Field, 8> fields_;
};

/// A loop between two iterations.
struct LoopRun {
  /// Takes a copy of the initial state, and asks whether to start.
  LoopRun(const WhileLoop& functions, Bundled initial)
      : loop(&functions),
        state(copy_of(std::move(initial))),
        layout(state, functions.paths, "state", /*keeps_strides=*/true) {
    if (functions.max_iterations < 0) {
      raise(Errc::invalid_argument, "`max_iterations` of ", loop_name, " is ",
            functions.max_iterations, "; make it 0 or more");
    }
    predicate = ask(state);
  }

  /// For a loop whose state has been copied already, and whose first question has been asked.
  LoopRun(const WhileLoop& functions, Bundled start, at::Tensor answer)
      : loop(&functions),
        state(std::move(start)),
        layout(state, functions.paths, "state", /*keeps_strides=*/true),
        predicate(std::move(answer)) {}

  [[nodiscard]] at::Tensor ask(const Bundled& current) const {
    at::Tensor answer = loop->keep_going(current);
    require_predicate(answer, loop_name);
    return answer;
  }

  /// The state after `current`, as the step returns it.
  [[nodiscard]] Bundled step(Bundled current) const {
    Bundled next = loop->step(std::move(current));
    if (const auto difference = layout.difference(next, {"before the step", "after it"})) {
      raise(Errc::invalid_argument, "in ", loop_name, ", ", *difference,
            "; give the initial state the shapes and dtypes that the step returns, and keep them");
    }
    return next;
  }

  /// The host waits.
  [[nodiscard]] bool goes_on() const {
    return iterations < loop->max_iterations && predicate.item<bool>();
  }

  Bundled finish() {
    for (; goes_on(); ++iterations) {
      predicate.reset();
      state = step(std::move(state));
      layout.isolate(state.tensors);
      predicate = ask(state);
    }
    return std::move(state);
  }

  const WhileLoop* loop;
  Bundled state;
  BundleLayout layout;
  at::Tensor predicate;
  std::int64_t iterations = 0;

 private:
  static Bundled copy_of(Bundled bundle) {
    for (std::size_t i = 0; i < bundle.tensors.size(); ++i) {
      at::Tensor& tensor = bundle.tensors[i];
      if (tensor.defined() && bundle.kinds[i] != LeafKind::in_place) tensor = tensor.clone();
    }
    return bundle;
  }
};

inline BundleLayout result_layout(const Cond& cond, const Bundled& result) {
  return {result, cond.paths, "result", /*keeps_strides=*/false};
}

/// The host waits, and runs one branch.
inline Bundled run_branch(const Cond& cond) {
  Bundled result = cond.predicate.item<bool>() ? cond.if_true() : cond.if_false();
  result_layout(cond, result).isolate(result.tensors);
  return result;
}

}  // namespace reprise::detail
