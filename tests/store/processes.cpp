// Whole processes that share a kernel store. The program runs itself, with a part to play.

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "reprise/reprise.hpp"

namespace {

namespace fs = std::filesystem;
using at::Tensor;
using reprise::or_throw;

/// It has generated kernels, products that are left to a library, and forms to choose from.
struct Model {
  Model() {
    at::manual_seed(1);
    filter = at::randn({64, 64, 3, 3}, at::kCUDA) / 24;
    wide = at::randn({4096, 4096}, at::kCUDA) / 64;
    narrow = at::randn({256, 64}, at::kCUDA) / 8;
  }

  Tensor operator()(const Tensor& x) const {
    const Tensor image = at::conv2d(at::conv2d(x, filter, {}, 1, 1).relu(), filter, {}, 1, 1);
    const Tensor rows = at::linear(image.flatten(2), wide).relu().mean(2);
    return at::linear(rows, narrow).tanh() + at::linear(x.mean({2, 3}), narrow).softmax(1);
  }

  Tensor filter, wide, narrow;
};

/// Prints a digest of the results, and then the entries that were read and that were made.
void serve() {
  const at::NoGradGuard no_grad;
  const auto net = reprise::graphed<Tensor>(
      Model{}, {.capture = {.numerics = reprise::Numerics::fast, .freeze = true}});
  const std::vector<Tensor> examples{at::randn({1, 64, 64, 64}, at::kCUDA),
                                     at::randn({8, 64, 64, 64}, at::kCUDA)};
  or_throw(net.prepare(examples));
  std::string bytes;
  reprise::StoreUse store;
  for (const Tensor& x : examples) {
    const Tensor y = or_throw(net(x)).contiguous().cpu();
    bytes.append(static_cast<const char*>(y.data_ptr()), y.nbytes());
    const reprise::Report report = net.report().value();
    TORCH_CHECK(report.fast && !report.optimizing, report);
    store.read += report.store.read;
    store.made += report.store.made;
  }
  std::cout << std::hash<std::string>{}(bytes) << ' ' << store.read << ' ' << store.made << '\n';
}

/// Leaves `main` while kernels compile, with one `Graphed` destroyed and another still alive.
void leave_early() {
  const at::NoGradGuard no_grad;
  const auto chain = [](Tensor x) {
    for (int i = 0; i < 64; ++i) {
      for (int k = 0; k < 6; ++k) x = (i >> k) % 2 == 0 ? x.sin() : x.cos();
      x = x.cumsum(0);
    }
    return x;
  };
  static const auto lasting = reprise::graphed<Tensor>(chain);
  const auto dropped = reprise::graphed<Tensor>(chain);
  for (const auto* net : {&dropped, &lasting}) {
    const Tensor x =
        at::ones({8}, at::device(at::kCUDA).dtype(net == &dropped ? at::kFloat : at::kDouble));
    while (!net->report()) or_throw((*net)(x));
    TORCH_CHECK(net->report()->optimizing);
  }
}

struct Outcome {
  std::size_t digest = 0;
  std::size_t read = 0;
  std::size_t made = 0;
};

Outcome run(const std::string& part, const fs::path& store) {
  const std::string command = c10::str("MALLOC_PERTURB_=165 REPRISE_CACHE=", store, ' ',
                                       fs::read_symlink("/proc/self/exe"), ' ', part);
  FILE* const child = popen(command.c_str(), "r");  // NOLINT(*-env33-c, *-command-processor)
  std::string text;
  for (int c = 0; (c = std::fgetc(child)) != EOF;) text += static_cast<char>(c);
  TORCH_CHECK(pclose(child) == 0, command, " has failed");
  std::cout << part << ": " << text << std::flush;
  Outcome outcome;
  std::istringstream{text} >> outcome.digest >> outcome.read >> outcome.made;
  return outcome;
}

auto files_in(const fs::path& folder) { return std::distance(fs::directory_iterator{folder}, {}); }

void check(const fs::path& root) {
  auto early = std::async(std::launch::async, run, "leave", root / "left");
  auto one = std::async(std::launch::async, run, "serve", root / "shared");
  auto other = std::async(std::launch::async, run, "serve", root / "shared");
  const Outcome first = run("serve", root / "own");
  TORCH_CHECK(first.read == 0 && first.made > 0);
  TORCH_CHECK(one.get().digest == other.get().digest, "processes at once have got other bits");
  early.get();

  // The folder has another path now, as it would have on another machine.
  fs::rename(root / "own", root / "shipped");
  const auto files = files_in(root / "shipped");
  const Outcome second = run("serve", root / "shipped");
  TORCH_CHECK(second.digest == first.digest, "a second process has got other bits");
  TORCH_CHECK(second.made == 0 && second.read > 0 && files_in(root / "shipped") == files);

  for (const auto& file : fs::directory_iterator{root / "shipped"})
    fs::resize_file(file, file.file_size() / 2);
  const Outcome third = run("serve", root / "shipped");
  TORCH_CHECK(third.read == 0 && third.made > 0);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 1) return std::string{argv[1]} == "serve" ? serve() : leave_early(), 0;
  const fs::path root = fs::temp_directory_path() / c10::str("reprise-processes-", getpid());
  const auto clean_up =
      c10::make_scope_exit([&] { (void)!std::system(c10::str("rm -r ", root).c_str()); });
  check(root);
}
