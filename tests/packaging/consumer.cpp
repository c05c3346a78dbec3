// A user's program, which `tools/dev packaging` builds by each way of installing.
// With --gpu it fails unless a graph was captured and replayed, and with --separate unless the
// build system asked for separate compilation.

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/ones.h>

#include <iostream>
#include <reprise/reprise.hpp>
#include <set>
#include <string_view>

#ifdef REPRISE_SEPARATE_COMPILATION
#include <reprise/impl.hpp>
constexpr bool separate = true;
#else
constexpr bool separate = false;
#endif

namespace {

int fail(std::string_view why) {
  std::cerr << why << '\n';
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  // Even without a GPU this shows whether the linker kept libtorch's CUDA backend.
  if (REPRISE_HAS_CUDA && !at::detail::getCUDAHooks().hasCUDART()) {
    return fail("libtorch's CUDA backend was dropped");
  }
  const bool on_gpu = REPRISE_HAS_CUDA && at::hasCUDA();
  const std::set<std::string_view> arguments(argv + 1, argv + argc);
  if (arguments.contains("--gpu") && !on_gpu) return fail("no GPU in sight");
  if (arguments.contains("--separate") != separate) return fail("compiled in the other way");

  const at::Tensor ones = at::ones({4}, at::device(on_gpu ? at::kCUDA : at::kCPU));
  // A recent Clang links this template only with the probe's `clang_args`.
  if (*ones.cpu().const_data_ptr<float>() != 1) return fail("libtorch gave a wrong tensor");

  auto exec = reprise::capture([](const at::Tensor& x) { return x.mul(2); }, ones);
  if (!on_gpu) {
    if (exec) return fail("captured without a GPU");
    if (exec.error().code() != reprise::Errc::no_cuda) return fail(exec.error().message());
    std::cout << "linked, and capture says that there is no GPU\n";
    return 0;
  }

  if (!exec) return fail(exec.error().message());
  const auto result = (*exec)(ones.mul(3));
  if (!result) return fail(result.error().message());
  if (!result->equal(ones.mul(6))) return fail("the replay gave a wrong answer");
  std::cout << "captured a graph and replayed it\n";
}
