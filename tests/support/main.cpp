// The main function of every doctest program. It is doctest's own, unless `--tap` is given.
//
// With `--tap`, the program reports each case in the Test Anything Protocol (TAP), which Meson
// reads, and it skips the cases that need a GPU where there is none. These variables then apply:
//
//   REPRISE_TEST_REQUIRE_GPU  If it is set, a case that lacks a GPU fails and is not skipped.
//   REPRISE_TEST_FILTER       Patterns, one to a line. Only the cases that match one of them run.
//   REPRISE_TEST_EXCLUDE      Patterns, one to a line. The cases that match one of them do not run.

#define DOCTEST_CONFIG_IMPLEMENT
#include <dlfcn.h>
#include <doctest/doctest.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace {

struct Case {
  std::string label;  // "area/file.cpp: name"
  std::string suite;
  std::string description;
  int position = 0;  // Among the cases that doctest's own options select, counted from 1.

  bool is_isolated() const { return suite == "gpu-isolated"; }
  bool needs_gpu() const { return suite == "gpu" || is_isolated(); }
};

/// Receives the cases that doctest lists, which it tells only to a reporter.
struct Lister : doctest::IReporter {
  static inline std::vector<Case> cases;

  explicit Lister(const doctest::ContextOptions&) {}

  void report_query(const doctest::QueryData& query) override {
    for (unsigned index = 0; index < query.num_data; ++index) {
      const doctest::TestCaseData& data = *query.data[index];
      const std::filesystem::path file = data.m_file.c_str();
      const std::filesystem::path short_file = file.parent_path().filename() / file.filename();
      cases.push_back({.label = short_file.string() + ": " + data.m_name,
                       .suite = data.m_test_suite,
                       .description = data.m_description != nullptr ? data.m_description : "",
                       .position = static_cast<int>(index) + 1});
    }
  }

  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats&) override {}
  void test_case_start(const doctest::TestCaseData&) override {}
  void test_case_reenter(const doctest::TestCaseData&) override {}
  void test_case_end(const doctest::CurrentTestCaseStats&) override {}
  void test_case_exception(const doctest::TestCaseException&) override {}
  void test_case_skipped(const doctest::TestCaseData&) override {}
  void subcase_start(const doctest::SubcaseSignature&) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData&) override {}
  void log_message(const doctest::MessageData&) override {}
};
REGISTER_REPORTER("lister", 0, Lister);

std::string variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

bool matches_any(const std::string& label, const std::string& patterns) {
  std::istringstream lines{patterns};
  for (std::string line; std::getline(lines, line);) {
    if (fnmatch(("*" + line + "*").c_str(), label.c_str(), FNM_NOESCAPE) == 0) return true;
  }
  return false;
}

std::vector<Case> selected_cases(int argc, char** argv) {
  doctest::Context context{argc, argv};
  const std::array listing{"--reporters=lister", "--list-test-cases"};
  context.applyCommandLine(listing.size(), listing.data());
  context.run();

  const std::string filter = variable("REPRISE_TEST_FILTER");
  const std::string exclude = variable("REPRISE_TEST_EXCLUDE");
  std::erase_if(Lister::cases, [&](const Case& each) {
    return (!filter.empty() && !matches_any(each.label, filter)) ||
           matches_any(each.label, exclude);
  });
  return Lister::cases;
}

/// Asks the driver itself, so that the answer does not depend on the code under test.
bool has_gpu() {
  static const bool found = [] {
    void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (driver == nullptr) return false;
    const auto init = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
    return init(0) == 0;  // It fails if no device is visible.
  }();
  return found;
}

/// Whether the variable is set that a description of the form "env NAME=value" asks for.
bool has_its_variable(const Case& each) {
  constexpr std::string_view prefix = "env ";
  if (!each.description.starts_with(prefix)) return true;
  const std::string setting = each.description.substr(prefix.size());
  const std::size_t equals = setting.find('=');
  return variable(setting.substr(0, equals)) == setting.substr(equals + 1);
}

enum class Outcome { passed, failed, skipped };

Outcome refuse(const Case& each, std::string_view reason) {
  std::cerr << each.label << "\n  was not run, because " << reason << ".\n";
  return Outcome::failed;
}

Outcome run_case(const Case& each, bool is_alone, int argc, char** argv) {
  // These two checks come first, so that a machine without a GPU finds such a mistake too.
  if (each.is_isolated() && !is_alone) return refuse(each, "it needs a process of its own");
  if (!has_its_variable(each)) return refuse(each, "it needs " + each.description);
  if (each.needs_gpu() && !has_gpu()) {
    if (variable("REPRISE_TEST_REQUIRE_GPU").empty()) return Outcome::skipped;
    return refuse(each, "there is no GPU");
  }

  doctest::Context context{argc, argv};
  context.setOption("first", each.position);
  context.setOption("last", each.position);
  context.setOption("minimal", true);
  context.setOption("no-breaks", true);
  context.setCout(&std::cerr);
  return context.run() == 0 ? Outcome::passed : Outcome::failed;
}

int run_with_tap(int argc, char** argv) {
  // Only TAP may appear on the standard output, so what the cases print goes to the error output.
  const int tap = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
  dup2(STDERR_FILENO, STDOUT_FILENO);

  const std::vector<Case> cases = selected_cases(argc, argv);
  dprintf(tap, "1..%zu\n", cases.size());
  int number = 0;
  int status = EXIT_SUCCESS;
  for (const Case& each : cases) {
    std::string label = each.label;
    std::ranges::replace(label, '#', ' ');  // In TAP this character ends the name.
    // If the process dies without a word, this comment is the last line and names the case.
    dprintf(tap, "# running %s\n", label.c_str());
    const Outcome outcome = run_case(each, cases.size() == 1, argc, argv);
    dprintf(tap, "%s %d %s%s\n", outcome == Outcome::failed ? "not ok" : "ok", ++number,
            label.c_str(), outcome == Outcome::skipped ? " # SKIP there is no GPU" : "");
    if (outcome == Outcome::failed) status = EXIT_FAILURE;
  }
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  setenv("REPRISE_CACHE", "off", 0);  // Tests leave the kernel store in the home folder alone.
  if (std::find(argv, argv + argc, std::string_view{"--tap"}) != argv + argc) {
    return run_with_tap(argc, argv);
  }
  return doctest::Context{argc, argv}.run();
}
