// Each rule of the optimizer against libtorch, bit for bit.

#include <string>
#include <vector>

#include "reprise/program/samples.hpp"
#include "reprise/state/compare.hpp"
#include "support/gpu.hpp"
#include "support/pointwise.hpp"

#if REPRISE_HAS_CUDA
namespace fusion_rules_test {

using at::Tensor;
using reprise::detail::Sample;
using Tensors = std::vector<Tensor>;

/// How many elements have other bits. Which NaN a double operation gives is up to the compiler.
std::int64_t differences(const Tensor& a, const Tensor& b) {
  REQUIRE((a.dtype() == b.dtype() && a.sizes() == b.sizes()));
  const auto bytes = [](const Tensor& x) {
    return x.reshape({-1, 1}).contiguous().view(at::kByte);
  };
  Tensor other = (bytes(a) != bytes(b)).any(1);
  if (a.scalar_type() == at::kDouble) other &= ~(a.isnan() & b.isnan()).flatten();
  return other.sum().item<std::int64_t>();
}

Tensor samples(at::ScalarType dtype, Sample kind, at::IntArrayRef shape, unsigned seed) {
  return reprise::detail::sample_values(dtype, kind, c10::multiply_integers(shape), seed)
      .cuda()
      .view(shape);
}

/// Every operator is in a generated kernel, at the first try.
void check_all_fused(const reprise::GraphExec<Tensors, Tensors>& exec) {
  const std::string dot = exec.dot();
  const std::size_t plain = dot.find("label=\"aten::");
  CHECK_EQ(plain == dot.npos ? "" : dot.substr(plain, 40), "");
  CHECK_EQ(c10::Join("; ", exec.report().notes), "");
}

constexpr reprise::Overlap untimed = reprise::Overlap::on;

void check_rules(at::ScalarType dtype) {
  constexpr std::int64_t count = 65536;
  const auto inputs = [&](Sample kind) {
    const bool all = c10::elementSize(dtype) == 2 && kind == Sample::special;
    const Tensor z = samples(dtype, kind, count, 3);
    return Tensors{all ? at::arange(count, test::gpu(at::kInt)).to(at::kShort).view(dtype)
                       : samples(dtype, kind, count, 1),
                   samples(dtype, kind, count, 2),
                   c10::isFloatingType(dtype) ? z : z.masked_fill(z == 0, 1)};
  };
  const Tensors example = inputs(Sample::ordinary);
  const std::vector<test::PointwiseUse> uses = test::accepted_uses(example[0]);
  REQUIRE_GT(uses.size(), 70);
  // Each reads a copy, so that it has a neighbour to be fused with.
  const auto body = [&](const Tensors& in) {
    Tensors results;
    for (const test::PointwiseUse& use : uses)
      results.push_back(use.run(in[0].clone(), in[1], in[2]).clone());
    return results;
  };
  auto exec = test::captured(body, example, {.overlap = untimed, .verify = false});
  check_all_fused(exec);
  for (const Sample kind : {Sample::ordinary, Sample::positive, Sample::special}) {
    const Tensors in = inputs(kind);
    const Tensors replayed = reprise::or_throw(exec(in));
    const Tensors eager = body(in);
    std::string wrong;
    for (std::size_t i = 0; i < uses.size(); ++i) {
      if (const auto found = differences(replayed[i], eager[i]))
        wrong += c10::str(uses[i].text, ": ", found, "; ");
    }
    CHECK_MESSAGE(wrong.empty(), c10::str(dtype, " ", static_cast<int>(kind), " ", wrong));
  }
}

ISOLATED_GPU_TEST("rules have libtorch's bits in float") { check_rules(at::kFloat); }
ISOLATED_GPU_TEST("rules have libtorch's bits in double") { check_rules(at::kDouble); }
ISOLATED_GPU_TEST("rules have libtorch's bits for every half") { check_rules(at::kHalf); }
ISOLATED_GPU_TEST("rules have libtorch's bits for every bfloat16") { check_rules(at::kBFloat16); }
ISOLATED_GPU_TEST("rules have libtorch's bits in wide integers") {
  for (const at::ScalarType dtype : {at::kInt, at::kLong}) check_rules(dtype);
}
ISOLATED_GPU_TEST("rules have libtorch's bits in narrow integers") {
  for (const at::ScalarType dtype : {at::kChar, at::kShort}) check_rules(dtype);
}
ISOLATED_GPU_TEST("rules have libtorch's bits in bytes and bools") {
  for (const at::ScalarType dtype : {at::kByte, at::kBool}) check_rules(dtype);
}

GPU_TEST("batch norm has the bits of cuDNN and of libtorch in each layout") {
  const std::vector<std::vector<std::int64_t>> shapes{
      {1, 64, 56, 56}, {8, 24, 7, 7}, {4, 32, 1, 1}, {16, 40}, {3, 10, 33}, {2, 8, 3, 4, 5}};
  for (const at::ScalarType dtype : {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble}) {
    const auto inputs = [&](Sample kind) {
      Tensors in;
      for (const auto& shape : shapes) {
        for (int last = 0; last < (shape.size() > 3 ? 2 : 1); ++last) {
          const Tensor x = samples(dtype, kind, shape, 1);
          in.push_back(last == 0 ? x : x.movedim(1, -1).contiguous().movedim(-1, 1));
          const at::ScalarType wide = dtype == at::kDouble ? dtype : at::kFloat;
          for (unsigned i = 0; i < 3; ++i) in.push_back(samples(wide, kind, shape[1], 2 + i));
          in.push_back(samples(wide, Sample::positive, shape[1], 5));
        }
      }
      return in;
    };
    const auto body = [](const Tensors& in) {
      Tensors results;
      for (std::size_t i = 0; i < in.size(); i += 5) {
        for (const bool cudnn : {true, false}) {
          results.push_back(at::batch_norm(in[i], in[i + 1], in[i + 2], in[i + 3], in[i + 4], false,
                                           0, 1e-3, cudnn)
                                .clone());
        }
      }
      return results;
    };
    INFO(c10::str(dtype));
    auto exec =
        test::captured(body, inputs(Sample::ordinary), {.overlap = untimed, .verify = false});
    check_all_fused(exec);
    for (const Sample kind : {Sample::ordinary, Sample::special}) {
      const Tensors in = inputs(kind);
      const Tensors replayed = reprise::or_throw(exec(in));
      const Tensors eager = body(in);
      for (std::size_t i = 0; i < eager.size(); ++i)
        CHECK_MESSAGE(differences(replayed[i], eager[i]) == 0, i);
    }
  }
}

}  // namespace fusion_rules_test
#endif
