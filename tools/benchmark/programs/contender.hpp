// A process that runs one workload in one way, and uses the GPU only when it is told to.
// tools/benchmark/contest.py describes the dialogue, and holds the other end of it.
#pragma once

#include <torch/csrc/autograd/profiler_kineto.h>

#include "hand_written.hpp"
#include "harness.hpp"

namespace bench {

/// Some 256 elements from all over each tensor, by which processes compare their results.
inline std::vector<std::vector<double>> fingerprint(const Tensors& tensors) {
  std::vector<std::vector<double>> parts;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor flat = tensor.detach().flatten();
    const at::Tensor some =
        flat.slice(0, 0, {}, (flat.numel() / 256) | 1).to(at::kCPU, at::kDouble).contiguous();
    parts.emplace_back(some.data_ptr<double>(), some.data_ptr<double>() + some.numel());
  }
  return parts;
}

/// Microseconds for each node of a chain of tiny kernels, which a second stream would have raised.
inline double node_time() {
  constexpr int nodes = 500;
  const Body chain = [](const Tensors& in) {
    for (int i = 0; i < nodes; ++i) in[0].add_(1);
    return Tensors{};
  };
  HandWritten probe{chain, {at::zeros({1}, at::kCUDA)}};
  return median(turn([&] { probe.graph().replay(); }, Timing::latency, 0.02)) / nodes;
}

/// For each kernel of `call`: its name, and its launches and microseconds in one call.
inline std::vector<Json> kernels_of(const Call& call) {
  namespace profiler = torch::autograd::profiler;
  using torch::profiler::impl::ActivityType;
  constexpr int calls = 10;
  const torch::profiler::impl::ProfilerConfig config{torch::profiler::impl::ProfilerState::KINETO};
  profiler::prepareProfiler(config, {ActivityType::CUDA});
  profiler::enableProfiler(config, {ActivityType::CUDA});
  for (int i = 0; i < calls; ++i) {
    call();
    synchronize();
  }
  const auto result = profiler::disableProfiler();
  std::map<std::string, std::pair<double, double>> totals;
  for (const auto& event : result->events()) {
    if (event.deviceType() != at::kCUDA) continue;
    auto& [launches, us] = totals[event.name()];
    launches += 1.0 / calls;
    us += static_cast<double>(event.durationNs()) / 1000 / calls;
  }
  std::vector<Json> kernels;
  for (const auto& [name, total] : totals) {
    kernels.emplace_back(
        Json::Object{{"name", name}, {"launches", total.first}, {"us", total.second}});
  }
  return kernels;
}

class Contender {
 public:
  /// The whole of a `main` whose command line is `program WORKLOAD CONTENDER [MODEL_FOLDER]`.
  static int main(int argc, char** argv, const std::function<void(Contender&)>& enter) {
    if (argc < 3) {
      std::cerr << "usage: " << argv[0] << " WORKLOAD CONTENDER [MODEL_FOLDER]\n"
                << "This program takes its commands from `tools/dev bench`; run that.\n";
      return 2;
    }
    Contender self{argv[1], argv[2], argc > 3 ? argv[3] : "", begin_run()};
    at::manual_seed(0);
    return reporting_failure([&] { enter(self); }) ? 0 : 1;
  }

  /// Ends the loading, which all contenders do at once, and returns when the GPU is this one's.
  void wait_until_alone() const {
    synchronize();
    say({});
    if (std::string command; !std::getline(std::cin, command)) std::exit(0);
  }

  /// Adds the time and the device memory that `make` takes to the facts.
  void set_up(const Call& make) {
    const double before = reserved_bytes();
    facts.emplace("seconds", seconds(make));
    facts.emplace("bytes", reserved_bytes() - before);
  }

  /// Reports the facts and `results`, and then obeys until its input ends.
  void compete(const Tensors& results, const Call& call,
               const std::function<std::vector<double>()>& take_turn) {
    facts.emplace("fingerprint", fingerprint(results));
    say(facts);
    for (std::string command; std::getline(std::cin, command);) {
      if (command == "time") {
        say({{"samples", take_turn()}});
      } else if (command == "probe") {
        say({{"node_us", node_time()}});
      } else {
        TORCH_CHECK(command == "profile", "there is no command ", command);
        say({{"kernels", kernels_of(call)}});
      }
    }
  }

  void compete(const Tensors& results, const Call& call, Timing timing = Timing::latency) {
    compete(results, call, [&] { return turn(call, timing, 0.03); });
  }

  /// Throws unless this contender is `expected`, the last of those that a program knows.
  void require_name(const std::string& expected) const {
    TORCH_CHECK(name == expected, workload, " has no contender ", name);
  }

  std::string workload, name, model_folder;
  Json::Object facts;
};

}  // namespace bench
