#include <ATen/ATen.h>

#include <cstdint>
#include <functional>
#include <iostream>
#include <reprise/reprise.hpp>

using Network = std::function<at::Tensor(const at::Tensor&)>;

auto detector(const Network& network) {
  auto detect = reprise::graphed<at::Tensor>([&](const at::Tensor& image) {
    const at::Tensor scores = network(image.cuda());
    return scores.index({scores > 0.5}).cpu();
  });
  return detect;
}

at::Tensor logged(const Network& encode, const Network& decode, const at::Tensor& x) {
  const auto normalize = [](const at::Tensor& hidden) {
    const auto peak = hidden.abs().max().item<float>();
    std::cout << "peak: " << peak << '\n';
    return hidden / peak;
  };
  return decode(reprise::eagerly(normalize, encode(x)));
}

at::Tensor remember(const at::Tensor& cache, const reprise::Value<std::int64_t>& position,
                    const at::Tensor& key) {
  cache[position.tensor()] = key;
  return cache.narrow(0, position.tensor() - 3, 4).mean(0);
}
