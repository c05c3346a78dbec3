// What a call must pass before its graph is launched. None of it asks where the tensors are.

#include <functional>
#include <vector>

#include "reprise/capture/backend.hpp"
#include "reprise/replay/aliasing.hpp"
#include "reprise/replay/liveness.hpp"
#include "reprise/trial/recorded_call.hpp"
#include "support/test.hpp"

namespace call_checks_test {

using namespace reprise::detail;
using at::Tensor;

template <class F>
reprise::Result<void> outcome(F work) {
  return attempt(reprise::Errc::body_threw, "", work);
}

struct Inputs {
  Tensor x;
  std::vector<Tensor> past;
  reprise::InPlace cache;
};

TEST_CASE("an input that does not fit the signature is named with the difference") {
  const Tensor x = at::ones({2, 3});
  const Tensor cache = at::ones({4, 4});
  const Inputs example{x, {x}, cache};
  const Signature signature = signature_of("input", flat_of(example), &paths_of<Inputs>, at::kCPU);
  const auto check = [&](const Inputs& in) {
    return outcome([&] { signature.check(flat_of(in)); });
  };
  CHECK(check({at::ones({3, 2}).t(), {x * 2}, cache}));
  CHECK_ERROR(check({x.t(), {x}, cache}), input_mismatch, "`x`", "[3, 2]", "[2, 3]");
  CHECK_ERROR(check({x, {x.to(at::kInt)}, cache}), input_mismatch, "`past[0]`", "Int", "Float");
  CHECK_ERROR(check({x, {x, x}, cache}), input_mismatch, "`past`", "length 2");
  CHECK_ERROR(check({{}, {x}, cache}), input_mismatch, "`x`", "undefined");
  CHECK_ERROR(check({x.to_sparse(), {x}, cache}), input_mismatch, "strided");
  CHECK_ERROR(check({x.to(at::kMeta), {x}, cache}), input_mismatch, "meta");
  CHECK_ERROR(check({x, {x}, cache.clone()}), input_mismatch, "`cache`", "address");
  CHECK_ERROR(check({x, {x}, cache.t()}), input_mismatch, "`cache`", "strides");
}

using List = std::vector<Tensor>;

/// A run of `body` on copies of two tensors, as a graph would have it.
struct Recorded {
  explicit Recorded(const std::function<Tensor(const List&)>& body) {
    const Flat flat = flat_of(buffers);
    call.run(*make_body<List>(body), flat, {buffers[0], buffers[1]});
    graph.input = signature_of("input", flat, &paths_of<List>, at::kCPU);
    graph.output = accept_outputs(call.outputs, &paths_of<Tensor>, at::kCPU);
    graph.input_buffers = {buffers[0], buffers[1]};
    graph.output_buffers = call.outputs.tensors;
    graph.written = {was_written(call.record, buffers[0]), was_written(call.record, buffers[1])};
  }

  List buffers{at::ones({4}), at::ones({4})};
  RecordedCall call{open_context(at::kCPU), false};
  GraphBuffers graph;
};

TEST_CASE("a written input may share memory with no other and not with the body's state") {
  const Tensor state = at::zeros({4});
  const Recorded run{[&](const List& in) { return state.add_(in[1]), in[0].mul_(2) + in[1]; }};
  const AliasRules rules{run.graph, run.call.record};
  const auto check = [&](const List& in) {
    return outcome([&] {
      rules.check_written_inputs(flat_of(in));
      (void)rules.check_source(flat_of(in), 1);
    });
  };
  const List halves = at::ones({8}).chunk(2);
  CHECK(rules.writes_state());
  CHECK(check(halves));
  CHECK(check(run.buffers));
  CHECK_ERROR(check({halves[0], halves[0]}), invalid_argument,
              "`[0]` shares memory with input `[1]`");
  CHECK_ERROR(check({state, halves[0]}), invalid_argument, "`[0]`",
              "an outside tensor that the body uses");
  CHECK_ERROR(check({halves[0], state}), invalid_argument, "`[1]`",
              "an outside tensor that the body uses");
  CHECK_ERROR(check({at::ones({1}).expand({4}), halves[0]}), invalid_argument, "expanded");
}

TEST_CASE("a result may go to an input that is only read but not to one that is written") {
  const Recorded run{[](const List& in) { return in[0].mul_(2) + in[1]; }};
  const AliasRules rules{run.graph, run.call.record};
  const List in{at::ones({4}), at::ones({4})};
  const auto into = [&](const Tensor& out) {
    return outcome([&] { rules.check_destinations(flat_of(in), flat_of(out)); });
  };
  CHECK_FALSE(rules.writes_state());
  CHECK(into(in[1]));
  CHECK(into(run.graph.output_buffers[0]));
  CHECK_ERROR(into(in[0]), invalid_argument, "the output shares memory with input `[0]`");
  CHECK_ERROR(into(at::ones({4}).requires_grad_()), invalid_argument, "NoGradGuard");
}

TEST_CASE("an outside tensor may change its values but not its memory or shape") {
  const auto after = [](const std::function<void(Tensor&)>& change) {
    Tensor weight = at::ones({4});
    Liveness liveness;
    liveness.watch(Recorded{[&](const List& in) { return in[0] * weight; }}.call.record);
    change(weight);
    return outcome([&] { liveness.check(); });
  };
  CHECK(after([](Tensor& w) { w.mul_(2); }));
  CHECK_ERROR(after([](Tensor& w) { w = w * 2; }), stale_tensor, "aten::mul", "was dropped");
  CHECK_ERROR(after([](Tensor& w) { w.set_data(w * 2); }), stale_tensor, "other memory");
  CHECK_ERROR(after([](Tensor& w) { w.unsqueeze_(0); }), stale_tensor, "shape");
}

}  // namespace call_checks_test
