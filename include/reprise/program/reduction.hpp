#pragma once

// What rules with folds are written with.

#include <ATen/TensorUtils.h>
#include <c10/core/WrapDimMinimal.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "reprise/program/statement.hpp"

namespace reprise::detail {

/// An operator whose statements have folds.
struct FoldRule {
  std::string_view name;
  Statements (*statements)(const Call&);
  /// It takes and gives floating-point numbers only.
  bool real = true;
  /// If this is set, only the calls that pass it have folds.
  bool (*applies)(const Call&) = nullptr;
};

/// The tensor called `name`, or null.
inline const Strided* tensor_named(const Call& call, std::string_view name) {
  const CallArgument* argument = call.find(name);
  return argument != nullptr && argument->is_tensor() ? argument->tensors.data() : nullptr;
}

/// The argument `dim`, as a dimension of `tensor`.
inline std::size_t dimension_of(const Call& call, const Strided& tensor) {
  const std::int64_t given = call.find("dim")->host.toInt();
  return static_cast<std::size_t>(c10::maybe_wrap_dim(given, std::ssize(tensor.sizes)));
}

/// `tensor` with `count` further dimensions of size 1 before its dimension `at`.
inline Strided unsqueezed(Strided tensor, std::size_t at, std::size_t count) {
  tensor.sizes.insert(tensor.sizes.begin() + at, count, 1);
  tensor.strides.insert(tensor.strides.begin() + at, count, 0);
  return tensor;
}

/// A statement over `out`, which has the rank of the tensors that are reduced.
class Reduction : public Statement {
 public:
  using Axes = std::vector<bool>;

  /// `operands` are all that `each` will be given, the first with every size. Throws if the axes
  /// are more than a fold has indices. The folds follow the layout of the first operand, unless
  /// they have to take the elements `in_order`, as if it were contiguous.
  Reduction(const Strided& out, const Axes& axes, const std::vector<Strided>& operands,
            bool in_order = false)
      : Statement(out),
        axes_(axes),
        compute_(operands[0].dtype == at::kDouble ? at::kDouble : at::kFloat) {
    const Strided& in = operands[0];
    // Eager's sums of floats are exact to about the last place, however long they are.
    sums_in_ = in.dtype == at::kFloat || out.dtype == at::kDouble ? at::kDouble : compute_;
    std::vector<std::size_t> order;
    for (std::size_t d = 0; d < axes.size(); ++d) {
      if (axes[d] && in.sizes[d] > 1) order.push_back(d);
    }
    std::ranges::stable_sort(order, {}, [&](std::size_t d) {
      return in_order ? -static_cast<std::int64_t>(d) : in.strides[d];
    });
    for (const std::size_t d : order) {
      const auto continues = [&](const Strided& tensor) {
        return stride_of(tensor, d) ==
               stride_of(tensor, firsts_.back()) * extents_.at(firsts_.size() - 1);
      };
      if (firsts_.empty() || !std::ranges::all_of(operands, continues)) firsts_.push_back(d);
      extents_.at(firsts_.size() - 1) *= in.sizes[d];
    }
  }

  [[nodiscard]] at::ScalarType compute() const { return compute_; }
  [[nodiscard]] const Along& extents() const { return extents_; }
  [[nodiscard]] std::int64_t count() const { return extents_[0] * extents_[1] * extents_[2]; }

  /// Each of the elements that go into this one's folds.
  std::uint32_t each(Strided tensor) {
    Along along{};
    for (std::size_t k = 0; k < firsts_.size(); ++k) along.at(k) = stride_of(tensor, firsts_[k]);
    for (std::size_t d = 0; d < axes_.size(); ++d) tensor.sizes[d] = axes_[d] ? 1 : tensor.sizes[d];
    return load(tensor, along, extents_);
  }

  std::uint32_t operator()(std::string_view expression, const Named& operands) {
    return apply(expression, compute_, operands);
  }
  std::uint32_t extreme(Fold how, std::uint32_t value) {
    return fold(how, compute_, extents_, value);
  }
  std::uint32_t sum(std::uint32_t value, Fold how = Fold::sum) {
    return fold(how, sums_in_, extents_, value);
  }
  std::uint32_t mean(std::uint32_t value, double fewer = 0) {
    const double divisor = std::max(0.0, static_cast<double>(count()) - fewer);
    // Dividing doubles is slow, and the difference is far below the last place of a float.
    if (compute_ != at::kDouble && sums_in_ == at::kDouble) {
      return apply("sum * share", sums_in_,
                   {{"sum", sum(value)}, {"share", number(1 / divisor, sums_in_)}});
    }
    return apply("sum / count", sums_in_,
                 {{"sum", sum(value)}, {"count", number(divisor, sums_in_)}});
  }
  /// The mean and the variance as one of libtorch's norms finds them. With `Fold::squares` they are
  /// 0 and the mean square.
  std::array<std::uint32_t, 2> running_moments(const Strided& in, Fold how) {
    const bool centres = how != Fold::squares;
    const std::uint32_t both =
        fold(how, centres ? at::ScalarType::Undefined : compute_, extents_, each(in));
    const std::uint32_t squares = centres ? pick(both, 1, compute_) : both;
    return {centres ? pick(both, 0, compute_) : number(0, compute_),
            (*this)("sum / count", {{"sum", squares}, {"count", number(count(), compute_)}})};
  }
  /// In two passes, which a large mean does not disturb.
  std::uint32_t variance(const Strided& in, double fewer = 0) {
    const std::uint32_t x = each(in);
    return mean((*this)("(x - mean) * (x - mean)", {{"x", x}, {"mean", mean(x)}}), fewer);
  }

 private:
  static std::int64_t stride_of(const Strided& tensor, std::size_t d) {
    return tensor.sizes[d] > 1 ? tensor.strides[d] : 0;
  }

  Axes axes_;
  at::ScalarType compute_;
  at::ScalarType sums_in_;
  Along extents_{1, 1, 1};
  /// For each index, the innermost of the axes that it runs over.
  std::vector<std::size_t> firsts_;
};

/// Those of the argument `dim`. Without any, all.
inline Reduction::Axes axes_of(const Call& call, const Strided& in) {
  const CallArgument* given = call.find("dim");
  const at::DimVector dims = given == nullptr || given->host.isNone() ? at::DimVector{}
                             : given->host.isInt() ? at::DimVector{given->host.toInt()}
                                                   : given->host.toDimVector();
  Reduction::Axes axes(in.sizes.size(), dims.empty());
  for (const std::int64_t dim : dims) axes.at(c10::maybe_wrap_dim(dim, std::ssize(axes))) = true;
  return axes;
}

/// The result of a reduction, with a size of 1 for each of the `axes`.
inline Strided with_axes(Strided result, const Reduction::Axes& axes) {
  const bool kept = result.sizes.size() == axes.size();
  for (std::size_t d = 0; d < axes.size() && !kept; ++d) {
    if (!axes[d]) continue;
    result.sizes.insert(result.sizes.begin() + d, 1);
    result.strides.insert(result.strides.begin() + d, 0);
  }
  return result;
}

/// A view of `tensor` with other sizes. Throws if no strides can give it.
inline Strided reshaped(Strided tensor, c10::IntArrayRef sizes) {
  const std::vector<std::int64_t> strides =
      at::detail::computeStride(tensor.sizes, tensor.strides, sizes).value();
  tensor.strides.assign(strides.begin(), strides.end());
  tensor.sizes.assign(sizes.begin(), sizes.end());
  return tensor;
}

}  // namespace reprise::detail
