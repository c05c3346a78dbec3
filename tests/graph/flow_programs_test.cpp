// Random programs of loops and branches, against the same programs with the host's `while` and
// `if`.

#include <random>
#include <vector>

#include "support/flow.hpp"
#include "support/test.hpp"

namespace flow_programs_test {

using at::Tensor;
using reprise::or_throw;
using test::Job;
using test::job;
using test::same;
using Values = std::vector<Tensor>;

/// Each clause starts from a seed of its own, and so is the same whenever it runs.
struct Program {
  bool by_hand;
  Tensor n;
  Tensor outside;

  [[nodiscard]] Values clause(unsigned seed, Values v, int depth) const {
    std::minstd_rand random{seed * 7919 + 1};
    const auto pick = [&](std::size_t count) { return (random() >> 8U) % count; };
    for (std::size_t left = depth == 0 ? 6 : pick(5); left > 0; --left) {
      const std::size_t to = pick(v.size());
      const Tensor a = v[pick(v.size())], b = v[pick(v.size())];
      const auto inner = static_cast<unsigned>(random());
      switch (pick(depth == 0 ? 14 : depth < 3 ? 10 : 8)) {
        case 0:
          v[to] = (a * 0.5 + b).sin();
          break;
        case 1:
          v[to] = a.contiguous().mm(b.contiguous()).tanh();
          break;
        case 2:
          v[to] = a.t();
          break;
        case 3:
          std::swap(v[to], v[pick(v.size())]);
          break;
        case 4:
          v[to] = a - at::rand({8, 8}, a.options());
          break;
        case 5:
          outside.mul_(0.5).add_(a);
          break;
        case 6:
          v[to] = a.roll(1, 0) - outside;
          break;
        case 7:
          v[to] = a[1].expand({8, 8});
          break;
        case 8:
        case 10:
        case 12:
          v = branch(inner, a[0][1] > b[2][3], v, depth + 1);
          break;
        default:
          v = loop(inner, v, depth + 1);
      }
    }
    return v;
  }

  [[nodiscard]] Values branch(unsigned seed, const Tensor& holds, const Values& v,
                              int depth) const {
    if (by_hand) return clause(holds.item<bool>() ? seed : seed + 1, v, depth);
    return reprise::cond(
        holds, [&] { return clause(seed, v, depth); }, [&] { return clause(seed + 1, v, depth); });
  }

  [[nodiscard]] Values loop(unsigned seed, const Values& v, int depth) const {
    using State = std::pair<Tensor, Values>;
    constexpr std::int64_t most = 4;
    const auto goes_on = [&](const State& s) { return s.first + (s.second[0][0][0] > 0) < n; };
    const auto step = [&](const State& s) {
      return State{s.first + 1, clause(seed, s.second, depth)};
    };
    State state{n * 0, v};
    if (!by_hand) return reprise::while_loop(goes_on, step, state, most).second;
    for (int i = 0; i < most && goes_on(state).item<bool>(); ++i) state = step(state);
    return state.second;
  }
};

Tensor run(unsigned seed, bool by_hand, const Job& in, const Tensor& outside) {
  return at::stack(Program{by_hand, in.n, outside}.clause(seed, {in.x, -in.x, in.x.cos()}, 0));
}

/// `call` is to equal the program by hand, in its result and in what it leaves in `outside`.
void check_calls(unsigned seed, const Tensor& outside,
                 const std::function<Tensor(const Job&)>& call) {
  const Tensor twin = at::zeros_like(outside);
  for (const std::int64_t n : {3, 0, 1, 6, 2}) {
    INFO("program ", seed, " with ", n);
    at::manual_seed(n);
    const Tensor actual = call(job(n, outside.device()));
    at::manual_seed(n);
    CHECK(same(actual, run(seed, true, job(n, outside.device()), twin)));
    CHECK(same(outside, twin));
  }
}

TEST_CASE("random loops and branches pass the check, and equal the host's") {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const Tensor outside = at::zeros({8, 8});
    const auto body = [&](const Job& in) { return run(seed, false, in, outside); };
    CHECK_EQ(c10::Join("\n", reprise::check(body, job(seed % 4, at::kCPU))), "");
    check_calls(seed, outside, body);
  }
}

#if REPRISE_HAS_CUDA
GPU_TEST("graphs of random loops and branches equal the host's") {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const Tensor outside = at::zeros({8, 8}, test::gpu());
    const auto overlap = seed % 2 == 0 ? reprise::Overlap::on : reprise::Overlap::automatic;
    auto graph =
        or_throw(reprise::capture([&](const Job& in) { return run(seed, false, in, outside); },
                                  job(seed % 5), {.overlap = overlap, .freeze = seed % 3 == 0}));
    INFO(graph.report());
    CHECK(graph.report().verified);
    // The comparison with eager would hide a wrong rewrite by dropping it.
    CHECK_EQ(c10::str(graph.report()).find("differed"), std::string::npos);
    check_calls(seed, outside, [&](const Job& in) { return or_throw(graph(in)); });
  }
}
#endif

}  // namespace flow_programs_test
