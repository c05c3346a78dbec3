#pragma once

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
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

#include "reprise/torch/operators.hpp"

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
      const timeval patience{.tv_sec = 30, .tv_usec = 0};
      setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    } else {
      close(ends[0]);
    }
  }

  /// "file:line" for `address`, and for each call that it is inlined in.
  [[nodiscard]] std::vector<std::string> lines(std::uintptr_t address) {
    std::array<char, 32> query{};  // The echo of the 0 and one more line end the answer.
    const int length =
        std::snprintf(query.data(), query.size(), "%#zx\n0\n", static_cast<std::size_t>(address));
    if (send(socket_, query.data(), static_cast<std::size_t>(length), MSG_NOSIGNAL) < 0) return {};
    std::vector<std::string> found;
    for (std::string line = next_line(); !line.empty(); line = next_line()) {
      if (!line.starts_with("0x")) {
        found.push_back(std::move(line));
      } else if (line.find_first_not_of("0x") == std::string::npos) {
        (void)next_line();
        return found;
      }
    }
    close(std::exchange(socket_, -1));  // It has died or is too slow.
    return {};
  }

 private:
  [[nodiscard]] std::string next_line() const {
    std::string line;
    for (char c = 0; TEMP_FAILURE_RETRY(read(socket_, &c, 1)) == 1 && c != '\n';) line += c;
    return line;
  }

  int socket_ = -1;
};

/// Whether "file:line" lies in the user's code. `own_header` is the path of this file as the
/// compiler was given it, whose beginning may differ from that in the debug information.
inline bool is_users(std::string_view line, std::string_view own_header) {
  const auto parent = [](std::string_view path) {
    return path.substr(0, path.rfind('/') == std::string_view::npos ? 0 : path.rfind('/'));
  };
  // Such as "include/reprise".
  std::string_view root = parent(parent(own_header));
  root.remove_prefix(parent(parent(root)).size());
  root.remove_prefix(std::min(root.find_first_not_of("./"), root.size()));
  const bool ours = has_any_of(line, {".hpp:"}) && parent(parent(line)).ends_with(root);
  return !ours && !line.ends_with(":0") &&
         !has_any_of(line,
                     {"??", ":?", "/ATen/", "/c10/", "/torch/csrc/", "/c++/", "sanitizer_common"});
}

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
    if (frames_.empty()) return {};
    const std::string key{reinterpret_cast<const char*>(frames_.data()),
                          frames_.size() * sizeof(void*)};
    return once_per_process<Place>(key, [&] { return Place{look_up()}; }).text;
  }

 private:
  struct Place {
    std::string text;
  };

  /// Frame by frame: an address without line tables makes `addr2line` read all that there are.
  [[nodiscard]] std::string look_up() const {
    static auto* const mutex = new std::mutex;
    static auto* const readers = new std::map<std::string, LineReader>;
    const std::scoped_lock lock{*mutex};
    for (void* frame : frames_) {
      Dl_info info{};
      void* extra = nullptr;
      if (dladdr1(frame, &info, &extra, RTLD_DL_LINKMAP) == 0) continue;
      const auto* binary = static_cast<const link_map*>(extra);
      std::string path = binary->l_name;
      if (has_any_of(path,
                     {"/libtorch.", "/libtorch_", "/libc10", "/libc.so", "/libstdc++", "san.so"})) {
        continue;
      }
      if (path.empty()) path = "/proc/" + std::to_string(getpid()) + "/exe";
      // One less than the return address lies in the call itself.
      const auto address = reinterpret_cast<std::uintptr_t>(frame) - binary->l_addr - 1;
      for (const std::string& line :
           readers->try_emplace(path, path).first->second.lines(address)) {
        if (is_users(line, __FILE__)) return line.substr(0, line.find(" (discriminator"));
      }
    }
    return {};
  }

  std::vector<void*> frames_;
};

}  // namespace reprise::detail
