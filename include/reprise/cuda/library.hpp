#pragma once

// Shared libraries found and opened at run time, so that programs need not link them.

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/core/files.hpp"

namespace reprise::detail {

inline std::string directory_of(std::string_view path) {
  const std::size_t slash = path.rfind('/');
  return std::string{slash == std::string_view::npos ? "." : path.substr(0, slash)};
}

/// Whether `path` is a file of the library `stem`: `stem.so`, `stem.so.13`, or
/// `stem-1a2b3c4d.so.13` as tools that bundle libraries rename them.
inline bool is_library_file(std::string_view path, std::string_view stem) {
  std::string_view name = path.substr(path.rfind('/') + 1);
  if (!name.starts_with(stem)) return false;
  name.remove_prefix(stem.size());
  if (name.starts_with('-')) {
    name.remove_prefix(std::min(name.find_first_not_of("0123456789abcdef", 1), name.size()));
  }
  return name == ".so" || name.starts_with(".so.");
}

/// The paths of the library `stem` in `directory`, sorted.
inline std::vector<std::string> library_files(const std::string& directory, std::string_view stem) {
  std::vector<std::string> paths;
  for (const std::string& name : names_in(directory)) {
    if (is_library_file(name, stem)) paths.push_back(directory + '/' + name);
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

/// The path from which this process loaded the library `stem`, or an empty string.
inline std::string loaded_library(std::string_view stem) {
  struct Search {
    std::string_view stem;
    const char* path = "";
  } search{stem};
  dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t, void* data) {
        auto& wanted = *static_cast<Search*>(data);
        if (object->dlpi_name == nullptr || !is_library_file(object->dlpi_name, wanted.stem)) {
          return 0;
        }
        wanted.path = object->dlpi_name;
        return 1;
      },
      &search);
  return search.path;
}

/// A number that tells builds of the library file at `path` apart, which its version does not do
/// for patches. It is the same for a copy on another machine.
inline std::int64_t build_of(const std::string& path) { return size_of_file(path).value_or(0); }

/// An open shared library, or the reason why it did not open.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& path)
      : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps this text per thread.
    if (const char* reason = handle_ ? nullptr : dlerror()) failure_ = reason;
  }

  explicit operator bool() const noexcept { return handle_ != nullptr; }
  [[nodiscard]] const std::string& failure() const noexcept { return failure_; }

  /// Points `function` at the symbol `name`, and says whether there is one.
  template <class F>
  bool bind(F*& function, const char* name) const noexcept {
    function = reinterpret_cast<F*>(dlsym(handle_.get(), name));
    return function != nullptr;
  }

  /// Leaves the library loaded for the rest of the process.
  void keep() && noexcept { [[maybe_unused]] const void* kept = handle_.release(); }

 private:
  struct Close {
    void operator()(void* handle) const noexcept { (void)dlclose(handle); }
  };
  std::unique_ptr<void, Close> handle_;
  std::string failure_;
};

}  // namespace reprise::detail
