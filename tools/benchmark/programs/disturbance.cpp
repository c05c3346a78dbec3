// Whether using reprise slows a graph that the process had before. Launches on a second stream do,
// for good, which the last row shows.
#include "reprise/train.hpp"
#include "suite.hpp"
#include "with_reprise.hpp"
#include "workloads.hpp"

namespace {

using bench::Tensors;
using reprise::or_throw;

void train() {
  const at::Tensor weight = bench::random_weight(256, 256).requires_grad_();
  reprise::AdamW optimizer{Tensors{weight}};
  auto step = reprise::train_step<at::Tensor>(
      [&](const at::Tensor& x) { return at::dropout(x.mm(weight), 0.1, true).square().mean(); },
      optimizer);
  for (int i = 0; i < 10; ++i) or_throw(step(at::randn({64, 256}, at::kCUDA)));
  TORCH_CHECK(step.stats().captures == 1, "the step was not captured");
}

void measure(bench::Suite& suite) {
  const bench::Workload decode = bench::decode_step();
  const bench::Body& body = decode.body;
  const Tensors in = decode.random_inputs();
  bench::HandWritten hand{body, in};
  const auto latency = [&] { return bench::medians({[&] { hand(in); }}, {}, 0.2)[0]; };
  latency();  // Brings the clocks up.
  const double before = latency();
  const auto after = [&](const std::string& name, const bench::Call& action,
                         const std::optional<bench::Target>& target = bench::at_most(1.03)) {
    action();
    const double now = latency();
    suite.row(name, {before, now, now / before}, target);
  };

  after("capture", [&] { or_throw((*bench::captured(body, in))(in)); });
  after("check", [&] { TORCH_CHECK(reprise::check(body, in).empty(), "there is an obstacle"); });
  after("GraphCapture", [&] {
    auto scope = or_throw(reprise::GraphCapture<Tensors>::begin(in));
    const Tensors out = body(scope.inputs());
    or_throw(or_throw(std::move(scope).finish(out))(in));
  });
  after("graphed, with 30 shapes", [] {
    auto net = reprise::graphed<Tensors>(bench::mlp(1).body);
    for (int64_t rows = 1; rows <= 30; ++rows) {
      const Tensors in = bench::normal({rows, 256})();
      or_throw(net.prepare({in}));
      or_throw(net(in));
    }
    TORCH_CHECK(net.stats().captures == 30, "not every shape was captured");
  });
  after("train_step", train);
  after(
      "one eager call on a second stream",
      [&] {
        const reprise::StreamScope scope{or_throw(reprise::Stream::create())};
        body(in);
      },
      std::nullopt);
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv};
  suite.table("A hand-written decode graph before and after, us", {"before", "after", "ratio"});
  suite.run("decode", [&] { measure(suite); });
  return suite.finish();
}
