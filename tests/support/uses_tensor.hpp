#pragma once

// Everyday uses of linalg, fft and indexing, whether or not they suit a graph.

#include <torch/fft.h>
#include <torch/types.h>

#include <cstdint>
#include <tuple>

#include "support/uses.hpp"

namespace test::everyday {

/// Symmetric, positive definite and well conditioned.
inline Tensor definite(const Tensor& x) {
  return x.matmul(x.mT()) + at::eye(x.size(-2), x.options());
}

inline Tensor spectrogram(const Tensor& x, const Tensor& window) {
  return at::stft(x, 16, 4, 16, window, /*center=*/true, "reflect", /*normalized=*/false,
                  /*onesided=*/true, /*return_complex=*/true);
}

inline Uses linalg_uses() {
  // clang-format off
  return {
      USE_OF("solve", (4, 4), at::linalg_solve(definite(x), x)),
      USE_OF("solve_triangular", (4, 4), at::linalg_solve_triangular(definite(x).triu(), x, /*upper=*/true)),
      USE_OF("inv", (4, 4), at::linalg_inv(definite(x))),
      USE_OF("inv of a batch", (3, 4, 4), at::linalg_inv(definite(x))),
      USE_OF("cholesky", (4, 4), at::linalg_cholesky(definite(x))),
      USE_OF("cholesky_solve", (4, 4), at::cholesky_solve(x, at::linalg_cholesky(definite(x)))),
      USE_OF("lu_factor", (4, 4), at::linalg_lu_factor(definite(x))),
      USE_OF("det", (4, 4), at::linalg_det(x)),
      USE_OF("slogdet", (4, 4), at::linalg_slogdet(x)),
      USE_OF("qr", (5, 3), at::linalg_qr(x)),
      USE_OF("eigh", (4, 4), at::linalg_eigh(definite(x))),
      USE_OF("svd", (5, 3), at::linalg_svd(x, /*full_matrices=*/false)),
      USE_OF("pinv", (5, 3), at::linalg_pinv(x)),
      USE_OF("lstsq", (6, 3), std::get<0>(at::linalg_lstsq(x, x.cos(), {}, "gels"))),
      USE_OF("matrix_exp", (4, 4), at::linalg_matrix_exp(x)),
      USE_OF("matrix_power", (4, 4), at::linalg_matrix_power(x, 3)),
      USE_OF("vector and Frobenius norms", (4, 6), at::linalg_vector_norm(x, 3), at::linalg_matrix_norm(x)),
      USE_OF("spectral norm", (4, 6), at::linalg_matrix_norm(x, 2)),
      USE_OF("cross and einsum", (2, 4, 3), at::linalg_cross(x[0], x[1]), at::einsum("bij,bkj->ik", {x, x})),
      USE_OF("fft and ifft", (3, 12), torch::fft::fft(x), torch::fft::ifft(x)),
      USE_OF("convolution by rfft", (2, 16), torch::fft::irfft(torch::fft::rfft(x[0]) * torch::fft::rfft(x[1]))),
      USE_OF("fft2 and fftshift", (2, 6, 8), torch::fft::fftshift(torch::fft::fft2(x)).abs()),
      USE_OF("rfftfreq made on the host", (3, 16), torch::fft::rfft(x) * at::fft_rfftfreq(16).to(x.device())),
      USE_OF("stft with a window made on the host", (2, 64), spectrogram(x, at::hann_window(16).to(x.device()))),
      USE_WITH("istft", (2, 64), at::hann_window(16), at::istft(spectrogram(x, m) * 0.5, 16, 4, 16, m)),
  };
  // clang-format on
}

inline Tensor filled_in_a_loop(const Tensor& x) {
  Tensor result = x.clone();
  for (std::int64_t i = 0; i < x.size(0); ++i) result[i][i] = i;
  return result;
}

inline Uses indexing_uses() {
  using at::indexing::Ellipsis;
  using at::indexing::None;
  using at::indexing::Slice;
  // clang-format off
  return {
      USE_OF("slices", (4, 6), x.index({Slice(1, None), None, Ellipsis, Slice(None, None, 2)}) * 2),
      USE_OF("index with a mask", (4, 6), x.index({x > 0})),
      USE_OF("mean of masked rows", (8, 3), x.index({x.select(1, 0) > x.select(1, 0).mean()}).mean(0)),
      USE_WITH("index with a fixed mask", (4, 6), at::arange(6) % 2 == 0, x.index({Slice(), m})),
      USE_OF("index with a list on the CPU", (4, 6), x.index({torch::tensor({3, 0, 3})})),
      USE_OF("index with arange on the CPU and labels", (4, 6), x.index({at::arange(4), labels(x)})),
      USE_OF("index_select with a list on the device", (4, 6),
             x.index_select(1, torch::tensor({5, 1, 1}, x.device()))),
      USE_OF("index with a 0-dim tensor", (4, 6), x.index({x.sum(1).argmax()}) * 2),
      USE_OF("operator[] with a 0-dim tensor", (4, 6), x[x.sum(1).argmax()] * 2),
      USE_OF("constants from torch::tensor", (4, 3),
             (x - torch::tensor({0.48, 0.45, 0.4}, x.device())) / torch::tensor(0.22, x.device())),
      USE_OF("arange made on the host", (4, 6), x + (at::arange(6) * -0.3).exp().to(x.device())),
      USE_OF("index_put_ of a number with a mask", (4, 6), x.clone().index_put_({x < 0}, 0.5)),
      USE_OF("index_put_ of values with a mask", (4, 6), x.clone().index_put_({x < 0}, x.index({x < 0}).exp())),
      USE_OF("index_put_ that accumulates", (4, 6), at::zeros({6, 6}, x.options()).index_put_({labels(x)}, x, true)),
      USE_OF("assignment to elements", (4, 6), filled_in_a_loop(x)),
      USE_OF("gather and scatter_add", (4, 6), x.gather(1, ids(x, 6)), x.scatter_add(1, ids(x, 6), x)),
      USE_OF("masked_fill with a value on the device", (4, 6), x.masked_fill(x < 0, x.mean())),
      USE_OF("masked_select", (4, 6), x.masked_select(x > 0)),
      USE_OF("masked_scatter", (4, 6), x.masked_scatter(x > 0, x.cos())),
      USE_OF("nonzero", (4, 6), (x > 0).nonzero()),
      USE_OF("where with one argument", (4, 6), at::where(x > 0)),
  };
  // clang-format on
}

inline Uses statistics_uses() {
  // clang-format off
  return {
      USE_OF("unique", (4, 6), at::_unique2(ids(x, 16), true, true, true)),
      USE_OF("unique_consecutive", (24), at::unique_consecutive(ids(x, 2), true, true)),
      USE_OF("bincount", (24), at::bincount(ids(x, 6), {}, 6)),
      USE_OF("repeat_interleave with tensor repeats", (4, 6), x.repeat_interleave(labels(x) + 1, 0)),
      USE_OF("sort and topk", (4, 6), std::get<0>(x.sort(1)), std::get<0>(x.topk(2))),
      USE_OF("bucketize", (4, 6), at::bucketize(x, torch::tensor({-1.0, 0.0, 1.0}, x.device()))),
      USE_OF("median", (4, 6), x.median()),
      USE_OF("quantile", (4, 6), x.quantile(0.3, 1)),
      USE_OF("histc", (4, 6), x.detach().histc(5)),
      USE_OF("cov", (3, 8), x.cov()),
      USE_OF("prod", (4, 6), x.prod(), x.prod(1)),
      USE_OF("cumprod", (4, 6), x.cumprod(1)),
      USE_OF("normal with a tensor std", (4, 6), at::normal(x, x.abs() + 0.1)),
      USE_OF("multinomial", (4, 6), x.softmax(1).multinomial(1), x.softmax(1).multinomial(3)),
      USE_OF("bernoulli and randperm", (4, 6),
             at::bernoulli(x.detach().sigmoid()), x.index({at::randperm(4, x.options().dtype(at::kLong))})),
      USE_OF("branch on equal", (4, 6), at::equal(x, x.relu()) ? x.sqrt() : x.square()),
      USE_OF("branch on allclose", (4, 6), at::allclose(x.exp().log(), x, 1e-3, 1e-3) ? x * 2 : x * 3),
      USE_OF("item<bool> as a check for NaN", (4, 6), x.isnan().any().item<bool>() ? x.nan_to_num() : x.tanh()),
      USE_OF("item<bool> as a branch", (4, 6), (x.sum() > 0).item<bool>() ? x.sin() : x.cos()),
      USE_OF("integer item as a length", (24), x.narrow(0, 0, (x > 0).sum().item<std::int64_t>()).cumsum(0)),
  };
  // clang-format on
}

}  // namespace test::everyday
