// What `while_loop` and `cond` compute, as plain code and in a graph.

#include <c10/util/ScopeExit.h>

#include <map>
#include <optional>
#include <tuple>

#include "support/flow.hpp"
#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
#include "reprise/replay/nesting.hpp"
#include "support/fast.hpp"
#endif

#include "support/test.hpp"

namespace flow_test {

using at::Tensor;
using reprise::cond;
using reprise::or_throw;
using reprise::while_loop;
using test::Counted;
using test::Job;
using test::job;
using test::maybe;
using test::number;
using test::same;
using test::times;

Tensor squash(const Tensor& x) { return (x.mm(x) * 0.3 + 0.1).tanh(); }

/// How many steps take `n` to 1, each of which halves it or triples it and adds 1.
Tensor collatz(const Tensor& n, std::int64_t most) {
  const auto step = [](const Counted& s) {
    const auto half = [&] { return s.x.div(2, "floor"); };
    return Counted{s.i + 1, cond(s.x.remainder(2) == 0, half, [&] { return s.x * 3 + 1; })};
  };
  return while_loop([](const Counted& s) { return s.x != 1; }, step, Counted{n * 0, n}, most).i;
}

/// Its step returns fields in another order, one of them twice, and one transposed.
Tensor shuffled(const Job& in) {
  using State = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;
  const auto step = [](const State& s) {
    const auto& [i, a, b, c, d, e] = s;
    return State{i + 1, b, c, a, (d + e).t(), d};
  };
  const auto [i, a, b, c, d, e] =
      while_loop([&](const State& s) { return std::get<0>(s) < in.n; }, step,
                 State{in.n * 0, in.x, in.x + 1, in.x + 2, in.x, in.x}, 100);
  return at::stack({a, b, c, d, e});
}

Tensor shuffled_by_hand(const Tensor& x, std::int64_t n) {
  std::vector<Tensor> s{x, x + 1, x + 2, x, x};
  for (std::int64_t i = 0; i < n; ++i) s = {s[1], s[2], s[0], (s[3] + s[4]).t(), s[3]};
  return at::stack(s);
}

struct Mixed {
  reprise::Value<std::int64_t> i;
  reprise::Static<int> stride;
  reprise::InPlace log;
  std::optional<Tensor> none;
  std::map<std::string, std::vector<Tensor>> parts;
};

/// Writes to `log` in each iteration.
Tensor over_any_bundle(const Job& in, const Tensor& log) {
  const auto step = [](Mixed s) {
    std::vector<Tensor>& pair = s.parts.at("pair");
    pair[0].mul_(s.stride.value());
    std::swap(pair[0], pair[1]);
    s.log.tensor().add_(pair[0].sum());
    s.i.tensor().add_(1);
    return s;
  };
  const Mixed end = while_loop([&](const Mixed& s) { return s.i.tensor() < in.n; }, step,
                               Mixed{0, 2, log, {}, {{"pair", {in.x, -in.x}}}}, 100);
  return end.parts.at("pair")[0] + end.i.tensor();
}

/// A loop in a branch in a loop, and so on.
Tensor nested(const Job& in, const Tensor& x, int depth) {
  if (depth == 0) return x * 0.5 + 1;
  const auto inner = [&](const Tensor& y) { return nested(in, y + 0.25, depth - 1); };
  return depth % 2 == 0 ? times(in.n.clamp_max(depth > 12 ? 2 : 1), x, inner)
                        : maybe(in.n * 4 > depth, x, inner);
}

TEST_CASE("outside a graph while_loop and cond are plain host code") {
  CHECK_EQ(collatz(number(27, at::kCPU), 1000).item<std::int64_t>(), 111);
  CHECK_EQ(collatz(number(1, at::kCPU), 1000).item<std::int64_t>(), 0);
  CHECK_EQ(collatz(number(27, at::kCPU), 40).item<std::int64_t>(), 40);
  CHECK_EQ(collatz(number(27, at::kCPU), 0).item<std::int64_t>(), 0);
  for (const std::int64_t n : {0, 1, 5})
    CHECK(same(shuffled(job(n, at::kCPU)), shuffled_by_hand(job(n, at::kCPU).x, n)));
  int taken = 0;
  cond(at::ones({1, 1}, at::kBool), [&] { taken += 1; }, [&] { taken += 10; });
  CHECK_EQ(taken, 1);

  const Tensor x = at::full({}, 2.0).requires_grad_();
  maybe(x > 0, times(number(2, at::kCPU), x, [](auto& y) { return y * y; }), [](auto& y) {
    return y * 3;
  }).backward();
  CHECK_EQ(x.grad().item<float>(), 96);
}

TEST_CASE("the state and the results share memory with nothing") {
  const Tensor outside = at::ones({4});
  const Tensor initial = at::zeros({4});
  const auto step = [&](const Tensor& x) { return x.add_(1), outside; };
  times(number(3, at::kCPU), initial, step).add_(5);
  maybe(initial.any(), outside, at::neg).add_(5);
  CHECK(same(outside, at::ones({4})));
  CHECK(same(initial, at::zeros({4})));
  CHECK(maybe(outside.any(), at::ones({2, 3}), at::t).is_contiguous());
}

TEST_CASE("check passes loops and branches on the CPU, and leaves no trace of them") {
  const Tensor log = at::zeros({}), table = at::ones({4, 8});
  const auto body = [&](const Job& in) {
    const auto row = [&] {
      return log.add_(1), table.index_select(0, in.n.view({1}))[0] + table[in.n];
    };
    const Tensor y = cond(in.n < 4, row, [&] { return in.x[0]; });
    return shuffled(in) + collatz(in.n + 1, 50) + nested(in, in.x, 16) + y + at::rand_like(y);
  };
  for (const std::int64_t n : {0, 3, 9})
    CHECK_EQ(c10::Join("\n", reprise::check(body, job(n, at::kCPU))), "");
  CHECK_EQ(log.item<float>(), 0);
  const auto net = reprise::graphed<Job>(shuffled);
  CHECK(same(or_throw(net(job(2, at::kCPU))), shuffled_by_hand(job(2, at::kCPU).x, 2)));
}

#if REPRISE_HAS_CUDA
using test::check_paths;
using test::gpu;

TEST_CASE("the kernel that decides compiles") {
  CHECK_NOTHROW(
      reprise::detail::check_compiles(reprise::detail::decision_source(), "reprise_decide"));
}

GPU_TEST("one graph serves any number of iterations, whatever the example had") {
  for (const std::int64_t first : {0, 1, 2, 30}) {
    const auto body = [](const Job& in) { return times(in.n, in.x.sin(), squash, 40) * 2; };
    const reprise::Report report = check_paths(body, first, {0, 1, 2, 3, 17, 40, 41, 0});
    CHECK_EQ(report.loops, 1);
    CHECK(report.breaks.empty());
    CHECK_EQ(c10::Join("\n", report.blockers).find("hidden state"), std::string::npos);
  }
}

GPU_TEST("max_iterations ends a loop") {
  for (const std::int64_t most : {0, 1, 40, 1000}) {
    auto graph =
        or_throw(reprise::capture([&](const Tensor& n) { return collatz(n, most); }, number(6)));
    CHECK_EQ(or_throw(graph(number(27))).item<std::int64_t>(), std::min<std::int64_t>(most, 111));
    CHECK_EQ(or_throw(graph(number(0))).item<std::int64_t>(), most);
  }
}

GPU_TEST("a step may return its fields in any order") {
  for (const bool fuse : {false, true}) {
    auto graph = or_throw(reprise::capture(shuffled, job(1), {.fuse = fuse}));
    for (const std::int64_t n : {0, 1, 2, 7})
      CHECK(same(or_throw(graph(job(n))), shuffled_by_hand(job(n).x, n)));
  }
}

GPU_TEST("the state is any bundle") {
  const Tensor log = at::zeros({}, gpu()), twin = log.clone();
  auto graph =
      or_throw(reprise::capture([&](const Job& in) { return over_any_bundle(in, log); }, job(0)));
  for (const std::int64_t n : {3, 0, 6}) {
    CHECK(same(or_throw(graph(job(n))), over_any_bundle(job(n), twin)));
    CHECK(same(log, twin));
  }
  CHECK_NE(log.item<float>(), 0);
}

GPU_TEST("a graph takes either branch, whichever of them only hands on a tensor") {
  using Branch = Tensor (*)(const Tensor&);
  const Branch branches[] = {
      // NOLINT(*-avoid-c-arrays)
      squash, [](const Tensor& x) { return x.cos().t(); }, [](const Tensor& x) { return x; },
      [](const Tensor& x) { return x.t(); }};
  const auto back =
      c10::make_scope_exit([] { reprise::detail::without_else_for_testing() = false; });
  for (std::size_t i = 0; i < 20; ++i) {
    INFO("pair ", i);
    reprise::detail::without_else_for_testing() = i >= 16;
    const auto body = [&](const Job& in) {
      const Tensor x = in.x + 1;
      return cond(
                 in.n > 0, [&] { return branches[i % 4](x); },
                 [&] { return branches[i / 4 % 4](x); }) -
             x;
    };
    CHECK_EQ(check_paths(body, i % 2, {0, 1, 1, 0}).conds, 1);
  }
}

GPU_TEST("a branch may hand on any number of tensors, of any size") {
  for (const auto& [count, size] :
       {std::pair{15, 3}, {16, 3}, {2, 70'001}, {1, 2'000'000}, {1, 0}}) {
    const auto body = [&, count = count, size = size](const Job& in) {
      std::vector<Tensor> parts;
      for (int i = 0; i < count; ++i)
        parts.push_back((at::arange(size + 1, gpu()) + in.n * i)
                            .to(i % 2 == 0 ? at::kFloat : at::kByte)
                            .slice(0, 1));
      const auto doubled = [&] { return at::_foreach_mul(parts, 2); };
      return at::cat(cond(in.n > 1, doubled, [&] { return parts; }));
    };
    check_paths(body, 2, {0, 1, 2, 1});
  }
}

GPU_TEST("writes to outside state happen only on the path taken") {
  const Tensor counts = at::zeros({4}, gpu());
  const auto body = [&](const Job& in) {
    cond(in.n > 2, [&] { counts[0].add_(1); }, [&] { counts[1].add_(1); });
    cond(in.n == 1, [&] { in.x.zero_(); }, [] {});
    cond(in.n == 1, [] {}, [&] { (void)in.x.sin(); });
    cond(in.n == 1, [] {}, [] {});
    times(in.n, in.x, [&](const Tensor& x) {
      counts[2].add_(1);
      cond(counts[2].remainder(3) == 0, [&] { counts[3].add_(1); }, [] {});
      return x;
    });
    return counts + in.x.sum();
  };
  for (const std::int64_t first : {0, 5}) {
    counts.zero_();
    auto graph = or_throw(reprise::capture(body, job(first)));
    CHECK(graph.report().verified);
    CHECK_FALSE(counts.any().item<bool>());
    const Job zeroed = job(1), kept = job(7);
    or_throw(graph(job(0)));
    or_throw(graph(kept));
    const Tensor last = or_throw(graph(zeroed));
    CHECK(same(last, at::tensor({1, 2, 8, 2}, gpu())));
    CHECK_FALSE(zeroed.x.any().item<bool>());
    CHECK(same(kept.x, job(7).x));
  }
}

GPU_TEST("a branch may change its own predicate") {
  const auto back =
      c10::make_scope_exit([] { reprise::detail::without_else_for_testing() = false; });
  for (const bool without_else : {false, true}) {
    reprise::detail::without_else_for_testing() = without_else;
    const auto body = [](const Job& in) {
      const Tensor flag = in.n > 0;
      return cond(flag, [&] { return flag.logical_not_(), in.x + 1; }, [&] { return in.x - 1; });
    };
    check_paths(body, 1, {0, 1});
  }
}

GPU_TEST("loops and branches nest 16 deep") {
  const auto body = [](const Job& in) { return nested(in, in.x, 16); };
  const reprise::Report report = check_paths(body, 1, {0, 1, 3, 4, 5});
  CHECK_EQ(report.loops, 8);
  CHECK_EQ(report.conds, 8);
}

ISOLATED_GPU_TEST("a clause that the example does not reach may index out of range") {
  const Tensor table = at::randn({4, 8}, gpu()), cache = at::zeros({4, 8}, gpu());
  const auto look_up = [&](const Tensor& n) {
    const Tensor index = n.view({1});
    cache.index_copy_(0, index, table.index({index}));
    const Tensor chances = (index < 4).to(at::kFloat);
    return at::embedding(table, index)[0] + table[n] + table.narrow(0, n, 1)[0] +
           at::nll_loss(table[0].view({1, 8}), index * 2) + chances.multinomial(1);
  };
  const auto body = [&](const Job& in) {
    const Tensor y = cond(in.n < 4, [&] { return look_up(in.n); }, [&] { return in.x[0]; });
    const auto step = [&](const Counted& s) { return Counted{s.i + 1, s.x + look_up(s.i)}; };
    return while_loop([](const Counted& s) { return s.i < 4; }, step, Counted{in.n, y}, 10).x;
  };
  for (const std::int64_t first : {9, 3}) check_paths(body, first, {0, 3, 4, 100});
  test::check_process_is_whole();
}

GPU_TEST("operators are fused and overlap inside a loop and a branch") {
  const test::Forced forced;
  const auto wide = [](const Tensor& x) {
    Tensor sum = x;
    for (int i = 1; i <= 4; ++i) sum = sum + (x * i).sin().mm(x).cumsum(0).cos();
    return (sum * 0.2 + 0.1).tanh();
  };
  for (const bool loop : {true, false}) {
    const auto body = [&](const Job& in) {
      return loop ? times(in.n, in.x, wide) : maybe(in.n > 0, in.x, wide);
    };
    const reprise::Report report =
        check_paths(body, 0, {0, 1, 9}, {.overlap = reprise::Overlap::on});
    INFO(report);
    CHECK(report.overlapped);
    CHECK(test::fuses(report, "aten::tanh"));
    // The last kernel stores the result where the next iteration, or the rest, reads it.
    CHECK(std::ranges::any_of(report.fusions, [](const reprise::Fusion& fusion) {
      return std::ranges::count(fusion.operators, "aten::tanh") > 0 &&
             std::ranges::count(fusion.operators, "aten::copy_") > 0;
    }));
  }
}

GPU_TEST("frozen work leaves a loop, but its updates do not") {
  const test::Forced forced;
  const Tensor weight = at::randn({8, 8}, gpu()), ballast = at::ones({1024}, gpu());
  const auto body = [&](const Job& in) {
    const Tensor sum = weight * 2;
    cond(in.n > 1, [&] { sum.add_(weight); }, [] {});
    const Tensor chosen =
        cond(in.n > 2, [&] { return weight + 1; }, [&] { return weight.alias(); });
    const Tensor grown = times(in.n, weight, [&](const Tensor& x) { return x.add_(weight.exp()); });
    return times(in.n, in.x * ballast[0], [&](const Tensor& x) { return x * weight.sin(); }) + sum +
           chosen + grown * ballast.sum();
  };
  CHECK_GE(check_paths(body, 2, {0, 1, 2, 5, 0}, {.freeze = true}).frozen_operators, 3);
}

GPU_TEST("fast numerics serve in a loop") {
  const test::Forced forced;
  const Tensor kernel = at::randn({4, 4, 3, 3}, gpu()) / 6;
  const auto step = [&](const Tensor& x) {
    const Tensor y = at::conv2d(at::conv2d(x, kernel, {}, 1, 1).tanh(), kernel, {}, 1, 1);
    return y / (1 + y.square().mean());
  };
  const auto body = [&](const Job& in) { return times(in.n, in.x.view({1, 4, 4, 4}), step); };
  auto graph = or_throw(reprise::capture(body, job(2), test::fast));
  INFO(graph.report());
  CHECK(graph.report().fast);
  for (const std::int64_t n : {0, 1, 5})
    CHECK(test::close(or_throw(graph(job(n))), body(job(n)), 1e-2));
}

GPU_TEST("libraries and other streams work in a clause") {
  const reprise::Stream side = or_throw(reprise::Stream::create(at::kCUDA));
  const auto step = [&](const Tensor& x) {
    Tensor sorted;
    {
      const reprise::StreamScope scope{side};
      sorted = std::get<0>(x.sort());
    }
    const Tensor q = x.view({1, 1, 8, 8});
    return at::fft_irfft(at::fft_rfft(sorted)) * 0.5 +
           at::scaled_dot_product_attention(q, q, q).view({8, 8});
  };
  check_paths([&](const Job& in) { return step(times(in.n, step(in.x), step)); }, 0, {0, 1, 6});
}

GPU_TEST("a GraphCapture takes loops and branches, and replays them in place") {
  auto scope = or_throw(reprise::GraphCapture<Tensor>::begin(number(1)));
  const Tensor steps = collatz(scope.inputs(), 1000);
  auto graph = or_throw(std::move(scope).finish(steps));
  CHECK_EQ(or_throw(graph(number(27))).item<std::int64_t>(), 111);
  graph.inputs().fill_(6);
  or_throw(graph.replay());
  CHECK_EQ(graph.outputs().item<std::int64_t>(), 8);
}
#endif

}  // namespace flow_test
