#pragma once

// From CUDA source to machine code, by way of the kernel store. Nothing here needs a GPU.

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/kernel/nvrtc.hpp"
#include "reprise/store/store.hpp"

namespace reprise::detail {

struct CompiledSource {
  /// A cubin, or PTX with its closing NUL.
  std::string image;
  bool is_ptx = false;
  /// The symbol of each name expression.
  std::vector<std::string> symbols;
  /// The source has `__device__` or `static` variables: memory that no argument stands for.
  bool has_variables = false;
};

/// Whether `ptx` uses a global variable, other than the compiler's own tables and strings.
inline bool uses_variables(std::string_view ptx) {
  for (std::string_view rest = ptx; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (!line.starts_with('.') || line.find(".global ") == std::string_view::npos) continue;
    // Such as `.global .align 4 .b8 name[8] = {...};`.
    std::string_view name = line.substr(0, std::min(line.find_first_of("[;"), line.find(" =")));
    name.remove_prefix(name.rfind(' ') + 1);
    const bool internal =
        name.starts_with("__cudart_") || name.starts_with("$str") || name.starts_with("__unnamed_");
    if (internal) continue;
    // A constant is defined even if every use was folded away.
    for (const char* end : {";", "]", "+", ")"}) {
      if (rest.find(std::string{name} + end) != std::string_view::npos) return true;
    }
  }
  return false;
}

/// The newest architecture that NVRTC knows and a GPU of `architecture` can run.
inline int nearest_architecture(const Nvrtc& api, int architecture) {
  int count = 0;
  (void)api.architecture_count(&count);
  std::vector<int> known(static_cast<std::size_t>(count));
  (void)api.architectures(known.data());
  int nearest = 0;
  for (const int candidate : known) {
    if (candidate <= architecture) nearest = std::max(nearest, candidate);
  }
  if (nearest == 0) {
    raise(Errc::compile_failed, "architecture sm_", architecture, " is older than any that ",
          api.path, " compiles for; use a libtorch built for an earlier CUDA");
  }
  return nearest;
}

/// Runs `work`, which must not throw, on a deep stack, and waits for it. NVRTC recurses once per
/// operator of an expression, and a few thousand of them overflow an ordinary thread's stack.
inline void run_on_deep_stack(c10::function_ref<void()> work) {
  const auto start = [](void* pending) -> void* {
    (*static_cast<c10::function_ref<void()>*>(pending))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_t thread{};
  (void)pthread_attr_init(&attributes);
  (void)pthread_attr_setstacksize(&attributes, std::size_t{256} << 20);  // Touched only if needed.
  if (pthread_create(&thread, &attributes, start, &work) == 0) {
    (void)pthread_join(thread, nullptr);
  } else {
    work();
  }
  (void)pthread_attr_destroy(&attributes);
}

/// Compiles C++17 for a compute capability such as 90; needs no GPU. Gives a cubin, or PTX for the
/// driver to finish where the GPU is newer than NVRTC.
inline CompiledSource compile_source(std::string_view source, c10::ArrayRef<std::string> names,
                                     int architecture) {
  const Nvrtc& api = nvrtc();
  const auto check = [&](int result) {
    if (result != 0) raise(Errc::compile_failed, "NVRTC failed: ", api.error_string(result));
  };
  Nvrtc::Program program = nullptr;
  check(api.create(&program, std::string{source}.c_str(), "source", 0, nullptr, nullptr));
  const auto destroy = c10::make_scope_exit([&] { (void)api.destroy(&program); });
  const auto fetch = [&](Nvrtc::GetSize* get_size, Nvrtc::GetBytes* get_bytes) {
    std::size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get_bytes(program, bytes.data()));
    return bytes;
  };
  for (const std::string& name : names) check(api.add_name(program, name.c_str()));

  CompiledSource compiled;
  const int nearest = nearest_architecture(api, architecture);
  compiled.is_ptx = nearest != architecture;
  // Hopper's own instructions, such as wgmma, need the suffix.
  const std::string target = compiled.is_ptx
                                 ? c10::str("-arch=compute_", nearest)
                                 : c10::str("-arch=sm_", nearest, nearest == 90 ? "a" : "");
  // cuda_fp16.h and its kin lie beside the library, or in a wheel of their own before CUDA 13.
  const std::string headers = "-I" + directory_of(api.path) + "/../include";
  const std::string wheel_headers = "-I" + directory_of(api.path) + "/../../cuda_runtime/include";
  const std::vector<const char*> options{target.c_str(), "-std=c++17", "-default-device",
                                         headers.c_str(), wheel_headers.c_str()};
  int status = 0;
  run_on_deep_stack(
      [&] { status = api.compile(program, static_cast<int>(options.size()), options.data()); });
  if (status != 0) {
    raise(Errc::compile_failed, "the CUDA source does not compile (", api.error_string(status),
          "):\n", fetch(api.log_size, api.log).c_str());
  }

  compiled.image = fetch(api.ptx_size, api.ptx);
  compiled.has_variables = uses_variables(compiled.image);
  if (!compiled.is_ptx) compiled.image = fetch(api.cubin_size, api.cubin);
  for (const std::string& name : names) {
    const char* symbol = nullptr;
    check(api.lowered_name(program, name.c_str(), &symbol));
    compiled.symbols.emplace_back(symbol);
  }
  return compiled;
}

/// Whether `source` may include a file other than CUDA's own headers. Such a file could change
/// while the source stays the same.
inline bool includes_other_files(std::string_view source) {
  constexpr std::string_view word = "include";
  for (std::size_t at = source.find(word); at != std::string_view::npos;
       at = source.find(word, at + 1)) {
    const std::size_t before = source.substr(0, at).find_last_not_of(" \t");
    if (before == std::string_view::npos || !std::strchr("#_:/\n", source[before])) continue;
    std::string_view name = source.substr(at + word.size());
    name.remove_prefix(std::min(name.find_first_not_of(" \t"), name.size()));
    name = name.substr(0, name.find_first_of(">\n"));
    if (!name.starts_with('<') || name.starts_with("</") || name.find("..") != std::string::npos)
      return true;
  }
  return false;
}

/// `identity` stands for the source. This throws where there is no NVRTC.
inline StoreKey<CompiledSource> kernel_key(std::string_view identity,
                                           c10::ArrayRef<std::string> names, int architecture) {
  static const auto* const compiler =
      new std::string{encoded(nvrtc().release, build_of(nvrtc().path))};
  return StoreKey<CompiledSource>{"kernel", *compiler, architecture, names, identity};
}

/// Finds the entry of `key`, or compiles `source` for it. Any thread may call this.
inline CompiledSource find_or_compile(const StoreKey<CompiledSource>& key, std::string_view source,
                                      c10::ArrayRef<std::string> names, int architecture) {
  KernelStore& store = kernel_store();
  const auto right = store.right_to_make(key);
  if (auto found = store.find(key)) return std::move(found->value);
  const char* const why_only_here =
      includes_other_files(source) ? "their source includes a file that may change" : "";
  return store.keep(key, compile_source(source, names, architecture), why_only_here).value;
}

inline CompiledSource find_or_compile(std::string_view source, c10::ArrayRef<std::string> names,
                                      int architecture) {
  return find_or_compile(kernel_key(source, names, architecture), source, names, architecture);
}

}  // namespace reprise::detail
