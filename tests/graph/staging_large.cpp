// Apart from staging_test.cpp, since compute-sanitizer would take far too long over this.

#include <cstdint>

#include "reprise/reprise.hpp"
#include "support/test.hpp"

namespace staging_large {

ISOLATED_GPU_TEST("a tensor of more than 4 GiB reaches the graph and comes back") {
  constexpr std::int64_t rows = 65537;
  constexpr std::int64_t columns = 65551;
  static_assert(rows * columns > std::int64_t{1} << 32);
  const at::Tensor example = at::zeros({rows, columns}, test::gpu(at::kByte));
  auto exec =
      reprise::or_throw(reprise::capture([](const at::Tensor& in) { return in.bitwise_not(); },
                                         example, {.overlap = reprise::Overlap::off}));

  const at::Tensor noise = at::randint(256, {rows * (columns + 1)}, example.options());
  // Dense and aligned, dense and misaligned, and with gaps between rows.
  for (const at::Tensor& in : {noise.as_strided({rows, columns}, {columns, 1}),
                               noise.as_strided({rows, columns}, {columns, 1}, 1),
                               noise.as_strided({rows, columns}, {columns + 1, 1})}) {
    CHECK(test::same(reprise::or_throw(exec(in)).bitwise_not_(), in));
  }
}

}  // namespace staging_large
