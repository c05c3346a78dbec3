// What `while_loop` and `cond` refuse. The CPU shows most of it as a GPU does.

#include <stdexcept>

#include "support/flow.hpp"
#include "support/gpu.hpp"

#if REPRISE_HAS_CUDA
#include <ATen/cuda/CUDAGraph.h>
#endif

#include "support/test.hpp"

namespace flow_checks_test {

using at::Tensor;
using reprise::cond;
using reprise::Error;
using reprise::or_throw;
using reprise::while_loop;
using test::Counted;
using test::Job;
using test::job;
using test::maybe;
using test::times;
using Body = std::function<Tensor(const Job&)>;

Error thrown_by(const std::function<void()>& work) {
  try {
    work();
  } catch (const reprise::Exception& thrown) {
    return thrown.error();
  }
  return {reprise::Errc::cuda_error, "nothing was thrown"};
}

TEST_CASE("a plain call refuses a bad predicate, limit or state") {
  const Job in = job(2, at::kCPU);
  const auto step = [&](const auto& f) { return thrown_by([&] { times(in.n, in.x, f); }); };
  CHECK_ERROR(thrown_by([&] { maybe(in.n, in.x, at::neg); }), invalid_argument, "predicate", "Long",
              "one bool");
  CHECK_ERROR(thrown_by([&] { maybe(in.x > 0, in.x, at::neg); }), invalid_argument, "[8, 8]");
  CHECK_ERROR(thrown_by([&] { maybe({}, in.x, at::neg); }), invalid_argument, "undefined");
  CHECK_ERROR(thrown_by([&] { times(in.x, in.x, at::neg); }), invalid_argument, "while_loop");
  CHECK_ERROR(thrown_by([&] { times(in.n, in.x, at::neg, -1); }), invalid_argument,
              "max_iterations");
  CHECK_ERROR(step([](const Tensor& x) { return x[0]; }), invalid_argument, "state `x`",
              "shape [8, 8] before the step, and [8] after");
  CHECK_ERROR(step([](const Tensor& x) { return x.to(at::kDouble); }), invalid_argument,
              "state `x`", "float", "double");
  CHECK_ERROR(step([](const Tensor&) { return Tensor{}; }), invalid_argument, "`x` is undefined");
  CHECK_ERROR(step([](const Tensor& x) { return x.to_sparse(); }), invalid_argument, "strided");

  const auto always = [&](const auto& /*state*/) { return in.n > 0; };
  using List = std::vector<Tensor>;
  CHECK_ERROR(thrown_by([&] {
                while_loop(always, [](const List& s) { return List{s[0], s[0]}; }, List{in.x}, 5);
              }),
              invalid_argument, "length 1 before the step, and length 2");
  using reprise::InPlace;
  CHECK_ERROR(thrown_by([&] {
                while_loop(
                    always, [](const InPlace& s) { return InPlace{s.tensor() + 1}; }, InPlace{in.x},
                    5);
              }),
              invalid_argument, "InPlace");
}

/// The same error comes whether the example reaches the clause or not.
void check_refusals(at::Device device) {
  for (const std::int64_t n : {0, 3}) {
    INFO("the example has ", n);
    const auto refusal = [&](const Body& body) {
      const std::vector<Error> errors = reprise::check(body, job(n, device));
      return errors.empty() ? Error{reprise::Errc::cuda_error, "no obstacle"} : errors.front();
    };
    const auto in_loop = [&](const auto& step) {
      return refusal([&](const Job& in) { return times(in.n, in.x, step); });
    };
    const auto in_branch = [&](const auto& step) {
      return refusal([&](const Job& in) { return maybe(in.n > 0, in.x, step); });
    };

    const auto narrows = [](const Tensor& x) { return x.slice(0, 1); };
    CHECK_ERROR(in_loop(narrows), invalid_argument, "state `x` has shape [8, 8]", "[7, 8]");
    CHECK_ERROR(in_branch(narrows), invalid_argument, "branches", "[7, 8] from `if_true`",
                "[8, 8] from `if_false`");
    CHECK_ERROR(in_branch([](const Tensor& x) { return x > 0; }), invalid_argument, "dtype bool");

    const auto waits = [](const Tensor& x) { return x * x.any().item<bool>(); };
    CHECK_ERROR(in_loop(waits), host_sync, "aten::item");
    CHECK_ERROR(in_branch([](const Tensor& x) { return x + x.nonzero().sum(); }), host_sync,
                "aten::nonzero");

    CHECK_ERROR(refusal([](const Job& in) {
                  int i = 0;
                  return times(in.n, in.x, [&](const Tensor& x) { return x * ++i; });
                }),
                host_value_changes, "iterations", "aten::mul", "(1, then 2)", "the state");
    CHECK_ERROR(refusal([](const Job& in) {
                  Tensor sum = in.x * 0;
                  return times(in.n, in.x, [&](const Tensor& x) { return sum = sum + x; });
                }),
                invalid_argument, "made inside reprise::while_loop", "aten::add");
    CHECK_ERROR(refusal([](const Job& in) {
                  Tensor y = in.x;
                  cond(in.n > 0, [&] { y = in.x + 1; }, [] {});
                  return y;
                }),
                invalid_argument, "made inside reprise::cond", "return statement");
    for (const int changed : {1, 2, 3, 4}) {
      CHECK_ERROR(refusal([&](const Job& in) {
                    int factor = 1;
                    const auto set = [&](int place) {
                      factor = (changed & place) != 0 ? 2 * place : factor;
                    };
                    cond(in.n > 0, [&] { set(1); }, [&] { set(2); });
                    const Tensor y = times(in.n, in.x, [&](const Tensor& x) { return set(4), x; });
                    return y * factor;
                  }),
                  host_value_changes, "changes a variable", "aten::mul");
    }
    Tensor kept;
    CHECK_ERROR(in_branch([&](const Tensor& x) { return kept = x + 1; }), invalid_argument,
                "a variable outside it");
    CHECK_ERROR(in_loop([&](const Tensor& x) { return kept = x, x + 1; }), invalid_argument,
                "a variable outside it");
    std::int64_t most = 5;
    CHECK_ERROR(refusal([&](const Job& in) { return times(in.n, in.x, at::neg, ++most); }),
                host_value_changes, "max_iterations");

    const auto throws = [](const Tensor&) -> Tensor { throw std::runtime_error{"mine"}; };
    CHECK_ERROR(in_branch(throws), body_threw, "mine");
    CHECK_ERROR(refusal([&](const Job& in) {
                  try {
                    return times(in.n, in.x, throws);
                  } catch (const std::runtime_error&) {
                    return in.x + 1;
                  }
                }),
                invalid_state, "catches an exception", "while_loop");

    const std::function<Tensor(const Job&, int)> nest = [&](const Job& in, int depth) {
      return depth == 0 ? in.x : maybe(in.n > 0, in.x, [&](auto&) { return nest(in, depth - 1); });
    };
    CHECK_ERROR(refusal([&](const Job& in) { return nest(in, 17); }), limit_exceeded, "16");

    const Tensor weight = at::ones({8, 8}, device).requires_grad_();
    const auto scales = [&](const Tensor& x) { return x * weight; };
    const auto backward = [&](const Body& body) {
      return refusal([&](const Job& in) {
        return torch::autograd::grad({(body(in) + weight).sum()}, {weight})[0];
      });
    };
    const char* through = "backward through reprise::while_loop or cond";
    CHECK_ERROR(backward([&](const Job& in) { return times(in.n, in.x, scales); }), body_threw,
                through);
    CHECK_ERROR(backward([&](const Job& in) { return times(in.n, weight, at::neg); }), body_threw,
                through);
    CHECK_ERROR(backward([&](const Job& in) { return maybe(in.n > 0, in.x, scales); }), body_threw,
                through);
    CHECK_ERROR(backward([&](const Job& in) {
                  const Tensor y = in.x + 1, row = y[0];
                  cond(in.n > 0, [&] { row.mul_(weight[0]); }, [] {});
                  return row;
                }),
                body_threw, through);
    // The second field gets its history only in the second iteration.
    CHECK_ERROR(backward([&](const Job& in) {
                  using Pair = std::pair<Tensor, Tensor>;
                  return while_loop([&](const Pair&) { return in.n > 0; },
                                    [&](const Pair& s) { return Pair{scales(in.x), s.first}; },
                                    Pair{in.x, in.x}, 3)
                      .second;
                }),
                body_threw, through);
  }
}

TEST_CASE("check names what a loop or a branch cannot have") { check_refusals(at::kCPU); }

#if REPRISE_HAS_CUDA
GPU_TEST("a capture names what a loop or a branch cannot have") {
  check_refusals(at::kCUDA);
  test::check_process_is_whole();
}

GPU_TEST("the host's tensors are refused in a loop, but its predicates are its own") {
  const auto on_cpu = [](const Job& in) {
    const auto step = [](const Counted& s) { return Counted{s.i + 1, s.x * 2}; };
    return while_loop([](const Counted& s) { return s.x.sum() < 1e3; }, step,
                      Counted{test::number(0, at::kCPU), in.x}, 9)
        .x;
  };
  CHECK_ERROR(reprise::capture(on_cpu, job(1)), host_tensor, "state `i` is not on cuda");

  const auto scaled = [](const Job& in) {
    return maybe(in.x.sum() > 0, in.x, [&](const Tensor& x) { return x * in.n.to(at::kCUDA); });
  };
  const auto exec = test::captured(scaled, Job{at::ones({8}), job(1).x});
  const Job other{at::full({8}, 3.0), job(1).x.abs()};
  CHECK(test::same(or_throw(exec(other)), scaled(other)));

  const auto unrolled = [](const Job& in) {
    return times(test::number(3, at::kCPU), in.x, [](const Tensor& x) { return x * 2; });
  };
  CHECK_EQ(test::check_paths(unrolled, 1, {2}).loops, 0);
}

ISOLATED_GPU_TEST("a GraphCapture refuses what a loop cannot have") {
  const auto refusal = [](const Body& body) {
    return thrown_by([&] {
      auto scope = or_throw(reprise::GraphCapture<Job>::begin(job(1)));
      const Tensor out = body(scope.inputs());
      or_throw(std::move(scope).finish(out));
    });
  };
  CHECK_ERROR(refusal([](const Job& in) {
                return times(in.n, in.x, [](const Tensor& x) { return x * x.any().item<bool>(); });
              }),
              host_sync, "aten::item");
  CHECK_ERROR(refusal([](const Job& in) {
                Tensor sum = in.x * 0;
                return times(in.n, in.x, [&](const Tensor& x) { return sum = sum + x; });
              }),
              host_value_changes, "drops a tensor");
  CHECK_ERROR(refusal([](const Job& in) {
                return times(in.n, in.x, [](const Tensor& x) {
                  C10_CUDA_CHECK(
                      cudaLaunchHostFunc(c10::cuda::getCurrentCUDAStream(), [](void*) {}, nullptr));
                  return x + 1;
                });
              }),
              capture_failed, "host function");
  test::check_process_is_whole();
}

ISOLATED_GPU_TEST("a capture by hand is told that it cannot have a loop") {
  const Job in = job(2);
  times(in.n, in.x, at::neg);
  const c10::cuda::CUDAStreamGuard stream{c10::cuda::getStreamFromPool()};
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  CHECK_ERROR(thrown_by([&] { times(in.n, in.x, at::neg); }), host_sync, "reprise::capture");
  CHECK_ERROR(thrown_by([&] { maybe(in.n > 0, in.x, at::neg); }), host_sync, "reprise::capture");
  graph.capture_end();
}
#endif

}  // namespace flow_checks_test
