#pragma once

// Compares a body under `graphed` with a twin that runs eagerly.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/test.hpp"

namespace test {

/// The default options, but for the notices. Those are added to `told`, or else fail the test.
inline reprise::GraphedOptions following(std::vector<std::string>* told = nullptr) {
  reprise::GraphedOptions options;
  options.on_fallback = [told](const reprise::Error& error) {
    if (told == nullptr) FAIL_CHECK("an unexpected notice: " << error.message());
    if (told != nullptr) told->push_back(error.message());
  };
  return options;
}

/// The same values for the same `seed`, whatever the default generators hold.
inline at::Tensor sample(c10::IntArrayRef sizes, std::int64_t seed, c10::Device device) {
  const at::Tensor places = at::arange(c10::multiply_integers(sizes), at::kFloat).view(sizes);
  return ((places * 0.7 + static_cast<double>(seed) * 1.3).sin() * 2).to(device);
}

inline void seed_generators(std::uint64_t seed, c10::Device device) {
  for (const c10::Device each : {c10::Device{c10::kCPU}, device}) {
    at::Generator generator = at::globalContext().defaultGenerator(each);
    const std::scoped_lock lock{generator.mutex()};
    generator.set_current_seed(seed);
  }
}

/// Two objects of the type `Model`, which has `at::Tensor operator()(const at::Tensor&)`. One is
/// called directly and the other through a `Graphed`.
template <class Model>
class Twins {
 public:
  explicit Twins(c10::Device device, reprise::GraphedOptions options = following())
      : eager(make(device)),
        followed(make(device)),
        net(reprise::graphed<at::Tensor>(
            [this](const at::Tensor& x) { return ++runs, followed(x); }, std::move(options))),
        device_(device) {}
  Twins(Twins&&) = delete;

  /// Applies `change` to both models.
  void change(const std::function<void(Model&)>& change) {
    change(eager);
    change(followed);
  }

  /// Calls both so many times, and checks that they agree. Gives how many calls were replays.
  std::size_t call(int times = 1, c10::IntArrayRef sizes = {4, 8}) {
    const std::size_t before = net.stats().replays;
    for (int i = 0; i < times; ++i, ++calls) {
      CAPTURE(calls);
      seed_generators(calls, device_);
      const at::Tensor wanted = eager(sample(sizes, calls, device_));
      const at::Tensor next = at::rand({2}, device_);
      seed_generators(calls, device_);
      const at::Tensor result = reprise::or_throw(net(sample(sizes, calls, device_)));
      CHECK(same(at::rand({2}, device_), next));
      CHECK(same(result, wanted));
      CHECK_EQ(result.requires_grad(), wanted.requires_grad());
      CHECK_EQ(runs, calls + 1);
    }
    return net.stats().replays - before;
  }

  /// Whether calls come to be replayed, and then all of them are.
  bool settles(c10::IntArrayRef sizes = {4, 8}) {
    call(8, sizes);
    return call(6, sizes) == 6;
  }

  Model eager;
  Model followed;
  int runs = 0;
  int calls = 0;
  reprise::Graphed<at::Tensor, at::Tensor> net;

 private:
  static Model make(c10::Device device) {
    seed_generators(7, device);
    return Model{device};
  }

  c10::Device device_;
};

}  // namespace test
