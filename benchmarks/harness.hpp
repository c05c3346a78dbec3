// What every benchmark shares: timing, comparing outputs, the hand-written contender, and a suite
// that prints tables and writes them as JSON. Needs a CUDA libtorch, and nothing from reprise.
#pragma once

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/version.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iomanip>
#include <iostream>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

namespace bench {

using Tensors = std::vector<at::Tensor>;
using Body = std::function<Tensors(const Tensors&)>;
using Call = std::function<void()>;

inline constexpr double mebibyte = 1 << 20;

/// Waits for the current stream.
inline void synchronize() { c10::cuda::getCurrentCUDAStream().synchronize(); }

/// Wall-clock seconds that the host spends in `work`.
template <class F>
double seconds(F&& work) {
  const auto start = std::chrono::steady_clock::now();
  std::forward<F>(work)();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> samples) {
  const auto middle = samples.begin() + std::ssize(samples) / 2;
  std::ranges::nth_element(samples, middle);
  return *middle;
}

enum class Timing : std::uint8_t {
  latency,       ///< One call and a stream sync.
  host,          ///< Calls in a burst too short to fill the launch queue; the sync is not counted.
  back_to_back,  ///< Many calls and one sync.
};

/// Median microseconds per call of each contender. They take turns for about `budget` seconds, so
/// that clocks and temperature treat all alike. The first sample of a turn is dropped: it pays for
/// the caches that the previous contender left cold.
inline std::vector<double> medians(const std::vector<Call>& contenders,
                                   Timing timing = Timing::latency, double budget = 0.5) {
  constexpr int least_rounds = 7;
  constexpr int samples_per_turn = 3;
  const int calls = timing == Timing::latency ? 1 : timing == Timing::host ? 20 : 200;
  const auto sample = [&](const Call& call) {
    synchronize();
    return 1e6 / calls * seconds([&] {
             for (int i = 0; i < calls; ++i) call();
             if (timing != Timing::host) synchronize();
           });
  };
  std::vector<std::vector<double>> samples(contenders.size());
  for (int round = 0; round < least_rounds || budget > 0; ++round) {
    budget -= seconds([&] {
      for (size_t i = 0; i < contenders.size(); ++i) {
        sample(contenders[i]);
        for (int n = 0; n < samples_per_turn; ++n) samples[i].push_back(sample(contenders[i]));
      }
    });
  }
  synchronize();
  std::vector<double> result(samples.size());
  std::ranges::transform(samples, result.begin(), median);
  return result;
}

/// Throws unless every output is finite and within `tolerance` of the reference, relative to the
/// reference's largest magnitude.
inline void require_close(const std::string& who, const Tensors& outputs, const Tensors& reference,
                          double tolerance = 1e-4) {
  TORCH_CHECK(outputs.size() == reference.size(), who, " gave ", outputs.size(), " outputs, not ",
              reference.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    TORCH_CHECK(outputs[i].sizes() == reference[i].sizes(), who, ": output ", i, " has shape ",
                outputs[i].sizes(), ", not ", reference[i].sizes());
    const auto expected = reference[i].to(at::kDouble);
    const auto scale = expected.abs().max().item<double>();
    const auto difference = (outputs[i].to(at::kDouble) - expected).abs().max().item<double>();
    TORCH_CHECK(std::isfinite(scale) && difference <= tolerance * scale, who, ": output ", i,
                " is off by ", difference, " where values reach ", scale);
  }
}

/// Bytes that libtorch's allocator holds on the current device and cannot give back.
inline double reserved_bytes() {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  c10::cuda::device_synchronize();
  allocator::emptyCache();
  const auto stats = allocator::getDeviceStats(c10::cuda::current_device());
  return static_cast<double>(stats.reserved_bytes[0].current);
}

/// The graph an expert captures by hand: warmed up on its capture stream, then a `copy_` per input,
/// `replay()`, and a `clone()` per output.
class HandWritten {
 public:
  HandWritten(const Body& body, const Tensors& example, int warm_ups = 3) {
    for (const auto& tensor : example) inputs_.push_back(tensor.detach().clone());
    synchronize();
    const c10::cuda::CUDAStreamGuard guard{c10::cuda::getStreamFromPool()};
    for (int i = 0; i < warm_ups; ++i) body(inputs_);
    synchronize();
    graph_.capture_begin();
    outputs_ = body(inputs_);
    graph_.capture_end();
  }

  Tensors operator()(const Tensors& inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) inputs_[i].copy_(inputs[i]);
    graph_.replay();
    Tensors results;
    results.reserve(outputs_.size());
    for (const auto& output : outputs_) results.push_back(output.clone());
    return results;
  }

  at::cuda::CUDAGraph& graph() { return graph_; }
  [[nodiscard]] const Tensors& inputs() const { return inputs_; }
  [[nodiscard]] const Tensors& outputs() const { return outputs_; }

 private:
  at::cuda::CUDAGraph graph_;
  Tensors inputs_, outputs_;
};

/// A bound on the last figure of a row.
struct Target {
  double bound;
  bool is_upper;

  [[nodiscard]] bool met_by(double figure) const {
    return is_upper ? figure <= bound : figure >= bound;
  }
};

inline Target at_least(double bound) { return {bound, false}; }
inline Target at_most(double bound) { return {bound, true}; }

/// One benchmark program: its command line, its tables and its exit status.
///
///     bench::Suite suite{argc, argv, "What this program measures."};
///     suite.table("Latency, us", {"eager", "reprise", "speed-up"});
///     suite.run("mlp", [&] { ...; suite.row("MLP", {a, b, a / b}, bench::at_least(2)); });
///     return suite.finish();
class Suite {
 public:
  /// `flags` maps further flags, each with one value, to their help. Exits after `--help`, on a bad
  /// command line (status 2) and without a GPU (status 77).
  Suite(int argc, char** argv, const std::string& purpose,
        std::map<std::string, std::string> flags = {}) {
    flags["--json"] = "FILE   also write the tables to FILE";
    flags["--only"] = "NAME   run this workload alone";
    std::string usage = c10::str("usage: ", argv[0], " [options]\n", purpose, "\n\n");
    for (const auto& [flag, help] : flags) usage += c10::str("  ", flag, ' ', help, '\n');
    for (int i = 1; i < argc; i += 2) {
      const std::string flag = argv[i];
      if (flag == "--help" || flag == "-h") quit(0, usage);
      if (!flags.contains(flag)) quit(2, c10::str("unknown option ", flag, '\n', usage));
      if (i + 1 == argc) quit(2, c10::str(flag, " needs a value\n", usage));
      values_[flag] = argv[i + 1];
    }
    if (c10::cuda::device_count() == 0) quit(77, "skipped: this benchmark needs a CUDA device\n");
    card_ = at::cuda::getCurrentDeviceProperties()->name;
    at::manual_seed(0);
    std::cout << std::unitbuf << card_ << ", libtorch " << TORCH_VERSION << '\n';
  }

  [[nodiscard]] std::optional<std::string> option(const std::string& flag) const {
    const auto found = values_.find(flag);
    return found == values_.end() ? std::nullopt : std::optional{found->second};
  }

  /// Starts a table. Its heading is printed with its first row.
  void table(std::string title, std::vector<std::string> columns) {
    tables_.push_back({std::move(title), std::move(columns), {}});
  }

  /// Prints a row of the latest table, with one figure per column; NaN leaves a cell empty.
  void row(const std::string& name, const std::vector<double>& figures,
           std::optional<Target> target = {}) {
    auto& [title, columns, rows] = tables_.back();
    TORCH_CHECK(figures.size() == columns.size(), "row ", name, " does not fit table ", title);
    std::ostringstream text;
    const auto cell = [&](size_t column, const std::string& content) {
      text << std::setw(std::max(10, static_cast<int>(columns[column].size()) + 2)) << content;
    };
    if (rows.empty()) {
      text << '\n' << title << '\n' << std::string(name_width, ' ');
      for (size_t i = 0; i < columns.size(); ++i) cell(i, columns[i]);
      text << '\n';
    }
    text << std::left << std::setw(name_width) << name << std::right;
    std::vector<std::string> numbers;
    for (size_t i = 0; i < figures.size(); ++i) {
      cell(i, rounded(figures[i]));
      numbers.push_back(std::isfinite(figures[i]) ? c10::str(figures[i]) : "null");
    }
    auto json = c10::str(R"({"name": )", quote(name), R"(, "workload": )", quote(workload_),
                         R"(, "figures": )", list(numbers));
    if (target) {
      const auto bound = c10::str(target->is_upper ? "<= " : ">= ", target->bound);
      const bool met = target->met_by(figures.back());
      text << "   target " << bound << (met ? ": met" : ": MISSED");
      json += c10::str(R"(, "target": )", quote(bound), R"(, "met": )", met ? "true" : "false");
    }
    rows.push_back(json + '}');
    std::cout << text.str() << '\n';
  }

  /// Runs a workload unless `--only` names another. A failure is reported and the suite goes on.
  void run(const std::string& workload, const Call& work) {
    known_.push_back(workload);
    if (option("--only").value_or(workload) != workload) return;
    workload_ = workload;
    const auto failed = [&](const char* why) {
      std::cout << workload << " FAILED: " << why << '\n';
      failures_.push_back(quote(c10::str(workload, ": ", why)));
    };
    try {
      work();
    } catch (const c10::Error& error) {
      failed(error.what_without_backtrace());
    } catch (const std::exception& error) {
      failed(error.what());
    }
  }

  /// Writes the JSON and gives the exit status: 1 if a workload failed, 2 if `--only` named none.
  /// A missed target is a result, not a failure.
  [[nodiscard]] int finish() const {
    if (workload_.empty()) {
      std::cerr << "no workload has that name; choose from " << list(known_) << '\n';
      return 2;
    }
    if (const auto path = option("--json"); path && !(std::ofstream{*path} << json() << '\n')) {
      std::cerr << "could not write " << *path << '\n';
      return 1;
    }
    return failures_.empty() ? 0 : 1;
  }

 private:
  struct Table {
    std::string title;
    std::vector<std::string> columns, rows;
  };

  static constexpr int name_width = 36;

  [[noreturn]] static void quit(int status, const std::string& message) {
    (status == 0 ? std::cout : std::cerr) << message;
    std::exit(status);
  }

  static std::string rounded(double figure) {
    if (!std::isfinite(figure)) return "-";
    const int decimals = std::abs(figure) >= 100 ? 0 : std::abs(figure) >= 10 ? 1 : 2;
    std::ostringstream text;
    text << std::fixed << std::setprecision(decimals) << figure;
    return text.str();
  }

  static std::string quote(std::string text) {
    std::ranges::replace_if(text, [](unsigned char c) { return c < ' '; }, ' ');
    return c10::str(std::quoted(text));
  }

  static std::string list(const std::vector<std::string>& items) {
    return '[' + c10::Join(", ", items) + ']';
  }

  [[nodiscard]] std::string json() const {
    std::vector<std::string> tables;
    for (auto [title, columns, rows] : tables_) {
      if (rows.empty()) continue;
      std::ranges::transform(columns, columns.begin(), quote);
      tables.push_back(c10::str(R"({"title": )", quote(title), R"(, "columns": )", list(columns),
                                R"(, "rows": )", list(rows), '}'));
    }
    return c10::str(R"({"card": )", quote(card_), R"(, "libtorch": )", quote(TORCH_VERSION),
                    R"(, "tables": )", list(tables), R"(, "failures": )", list(failures_), '}');
  }

  std::map<std::string, std::string> values_;
  std::string card_, workload_;
  std::vector<Table> tables_;
  std::vector<std::string> known_, failures_;
};

}  // namespace bench
