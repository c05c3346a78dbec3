#pragma once

// The part of the kernel store that is on disk. Each entry is one file, which appears whole or not
// at all, so processes share the folder without any lock.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include "reprise/core/environment.hpp"
#include "reprise/core/files.hpp"
#include "reprise/core/result.hpp"
#include "reprise/store/encoding.hpp"

namespace reprise::detail {

/// Where the store is, or why it is nowhere.
struct StorePlace {
  std::string folder{};
  /// If this is set, the folder is made only if this one exists.
  std::string home{};
  std::string why_not{};
};

/// The arguments are the values of REPRISE_CACHE, XDG_CACHE_HOME and HOME.
inline StorePlace store_place(std::string_view chosen, std::string_view caches,
                              std::string_view home) {
  if (chosen == "off") return {.why_not = "REPRISE_CACHE is off"};
  if (chosen.starts_with('/')) return {std::string{chosen}};
  if (!chosen.empty()) {
    std::array<char, PATH_MAX> here{'.'};  // The program may change its working folder later.
    (void)!getcwd(here.data(), here.size());
    return {c10::str(here.data(), '/', chosen)};
  }
  if (caches.starts_with('/')) return {c10::str(caches, "/reprise")};
  if (home.starts_with('/')) return {c10::str(home, "/.cache/reprise"), std::string{home}};
  return {.why_not = "there is no home folder, so set REPRISE_CACHE to a folder"};
}

inline StorePlace store_place() {
  return store_place(environment("REPRISE_CACHE"), environment("XDG_CACHE_HOME"),
                     environment("HOME"));
}

/// Whether only `user` and root can change a file or a folder with this `status`.
inline bool is_private(const struct stat& status, uid_t user) {
  return (status.st_uid == user || status.st_uid == 0) &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

/// Any thread may use it. Its functions give a failure whose message completes "because ...".
class StoreFolder {
 public:
  StoreFolder(StorePlace place, std::uint64_t most_bytes)
      : place_(std::move(place)), most_bytes_(most_bytes), unchecked_bytes_(most_bytes) {}

  /// Counts as a use of the entry.
  [[nodiscard]] Result<std::string> read(const std::string& name) const {
    return attempt(Errc::invalid_state, "reading failed", [&] { return read_in(open(), name); });
  }

  /// If another process has written the entry first, this keeps that value and gives it.
  [[nodiscard]] Result<std::string> write(const std::string& name, const std::string& value) {
    return attempt(Errc::invalid_state, "writing failed", [&] {
      create();
      const Descriptor folder = open();
      const std::string draft = c10::str(name, '.', std::random_device{}(), draft_suffix);
      const auto clean_up = finally([&] { (void)unlinkat(folder.number, draft.c_str(), 0); });
      write_file(folder, draft, sealed(name, value));
      const auto from = draft.c_str();
      if (renameat2(folder.number, from, folder.number, name.c_str(), RENAME_NOREPLACE) != 0) {
        if (Result<std::string> first = read(name)) return *std::move(first);
        if (renameat(folder.number, from, folder.number, name.c_str()) != 0) refuse("write to");
      }
      if ((unchecked_bytes_ += value.size() + block_bytes) >= most_bytes_ / 64) trim(folder);
      return value;
    });
  }

 private:
  static constexpr std::string_view draft_suffix = ".draft";
  static constexpr std::size_t block_bytes = 4096;
  static constexpr off_t largest_file = off_t{64} << 20U;
  static constexpr const char* is_absent =
      "no earlier process has stored them for this card and these libraries";

  struct Descriptor {
    explicit Descriptor(int opened) : number(opened) {}
    Descriptor(Descriptor&& other) noexcept : number(std::exchange(other.number, -1)) {}
    ~Descriptor() {
      if (number >= 0) (void)close(number);
    }

    [[nodiscard]] struct stat status() const {
      struct stat found{};
      if (fstat(number, &found) != 0) found.st_mode = S_IWOTH;
      return found;
    }

    int number;
  };

  /// Throws the failure of the latest system call.
  [[noreturn]] void refuse(std::string_view action) const {
    const std::string cause = std::generic_category().message(errno);
    raise(Errc::invalid_state, "reprise could not ", action, " ", place_.folder, ": ", cause);
  }

  void create() const {
    const std::string& path = place_.folder;
    if (path.empty() || size_of_file(path)) return;
    if (!place_.home.empty() && !size_of_file(place_.home))
      raise(Errc::invalid_state, "the home folder ", place_.home, " does not exist");
    for (std::size_t end = 0; end != std::string::npos;) {
      end = path.find('/', end + 1);
      if (mkdir(path.substr(0, end).c_str(), S_IRWXU) != 0 && errno != EEXIST) refuse("create");
    }
  }

  /// Files are opened through the result, so the folder that was checked is the one that is used.
  [[nodiscard]] Descriptor open() const {
    if (place_.folder.empty()) raise(Errc::invalid_state, place_.why_not);
    Descriptor folder{::open(place_.folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
    if (folder.number < 0 && errno == ENOENT) raise(Errc::invalid_state, is_absent);
    if (folder.number < 0) refuse("open");
    if (!is_private(folder.status(), geteuid())) {
      raise(Errc::invalid_state, "the folder ", place_.folder,
            " is ignored, since it would hold code and other users can write to it; remove their "
            "permission, or set REPRISE_CACHE to another folder");
    }
    return folder;
  }

  [[nodiscard]] std::string read_in(const Descriptor& folder, const std::string& name) const {
    const Descriptor file{openat(folder.number, name.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)};
    if (file.number < 0 && errno == ENOENT) raise(Errc::invalid_state, is_absent);
    if (file.number < 0) refuse("read an entry of");
    const struct stat status = file.status();
    if (!is_private(status, geteuid()))
      raise(Errc::invalid_state, "other users can write to some entries of ", place_.folder);

    std::string bytes(std::min(status.st_size, largest_file), '\0');
    bytes.resize(std::max<ssize_t>(::read(file.number, bytes.data(), bytes.size()), 0));
    std::optional<std::string> value = unsealed(name, bytes);
    if (!value) raise(Errc::invalid_state, "some entries of ", place_.folder, " were damaged");
    (void)futimens(file.number, nullptr);  // This fails in a folder that is read-only.
    return *std::move(value);
  }

  void write_file(const Descriptor& folder, const std::string& name, std::string_view bytes) const {
    // Writing past this limit would end the process with a signal.
    if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes.size() > limit.rlim_cur) {
      errno = EFBIG;
      refuse("write to");
    }
    const Descriptor file{openat(folder.number, name.c_str(),
                                 O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR)};
    if (file.number < 0) refuse("write to");
    while (!bytes.empty()) {
      const ssize_t written = ::write(file.number, bytes.data(), bytes.size());
      if (written < 0) refuse("write to");
      bytes.remove_prefix(written);
    }
  }

  /// The user may have named a folder that holds other files, and those are never touched.
  static bool is_own_file(std::string_view name) {
    const std::size_t digits = std::min(name.find_first_not_of("0123456789abcdef"), name.size());
    return digits == checksum_size && (name.size() == digits || name.ends_with(draft_suffix));
  }

  /// Drops the least recently used entries, and leaves room for what several processes may write
  /// before they look again.
  void trim(const Descriptor& folder) {
    unchecked_bytes_ = 0;
    std::vector<std::tuple<std::time_t, long, std::uint64_t, std::string>> files;
    std::uint64_t total = 0;
    for (std::string& name : names_in(place_.folder)) {
      struct stat status{};
      if (!is_own_file(name) || fstatat(folder.number, name.c_str(), &status, 0) != 0) continue;
      const std::uint64_t bytes = std::max<std::int64_t>(status.st_size, 512 * status.st_blocks);
      files.emplace_back(status.st_mtim.tv_sec, status.st_mtim.tv_nsec, bytes, std::move(name));
      total += bytes;
    }
    std::ranges::sort(files);
    for (const auto& [seconds, nanoseconds, bytes, name] : files) {
      if (total <= most_bytes_ - (most_bytes_ / 8)) break;
      (void)unlinkat(folder.number, name.c_str(), 0);
      total -= bytes;
    }
  }

  StorePlace place_;
  std::uint64_t most_bytes_;
  /// What this process has written since it has last added up the sizes.
  std::atomic<std::uint64_t> unchecked_bytes_;
};

}  // namespace reprise::detail
