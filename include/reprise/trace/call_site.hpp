#pragma once

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "reprise/trace/operators.hpp"

namespace reprise::detail {

/// An `addr2line` for one binary. It takes seconds to index a large one, so it is left running, and
/// ends with this process.
class LineReader {
 public:
  explicit LineReader(std::string file) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) return;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    std::string program = "addr2line";
    std::string flags = "-aie";
    const std::array<char*, 4> words{program.data(), flags.data(), file.data(), nullptr};
    pid_t child = 0;
    const bool started =
        posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ) == 0;
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (started) {
      socket_ = ends[0];
    } else {
      close(ends[0]);
    }
  }

  /// "file:line" for each of `addresses`, given one to a line, and for all that they are inlined
  /// in.
  [[nodiscard]] std::vector<std::string> lines(std::string addresses) const {
    addresses += "0\n";  // Its echo and one more line end the answer.
    if (send(socket_, addresses.data(), addresses.size(), MSG_NOSIGNAL) < 0) return {};
    std::vector<std::string> found;
    for (std::string line = next_line(); !line.empty(); line = next_line()) {
      if (!line.starts_with("0x")) {
        found.push_back(std::move(line));
      } else if (line.find_first_not_of("0x") == std::string::npos) {
        (void)next_line();
        break;
      }
    }
    return found;
  }

 private:
  [[nodiscard]] std::string next_line() const {
    std::string line;
    for (char c = 0; TEMP_FAILURE_RETRY(read(socket_, &c, 1)) == 1 && c != '\n';) line += c;
    return line;
  }

  int socket_ = -1;
};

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
      (void)std::snprintf(text.data(), text.size(), "%#zx\n", static_cast<std::size_t>(address));
      addresses += text.data();
    }
    return first_user_line(file, addresses);
  }

  static std::string first_user_line(const std::string& file, const std::string& addresses) {
    if (addresses.empty()) return {};
    static auto* const readers = new std::map<std::string, LineReader>;
    for (std::string& line : readers->try_emplace(file, file).first->second.lines(addresses)) {
      line = line.substr(0, line.find(" (discriminator"));
      const bool library =
          has_any_of(line, {"??", ":?", "/ATen/", "/c10/", "/torch/csrc/", "/c++/", "reprise/core/",
                            "reprise/trace/", "reprise/cuda/", "reprise/kernel/", "reprise/graph/",
                            "reprise/train/"});
      if (!library && !line.ends_with(":0")) return line;
    }
    return {};
  }

  std::vector<void*> frames_;
};

}  // namespace reprise::detail
