// How capture time grows with the body, and whether memory stays put.
#include <unistd.h>

#include <fstream>
#include <numeric>
#include <random>

#include "reprise/reprise.hpp"
#include "suite.hpp"

namespace {

using bench::Tensors;
using reprise::or_throw;

/// Two chains of pointwise operators that meet now and then, so that there is overlap to find.
bench::Body body_of(int operators) {
  return [operators](const Tensors& in) {
    auto a = in[0], b = in[0];
    for (int i = 0; i < operators; i += 5) {
      a = a.sin().neg();
      b = b.tanh();
      a = a + b;
      b = b + in[0];
    }
    return Tensors{a, b};
  };
}

Tensors random_input() { return {at::randn({4096}, at::kCUDA)}; }

void capture_time(bench::Suite& suite, int count) {
  const auto time_of = [](int operators) {
    const auto body = body_of(operators);
    const auto example = random_input(), in = random_input();
    std::optional<reprise::GraphExec<Tensors, Tensors>> exec;
    const double seconds =
        bench::seconds([&] { exec.emplace(or_throw(reprise::capture(body, example))); });
    bench::require_close("reprise", or_throw((*exec)(in)), body(in));
    return seconds;
  };
  time_of(50);  // Loads the kernels.
  const double small = time_of(count), large = time_of(10 * count);
  suite.row(c10::str(count, " operators"), {small, large, large / small}, bench::at_most(15));
}

/// MiB in use on the whole device, the driver's own included.
double device_memory() {
  c10::cuda::device_synchronize();
  size_t free = 0, total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return static_cast<double>(total - free) / bench::mebibyte;
}

/// MiB resident in this process.
double host_memory() {
  double pages = 0, resident = 0;
  std::ifstream statm{"/proc/self/statm"};
  TORCH_CHECK(statm >> pages >> resident, "could not read /proc/self/statm");
  return resident * static_cast<double>(sysconf(_SC_PAGESIZE)) / bench::mebibyte;
}

/// Memory before and after `count` steps, once caches have filled. Flat means less than one of the
/// allocator's 2 MiB segments. The cache is not emptied, as a user would not empty it.
void growth(bench::Suite& suite, const std::string& what, int count, const bench::Call& step) {
  for (int i = 0; i < count / 20; ++i) step();
  const double device_before = device_memory(), host_before = host_memory();
  for (int i = 0; i < count; ++i) step();
  const double device = device_memory(), host = host_memory();
  suite.row(what + ", device", {device_before, device, device - device_before}, bench::at_most(1));
  suite.row(what + ", host", {host_before, host, host - host_before}, bench::at_most(1));
}

void cycles(bench::Suite& suite) {
  const auto weight = at::randn({256, 256}, at::kCUDA);
  const bench::Body body = [&](const Tensors& in) { return Tensors{in[0].mm(weight).relu()}; };
  const Tensors in{at::randn({64, 256}, at::kCUDA)};
  bench::require_close("reprise", or_throw(or_throw(reprise::capture(body, in))(in)), body(in));
  growth(suite, "1,000 captures", 1'000,
         [&] { or_throw(or_throw(reprise::capture(body, in))(in)); });
}

void calls(bench::Suite& suite) {
  const bench::Body body = [](const Tensors& in) { return Tensors{in[0].sin()}; };
  const auto in = random_input();
  auto exec = or_throw(reprise::capture(body, random_input()));
  bench::require_close("reprise", or_throw(exec(in)), body(in));
  growth(suite, "1,000,000 calls", 1'000'000, [&] { or_throw(exec(in)); });
}

void buckets(bench::Suite& suite, bool shuffled) {
  constexpr int64_t largest = 32;
  const auto up = at::randn({2048, 512}, at::kCUDA) / 24;
  const auto down = at::randn({512, 2048}, at::kCUDA) / 48;
  const bench::Body body = [&](const Tensors& in) {
    return Tensors{in[0] + at::linear(at::gelu(at::linear(in[0], up)), down)};
  };
  const auto batch = at::randn({largest, 256, 512}, at::kCUDA);
  body({batch});

  const auto memory_after = [&](const std::vector<int64_t>& order) {
    auto sizes = order;
    std::ranges::sort(sizes);
    reprise::GraphedOptions options{.buckets = reprise::Buckets{.dim = 0, .sizes = sizes}};
    options.max_graphs = largest;
    const double before = bench::reserved_bytes();
    auto net = reprise::graphed<Tensors>(body, options);
    for (const auto rows : order) {
      const Tensors in{batch.narrow(0, 0, rows)};
      bench::require_close("reprise", or_throw(net(in)), body(in));
    }
    TORCH_CHECK(std::cmp_equal(net.stats().graphs, order.size()), "not every bucket has a graph");
    return (bench::reserved_bytes() - before) / bench::mebibyte;
  };
  std::vector<int64_t> order(largest);
  std::iota(order.begin(), order.end(), 1);
  if (shuffled) std::ranges::shuffle(order, std::mt19937{0});
  const double alone = memory_after({largest}), all = memory_after(order);
  suite.row(shuffled ? "random order" : "ascending order", {alone, all, all / alone},
            bench::at_most(1.3));
}

}  // namespace

int main(int argc, char** argv) {
  bench::Suite suite{argc, argv};
  suite.table("Device memory of 32 batch buckets, MiB", {"largest alone", "all", "ratio"});
  for (const bool shuffled : {false, true}) suite.run("buckets", [&] { buckets(suite, shuffled); });

  suite.table("Capture time by operator count, s", {"that many", "ten times as many", "ratio"});
  // Only the first pair has both bodies below the node limit, past which overlap is not tried.
  for (const int count : {1'500, 5'000}) suite.run("scaling", [&] { capture_time(suite, count); });

  suite.table("Memory over time, MiB", {"before", "after", "growth"});
  suite.run("cycles", [&] { cycles(suite); });
  suite.run("calls", [&] { calls(suite); });
  return suite.finish();
}
