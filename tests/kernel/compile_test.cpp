// From a plan to a compiled kernel, which needs NVRTC but no GPU.

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "reprise/kernel.hpp"
#include "reprise/kernel/elementwise_program.hpp"
#include "support/test.hpp"

namespace compile_test {

using namespace reprise;
namespace d = reprise::detail;

/// The plan for CPU tensors, which differs from a GPU's in the addresses alone.
d::ElementwisePlan plan_for(at::TensorList inputs, at::Tensor& output) {
  d::CallOperands operands;
  operands.inputs = inputs.size();
  for (const at::Tensor& input : inputs) {
    operands.tensors.push_back(input);
    operands.planned.push_back({input.scalar_type(), d::Reach::packed});
  }
  operands.tensors.push_back(output);
  operands.planned.push_back({inputs[0].scalar_type(), d::Reach::packed});
  const at::DimVector shape = d::lay_out(operands);
  output = operands.tensors.back();
  return d::plan_elementwise(inputs[0].scalar_type(), shape, operands.planned, inputs.size());
}

TEST_CASE("aligned rows take vector loads and outputs are laid out as libtorch's") {
  const auto check = [](const at::Tensor& x, const at::Tensor& y, int rank, int width) {
    at::Tensor output;
    const d::KernelVariant variant = plan_for({x, y}, output).variant;
    CHECK_EQ(int{variant.rank}, rank);
    CHECK_EQ(int{variant.width}, width);
    CHECK_FALSE(variant.wide);
    CHECK_EQ(output.strides(), (x * y).strides());
  };
  const at::Tensor x = at::ones({6, 16});
  const at::Tensor image = at::ones({2, 3, 4, 5}).contiguous(at::MemoryFormat::ChannelsLast);
  check(x, x, 1, 4);
  check(x.to(at::kBFloat16), x.to(at::kBFloat16), 1, 8);
  check(at::ones({7}), at::ones({}), 1, 4);
  check(image, image, 1, 4);
  check(x, x[0], 2, 4);
  check(x, x.slice(1, 0, 1), 2, 4);
  check(x.chunk(2, 1)[0], x.chunk(2, 1)[1], 2, 4);
  check(x[0].slice(0, 2, 10), x[0].slice(0, 0, 8), 1, 2);
  check(x[0].slice(0, 1, 9), x[0].slice(0, 0, 8), 1, 1);
  check(x.slice(1, 0, 7), x.slice(1, 8, 15), 2, 1);
  check(x.t(), at::ones({16, 6}), 2, 1);
}

TEST_CASE("a plan counts in 64 bits from 2^31 elements on") {
  const std::vector<d::PlannedOperand> bytes(2, {at::kByte, d::Reach::packed, 0, {1}});
  CHECK_FALSE(d::plan_elementwise(at::kByte, {INT32_MAX}, bytes, 1).variant.wide);
  CHECK(d::plan_elementwise(at::kByte, {std::int64_t{INT32_MAX} + 1}, bytes, 1).variant.wide);
}

TEST_CASE("multiplying by a reciprocal divides exactly") {
  __extension__ using Wide = unsigned __int128;
  std::mt19937_64 random{1};
  for (int round = 0; round < 10000; ++round) {
    const std::uint64_t size = 1 + (random() % (INT32_MAX >> (round % 31)));
    const std::uint64_t multiple = INT32_MAX / size * size;
    for (const std::uint64_t n : {size - 1, size, multiple - 1, multiple}) {
      REQUIRE_EQ(static_cast<std::uint64_t>(Wide{2 * n} * d::reciprocal_of(size) >> 64), n / size);
    }
  }
}

TEST_CASE("a value is made once however many threads ask and a failure is not remembered") {
  int made = 0;
  const auto make = [&] {
    if (++made == 1) throw std::runtime_error{"first try"};
    return made;
  };
  std::vector<std::thread> threads;
  for (int i = 0; i < 8; ++i) {
    threads.emplace_back([&] { d::quietly([&] { (void)d::once_per_process<int>("key", make); }); });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK_EQ(d::once_per_process<int>("key", make), 2);
  CHECK_EQ(made, 2);
}

template <class K, class... Arguments>
concept Launches = requires(K kernel, Arguments... arguments) { kernel.launch({}, arguments...); };

using Scale = Kernel<float*, const float*, int>;
static_assert(Launches<Scale, at::Tensor, at::Tensor, std::int64_t>);
static_assert(Launches<Scale, float*, std::nullptr_t, int>);
static_assert(Launches<Kernel<float, at::Half>, int, double>);
static_assert(!Launches<Scale, at::Tensor, at::Tensor>);
static_assert(!Launches<Scale, at::Tensor, at::Tensor, int, int>);
static_assert(!Launches<Scale, at::Tensor, at::Tensor, float>);
static_assert(!Launches<Scale, at::Tensor, at::Tensor, at::Tensor>);
static_assert(!Launches<Scale, at::Tensor, int, int>);
static_assert(!Launches<Scale, const float*, at::Tensor, int>);
static_assert(!Launches<Scale, double*, at::Tensor, int>);

#if REPRISE_HAS_CUDA
Result<d::CompiledSource> build(std::string_view source, const std::string& name,
                                int architecture) {
  return d::attempt(Errc::body_threw, "build",
                    [&] { return d::compile_source(source, {&name, 1}, architecture); });
}

TEST_CASE("NVRTC gives a cubin for a GPU that it knows and PTX for a newer one") {
  constexpr auto source = "template <int N> __global__ void fill(int* out) { *out = N; }";
  const d::CompiledSource known = or_throw(build(source, "fill<3>", 90));
  CHECK(known.image.starts_with("\177ELF"));
  CHECK(known.symbols == std::vector<std::string>{"_Z4fillILi3EEvPi"});
  CHECK(or_throw(build(source, "fill<3>", 990)).image.find(".entry _Z4fill") != std::string::npos);
  CHECK_ERROR(build(source, "fill<3>", 20), compile_failed, "sm_20 is older");
}

TEST_CASE("a source's own variables are noticed and the compiler's tables are not") {
  const auto has_variables = [](const char* source) {
    return or_throw(build(source, "k", 90)).has_variables;
  };
  CHECK(has_variables("__device__ int calls; __global__ void k() { ++calls; }"));
  CHECK(has_variables("__global__ void k(int* out) { static int calls = 3; *out = ++calls; }"));
  CHECK(has_variables("__device__ int seen[9]; __global__ void k(int i) { seen[i] = 1; }"));
  CHECK_FALSE(has_variables("constexpr int n = 4; __global__ void k(int* out) { *out = n; }"));
  CHECK_FALSE(has_variables(R"(__global__ void k(double* x) { assert(*x > sin(x[1])); })"));
}

TEST_CASE("versioned and hashed library files are recognized") {
  for (const char* path : {"libnvrtc.so", "/a/libnvrtc.so.13", "b/libnvrtc-672ee683.so.11.2"}) {
    CHECK(d::is_library_file(path, "libnvrtc"));
  }
  for (const char* path : {"libnvrtc-builtins.so.13.0", "libnvrtc.alt.so.13", "libnvrtc_static.a",
                           "libcaffe2_nvrtc.so", "libnvrtc.so/other"}) {
    CHECK_FALSE(d::is_library_file(path, "libnvrtc"));
  }
  CHECK(d::is_library_file("libnvrtc-builtins-6c5639ce.so.12.4", "libnvrtc-builtins"));
}

TEST_CASE("the search for NVRTC passes over what will not do and lists each place tried") {
  namespace fs = std::filesystem;
  const fs::path folder = fs::temp_directory_path() / c10::str("reprise-", std::random_device{}());
  fs::create_directories(folder / "empty");
  // libtorch exports its own copy of part of <filesystem>, with which remove_all crashes.
  const auto remove = c10::make_scope_exit([&] {
    for (const char* name : {"empty", "libnvrtc-00.so.1", "libnvrtc-1a2b3c4d.so.1", ""}) {
      fs::remove(folder / name);
    }
  });
  std::ofstream{folder / "libnvrtc-00.so.1"} << "no library";
  fs::create_symlink(fs::absolute(d::nvrtc().path), folder / "libnvrtc-1a2b3c4d.so.1");
  const auto search = [&](int major) {
    return d::attempt(Errc::body_threw, "search", [&] {
      return d::find_nvrtc({{folder / "empty", folder}, {folder / "missing.so"}, major});
    });
  };
  CHECK_EQ(or_throw(search(d::cuda_major)).path, d::nvrtc().path);
  CHECK_ERROR(search(99), library_not_found, "empty: no libnvrtc there",
              "libnvrtc-00.so.1: ", "libnvrtc-1a2b3c4d.so.1: it belongs to CUDA",
              "missing.so: ", "REPRISE_NVRTC");
}

TEST_CASE("the kernel compiles for each dtype and layout") {
  struct Layout {
    int rank, bytes;
    bool wide;
    d::Reach second;
  };
  const d::Snippet snippet = d::parse_snippet("snippet", "x, y, a => (x * y + a, max(x, y))");
  for (const at::ScalarType dtype :
       {at::kBool, at::kByte, at::kChar, at::kShort, at::kInt, at::kLong, at::kUInt16, at::kUInt32,
        at::kUInt64, at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    for (const Layout& layout :
         {Layout{1, 16, false, d::Reach::packed}, Layout{2, 16, false, d::Reach::single},
          Layout{4, 0, false, d::Reach::packed}, Layout{3, 0, true, d::Reach::packed}}) {
      d::KernelVariant variant{
          .common = dtype,
          .rank = static_cast<std::uint8_t>(layout.rank),
          .width = static_cast<std::uint8_t>(
              std::max<std::size_t>(1, layout.bytes / elementSize(dtype))),
          .unroll = 2,
          .wide = layout.wide,
          .dtypes = {dtype, at::kBool, at::kFloat, dtype, layout.wide ? at::kBFloat16 : dtype},
          .reach = {d::Reach::packed, layout.second, d::Reach::number, d::Reach::packed,
                    layout.rank == 4 ? d::Reach::unused : d::Reach::packed}};
      INFO(c10::str(dtype, " in rank ", layout.rank));
      CHECK_FALSE(or_throw(build(d::elementwise_source(snippet, variant),
                                 d::elementwise_kernel_name(), layout.wide ? 75 : 90))
                      .has_variables);
    }
  }
}

TEST_CASE("contiguous data moves sixteen bytes at a time and literals stay out of double") {
  const at::Tensor x = at::ones({64}, at::kBFloat16);
  at::Tensor output;
  const std::string source = d::elementwise_source(
      d::parse_snippet("snippet", "x => 0.1 * x * M_PI"), plan_for({x}, output).variant);
  const std::string ptx = or_throw(build(source, d::elementwise_kernel_name(), 990)).image;
  CHECK_NE(ptx.find("ld.global.v"), std::string::npos);
  CHECK_NE(ptx.find("st.global.v"), std::string::npos);
  CHECK_EQ(ptx.find(".f64"), std::string::npos);
}

TEST_CASE("the compiler's log points at the user's own line") {
  CHECK_ERROR(Elementwise::compile("x,\ny => {\n  T sum = x + y;\n  return sum * oops;\n}"),
              compile_failed, "snippet(4)", "oops");
  CHECK_ERROR(Elementwise::compile("x => { if (x > 0) return x; }"), compile_failed, "snippet(1)",
              "missing return");
  CHECK_ERROR(Elementwise::compile("x => x", {.derivative = "x, g =>\n g * oops"}), compile_failed,
              "derivative(2)");
  CHECK_ERROR(Kernel<>::compile("__global__ void k() {\n\n  oops();\n}", "k"), compile_failed,
              "source(3)", "oops");
}

TEST_CASE("a very deep expression does not overflow the compiler's stack") {
  std::string casts;
  for (int i = 0; i < 5400; ++i) casts += "(T)";
  CHECK(Elementwise::compile("x => " + casts + "x"));
}

TEST_CASE("options that do not fit the snippet are refused") {
  CHECK_ERROR(Elementwise::compile("x, y => x * y", {.derivative = "x, y, g => g * y"}),
              invalid_argument, "a gradient for each input");
  CHECK_ERROR(Elementwise::compile("x => x", {.output_dtypes = {at::kInt, at::kInt}}),
              invalid_argument, "2 entries");
  CHECK_ERROR(Elementwise::compile("x => x", {.output_dtypes = {at::kComplexFloat}}),
              invalid_argument, "ComplexFloat");
}

TEST_CASE("integers become floats only for a floating-point result") {
  const auto common = [](const char* text) {
    return d::elementwise_program("snippet", text, 2, {}).common_dtype(at::kInt);
  };
  CHECK((common("x => sin(x)") == at::kFloat));
  CHECK((common("x, y => (x, y * 0.5)") == at::kFloat));
  CHECK((common("x, y => x & y") == at::kInt));
  CHECK((common("x, T => clamp(pow(abs(x), 2), 0, floor(T))") == at::kInt));
}

TEST_CASE("Kernel checks its types against the function's own") {
  constexpr auto source = R"(
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    struct Span { int first, last; };
    enum class Mode : short { on };
    namespace my { template <class T> __global__ void scale(T* __restrict__, const T*, const int) {} }
    extern "C" __global__ void mixed(Span, Mode, bool, long long, void*, const __nv_bfloat16*) {}
    __device__ void helper() {})";
  struct Span {
    int first, last;
  };
  enum class Mode : short { on };
  CHECK(Scale::compile(source, "my::scale<float>"));
  CHECK(Kernel<at::Half*, const at::Half*, int>::compile(source, "my::scale<__half>"));
  CHECK(
      Kernel<Span, Mode, bool, std::int64_t, void*, const at::BFloat16*>::compile(source, "mixed"));

  CHECK_ERROR(Scale::compile(source, "my::scale<int>"), compile_failed,
              "parameter 1 is not float*");
  CHECK_ERROR((Kernel<const float*, const float*, int>::compile(source, "my::scale<float>")),
              compile_failed, "parameter 1 is not const float*");
  CHECK_ERROR((Kernel<float*, const float*, std::int64_t>::compile(source, "my::scale<float>")),
              compile_failed, "parameter 3 is not int64_t");
  CHECK_ERROR(Kernel<float*>::compile(source, "my::scale<float>"), compile_failed,
              "number of its parameters is not 1");
  CHECK_ERROR(Kernel<>::compile(source, "missing"), compile_failed, "\"missing\" is undefined");
  CHECK_ERROR(Kernel<>::compile(source, "helper"), compile_failed, "__global__");
  CHECK_ERROR(Kernel<>::compile(source, ""), invalid_argument, "cannot name a kernel");
}

TEST_CASE("a call with CPU tensors or the wrong number of operands is refused") {
  const Elementwise product = or_throw(Elementwise::compile("x, y => x * y"));
  const at::Tensor x = at::ones({4});
  CHECK_ERROR(product(x), invalid_argument, "`x, y => x * y` takes 2 inputs but was given 1");
  CHECK_ERROR(product.into({x, x}, x, x), invalid_argument, "given 2 tensors");
  CHECK_ERROR(product.in_place(2, x), invalid_argument, "input `x`", "is a number");
  CHECK_ERROR(product(at::Tensor{}, x), invalid_argument, "input `x`", "undefined");
  const Errc expected = c10::cuda::device_count() > 0 ? Errc::invalid_argument : Errc::no_cuda;
  CHECK_EQ(test::unlike_error(product(x, x), expected, {"input `x`"}), "");
  CHECK_EQ(test::unlike_error(product(1, 2), expected, {"CUDA device"}), "");
}

#else
TEST_CASE("without CUDA no kernel compiles") {
  CHECK_ERROR(Elementwise::compile("x => x"), no_cuda, "compiled without it");
  CHECK_ERROR(Kernel<>::compile("__global__ void k() {}", "k"), no_cuda, "compiled without it");
}
#endif

}  // namespace compile_test
