#pragma once

// Included last by every test file: c10 and doctest both define CHECK.

#include <ATen/ATen.h>
#include <c10/util/Logging.h>

#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>

#include "reprise/cache/at_once.hpp"
#include "reprise/core/config.hpp"
#include "reprise/core/result.hpp"

#undef CHECK
#undef CHECK_EQ
#undef CHECK_NE
#undef CHECK_LE
#undef CHECK_LT
#undef CHECK_GE
#undef CHECK_GT
#include <doctest/doctest.h>

/// Needs a GPU; the runner counts it as skipped where there is none.
#define GPU_TEST(name) TEST_CASE(name* doctest::test_suite("gpu"))
/// Needs a GPU and a process of its own: it measures memory, or could poison the CUDA context.
#define ISOLATED_GPU_TEST(name) TEST_CASE(name* doctest::test_suite("gpu-isolated"))
/// An isolated GPU test whose process starts with one variable set, given as "NAME=value".
#define GPU_TEST_WITH_ENV(name, setting) \
  TEST_CASE(name* doctest::test_suite("gpu-isolated") * doctest::description("env " setting))

/// Checks that a `Result` failed with `code`, and that its message has each of the given parts.
#define CHECK_ERROR(result, code, ...) \
  CHECK_EQ(test::unlike_error((result), reprise::Errc::code, {__VA_ARGS__}), "")

namespace test {

/// Most tests are about the final graphs, and count calls exactly. `InSteps` undoes this.
inline const bool calls_wait_for_final_graphs = reprise::detail::at_once_for_testing() = true;

/// While it lives, calls get their graphs in steps, as a user's do.
struct InSteps {
  InSteps() { reprise::detail::at_once_for_testing() = false; }
  InSteps(InSteps&&) = delete;
  ~InSteps() { reprise::detail::at_once_for_testing() = true; }
};

inline std::string unlike_error(const reprise::Error& error, reprise::Errc code,
                                std::initializer_list<std::string_view> parts) {
  if (error.code() != code) return c10::str("expected ", code, " but got ", error);
  for (const std::string_view part : parts) {
    if (error.message().find(part) == std::string::npos) {
      return c10::str("no `", part, "` in ", error);
    }
  }
  return {};
}

template <class T>
std::string unlike_error(const reprise::Result<T>& result, reprise::Errc code,
                         std::initializer_list<std::string_view> parts) {
  if (result) return c10::str("expected ", code, " but it succeeded");
  return unlike_error(result.error(), code, parts);
}

inline at::TensorOptions gpu(at::ScalarType dtype = at::kFloat) {
  return at::device(at::kCUDA).dtype(dtype);
}

/// Where the present test computes. That is the GPU, except in the CPU half of a `DEVICE_TEST`.
inline c10::DeviceType& device_type() {
  static c10::DeviceType type = at::kCUDA;
  return type;
}

inline at::TensorOptions on_device(at::ScalarType dtype = at::kFloat) {
  return at::device(device_type()).dtype(dtype);
}

/// Equal in shape, dtype and every value.
inline bool same(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() && at::equal(a, b);
}

/// Equal in shape and dtype, and in value up to rounding.
inline bool close(const at::Tensor& a, const at::Tensor& b, double tolerance = 1e-5) {
  return a.scalar_type() == b.scalar_type() && a.sizes() == b.sizes() &&
         at::allclose(a, b, tolerance, tolerance);
}

}  // namespace test
