// Whatever a caller passes reaches the graph and comes back. Also run under compute-sanitizer.

#include <cstdint>
#include <limits>
#include <tuple>
#include <vector>

#include "graph/bare_graph.hpp"
#include "reprise/reprise.hpp"
#include "support/layouts.hpp"
#include "support/test.hpp"

namespace staging_test {

using reprise::or_throw;
using test::gpu;
using Tensors = std::vector<at::Tensor>;

/// Gives its inputs back. The last output is there so that the graph always has a kernel.
Tensors echo(const Tensors& in) {
  Tensors out;
  for (const at::Tensor& tensor : in) out.push_back(tensor.clone());
  out.push_back(at::ones({1}, gpu()));
  return out;
}

auto capture_echo(const Tensors& example) {
  return or_throw(reprise::capture([](const Tensors& in) { return echo(in); }, example));
}

/// Small numbers, which every dtype holds.
at::Tensor noise(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat) {
  const at::Tensor real = at::randint(dtype == at::kBool ? 2 : 100, sizes, at::kFloat);
  return (at::isComplexType(dtype) ? at::complex(real, real + 1) : real).to(dtype).cuda();
}

bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
  const auto bytes = [](const at::Tensor& tensor) {
    const at::Tensor dense =
        at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor.resolve_conj().resolve_neg());
    return dense.unsqueeze(-1).view(at::kByte);
  };
  return a.scalar_type() == b.scalar_type() && test::same(bytes(a), bytes(b));
}

void check_echoed(const Tensors& out, const Tensors& in) {
  REQUIRE_EQ(out.size(), in.size() + 1);
  for (std::size_t i = 0; i < in.size(); ++i) {
    INFO("tensor ", i, ": ", c10::str(in[i].scalar_type(), in[i].sizes(), in[i].strides()));
    REQUIRE(same_bytes(out[i], in[i]));
  }
}

/// Captures with one set from `make`, then enqueues two more before it looks at either result.
template <class Make>
void check_round_trips(Make make) {
  auto exec = capture_echo(make(0));
  const Tensors first = make(1);
  const Tensors second = make(2);
  const Tensors first_out = or_throw(exec(first));
  const Tensors second_out = or_throw(exec(second));
  check_echoed(first_out, first);
  check_echoed(second_out, second);
}

/// The same shapes for each `variant`, laid out differently.
Tensors awkward_layouts(std::int64_t variant) {
  const auto one_of = [&](const Tensors& choices) { return choices.at(variant); };
  return {
      one_of({noise({6, 9}), noise({9, 6}).t(),
              noise({12, 27}).slice(0, 0, 12, 2).slice(1, 1, 27, 3)}),
      one_of({noise({5, 64}), noise({1, 64}).expand({5, 64}), noise({}).expand({5, 64})}),
      one_of({noise({1, 7}).expand({3, 7}), noise({3, 7}), noise({3, 1}).expand({3, 7})}),
      one_of({noise({40, 8}).slice(1, 0, 4), noise({40, 4}), noise({4, 40}).t()}),
      one_of({noise({2, 3, 4, 5, 6}, at::kHalf),
              noise({6, 5, 4, 3, 2}, at::kHalf).permute({4, 3, 2, 1, 0}),
              noise({2, 4, 3, 6, 5}, at::kHalf).permute({0, 2, 1, 4, 3})}),
      one_of({noise({4, 3}), noise({6}).unfold(0, 3, 1), noise({4, 3, 3}).diagonal(0, 1, 2)}),
      noise({0, 3}),
      noise({}, at::kDouble),
  };
}

void check_values() {
  using reprise::Value;
  using Values =
      std::tuple<Value<bool>, Value<std::int8_t>, Value<std::uint8_t>, Value<std::int16_t>,
                 Value<std::int32_t>, Value<std::int64_t>, Value<float>, Value<double>>;
  const auto tensors = [](const Values& values) {
    return std::apply([](const auto&... value) { return Tensors{value.tensor()...}; }, values);
  };
  const auto each = [](auto number) {
    return Values{number(bool{}),         number(std::int8_t{}),  number(std::uint8_t{}),
                  number(std::int16_t{}), number(std::int32_t{}), number(std::int64_t{}),
                  number(float{}),        number(double{})};
  };
  auto exec =
      or_throw(reprise::capture([&](const Values& in) { return echo(tensors(in)); }, Values{}));
  for (const Values& values : {each([]<class T>(T) { return std::numeric_limits<T>::max(); }),
                               each([]<class T>(T) { return std::numeric_limits<T>::lowest(); }),
                               each([]<class T>(T) { return T{1}; })}) {
    check_echoed(or_throw(exec(values)), tensors(values));
  }
}

void check_into_strided_outputs() {
  const Tensors in{noise({5, 7}), noise({33}, at::kByte), noise({4, 8}, at::kDouble)};
  const auto views = [](const Tensors& of) {
    return Tensors{of[0].slice(0, 1, 15, 2).slice(1, 2, 7).t(), of[1].slice(0, 3, 36),
                   of[2].slice(0, 1, 5).slice(1, 2, 10), of[3].slice(0, 1, 2)};
  };
  const Tensors buffers{noise({16, 9}), noise({64}, at::kByte), noise({6, 12}, at::kDouble),
                        noise({3})};
  Tensors expected;
  for (const at::Tensor& buffer : buffers) expected.push_back(buffer.clone());
  const Tensors results = echo(in);
  for (std::size_t i = 0; i < results.size(); ++i) views(expected)[i].copy_(results[i]);

  auto exec = capture_echo({in[0] + 1, in[1] + 1, in[2] + 1});
  or_throw(exec.into(in, views(buffers)));
  for (std::size_t i = 0; i < buffers.size(); ++i) CHECK(test::same(buffers[i], expected[i]));
}

GPU_TEST("tensors of every dtype reach the graph and come back") {
  check_round_trips([](std::int64_t variant) {
    Tensors all;
    for (const at::ScalarType dtype : test::copied_dtypes) {
      all.push_back(noise({}, dtype));
      all.push_back(noise({37 + variant}, dtype).slice(0, variant));
      all.push_back(variant == 1 ? noise({5, 3}, dtype).t() : noise({3, 5}, dtype));
    }
    return all;
  });
}

GPU_TEST("tensors of any size and alignment reach the graph and come back") {
  check_round_trips([](std::int64_t variant) {
    Tensors all;
    for (const std::int64_t size : {0, 1, 3, 15, 16, 17, 255, 1025, 16383, 16384, 16385, 300007}) {
      for (const std::int64_t skew : {0, 1, 2, 4}) {
        all.push_back(noise({size + (skew * variant)}, at::kByte).slice(0, skew * variant));
      }
    }
    return all;
  });
}

GPU_TEST("strided and expanded and overlapping inputs give the right answer") {
  check_round_trips(awkward_layouts);
}

GPU_TEST("a channels-last example gives the graph its format, but not the results of other calls") {
  constexpr auto format = at::MemoryFormat::ChannelsLast;
  auto exec = capture_echo({noise({2, 3, 5, 7}).contiguous(format)});
  CHECK(exec.inputs()[0].is_contiguous(format));
  for (const at::Tensor& in : {noise({2, 3, 5, 7}), noise({2, 3, 5, 7}).contiguous(format)}) {
    const Tensors out = or_throw(exec({in}));
    check_echoed(out, {in});
    CHECK(out[0].strides() == in.strides());
  }
}

GPU_TEST("lazily conjugated and negated inputs count with their sign") {
  check_round_trips([](std::int64_t variant) {
    const at::Tensor z = noise({9}, at::kComplexFloat);
    return variant == 1 ? Tensors{z.conj(), at::imag(z.conj()), z}
                        : Tensors{z, at::imag(z), z.conj()};
  });
}

GPU_TEST("a call takes hundreds and thousands of tensors") {
  for (const std::int64_t count : {300, 1500}) {
    check_round_trips([count](std::int64_t variant) {
      const at::Tensor all = noise({count, 3, 3});
      return (variant == 1 ? all.transpose(1, 2) : all).unbind();
    });
  }
}

GPU_TEST("a Value of each type arrives with all its bits") { check_values(); }

GPU_TEST("into writes strided outputs and no byte around them") { check_into_strided_outputs(); }

GPU_TEST("copy kernels serve where NVRTC is there") {
  CHECK(capture_echo({noise({3})}).report().staging_kernels);
}

GPU_TEST_WITH_ENV("plain copies serve without NVRTC and the report says so",
                  "REPRISE_NVRTC=/nonexistent") {
  CHECK_FALSE(capture_echo({noise({3})}).report().staging_kernels);
  check_round_trips(awkward_layouts);
  check_values();
  check_into_strided_outputs();
}

#if REPRISE_HAS_CUDA
GPU_TEST("one stage cuts and pads random layouts as its nodes are resized and switched") {
  using namespace reprise::detail;
  CopyStage stage{&test::copy_kernels(), std::vector<std::int64_t>(600, 5)};
  REQUIRE_GT(stage.nodes(), 2);
  Graph graph = test::empty_graph();
  std::vector<cudaGraphNode_t> nodes;
  for (std::size_t i = 0; i < stage.nodes(); ++i) {
    nodes.push_back(graph.node(graph.add_first(stage.params(i))));
  }
  const UniqueExec exec = graph.instantiate(false);

  unsigned seed = 0;
  for (const int count : {1, 600, 0, 6, 25, 600, 2}) {
    std::vector<test::RandomCopy> copies;
    stage.clear();
    for (int item = 0; item < count; ++item) {
      test::RandomCopy& copy = copies.emplace_back(seed++);
      copy.target = copy.target.cuda();
      copy.source = copy.source.cuda();
      const at::Tensor to = copy.to.in(copy.target);
      const at::Tensor from = copy.from.in(copy.source);
      stage.add({&to, &from, copy.pad ? &*copy.pad : nullptr});
    }
    stage.update(exec.get(), nodes);
    test::launch(exec);
    for (std::size_t item = 0; item < copies.size(); ++item) {
      INFO("seed ", seed - copies.size() + item);
      REQUIRE(at::equal(copies[item].target.cpu(), copies[item].expected));
    }
  }
}
#endif

}  // namespace staging_test
