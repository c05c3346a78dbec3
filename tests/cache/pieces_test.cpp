// A long body that writes state is launched in pieces.

#include <cstdint>

#include "reprise/reprise.hpp"
#include "support/devices.hpp"
#include "support/twins.hpp"

namespace pieces_test {

using at::Tensor;
using test::same;
using test::Twins;

/// Each layer writes to its part of a cache, as those of a decoder do.
struct Layers {
  c10::Device device;
  Tensor cache = at::zeros({40, 4, 8}, device);
  bool writes = true;
  /// This layer computes something else, and this one has the `factor`.
  int odd = -1;
  int scaled = 0;
  double factor = 0.5;

  Tensor operator()(const Tensor& x) const {
    const Tensor gain = x.cos();
    Tensor y = x;
    for (int layer = 0; layer < cache.size(0); ++layer) {
      if (writes) cache[layer].add_(y);
      y = (y + cache[layer]).sin() * gain * (layer == scaled ? factor : 1.5);
      if (layer == odd) y = y.tanh();
    }
    return y;
  }
};

DEVICE_TEST("a long body is cut into pieces only if it writes state") {
  for (const bool writes : {true, false}) {
    Twins<Layers> twins{device};
    twins.change([&](Layers& model) { model.writes = writes; });
    CHECK(twins.settles());
    CHECK_EQ(twins.net.stats().graphs > 1, writes);
    CHECK(twins.net.report().value().breaks.empty());
    CHECK(same(twins.followed.cache, twins.eager.cache));
  }
}

DEVICE_TEST("a body may stray in any piece, after earlier ones have written state") {
  Twins<Layers> twins{device};
  CHECK(twins.settles());
  for (const int layer : {39, 20, 8, 0}) {
    twins.change([&](Layers& model) { model.odd = layer; });
    twins.call();
    twins.change([](Layers& model) { model.odd = -1; });
    CHECK_EQ(twins.call(2), 2);
  }
  CHECK(same(twins.followed.cache, twins.eager.cache));
}

DEVICE_TEST("a number that changes in each call becomes an input of its piece") {
  for (const int layer : {0, 10, 39}) {
    CAPTURE(layer);
    Twins<Layers> twins{device};
    std::size_t replays = 0;
    for (int call = 0; call < 16; ++call) {
      twins.change([&](Layers& model) { model.scaled = layer, model.factor = 0.1 * (call + 1); });
      const std::size_t eager_calls = twins.net.stats().eager_calls + twins.net.stats().resumed;
      twins.call();
      if (call >= 10)
        replays += twins.net.stats().eager_calls + twins.net.stats().resumed == eager_calls ? 1 : 0;
    }
    CHECK_EQ(replays, 6);
    CHECK(same(twins.followed.cache, twins.eager.cache));
  }
}

DEVICE_TEST("prepare captures all the pieces") {
  Twins<Layers> twins{device};
  reprise::or_throw(twins.net.prepare({test::sample({4, 8}, 0, device)}));
  twins.runs = 0;
  const std::size_t captures = twins.net.stats().captures;
  CHECK_EQ(twins.call(3), 3);
  CHECK_EQ(twins.net.stats().captures, captures);
}

}  // namespace pieces_test
