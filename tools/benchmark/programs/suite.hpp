// A benchmark program that measures whole rows of tables in one process.
#pragma once

#include "harness.hpp"

namespace bench {

/// A bound on the last figure of a row.
struct Target {
  double bound;
  std::string relation;
};

inline Target at_least(double bound) { return {bound, ">="}; }
inline Target at_most(double bound) { return {bound, "<="}; }

/// The command line is `program [WORKLOAD]`; tools/bench.py prints the rows.
///
///     bench::Suite suite{argc, argv};
///     suite.table("Latency, us", {"eager", "reprise", "speed-up"});
///     suite.run("mlp", [&] { ...; suite.row("MLP", {a, b, a / b}, bench::at_least(2)); });
///     return suite.finish();
class Suite {
 public:
  Suite(int argc, char** argv) : only_(argc > 1 ? argv[1] : "") {
    say(begin_run());
    at::manual_seed(0);
  }

  void table(std::string title, std::vector<std::string> columns) {
    title_ = std::move(title);
    columns_ = std::move(columns);
  }

  /// A row of the latest table, with one figure per column.
  void row(const std::string& name, const std::vector<double>& figures,
           const std::optional<Target>& target = {}) const {
    TORCH_CHECK(figures.size() == columns_.size(), "row ", name, " does not fit table ", title_);
    Json::Object message{
        {"title", title_}, {"columns", columns_}, {"name", name}, {"figures", figures}};
    if (target) message.insert({{"bound", target->bound}, {"relation", target->relation}});
    say(message);
  }

  /// Runs a workload unless the command line names another. After a failure the suite goes on.
  void run(const std::string& workload, const Call& work) {
    if (std::ranges::count(known_, workload) == 0) known_.push_back(workload);
    if (only_.empty() || only_ == workload) failed_ |= !reporting_failure(work);
  }

  /// The exit status. A missed target is a result, not a failure.
  [[nodiscard]] int finish() const {
    if (only_.empty() || std::ranges::count(known_, only_) > 0) return failed_ ? 1 : 0;
    say({{"failure",
          c10::str("there is no workload ", only_, "; choose from ", c10::Join(", ", known_))}});
    return 2;
  }

 private:
  std::string only_, title_;
  std::vector<std::string> columns_, known_;
  bool failed_ = false;
};

}  // namespace bench
