// Files from torch.export, run by libtorch's nativert as docs/from-python.md describes.
//
// nativert computes on the CPU without the dispatcher, so no graph can stand in for it there. The
// CPU half of each test thus shows that this libtorch gives Python's results through `graphed`, and
// only the GPU half can show replays.

#include <stdlib.h>  // For mkdtemp.
#include <torch/nativert/ModelRunnerHandle.h>
#include <torch/serialize.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "reprise/reprise.hpp"
#include "support/sources.hpp"
#include "support/twins.hpp"

namespace programs_test {

using at::Tensor;
using reprise::graphed;
using reprise::or_throw;
using Tensors = std::vector<Tensor>;
using Net = reprise::Graphed<Tensors, Tensors>;
namespace fs = std::filesystem;

/// A temporary folder with all that programs.py exports for one device.
struct Exports {
  explicit Exports(c10::Device device) {
    std::string name = fs::temp_directory_path() / "reprise-exported-XXXXXX";
    REQUIRE(mkdtemp(name.data()) != nullptr);
    folder = name;
    const std::string command =
        c10::str(test::python(), ' ', test::sources() / "tests/exported/programs.py", ' ', folder,
                 device.is_cuda() ? " cuda" : " cpu");
    REQUIRE_EQ(std::system(command.c_str()), 0);
  }
  Exports(Exports&&) = delete;
  // libtorch exports a copy of std::filesystem, in which `remove_all` crashes.
  ~Exports() { (void)!std::system(c10::str("rm -r ", folder).c_str()); }

  fs::path folder;
};

fs::path file_of(const std::string& name, c10::Device device) {
  static std::map<c10::DeviceType, Exports> exports;
  return exports.try_emplace(device.type(), device).first->second.folder / name;
}

/// The arguments of a call in Python, and its results.
struct Call {
  Tensors in, out;
};

struct Program {
  Program(const std::string& name, c10::Device device)
      : runner{file_of(name + ".pt2", device), "model"} {
    const fs::path file = file_of(name + ".pt", device);
    std::vector<char> bytes(fs::file_size(file));
    std::ifstream{file, std::ios::binary}.read(bytes.data(), std::ssize(bytes));
    const c10::IValue records = torch::pickle_load(bytes);
    for (const c10::IValue& record : records.toListRef()) {
      const auto& parts = record.toTupleRef().elements();
      calls.push_back({tensors_of(parts[0].toListRef()), tensors_of(parts[1].toListRef())});
    }
  }

  static Tensors tensors_of(c10::ArrayRef<c10::IValue> values) {
    Tensors tensors;
    for (const c10::IValue& value : values) tensors.push_back(value.toTensor());
    return tensors;
  }

  Tensors operator()(const Tensors& in) {
    return tensors_of(runner.runWithFlatInputsAndOutputs({in.begin(), in.end()}));
  }

  torch::nativert::ModelRunnerHandle runner;
  std::vector<Call> calls;
};

bool agree(const Tensors& found, const Tensors& expected, double tolerance = 1e-5) {
  return std::ranges::equal(found, expected, [&](const Tensor& a, const Tensor& b) {
    return test::close(a, b, tolerance);
  });
}

/// Makes Python's calls in their order, and compares the results. Gives how many were replays.
std::size_t check_calls(const Net& net, const Program& program, double tolerance = 1e-5) {
  const std::size_t before = net.stats().replays;
  for (const Call& call : program.calls) {
    CAPTURE(call.in[0].sizes());
    CHECK(agree(or_throw(net(call.in)), call.out, tolerance));
  }
  return net.stats().replays - before;
}

/// How many replays to expect where a GPU gives `count`.
std::size_t on_gpu(std::size_t count, c10::Device device) { return device.is_cuda() ? count : 0; }

reprise::GraphedOptions with_buckets(reprise::GraphedOptions options = test::following()) {
  options.buckets = {reprise::Buckets{.dim = 0, .sizes = {1, 4}},
                     reprise::Buckets{.dim = 1, .sizes = {16}}};
  return options;
}

void prepare_buckets(const Net& net, c10::Device device) {
  const auto request = [&](std::int64_t rows) {
    const Tensor ids = at::randint(100, {rows, 16}, at::device(device).dtype(at::kLong));
    return Tensors{ids, at::ones_like(ids)};
  };
  or_throw(net.prepare({request(1), request(4)}));
}

#define PROGRAM_TEST_WITH(name, function)                  \
  static void function(c10::Device device);                \
  TEST_CASE(name " (on the CPU)") { function(c10::kCPU); } \
  GPU_TEST(name) { function(c10::Device{c10::kCUDA, 0}); } \
  static void function(const c10::Device device)
#define PROGRAM_TEST(name) PROGRAM_TEST_WITH(name, DOCTEST_ANONYMOUS(on_device_))

PROGRAM_TEST("an exported program with dynamic shapes is served with buckets in each precision") {
  const std::map<std::string, double> tolerances{
      {"float32", 1e-5}, {"float16", 1e-2}, {"bfloat16", 6e-2}};
  for (const auto& each : tolerances) {
    CAPTURE(each.first);
    Program program{each.first, device};
    const Net net = graphed<Tensors>(std::ref(program), with_buckets());
    prepare_buckets(net, device);
    CHECK_EQ(check_calls(net, program, each.second), on_gpu(program.calls.size(), device));
    const Tensors& unpadded = program.calls[2].in;
    CHECK(std::ranges::equal(or_throw(net(unpadded)), program(unpadded), test::same));
  }
}

GPU_TEST("an exported program gets fast numerics and frozen weights") {
  const c10::Device device{c10::kCUDA, 0};
  for (const std::size_t recheck : {0, 1}) {
    Program program{"float32", device};
    const at::NoGradGuard no_grad;
    reprise::GraphedOptions options = with_buckets();
    options.capture = {.numerics = reprise::Numerics::fast, .freeze = true};
    options.recheck = recheck;
    const Net net = graphed<Tensors>(std::ref(program), options);
    prepare_buckets(net, device);
    CHECK_EQ(check_calls(net, program, 1e-4), program.calls.size());
    CHECK(net.report().value().fast);
    CHECK(net.report().value().breaks.empty());
  }
}

GPU_TEST("results that nativert keeps do not disturb a followed body and are named to a snapshot") {
  const c10::Device device{c10::kCUDA, 0};
  Program program{"unpruned", device};
  const Net followed = graphed<Tensors>(std::ref(program), with_buckets());
  prepare_buckets(followed, device);
  CHECK_EQ(check_calls(followed, program), program.calls.size());

  std::vector<std::string> told;
  reprise::GraphedOptions options = test::following(&told);
  options.recheck = 0;
  const Net snapshot = graphed<Tensors>(std::ref(program), options);
  const Call& call = program.calls[0];
  for (int i = 0; i < 100 && told.empty(); ++i) {
    CHECK(agree(or_throw(snapshot(call.in)), call.out));
    program(call.in);  // This drops what the capture has left in the runner.
  }
  REQUIRE_EQ(told.size(), 1);
  CHECK_MESSAGE(told[0].find("a result that the body left behind") != std::string::npos, told[0]);
}

PROGRAM_TEST("the buffers of an exported program are updated once in each call") {
  for (const std::size_t recheck : {0, 1}) {
    for (const bool is_prepared : {false, true}) {
      CAPTURE(recheck);
      CAPTURE(is_prepared);
      Program program{"average", device};
      const Net net = graphed<Tensors>(std::ref(program), {.recheck = recheck});
      if (is_prepared) or_throw(net.prepare({program.calls.back().in}));
      CHECK_GE(check_calls(net, program), on_gpu(is_prepared ? 12 : 8, device));
    }
  }
}

PROGRAM_TEST("exported programs may have shared weights and autocast and torch.cond") {
  for (const std::string name : {"recurrent", "autocast", "branching"}) {
    CAPTURE(name);
    Program program{name, device};
    CHECK_GE(check_calls(graphed<Tensors>(std::ref(program)), program), on_gpu(4, device));
  }
}

PROGRAM_TEST("an exported program takes keywords and gives a dict") {
  Program program{"named", device};
  const auto net = graphed<Tensors>(
      [&](const Tensors& in) { return program.runner.run({in[0]}, {{"shift", in[1]}}); });
  for (const Call& call : program.calls) {
    const auto dict = or_throw(net(call.in)).toGenericDict();
    CHECK(agree({dict.at("sum").toTensor(), dict.at("product").toTensor()}, call.out));
  }
  CHECK_GE(net.stats().replays, on_gpu(4, device));
}

PROGRAM_TEST("a body that is given another exported program gives its results at once") {
  auto program = std::make_unique<Program>("old", device);
  const Net net = graphed<Tensors>([&](const Tensors& in) { return (*program)(in); });
  CHECK_GE(check_calls(net, *program), on_gpu(4, device));
  program = std::make_unique<Program>("new", device);
  CHECK_GE(check_calls(net, *program), on_gpu(4, device));
}

PROGRAM_TEST("weights that an exported program takes as inputs can be updated under one graph") {
  Program program{"functional", device};
  Tensors weights;
  for (const Tensor& each : at::TensorList{program.calls[0].in}.slice(1))
    weights.push_back(each.clone());
  const auto net = graphed<Tensor>([&](const Tensor& x) {
    Tensors in{x};
    in.insert(in.end(), weights.begin(), weights.end());
    return program(in);
  });
  or_throw(net.prepare({program.calls[0].in[0]}));
  for (const Call& call : program.calls) {
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i].copy_(call.in[i + 1]);
    CHECK(agree(or_throw(net(call.in[0])), call.out));
  }
  CHECK_EQ(net.stats().captures, on_gpu(1, device));
  CHECK_EQ(net.stats().replays, on_gpu(program.calls.size(), device));
}

PROGRAM_TEST("threads share one exported program") {
  Program program{"float32", device};
  const Net net = graphed<Tensors>(std::ref(program), with_buckets());
  prepare_buckets(net, device);
  std::vector<std::future<std::size_t>> threads(12);  // nativert runs eight calls at once.
  for (auto& thread : threads)
    thread = std::async(std::launch::async, [&] { return check_calls(net, program); });
  for (auto& thread : threads) thread.get();
  CHECK_EQ(net.stats().replays, on_gpu(threads.size() * program.calls.size(), device));
}

GPU_TEST("an exported program whose cache grows is told of a cache of fixed length") {
  Program program{"growing", {c10::kCUDA, 0}};
  std::vector<std::string> told;
  const Net net = graphed<Tensors>(std::ref(program), test::following(&told));
  Tensors in = program.calls[0].in;
  for (int step = 0; step < 40; ++step) {
    const Tensors out = or_throw(net(in));
    CHECK(std::ranges::equal(out, program(in), test::same));
    in = out;
  }
  REQUIRE_EQ(told.size(), 1);
  INFO(told[0]);
  CHECK(told[0].find("a cache of fixed length") != std::string::npos);
}

}  // namespace programs_test
