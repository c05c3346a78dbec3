#pragma once

#include <cstdint>
#include <exception>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>

namespace reprise {

/// The kind of an `Error`. docs/errors.md gives the causes and remedies of each.
enum class Errc : std::uint8_t {
  input_mismatch,
  host_sync,
  host_tensor,
  host_value_changes,
  stale_tensor,
  work_outside_capture,
  replay_mismatch,
  body_threw,
  capture_failed,
  no_cuda,
  out_of_memory,
  invalid_argument,
  invalid_state,
  limit_exceeded,
  compile_failed,
  library_not_found,
  cuda_error,
};

/// The enumerator's spelling.
[[nodiscard]] constexpr std::string_view to_string(Errc code) noexcept {
  switch (code) {
#define REPRISE_ERRC_NAME(name) \
  case Errc::name:              \
    return #name;
    REPRISE_ERRC_NAME(input_mismatch)
    REPRISE_ERRC_NAME(host_sync)
    REPRISE_ERRC_NAME(host_tensor)
    REPRISE_ERRC_NAME(host_value_changes)
    REPRISE_ERRC_NAME(stale_tensor)
    REPRISE_ERRC_NAME(work_outside_capture)
    REPRISE_ERRC_NAME(replay_mismatch)
    REPRISE_ERRC_NAME(body_threw)
    REPRISE_ERRC_NAME(capture_failed)
    REPRISE_ERRC_NAME(no_cuda)
    REPRISE_ERRC_NAME(out_of_memory)
    REPRISE_ERRC_NAME(invalid_argument)
    REPRISE_ERRC_NAME(invalid_state)
    REPRISE_ERRC_NAME(limit_exceeded)
    REPRISE_ERRC_NAME(compile_failed)
    REPRISE_ERRC_NAME(library_not_found)
    REPRISE_ERRC_NAME(cuda_error)
#undef REPRISE_ERRC_NAME
  }
  return "unknown";
}

inline std::ostream& operator<<(std::ostream& out, Errc code) { return out << to_string(code); }

/// Why something failed: a code for programs, and the subject, difference and remedy for people.
class Error {
 public:
  Error(Errc code, std::string message, int cuda_status = 0)
      : message_(std::move(message)), cuda_status_(cuda_status), code_(code) {}

  [[nodiscard]] Errc code() const noexcept { return code_; }
  [[nodiscard]] const std::string& message() const noexcept { return message_; }
  /// The `cudaError_t` behind the error, or 0 where there is none.
  [[nodiscard]] int cuda_status() const noexcept { return cuda_status_; }

  friend bool operator==(const Error&, const Error&) = default;
  friend std::ostream& operator<<(std::ostream& out, const Error& error) {
    return out << error.code_ << ": " << error.message_;
  }

 private:
  std::string message_;
  int cuda_status_;
  Errc code_;
};

/// An `Error` in flight. The visibility lets one shared library catch what another threw.
class __attribute__((visibility("default"))) Exception : public std::exception {
 public:
  explicit Exception(Error error) : error_(std::move(error)) {}

  [[nodiscard]] const char* what() const noexcept override { return error_.message().c_str(); }
  [[nodiscard]] const Error& error() const noexcept { return error_; }
  [[nodiscard]] Errc code() const noexcept { return error_.code(); }

 private:
  Error error_;
};

}  // namespace reprise
