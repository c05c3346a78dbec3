#pragma once

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>

#include <new>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <version>

#include "reprise/core/error.hpp"

#if defined(__cpp_lib_expected) && !defined(__CUDACC__)
#include <expected>
#define REPRISE_EXPECTED_NAMESPACE std
#else
#include "reprise/core/expected.hpp"
#define REPRISE_EXPECTED_NAMESPACE detail
#endif

namespace reprise {

/// `std::expected<T, Error>`, or a stand-in of the same spelling where the library lacks it.
template <class T>
using Result = REPRISE_EXPECTED_NAMESPACE::expected<T, Error>;

/// Converts to any `Result`: `return Failure{Error{code, message}};`.
using Failure = REPRISE_EXPECTED_NAMESPACE::unexpected<Error>;

#undef REPRISE_EXPECTED_NAMESPACE

/// Gives the value, or throws an `Exception` whose `what()` is the error's message.
template <class T>
T or_throw(Result<T>&& result) {
  if (!result) throw Exception{std::move(result).error()};
  return *std::move(result);
}

template <class T>
std::add_lvalue_reference_t<T> or_throw(Result<T>& result) {
  if (!result) throw Exception{result.error()};
  return *result;
}

template <class T>
std::add_lvalue_reference_t<const T> or_throw(const Result<T>& result) {
  if (!result) throw Exception{result.error()};
  return *result;
}

// Inside the library a failure travels as an `Exception`, like libtorch's own, and `attempt` turns
// both into a `Result` at the public boundary.
namespace detail {

template <class... Parts>
[[nodiscard, gnu::cold, gnu::noinline]] Error make_error(Errc code, const Parts&... parts) {
  return Error{code, std::string{c10::str(parts...)}};
}

template <class... Parts>
[[nodiscard, gnu::cold]] Failure fail(Errc code, const Parts&... parts) {
  return Failure{make_error(code, parts...)};
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void raise(Errc code, const Parts&... parts) {
  throw Exception{make_error(code, parts...)};
}

/// An exception whose full message is slow to find. `current_error` does that once the stack has
/// unwound, and so outside the locks.
struct DeferredException : Exception {
  using Exception::Exception;
  [[nodiscard]] virtual Error full_error() const = 0;
};

/// The exception being handled, as an `Error`. One that has no code of its own gets `otherwise`.
[[gnu::cold]] inline Error current_error(Errc otherwise, std::string_view context) {
  const auto describe = [&](Errc code, std::string_view what) {
    // TorchScript rethrows everything as std::runtime_error, so only the text tells.
    if (what.find("out of memory") != std::string_view::npos) code = Errc::out_of_memory;
    return Error{code, std::string{context}.append(": ").append(what)};
  };
  try {
    throw;
  } catch (const DeferredException& thrown) {
    return thrown.full_error();
  } catch (const Exception& thrown) {
    return thrown.error();
  } catch (const c10::OutOfMemoryError& thrown) {
    return describe(Errc::out_of_memory, thrown.what_without_backtrace());
  } catch (const c10::Error& thrown) {
    return describe(otherwise, thrown.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    return describe(Errc::out_of_memory,
                    "the host is out of memory; free some, or use smaller tensors");
  } catch (const std::exception& thrown) {
    return describe(otherwise, thrown.what());
  } catch (...) {
    return describe(otherwise, "an exception that is not a std::exception");
  }
}

/// Runs `work` and gives its value, or whatever it threw as an `Error`.
template <class F, class T = std::invoke_result_t<F>>
Result<T> attempt(Errc otherwise, std::string_view context, F&& work) {
  try {
    if constexpr (std::is_void_v<T>) {
      std::forward<F>(work)();
      return {};
    } else {
      return std::forward<F>(work)();
    }
  } catch (...) {
    return Failure{current_error(otherwise, context)};
  }
}

/// Runs clean-up that has nobody to report to, such as a destructor's after CUDA has shut down.
template <class F>
void quietly(F&& work) noexcept {
  try {
    std::forward<F>(work)();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

/// Runs `work` quietly when the result goes out of scope.
template <class F>
[[nodiscard]] auto finally(F work) {
  return c10::make_scope_exit([work] { quietly(work); });
}

}  // namespace detail
}  // namespace reprise
