#pragma once

// A group's kernel and its operators, each on memory of their own that is filled with samples.

#include <ATen/ATen.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "reprise/core/once.hpp"
#include "reprise/optimize/operand_samples.hpp"
#include "reprise/program/index_lists.hpp"
#include "reprise/program/passes.hpp"
#include "reprise/program/samples.hpp"
#include "reprise/program/statements.hpp"
#include "reprise/trial/context.hpp"

namespace reprise::detail {

/// Fills scratch memory.
class Sampler {
 public:
  explicit Sampler(CaptureContext& context) : context_(&context) {}

  [[nodiscard]] c10::Device device() const { return context_->device(); }

  [[nodiscard]] CaptureContext& context() const { return *context_; }

  /// At least `bytes`. Equal arguments give equal values.
  at::Tensor filled(std::size_t bytes, at::ScalarType dtype, Sample kind, std::uint64_t seed) {
    at::Tensor& samples = samples_[{dtype, kind}];
    if (!samples.defined()) {
      const auto draw = [&] { return sample_values(dtype, kind, 2 * period); };
      const std::string name = c10::str("samples ", dtype, ' ', static_cast<int>(kind));
      samples = once_per_process<at::Tensor>(name, draw).to(device());
    }
    const std::int64_t size = ceil_div(static_cast<std::int64_t>(bytes), samples.element_size());
    // Some of libtorch's kernels load the whole vector in which a tensor ends.
    constexpr std::int64_t vector = 16;
    const std::int64_t padded = ceil_div(size * samples.element_size(), vector) * vector;
    const at::Tensor values = context_->scratch(padded, device()).view(dtype).narrow(0, 0, size);
    std::int64_t done = std::min(size, period);
    values.narrow(0, 0, done)
        .copy_(samples.narrow(0, static_cast<std::int64_t>(seed % period), done));
    for (; done < size; done *= 2) {
      const std::int64_t more = std::min(done, size - done);
      values.narrow(0, done, more).copy_(values.narrow(0, 0, more));
    }
    return values;
  }

 private:
  /// The samples repeat after this many elements, a prime.
  static constexpr std::int64_t period = 16381;

  CaptureContext* context_;
  std::map<std::pair<at::ScalarType, Sample>, at::Tensor> samples_;
};

class Rehearsal {
 public:
  /// The round that is for timing, and not for a check.
  static constexpr int timing = -1;

  /// Each `round` has other values.
  [[gnu::cold]] Rehearsal(Sampler& sampler, const Program& program, const Group& group, Sample kind,
                          int round)
      : sampler_(&sampler), program_(&program), group_(&group), kind_(kind), round_(round) {
    std::size_t count = 0;
    for (const Region& region : group.regions) extents_.push_back(extents_of(region, count));
    for (std::size_t i = 0; i < extents_.size(); ++i) fused_.push_back(fresh(i, false));
    place_loops();
  }
  Rehearsal(Rehearsal&&) = delete;

  [[nodiscard]] c10::Device device() const { return sampler_->device(); }

  /// The group's, on the kernel's memory.
  [[nodiscard]] const std::vector<Loop>& loops() const { return loops_; }

  /// The bytes of the constants that the kernel loads.
  [[nodiscard]] std::size_t constant_bytes() const {
    std::size_t bytes = 0;
    for (const Extents& extents : extents_) {
      for (const auto& [storage, extent] : extents)
        bytes += extent.is_constant ? extent.range.size() : 0;
    }
    return bytes;
  }

  /// Moves the constants to other memory. Their earlier copies stay valid.
  void move_constants() {
    for (Memory& memory : fused_) {
      for (auto& [storage, values] : memory.values) {
        if (memory.extents->at(storage).is_constant)
          earlier_constants_.push_back(std::exchange(values, values.clone()));
      }
    }
    place_loops();
  }

  /// What is there now, for each of their stores.
  std::vector<at::Tensor> results() {
    std::vector<at::Tensor> all;
    for (std::size_t i = 0; i < fused_.size(); ++i) collect(i, fused_[i], all);
    return all;
  }

  /// The same from libtorch's operators, which if `wide` compute in float64.
  [[gnu::cold]] std::vector<at::Tensor> expected(bool wide = false) {
    std::vector<at::Tensor> all;
    for (std::size_t i = 0; i < extents_.size(); ++i) {
      Memory plain = fresh(i, wide);
      for (const Time now : with_recomputed(*program_, group_->regions[i])) {
        run_again(*(*program_)[now].call, plain);
        std::erase_if(plain.values, [&](const auto& entry) {
          return extents_[i].at(entry.first).last_use == now &&
                 !fused_[i].values.contains(entry.first);
        });
      }
      collect(i, plain, all);
    }
    return all;
  }

  /// For a call of the first region, with the layouts that it had when it was captured.
  std::vector<c10::IValue> arguments_of(const Call& call) { return arguments_of(call, fused_[0]); }

  /// Where a tensor of such a call is for the kernel.
  std::uintptr_t address_of(const Strided& tensor) {
    return fused_[0].address(tensor.storage, tensor.address);
  }

 private:
  /// The part of a storage that a region touches.
  struct Extent {
    Range range;
    at::ScalarType dtype;
    std::size_t number;
    Time last_use;
    /// How many terms the products have that take it as their weight.
    std::int64_t terms = 0;
    /// Whether an attention operator reads this memory as its values.
    bool values = false;
    bool is_constant = false;
  };
  using Extents = std::map<const void*, Extent>;

  /// A copy of each storage, made and filled when it is first asked for. All of these start equal.
  struct Memory {
    Rehearsal* owner;
    const Extents* extents;
    bool wide;
    std::map<const void*, at::Tensor> values{};

    const at::Tensor& of(const void* storage) {
      at::Tensor& copy = values[storage];
      if (copy.defined()) return copy;
      const Extent& extent = extents->at(storage);
      const bool with_nan = owner->kind_ == Sample::special && owner->group_->folds();
      const bool cancels = owner->kind_ == Sample::cancelling;
      copy = owner->sampler_->filled(extent.range.size(), extent.dtype,
                                     with_nan || cancels ? Sample::ordinary : owner->kind_,
                                     mix(mix(1, extent.number), owner->round_));
      // More would make every sum a NaN.
      if (with_nan && (extent.terms > 0 || extent.values))
        copy[-1].fill_(std::numeric_limits<double>::quiet_NaN());
      // Sums stay near 1, as in a trained network. Otherwise activations would saturate.
      const auto terms = static_cast<double>(extent.terms);
      if (terms > 0 && !cancels)
        copy.mul_(0.5 / (owner->kind_ == Sample::positive ? terms : std::sqrt(terms)));
      if (wide && copy.is_floating_point()) copy = copy.to(at::kDouble);
      return copy;
    }

    std::uintptr_t address(const void* storage, std::uintptr_t original) {
      return detail::address_of(of(storage).data_ptr()) +
             (original - extents->at(storage).range.begin);
    }

    at::Tensor tensor(const Strided& like) {
      const bool widened = wide && c10::isFloatingType(like.dtype);
      if (like.range().empty()) {
        return at::empty(
            like.sizes,
            at::device(owner->sampler_->device()).dtype(widened ? at::kDouble : like.dtype));
      }
      const Extent& extent = extents->at(like.storage);
      TORCH_CHECK(!wide || like.dtype == extent.dtype, "one storage is used with two dtypes");
      const at::Tensor& all = of(like.storage);
      const auto first = static_cast<std::int64_t>((like.address - extent.range.begin) /
                                                   c10::elementSize(like.dtype));
      at::Tensor made = at::empty({0}, all.options().dtype(widened ? at::kDouble : like.dtype))
                            .set_(all.storage(), first, like.sizes, like.strides);
      if (like.wrapped) made.unsafeGetTensorImpl()->set_wrapped_number(true);
      return made;
    }
  };

  [[nodiscard]] Extents extents_of(const Region& region, std::size_t& count) const {
    Extents extents;
    for (const Time now : with_recomputed(*program_, region)) {
      (*program_)[now].call->for_each_tensor([&](const Strided& tensor) {
        Range range = tensor.range();
        if (range.empty()) return;
        range.begin -= range.begin % 256;  // Kernels are chosen by alignment.
        Extent& extent =
            extents.try_emplace(tensor.storage, Extent{range, tensor.dtype, count++, now})
                .first->second;
        extent.range = {std::min(extent.range.begin, range.begin),
                        std::max(extent.range.end, range.end)};
        extent.last_use = now;
      });
    }
    for (const Loop& loop : region.loops) {
      for (const Term& term : loop.terms) {
        if (term.kind != Term::Kind::load) continue;
        Extent& extent = extents.at(term.view.storage);
        extent.is_constant |= term.view.is_constant;
        // A convolution may read the zeros around its operands.
        const Range read = range_of(loop.shape, term.view);
        extent.range = {std::min(extent.range.begin, read.begin - (read.begin % 256)),
                        std::max(extent.range.end, read.end)};
      }
      for (const Term* fold : folds_of(loop)) {
        const void* weight = fold->is_dot() ? loop.terms[fold->operands[1]].view.storage : nullptr;
        if (weight != nullptr) extents.at(weight).terms = count_of(fold->view.extents);
        if (fold->is_attention())
          extents.at(loop.terms[fold->operands[2]].view.storage).values = true;
      }
    }
    return extents;
  }

  /// A wild index would end the process, so this gives valid ones to each storage with indices.
  void fill_indices(Memory& memory, const Region& region) const {
    std::map<const void*, std::int64_t> limits;
    const auto limit = [&](const void* storage, at::ScalarType dtype, std::int64_t count) {
      // Only zeros are indices in any dtype.
      if (dtype != memory.extents->at(storage).dtype) count = 1;
      limits[storage] = std::min(count, limits.try_emplace(storage, count).first->second);
    };
    for (const Time now : with_recomputed(*program_, region)) {
      const Operation& operation = (*program_)[now];
      if (const auto sum = ScatteredSum::of(*operation.call))
        limit(sum->index.storage, sum->index.dtype, sum->places);
      for (const Loop& loop : operation.statements) {
        for (const Term& term : loop.terms) {
          if (term.is_index)
            limit(term.view.storage, term.dtype, static_cast<std::int64_t>(term.bits));
        }
      }
    }
    const auto adds_atomically = [](const Loop& loop) {
      return std::ranges::any_of(loop.stores,
                                 [](const Store& store) { return store.is_unordered(); });
    };
    const bool are_distinct =
        round_ != timing && std::ranges::any_of(region.loops, adds_atomically);
    for (const auto& [storage, count] : limits)
      fill_with_indices(memory.of(storage), count, round_, are_distinct);
  }

  Memory fresh(std::size_t region, bool wide) {
    Memory memory{this, &extents_[region], wide};
    fill_indices(memory, group_->regions[region]);
    for (const Time now : group_->regions[region].operations) {
      const Operation& operation = (*program_)[now];
      const auto tensor_for = [&](const Strided& like) { return memory.tensor(like); };
      if (const Strided* lists = tensor_named(*operation.call, "lists")) {
        const ScatteredSum sum = ScatteredSum::of(*operation.call).value();
        tensor_for(*lists).copy_(sorted_lists(tensor_for(sum.index), sum.places));
      }
      if (kind_ == Sample::cancelling && can_cancel(operation.statements))
        make_terms_cancel(*operation.call, tensor_for);
      if (operation.call->padded_channels != 0)
        pad_operands(*operation.call, tensor_for, /*with_nan=*/kind_ == Sample::special);
    }
    return memory;
  }

  void place_loops() {
    loops_.clear();
    for (std::size_t i = 0; i < fused_.size(); ++i) {
      for (const Loop& loop : group_->regions[i].loops) {
        loops_.emplace_back(loop).for_each_view([&](View& view) {
          if (view.storage != nullptr)
            view.move(fused_[i].address(view.storage, view.address) - view.address);
        });
      }
    }
  }

  void collect(std::size_t region, Memory& memory, std::vector<at::Tensor>& all) const {
    for (const Loop& loop : group_->regions[region].loops) {
      for (const Store& store : loop.stores) {
        const View& view = store.view;
        Strided like{view.storage, view.address, view.dtype, loop.shape, view.strides};
        for (std::size_t d = 0; d < loop.shape.size(); ++d)
          like.sizes[d] = view.strides[d] != 0 ? loop.shape[d] : 1;
        like.sizes.push_back(view.choices);
        like.strides.push_back(view.step);
        for (std::int64_t& stride : like.strides) stride /= view.item();
        at::Tensor result = memory.tensor(like);
        // All the indices that are not distinct are 0.
        if (store.is_unordered()) result = result.slice(-1, 1);
        // Which of 0 and -0 an atomic operation leaves depends on the threads.
        const bool hides_sign = store.combine != Combine::replace && result.is_floating_point();
        all.push_back(hides_sign ? result + 0 : result);
      }
    }
  }

  static std::vector<c10::IValue> arguments_of(const Call& call, Memory& memory) {
    std::vector<c10::IValue> stack;
    for (std::size_t i = 0; i < call.arguments.size(); ++i) {
      const CallArgument& argument = call.arguments[i];
      std::vector<at::Tensor> tensors;
      for (const Strided& like : argument.tensors) {
        const Strided& captured = call.as_captured().arguments[i].tensors[tensors.size()];
        at::Tensor& tensor = tensors.emplace_back(memory.tensor(like));
        // libtorch's choice of kernel depends on the layout.
        if (captured.strides != like.strides && std::ranges::count(captured.strides, 0) == 0)
          tensor = captured.empty_on(tensor.options()).copy_(tensor);
      }
      stack.push_back(argument.with(tensors));
      if (memory.wide && argument.name == "half_to_float") stack.back() = false;
      if (memory.wide && argument.name.ends_with("dtype") && argument.host.isInt())
        stack.back() = at::kDouble;
    }
    return stack;
  }

  static void run_again(const Call& call, Memory& memory) {
    std::vector<c10::IValue> stack = arguments_of(call, memory);
    // libtorch has no attention kernel for float64, and only the first result has a rule.
    const FoldRule* rule = fold_rule(call);
    const bool attention = rule != nullptr && rule->statements == attention_statements;
    if (attention && memory.wide) {
      stack = {Attention{call}.computed(stack)};
    } else {
      call.run(stack);
    }
    for (std::size_t i = 0; i < (attention ? 1 : call.results.size()); ++i) {
      if (!call.results[i].is_tensor() || call.results[i].tensors[0].range().empty()) continue;
      const at::Tensor place = memory.tensor(call.results[i].tensors[0]);
      if (place.data_ptr() != stack[i].toTensor().data_ptr()) place.copy_(stack[i].toTensor());
    }
  }

  at::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  Sampler* sampler_;
  const Program* program_;
  const Group* group_;
  Sample kind_;
  int round_;
  std::vector<Extents> extents_;
  std::vector<Memory> fused_;
  std::vector<at::Tensor> earlier_constants_;
  std::vector<Loop> loops_;
};

}  // namespace reprise::detail
