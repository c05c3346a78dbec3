// What a break costs, and a detector whose last part depends on the data.
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>

#include <set>

#include "suite.hpp"
#include "with_reprise.hpp"

namespace {

using at::Tensor;
using bench::Tensors;
using reprise::or_throw;

/// Twenty products with `interrupt` after each, against the same without it, and against it alone.
void cost_of_break(bench::Suite& suite, const std::string& name,
                   const std::function<Tensor(const Tensor&)>& prepare,
                   const std::function<void(const Tensor&)>& interrupt) {
  constexpr int count = 20;
  const Tensor weight = at::randn({32, 32}, at::kCUDA) / 6;
  const auto body_with = [&](bool breaks) -> bench::Body {
    return [&, breaks](const Tensors& in) {
      Tensors out{in[0]};
      for (int i = 0; i < count; ++i) {
        out[0] = out[0].mm(weight);
        out.push_back(prepare(out[0]));
        if (breaks) interrupt(out.back());
      }
      return out;
    };
  };
  const Tensors in{at::randn({32, 32}, at::kCUDA)};
  // A chain on both sides, or the graph without breaks would gain from running operators together.
  const reprise::CaptureOptions options{
      .overlap = reprise::Overlap::off, .fuse = false, .breaks = reprise::Breaks::allow};
  const auto whole = bench::captured(body_with(false), in, options);
  const auto broken = bench::captured(body_with(true), in, options);
  TORCH_CHECK(broken->report().breaks.size() == count, name, " is not one break");
  bench::require_close(name, {or_throw((*broken)(in))[0]}, {body_with(true)(in)[0]});

  const Tensor operand = prepare(in[0]);
  const auto us = bench::medians({[&] { or_throw((*whole)(in)); }, [&] { or_throw((*broken)(in)); },
                                  [&] {
                                    for (int i = 0; i < count; ++i) interrupt(operand);
                                  }});
  const double each = (us[1] - us[0]) / count, alone = us[2] / count;
  suite.row(name, {each, alone, each - alone}, bench::at_most(15));
}

/// A one-stage detector: a network, and then a threshold and the suppression of overlapping boxes.
struct Detector {
  Detector() {
    namespace nn = torch::nn;
    int64_t width = 3;
    for (int layer = 0; layer < 40; ++layer) {
      const int64_t next = std::min(16 << (layer / 2), 64);
      const int64_t stride = layer < 6 && layer % 2 == 0 ? 2 : 1;
      network->push_back(nn::Conv2d{nn::Conv2dOptions{width, next, 3}.stride(stride).padding(1)});
      network->push_back(nn::BatchNorm2d{nn::BatchNorm2dOptions{next}.momentum(1)});
      network->push_back(nn::ReLU{});
      width = next;
    }
    network->push_back(nn::Conv2d{width, 4 + 20, 1});
    network->to(at::kCUDA);
    network->forward(at::randn({8, 3, 160, 160}, at::kCUDA));  // Gives batch norm its statistics.
    network->eval();
    threshold = dense(image())[1].quantile(0.85).item<double>();
  }

  static Tensors image() { return {at::randn({1, 3, 160, 160}, at::kCUDA)}; }

  /// A box, a score and a class for each cell.
  Tensors dense(const Tensors& in) {
    const Tensor cells = network->forward(in[0]).flatten(2)[0].t();
    const Tensor centre = cells.slice(1, 0, 2).sigmoid(), size = cells.slice(1, 2, 4).exp() / 20;
    const auto [scores, classes] = cells.slice(1, 4).sigmoid().max(1);
    return {at::cat({centre - size, centre + size}, 1), scores, classes};
  }

  [[nodiscard]] Tensors select(const Tensors& cells) const {
    const Tensor found = (cells[1] > threshold).nonzero().squeeze(1);
    if (found.numel() == 0) return {cells[0].slice(0, 0, 0), cells[1].slice(0, 0, 0), found};
    const auto [scores, order] =
        cells[1].index({found}).topk(std::min<int64_t>(found.numel(), 100));
    const Tensor best = found.index({order}), boxes = cells[0].index({best});
    const Tensor low = boxes.slice(1, 0, 2), high = boxes.slice(1, 2, 4);
    const Tensor common =
        (at::min(high.unsqueeze(1), high) - at::max(low.unsqueeze(1), low)).clamp_min(0).prod(2);
    const Tensor area = (high - low).prod(1);
    const Tensor overlap = common / (area.unsqueeze(1) + area - common);
    const Tensor kept = (overlap.triu(1).amax(0) < 0.5).nonzero().squeeze(1);
    return {boxes.index({kept}), scores.index({kept}), cells[2].index({best.index({kept})})};
  }

  torch::nn::Sequential network;
  double threshold = 0;
};

void detector(bench::Suite& suite) {
  const at::NoGradGuard no_grad;
  Detector model;
  std::vector<Tensors> images(101);
  std::ranges::generate(images, Detector::image);
  const bench::Body dense = [&](const Tensors& in) { return model.dense(in); };
  const bench::Body eager = [&](const Tensors& in) { return model.select(dense(in)); };
  bench::HandWritten graph{dense, images[0]};
  const bench::Body by_hand = [&](const Tensors& in) {
    graph.inputs()[0].copy_(in[0]);
    graph.graph().replay();
    return model.select(graph.outputs());
  };
  const auto captured = bench::calling(bench::captured(dense, images[0]));
  const bench::Body split = [&](const Tensors& in) { return model.select(captured(in)); };
  const auto unchanged = bench::calling(
      std::make_shared<reprise::Graphed<Tensors, Tensors>>(reprise::graphed<Tensors>(eager)));

  std::vector<bench::Call> calls;
  std::set<int64_t> counts;
  for (const bench::Body& run : {eager, by_hand, split, unchanged}) {
    for (const Tensors& image : images) {
      const Tensors expected = eager(image);
      bench::require_close("a contender", run(image), expected);
      counts.insert(expected[0].size(0));
    }
    calls.push_back(bench::in_rotation(run, images));
  }
  TORCH_CHECK(counts.size() >= 10, "the number of detections hardly varies");
  const auto us = bench::medians(calls, bench::Timing::loop, 3);
  suite.row("Detector", {us[0], us[1], us[2], us[3], us[3] / std::min(us[1], us[2])},
            bench::at_most(1.1));
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv};
  suite.table("Cost of a break, us", {"in a graph", "operator and wait", "extra"});
  const auto flag = [](const Tensor& x) { return x.isnan().any(); };
  suite.run("cost", [&] {
    cost_of_break(suite, "item<bool>", flag, [](const Tensor& x) { (void)x.item<bool>(); });
    cost_of_break(
        suite, "nonzero", [](const Tensor& x) { return x.isfinite(); },
        [](const Tensor& x) { (void)x.nonzero(); });
    cost_of_break(suite, "eagerly", flag, [](const Tensor& x) {
      reprise::eagerly([](const Tensor& in) { (void)in.item<bool>(); }, x);
    });
  });

  suite.table("A detector, mean us for a call",
              {"eager", "split, CUDAGraph", "split, capture", "graphed", "over the best split"});
  suite.run("detector", [&] { detector(suite); });
  return suite.finish();
}
