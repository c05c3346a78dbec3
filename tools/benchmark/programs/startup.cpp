// What a server waits for before its graphs are ready: a traced BERT of 6 layers, with 12 buckets
// and default options. Each figure needs a new process, so the program runs itself for each.

#include <torch/csrc/jit/passes/tensorexpr_fuser.h>
#include <torch/script.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <numeric>
#include <random>
#include <sstream>

#include "hand_written.hpp"
#include "reprise/core/environment.hpp"
#include "reprise/reprise.hpp"
#include "suite.hpp"

namespace {

using namespace bench;
namespace fs = std::filesystem;

constexpr int calls = 10'000;

/// In seconds.
struct Figures {
  double prepare = 0, first = 0, worst = 0, percentile = 0, usual = 0, thousand = 0;
};

Tensors request(int64_t length) {
  const auto options = at::device(at::kCUDA).dtype(at::kLong);
  return {at::randint(30522, {1, length}, options), at::ones({1, length}, options)};
}

/// The part of one process. `how` is "eager", "hand", "demand" or "prepare".
Figures serve(const fs::path& file, const std::string& how, bool is_fast) {
  const at::NoGradGuard no_grad;
  torch::jit::setTensorExprFuserEnabled(false);
  torch::jit::setGraphExecutorOptimize(false);
  auto model = torch::jit::load(file.string());
  const Body body = [&](const Tensors& in) {
    return Tensors{model.forward({in[0], in[1]}).toTupleRef().elements()[0].toTensor()};
  };
  const std::vector<int64_t> sizes{16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512};
  std::vector<Tensors> examples;
  std::ranges::transform(sizes, std::back_inserter(examples), request);
  std::vector<Tensors> requests{request(100)};
  std::mt19937 random{1};
  while (requests.size() < 512)
    requests.push_back(request(static_cast<int64_t>(4 + random() % (1 + random() % 500))));
  synchronize();

  Figures figures;
  if (how == "hand") {
    std::vector<std::unique_ptr<HandWritten>> graphs;
    figures.prepare = seconds([&] {
      for (const Tensors& in : examples) graphs.push_back(std::make_unique<HandWritten>(body, in));
    });
    return figures;
  }
  const auto net = reprise::graphed<Tensors>(
      body,
      {.buckets = reprise::Buckets{.dim = 1, .sizes = sizes},
       .capture = {.numerics = is_fast ? reprise::Numerics::fast : reprise::Numerics::exact}});
  if (how == "prepare")
    figures.prepare = seconds([&] { reprise::or_throw(net.prepare(examples)); });
  std::vector<double> times(how == "eager" ? 1000 : calls);
  for (size_t i = 0; i < times.size(); ++i) {
    const Tensors& in = requests[i % requests.size()];
    times[i] = seconds([&] {
      how == "eager" ? body(in) : reprise::or_throw(net(in));
      synchronize();
    });
  }
  if (how != "eager")
    require_close("reprise", reprise::or_throw(net(requests[0])), body(requests[0]));
  figures.first = times[0];
  figures.thousand = std::accumulate(times.begin(), times.begin() + 1000, 0.0);
  figures.worst = *std::max_element(times.begin() + 1, times.end());
  std::ranges::sort(times);
  figures.percentile = times[times.size() - 1 - times.size() / 2000];
  figures.usual = median(times);
  return figures;
}

Figures in_new_process(const std::string& arguments, const fs::path& store = "off") {
  const std::string command = c10::str("env -u REPRISE_RECHECK REPRISE_CACHE=", store, ' ',
                                       fs::read_symlink("/proc/self/exe"), ' ', arguments);
  FILE* const child = popen(command.c_str(), "r");  // NOLINT(*-env33-c, *-command-processor)
  std::string text;
  for (int c = 0; (c = std::fgetc(child)) != EOF;) text += static_cast<char>(c);
  TORCH_CHECK(pclose(child) == 0, command, " has failed");
  Figures f;
  std::istringstream{text} >> f.prepare >> f.first >> f.worst >> f.percentile >> f.usual >>
      f.thousand;
  return f;
}

void compare(Suite& suite, const std::string& numerics, double prepare_target) {
  const fs::path store = fs::temp_directory_path() / c10::str("reprise-startup-", getpid());
  const auto clean_up =
      c10::make_scope_exit([&] { (void)!std::system(c10::str("rm -r ", store).c_str()); });
  static const Figures eager = in_new_process("eager exact");
  static const Figures hand = in_new_process("hand exact");
  const Figures demand = in_new_process("demand " + numerics);
  const Figures first = in_new_process("prepare " + numerics, store);
  const Figures second = in_new_process("prepare " + numerics, store);

  suite.table("Starting with " + numerics + " numerics, s", {"baseline", "reprise", "judged"});
  suite.row("First answer, less eager's", {eager.first, demand.first, demand.first - eager.first},
            at_most(0.1));
  suite.row("Worst later call, less a usual eager one",
            {eager.usual, demand.worst, demand.worst - eager.usual}, at_most(0.1));
  suite.row("The first 1,000 calls, over eager's",
            {eager.thousand, demand.thousand, demand.thousand / eager.thousand}, at_most(1.2));
  suite.row("prepare, beside graphs by hand", {hand.prepare, first.prepare, first.prepare},
            at_most(prepare_target));
  suite.row("The same in a second process", {hand.prepare, second.prepare, second.prepare},
            at_most(2.5));
  suite.row("99.95th percentile after that, over a usual eager call",
            {eager.usual, first.percentile, first.percentile / eager.usual}, at_most(1));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc == 3) {
    const fs::path file = fs::path{reprise::detail::environment("MODELS")} / "bert_6_layers.pt";
    const Figures f = serve(file, argv[1], std::string{argv[2]} == "fast");
    for (const double each : {f.prepare, f.first, f.worst, f.percentile, f.usual, f.thousand})
      std::cout << each << '\n';
    return 0;
  }
  Suite suite{argc, argv};
  suite.run("exact", [&] { compare(suite, "exact", 5); });
  suite.run("fast", [&] { compare(suite, "fast", 15); });
  return suite.finish();
}
