#pragma once

#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "reprise/trace/operators.hpp"

namespace reprise::detail {

/// A backtrace. It is cheap to take; only `describe` reads debug information.
class CallSite {
 public:
  [[gnu::cold]] static CallSite here() {
    CallSite site;
    site.frames_.resize(128);
    site.frames_.resize(backtrace(site.frames_.data(), static_cast<int>(site.frames_.size())));
    return site;
  }

  /// "file:line" of the innermost frame in the user's code. Empty where the program has no line
  /// tables or `addr2line` is missing. libtorch's own symbolizer does not see through inlining.
  [[nodiscard, gnu::cold]] std::string describe() const {
    static auto* const mutex = new std::mutex;
    static auto* const known = new std::map<std::vector<void*>, std::string>;
    const std::scoped_lock lock{*mutex};
    const auto [entry, added] = known->try_emplace(frames_);
    if (added) entry->second = look_up();
    return entry->second;
  }

 private:
  [[nodiscard]] std::string look_up() const {
    std::string file;
    std::string addresses;
    for (void* frame : frames_) {
      Dl_info info{};
      void* extra = nullptr;
      if (dladdr1(frame, &info, &extra, RTLD_DL_LINKMAP) == 0) continue;
      const auto* module = static_cast<const link_map*>(extra);
      std::string path = module->l_name;
      if (has_any_of(path, {"/libtorch.", "/libtorch_", "/libc10", "/libc.so", "/libstdc++"})) {
        continue;
      }
      if (path.empty()) path = "/proc/" + std::to_string(getpid()) + "/exe";
      if (path != file) {
        if (auto found = first_user_line(file, addresses); !found.empty()) return found;
        file = path;
        addresses.clear();
      }
      std::array<char, 24> text{};
      // One less than the return address lies in the call itself.
      const auto address = reinterpret_cast<std::uintptr_t>(frame) - module->l_addr - 1;
      (void)std::snprintf(text.data(), text.size(), " %#zx", static_cast<std::size_t>(address));
      addresses += text.data();
    }
    return first_user_line(file, addresses);
  }

  static std::string first_user_line(const std::string& file, const std::string& addresses) {
    if (addresses.empty() || file.find('\'') != std::string::npos) return {};
    const std::string command = "addr2line -i -e '" + file + "'" + addresses + " 2>/dev/null";
    FILE* output = popen(command.c_str(), "re");  // NOLINT(cert-env33-c)
    if (output == nullptr) return {};
    std::string found;
    for (std::array<char, 4096> text{}; std::fgets(text.data(), text.size(), output) != nullptr;) {
      std::string_view line = text.data();
      line = line.substr(0, std::min(line.find('\n'), line.find(" (discriminator")));
      const bool library =
          has_any_of(line, {"??", ":?", "/ATen/", "/c10/", "/torch/csrc/", "/c++/", "reprise/core/",
                            "reprise/trace/", "reprise/cuda/", "reprise/kernel/", "reprise/graph/",
                            "reprise/train/"});
      if (found.empty() && !library && !line.ends_with(":0")) found = line;
    }
    (void)pclose(output);
    return found;
  }

  std::vector<void*> frames_;
};

}  // namespace reprise::detail
