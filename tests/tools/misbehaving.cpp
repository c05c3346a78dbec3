// Cases that go wrong in every way, for run_tests_test.py to run the test runner on.

#include <doctest/doctest.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>

namespace {

bool poisoned = false;
int isolated_cases = 0;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

TEST_CASE("passes, with * in its name") { CHECK_FALSE(poisoned); }

TEST_CASE("fails and poisons its process") {
  poisoned = true;
  SUBCASE("inner") { CHECK_EQ(1 + 1, 3); }
}

TEST_CASE("passes after a failure") { CHECK_FALSE(poisoned); }
TEST_CASE("throws") { throw std::runtime_error{"out of <luck>"}; }
TEST_CASE("crashes") { std::raise(SIGSEGV); }
TEST_CASE("exits") { std::_Exit(0); }
TEST_CASE("hangs") { std::this_thread::sleep_for(std::chrono::minutes{1}); }
TEST_CASE("passes last") { CHECK_FALSE(poisoned); }

TEST_CASE("spoils the exit" * doctest::test_suite("late")) {
  CHECK_EQ(std::atexit([] { std::_Exit(9); }), 0);
}

TEST_CASE("shares a gpu" * doctest::test_suite("gpu")) { CHECK_EQ(variable("COLOUR"), ""); }

TEST_CASE("is isolated" * doctest::test_suite("gpu-isolated")) { CHECK_EQ(++isolated_cases, 1); }

TEST_CASE("is isolated with a variable" * doctest::test_suite("gpu-isolated") *
          doctest::description("env COLOUR=a=b:c")) {
  CHECK_EQ(++isolated_cases, 1);
  CHECK_EQ(variable("COLOUR"), "a=b:c");
}
