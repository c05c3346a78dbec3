// Elementwise beside libtorch's jiterator and the unfused operators. kernels_cupy.py measures CuPy
// on the same workloads.
#include <ATen/cuda/jiterator.h>

#include <algorithm>
#include <string>
#include <vector>

#include "decode.hpp"
#include "reprise/kernel.hpp"
#include "reprise/reprise.hpp"
#include "suite.hpp"

namespace {

using bench::Tensors;
using bench::Timing;
using reprise::Elementwise;
using reprise::or_throw;

/// One function of two tensors, in each contender's language.
struct Function {
  std::string name;
  std::string expression;
  at::Tensor (*unfused)(const at::Tensor& x, const at::Tensor& y);
};

/// Calls of the unfused operators, the jiterator and reprise, whose results have been compared.
std::vector<bench::Call> contenders(const Function& function, const at::Tensor& x,
                                    const at::Tensor& y) {
  const Elementwise fused = or_throw(Elementwise::compile("x, y => " + function.expression));
  const std::string code = c10::str("template <typename T> T ", function.name,
                                    "(T x, T y) { return ", function.expression, "; }");
  const std::vector<std::function<at::Tensor()>> ways{
      [=] { return function.unfused(x, y); },
      [=, tensors = c10::SmallVector<at::Tensor>{x, y}] {
        return at::cuda::CompileAndLaunchKernel(code, function.name, 1, tensors, {}, false)[0];
      },
      [=] { return or_throw(fused(x, y)); }};
  const double tolerance = x.scalar_type() == at::kFloat ? 1e-5 : 2e-2;
  bench::require_close("jiterator", {ways[1]()}, {ways[0]()}, tolerance);
  bench::require_close("reprise", {ways[2]()}, {ways[0]()}, tolerance);
  return {ways.begin(), ways.end()};
}

/// Counts the bytes that the function must move, whatever a contender really moves.
void bandwidth(bench::Suite& suite, const Function& function, at::ScalarType dtype,
               bool broadcast) {
  const auto options = at::device(at::kCUDA).dtype(dtype);
  const auto rows = static_cast<int64_t>((size_t{1} << 17) / c10::elementSize(dtype));
  const at::Tensor x = at::randn({rows, 4096}, options);  // 512 MiB, far beyond any cache.
  const at::Tensor y = broadcast ? at::randn({4096}, options) : at::randn_like(x);
  const at::Tensor copy = at::empty_like(x);
  auto calls = contenders(function, x, y);
  calls.emplace_back([&] { copy.copy_(x); });

  constexpr int burst = 8;  // Hides the launch and the sync.
  for (auto& call : calls) {
    call = [once = call] {
      for (int i = 0; i < burst; ++i) once();
    };
  }
  const auto us = bench::medians(calls, Timing::latency, 0.2);
  const auto rate = [&](size_t i, size_t bytes) { return 1e-3 * burst * bytes / us[i]; };
  const size_t moved = (2 * x.nbytes()) + y.nbytes();
  const double copied = rate(3, 2 * x.nbytes());
  suite.row(c10::str(function.name, ", ", dtype, broadcast ? ", broadcast row" : ""),
            {copied, rate(0, moved), rate(1, moved), rate(2, moved), rate(2, moved) / copied},
            broadcast ? std::nullopt : std::optional{bench::at_least(0.9)});
}

void host_time(bench::Suite& suite, const Function& function, bool broadcast) {
  const at::Tensor x = at::randn({64, 64}, at::kCUDA);
  const at::Tensor y = broadcast ? at::randn({64}, at::kCUDA) : at::randn_like(x);
  const auto us = bench::medians(contenders(function, x, y), Timing::host);
  suite.row(function.name + (broadcast ? ", broadcast row" : ""),
            {us[0], us[1], us[2], us[1] / us[2]}, bench::at_least(1));
}

void decode(bench::Suite& suite) {
  const Elementwise turn =
      or_throw(Elementwise::compile("a, b, cos, sin => (a * cos - b * sin, b * cos + a * sin)"));
  const Elementwise gate = or_throw(Elementwise::compile("gate, up => gate * sigmoid(gate) * up"));
  const bench::Decoder plain;
  bench::Decoder fused = plain;
  fused.rotary = [&](const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
    constexpr int64_t half = bench::Decoder::head_size / 2;
    const auto halves = x.chunk(2, -1);
    at::Tensor turned = at::empty_like(x);
    or_throw(turn.into(turned.chunk(2, -1), halves[0], halves[1], cos.narrow(-1, 0, half),
                       sin.narrow(-1, 0, half)));
    return turned;
  };
  fused.gated = [&](const at::Tensor& x, const at::Tensor& up) { return or_throw(gate(x, up)); };

  const Tensors inputs = plain.random_inputs();
  const auto body_of = [](const bench::Decoder& model) -> bench::Body {
    return [&model](const Tensors& in) { return Tensors{model(in[0], in[1])}; };
  };
  const bench::Body plain_body = body_of(plain);
  const bench::Body fused_body = body_of(fused);
  auto plain_graph = or_throw(reprise::capture(plain_body, inputs));
  auto fused_graph = or_throw(reprise::capture(fused_body, inputs));
  // The fused kernels round to bfloat16 once, where the operators round after each step.
  bench::require_close("fused", fused_body(inputs), plain_body(inputs), 5e-2);
  bench::require_close("the graph", or_throw(plain_graph(inputs)), plain_body(inputs), 1e-2);
  bench::require_close("the fused graph", or_throw(fused_graph(inputs)), fused_body(inputs), 1e-2);

  const auto us = bench::medians({[&] { plain_body(inputs); }, [&] { fused_body(inputs); },
                                  [&] { or_throw(plain_graph(inputs)); },
                                  [&] { or_throw(fused_graph(inputs)); }});
  suite.row("eager", {us[0], us[1], us[0] / us[1]});
  suite.row("captured by reprise", {us[2], us[3], us[2] / us[3]});
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv};
  const std::vector<Function> functions{
      {"multiply_add", "x * y + x",
       [](const at::Tensor& x, const at::Tensor& y) { return x * y + x; }},
      {"gated", "x / (T(1) + exp(-x)) * y",
       [](const at::Tensor& x, const at::Tensor& y) { return at::silu(x) * y; }},
      {"sin_cos", "sin(cos(x)) * y",
       [](const at::Tensor& x, const at::Tensor& y) { return x.cos().sin() * y; }}};

  suite.table("Elementwise bandwidth, GB/s",
              {"copy", "unfused", "jiterator", "reprise", "of copy"});
  suite.run("bandwidth", [&] {
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      for (const Function& function : functions) bandwidth(suite, function, dtype, false);
    }
    bandwidth(suite, functions[0], at::kFloat, true);
  });
  suite.table("Elementwise host time per call, us",
              {"unfused", "jiterator", "reprise", "vs jiterator"});
  suite.run("host_time", [&] {
    for (const bool broadcast : {false, true}) host_time(suite, functions[2], broadcast);
  });
  suite.table("Decode step with rotary embedding and gated activation fused, us",
              {"operators", "fused", "speed-up"});
  suite.run("fusion", [&] { decode(suite); });
  return suite.finish();
}
