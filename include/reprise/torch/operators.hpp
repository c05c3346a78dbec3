#pragma once

// What is known about an operator beyond its schema.

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "reprise/core/once.hpp"

namespace reprise::detail {

/// A copy of `text` that lasts as long as the process.
inline std::string_view intern(std::string_view text) {
  return once_per_process<std::string>(std::string{text}, [text] { return text; });
}

inline bool is_any_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

inline bool has_any_of(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::any_of(parts.begin(), parts.end(),
                     [&](auto part) { return name.find(part) != std::string_view::npos; });
}

/// What an operator does with the memory of one argument.
enum class Access : std::uint8_t {
  none,
  read,
  /// An operator outside `aten::` may write where its schema does not say so.
  maybe_write,
  write,
  /// Written with no change to its version, as running statistics are.
  write_quietly,
  /// Written, but perhaps only in a few places that data chooses.
  write_part,
  /// Written without being read.
  overwrite,
};

/// Whether an operator is no step of a run, and those that it calls count as top-level. `zero_grad`
/// calls `detach_` only for the gradients that there happen to be.
inline bool is_transparent(std::string_view name) {
  return name == "aten::_backward" || name == "aten::detach_" || name.starts_with("profiler::");
}

/// Whether an operator's kernel calls others that only prepare for it or tidy up after it, such as
/// a sort of its indices. The optimizer replaces them all, or none.
inline bool is_indivisible(std::string_view name) {
  return is_any_of(
      name, {"aten::_index_put_impl_", "aten::embedding_dense_backward", "aten::native_batch_norm",
             "aten::_native_batch_norm_legit", "aten::native_batch_norm_backward",
             "aten::cudnn_batch_norm", "aten::cudnn_batch_norm_backward", "aten::nll_loss_forward",
             "aten::nll_loss_backward"});
}

struct OperatorFacts {
  struct Parameter {
    std::string_view name;
    Access access;
    /// Written, but only in training mode, and the schema does not say so.
    bool written_in_training;
  };

  std::string_view name;       ///< "aten::add_"
  std::string_view base_name;  ///< "add_"; empty outside `aten::`
  std::vector<Parameter> parameters;
  /// Touches no data by itself. If it has to copy, it calls another operator.
  bool view = false;
  /// As `is_transparent`.
  bool transparent = false;
  bool seeded = false;
  /// Waits for the device whenever its arguments are there.
  bool syncs = false;
  /// May take a cuBLAS workspace. Only speed depends on this list being complete.
  bool product = false;
  /// May use state that no argument shows, so nothing may run beside it.
  bool barrier = false;
  /// May add floating-point numbers with atomics, and so in no fixed order.
  bool unordered = false;
  /// A kernel of its own serves that backend, rather than other operators.
  bool cpu_kernel = false;
  bool cuda_kernel = false;

  /// The argument called `wanted`, or null.
  [[nodiscard]] const c10::IValue* find(c10::ArrayRef<c10::IValue> arguments,
                                        std::string_view wanted) const {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].name == wanted) return &arguments[i];
    }
    return nullptr;
  }

  /// False if an argument says that this call is in evaluation mode.
  [[nodiscard]] bool trains(c10::ArrayRef<c10::IValue> arguments) const {
    for (const std::string_view flag : {"train", "training", "use_input_stats"}) {
      const c10::IValue* value = find(arguments, flag);
      if (value != nullptr && value->isBool() && !value->toBool()) return false;
    }
    return true;
  }

  /// What this call does to argument `i`.
  [[nodiscard]] Access access(std::size_t i, c10::ArrayRef<c10::IValue> arguments) const {
    const bool trained = parameters[i].written_in_training && trains(arguments);
    return trained ? Access::write_quietly : parameters[i].access;
  }

  [[nodiscard]] bool draws(c10::ArrayRef<c10::IValue> arguments) const {
    return seeded && drops_out(arguments);
  }

  /// False if an argument switches this call's dropout off.
  [[nodiscard]] bool drops_out(c10::ArrayRef<c10::IValue> arguments) const {
    if (!trains(arguments)) return false;
    for (const std::string_view rate : {"dropout", "dropout_p"}) {
      const c10::IValue* value = find(arguments, rate);
      if (value != nullptr && value->isDouble() && value->toDouble() == 0) return false;
    }
    return true;
  }

  /// Whether this top-level call, made with CPU tensors, would wait for the device on a GPU.
  [[nodiscard]] bool would_sync(c10::ArrayRef<c10::IValue> arguments) const {
    const auto is = [&](std::string_view wanted, auto&& test) {
      const c10::IValue* value = find(arguments, wanted);
      return value != nullptr && test(*value);
    };
    if (is_any_of(base_name, {"index", "index_put", "index_put_", "_index_put_impl_"})) {
      const auto indices = arguments[1].toListRef();
      const auto masks = std::count_if(indices.begin(), indices.end(), [](const c10::IValue& i) {
        return i.isTensor() && i.toTensor().defined() &&
               (i.toTensor().scalar_type() == at::kBool || i.toTensor().scalar_type() == at::kByte);
      });
      // Assigning one number through one mask becomes `masked_fill_`.
      const bool fills = indices.size() == 1 &&
                         is("values", [](auto& v) { return v.toTensor().numel() == 1; }) &&
                         !is("accumulate", [](auto& v) { return v.toBool(); });
      return masks > 0 && !fills;
    }
    if (base_name == "one_hot") return is("num_classes", [](auto& v) { return v.toInt() < 0; });
    if (base_name == "equal") {  // `torch::nn`'s attention compares a tensor with itself.
      const at::Tensor& a = arguments[0].toTensor();
      const at::Tensor& b = arguments[1].toTensor();
      return !a.is_same(b) && a.sizes() == b.sizes();
    }
    if (base_name == "where") return arguments.size() == 1;
    if (base_name == "repeat_interleave") {
      return is("repeats", [](auto& v) { return v.isTensor(); }) &&
             is("output_size", [](auto& v) { return v.isNone(); });
    }
    return syncs ||
           is_any_of(base_name, {"item", "is_nonzero", "allclose", "argwhere", "nonzero_numpy",
                                 "linalg_inv", "inverse", "linalg_cholesky", "cholesky",
                                 "linalg_solve", "linalg_eigh", "linalg_eigvalsh", "linalg_eig",
                                 "linalg_svd", "svd", "linalg_pinv", "linalg_lu_factor"});
  }
};

/// Whether the operator updates `argument` in training mode, although its schema does not say so.
inline bool is_running_statistic(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  return is_any_of(argument.name(), {"running_mean", "running_var"}) &&
         !has_any_of(schema.name(), {"backward"});
}

inline bool may_write(const c10::FunctionSchema& schema) {
  const auto hidden = [&](const c10::Argument& argument) {
    return is_running_statistic(schema, argument);
  };
  return schema.is_mutable() || std::ranges::any_of(schema.arguments(), hidden);
}

[[gnu::cold]] inline OperatorFacts facts_about(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  OperatorFacts facts;
  facts.name = intern(schema.name());
  constexpr std::string_view aten = "aten::";
  const bool builtin = facts.name.starts_with(aten);
  if (builtin) facts.base_name = facts.name.substr(aten.size());
  const std::string_view name = facts.base_name;

  const auto aliases_input = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  facts.view =
      builtin && (op.hasTag(at::Tag::inplace_view) ||
                  (!schema.returns().empty() && aliases_input(schema.returns().front())) ||
                  is_any_of(name, {"record_stream", "requires_grad_", "retain_grad", "set_data",
                                   "is_pinned", "is_set_to", "_unsafe_view", "result_type", "size",
                                   "stride", "_has_compatible_shallow_copy_type"}));
  facts.transparent = is_transparent(facts.name);
  facts.seeded = op.hasTag(at::Tag::nondeterministic_seeded);
  facts.syncs = is_any_of(
      name, {"_local_scalar_dense", "nonzero", "masked_select", "_unique", "_unique2", "unique_dim",
             "unique_consecutive", "unique_dim_consecutive", "bincount", "_linalg_check_errors"});
  facts.product = is_any_of(
      name, {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "addbmm", "mv", "addmv",
             "addmv_", "dot", "vdot", "_addmm_activation", "_int_mm", "_scaled_mm"});
  // cuFFT plans, cuSOLVER, MAGMA, cuSPARSE and cuDNN's recurrent networks keep device state.
  facts.barrier =
      !builtin || (has_any_of(name, {"fft", "linalg_", "cudnn_rnn", "cudnn_ctc", "sparse",
                                     "cholesky", "solve", "geqrf", "ormqr"}) &&
                   !has_any_of(name, {"_norm", "linalg_matmul", "resolve_"}));

  const auto takes = [&](std::string_view wanted) {
    return std::any_of(schema.arguments().begin(), schema.arguments().end(),
                       [&](const c10::Argument& argument) { return argument.name() == wanted; });
  };
  facts.unordered =
      !builtin || name == "put_" || (name.starts_with("scatter") && takes("reduce")) ||
      has_any_of(name, {"index_add", "index_reduce", "scatter_add", "cumsum", "cumprod", "histc",
                        "ctc_loss", "nll_loss2d", "sparse", "conv_transpose", "n_transpose"}) ||
      (has_any_of(name, {"backward"}) && has_any_of(name, {"conv", "attention", "embedding", "pool",
                                                           "upsample", "pad", "grid_s", "rnn"}));
  using Key = c10::DispatchKey;
  const auto has = [&](Key key) { return op.hasKernelForDispatchKey(key); };
  // Those that choose a backend, such as `_to_copy`, make a tensor and have another one fill it.
  const bool chooses_backend = has(Key::BackendSelect) && !may_write(schema);
  if (!facts.view && !chooses_backend && !name.starts_with("empty")) {
    const bool any =
        has(Key::CompositeExplicitAutograd) || has(Key::CompositeExplicitAutogradNonFunctional);
    facts.cpu_kernel = any || has(Key::CPU);
    facts.cuda_kernel = any || has(Key::CUDA);
  }
  const bool fills = is_any_of(
      name, {"zero_", "fill_", "copy_", "normal_", "uniform_", "_foreach_zero_", "_foreach_copy_"});
  for (const c10::Argument& argument : schema.arguments()) {
    Access access = builtin ? Access::read : Access::maybe_write;
    if (facts.view) {
      access = Access::none;
    } else if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
      access = fills || (builtin && argument.is_out()) ? Access::overwrite : Access::write;
      if (access == Access::write && (!builtin || takes("index") || takes("indices")))
        access = Access::write_part;
    }
    facts.parameters.push_back(
        {intern(argument.name()), access, is_running_statistic(schema, argument)});
  }
  return facts;
}

/// As `facts_about`, but found only once in a process.
inline const OperatorFacts& facts_of(const c10::OperatorHandle& op) {
  static auto* const mutex = new std::shared_mutex;
  static auto* const known = new std::unordered_map<const void*, const OperatorFacts*>;
  {
    const std::shared_lock lock{*mutex};
    const auto found = known->find(&op.schema());
    // An operator that was unregistered may have left its address to another.
    if (found != known->end() && found->second->name == op.schema().name() &&
        found->second->parameters.size() == op.schema().arguments().size()) {
      return *found->second;
    }
  }
  const std::scoped_lock lock{*mutex};
  return *((*known)[&op.schema()] = new OperatorFacts{facts_about(op)});
}

}  // namespace reprise::detail
