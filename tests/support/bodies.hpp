#pragma once

// Small bodies and modes that tests share. Needs no CUDA header.

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <cstdint>
#include <vector>

namespace test {

inline at::Tensor affine(const at::Tensor& x) { return (x * 2) + 1; }

/// Two layers of width 16 with random weights; rows do not affect each other.
struct Mlp {
  explicit Mlp(c10::Device device, bool trainable = false)
      : first((at::randn({16, 16}, device) / 4).set_requires_grad(trainable)),
        second((at::randn({16, 16}, device) / 4).set_requires_grad(trainable)) {}

  at::Tensor operator()(const at::Tensor& x) const { return x.matmul(first).tanh().matmul(second); }

  at::Tensor first, second;
};

/// What `torch.autocast("cuda", dtype)` does, weight cache included.
class Autocast {
 public:
  [[nodiscard]] explicit Autocast(at::ScalarType dtype = at::kBFloat16) {
    at::autocast::set_autocast_enabled(at::kCUDA, true);
    at::autocast::set_autocast_dtype(at::kCUDA, dtype);
    at::autocast::increment_nesting();
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() {
    if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
    at::autocast::set_autocast_dtype(at::kCUDA, dtype_);
    at::autocast::set_autocast_enabled(at::kCUDA, enabled_);
  }

 private:
  bool enabled_ = at::autocast::is_autocast_enabled(at::kCUDA);
  at::ScalarType dtype_ = at::autocast::get_autocast_dtype(at::kCUDA);
};

/// The results of `count` calls of `draw`, starting from `seed`.
template <class F>
at::Tensor draws(std::uint64_t seed, int count, F&& draw) {
  at::manual_seed(seed);
  std::vector<at::Tensor> results;
  results.reserve(count);
  for (int i = 0; i < count; ++i) results.push_back(draw());
  return at::stack(results);
}

}  // namespace test
