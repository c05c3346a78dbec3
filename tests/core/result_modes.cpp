// Compiled as C++20 and as C++23, without inlining, and linked into one program.

#include <doctest/doctest.h>

#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "reprise/core/result.hpp"

using reprise::Errc;
using reprise::Error;
using reprise::Failure;
using reprise::or_throw;
using reprise::Result;

#ifdef __cpp_lib_expected
#define MODE "std::expected"
static_assert(std::is_same_v<Result<int>, std::expected<int, Error>>);
#else
#define MODE "the stand-in"
#endif

// The linker keeps one copy of each, unless the two modes give them different symbols.
inline Result<std::string> mode_as_value() { return MODE; }
inline Result<void> mode_as_error() { return Failure{Error{Errc::no_cuda, MODE}}; }
inline std::string mode_of(const Result<int>& /*result*/) { return MODE; }

namespace {

Failure failure() { return Failure{Error{Errc::host_sync, "why", 7}}; }

template <class F>
Error error_of(F work) {
  return reprise::detail::attempt(Errc::body_threw, "the body", work).error();
}

TEST_CASE(MODE ": an inline function is never taken from the other mode") {
  CHECK(*mode_as_value() == MODE);
  CHECK(mode_as_error().error().message() == MODE);
  CHECK(mode_of(1) == MODE);
}

TEST_CASE(MODE ": a result holds a value or an error") {
  Result<std::string> result = "text";
  REQUIRE(result.has_value());
  CHECK(result->size() == 4);
  CHECK(result.value() == "text");
  CHECK(result.value_or("other") == "text");
  result = failure();
  REQUIRE_FALSE(result);
  CHECK(result.error().code() == Errc::host_sync);
  CHECK(result.error().cuda_status() == 7);
  CHECK(result.value_or("other") == "other");
  CHECK_THROWS_AS((void)result.value(), std::exception);
  CHECK(Result<void>{}.has_value());
  CHECK_THROWS_AS(Result<void>{failure()}.value(), std::exception);
}

TEST_CASE(MODE ": a false value is not a failure") {
  const Result<bool> result = false;
  Result<bool> copy = result;
  const Result<bool> moved = std::move(copy);
  REQUIRE(moved.has_value());
  CHECK_FALSE(*moved);
}

TEST_CASE(MODE ": or_throw moves from a temporary and refers into a variable") {
  CHECK(*or_throw(Result<std::unique_ptr<int>>{std::make_unique<int>(3)}) == 3);
  Result<int> result = 4;
  or_throw(result) = 5;
  CHECK(or_throw(std::as_const(result)) == 5);
  CHECK_NOTHROW(or_throw(Result<void>{}));
}

TEST_CASE(MODE ": or_throw throws the message") {
  CHECK_THROWS_WITH_AS(or_throw(Result<int>{failure()}), "why", reprise::Exception);
  const Result<void> result = failure();
  CHECK_THROWS_WITH_AS(or_throw(result), "why", reprise::Exception);
}

TEST_CASE(MODE ": an error prints its code and its message") {
  std::ostringstream text;
  text << failure().error();
  CHECK(text.str() == "host_sync: why");
}

TEST_CASE(MODE ": whatever is thrown becomes an error") {
  CHECK(error_of([] { or_throw(Result<void>{failure()}); }) == failure().error());
  CHECK(error_of([] { throw std::runtime_error{"no"}; }) ==
        Error{Errc::body_threw, "the body: no"});
  CHECK(error_of([] { TORCH_CHECK(false, "no"); }).message().starts_with("the body: no"));
  CHECK(error_of([] { throw std::bad_alloc{}; }).code() == Errc::out_of_memory);
  CHECK(error_of([] { throw 1; }).code() == Errc::body_threw);
}

}  // namespace
