#pragma once

// libtorch exports its own copy of std::filesystem, parts of which crash. So reprise asks the
// system.

#include <dirent.h>
#include <sys/stat.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace reprise::detail {

/// The names in `directory`, in no order. There are none if it cannot be read.
inline std::vector<std::string> names_in(const std::string& directory) {
  struct Close {
    void operator()(DIR* listing) const noexcept { (void)closedir(listing); }
  };
  std::vector<std::string> names;
  const std::unique_ptr<DIR, Close> listing{opendir(directory.c_str())};
  if (!listing) return names;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the listing belongs to this call.
  while (const dirent* entry = readdir(listing.get())) names.emplace_back(entry->d_name);
  return names;
}

/// Gives nothing if there is nothing at `path`.
inline std::optional<std::int64_t> size_of_file(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? std::optional{status.st_size} : std::nullopt;
}

}  // namespace reprise::detail
