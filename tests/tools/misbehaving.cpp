// Cases that go wrong in every way, for results_test.py to check how they are reported.

#include <doctest/doctest.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>

TEST_CASE("prints what looks like TAP") { CHECK_GE(std::puts("not ok 1 printed"), 0); }

TEST_CASE("fails") {
  SUBCASE("inner") { CHECK_EQ(1 + 1, 3); }
}

TEST_CASE("throws") { throw std::runtime_error{"out of luck"}; }
TEST_CASE("crashes") { std::raise(SIGSEGV); }
TEST_CASE("exits") { std::_Exit(0); }
TEST_CASE("hangs") { std::this_thread::sleep_for(std::chrono::minutes{1}); }
TEST_CASE("passes") { CHECK_EQ(1 + 1, 2); }
TEST_CASE("spoils the end") {
  CHECK_EQ(std::atexit([] { std::_Exit(9); }), 0);
}

TEST_CASE("shares gpu #0" * doctest::test_suite("gpu")) { CHECK(std::getenv("FAKE_GPU")); }
TEST_CASE("is isolated" * doctest::test_suite("gpu-isolated")) { CHECK(std::getenv("FAKE_GPU")); }

TEST_CASE("wants a variable" * doctest::test_suite("gpu-isolated") *
          doctest::description("env COLOUR=a=b:c")) {
  CHECK(std::getenv("FAKE_GPU"));
}
