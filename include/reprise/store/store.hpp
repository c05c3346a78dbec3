#pragma once

// The kernel store keeps what is slow to find out: compiled kernels, the verdicts of their checks,
// and the choices that were made by timing. Its keys name the content, so an entry is never stale.

#include <c10/util/FunctionRef.h>

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <type_traits>
#include <utility>

#include "reprise/core/lru_map.hpp"
#include "reprise/store/encoding.hpp"
#include "reprise/store/folder.hpp"

namespace reprise::detail {

/// How this process has come by an entry.
struct Provenance {
  /// It was read from the folder.
  bool is_read = false;
  /// If it was not, the reason. It completes the sentence "they were made anew, because ...".
  std::string why_not{};
};

template <class Value>
struct Stored {
  Value value;
  Provenance provenance;
};

/// Any thread may use it. Whatever goes wrong with the folder only makes an entry missing.
class KernelStore {
 public:
  struct Limits {
    std::uint64_t on_disk = std::uint64_t{1} << 30U;
    std::size_t in_memory = std::size_t{128} << 20U;
  };

  KernelStore(StorePlace place, Limits limits)
      : folder_(std::move(place), limits.on_disk), most_bytes_(limits.in_memory) {}

  template <class Value>
  std::optional<Stored<Value>> find(const StoreKey<Value>& key) {
    const std::shared_ptr<const Entry> entry = find_entry(key.name);
    std::optional<Value> value = entry ? decoded<Value>(entry->value) : std::nullopt;
    if (!value) return std::nullopt;
    return Stored<Value>{*std::move(value), entry->provenance};
  }

  /// Gives nothing if there is no such entry.
  template <class Value>
  std::optional<Provenance> provenance(const StoreKey<Value>& key) {
    const std::shared_ptr<const Entry> entry = find_entry(key.name);
    return entry ? std::optional{entry->provenance} : std::nullopt;
  }

  /// Gives the value that stands, which is that of another thread or process if that has come
  /// first. A value goes to the folder unless there is a reason `why_only_here`.
  template <class Value>
  Stored<Value> keep(const StoreKey<Value>& key, const std::type_identity_t<Value>& value,
                     std::string_view why_only_here = {}) {
    const std::shared_ptr<const Entry> entry = keep_entry(key.name, encoded(value), why_only_here);
    return {decoded<Value>(entry->value).value_or(value), entry->provenance};
  }

  /// While the result lives, other threads that ask to make the entry of `key` wait.
  template <class Value>
  [[nodiscard]] auto right_to_make(const StoreKey<Value>& key) {
    std::unique_lock lock{mutex_};
    made_.wait(lock, [&] { return being_made_.insert(key.name).second; });
    return finally([this, name = key.name] {
      const std::scoped_lock again{mutex_};
      being_made_.erase(name);
      made_.notify_all();
    });
  }

 private:
  using Entry = Stored<std::string>;

  static std::size_t bytes_of(const Entry& entry) {
    constexpr std::size_t for_names_and_links = 256;
    return entry.value.size() + entry.provenance.why_not.size() + for_names_and_links;
  }

  std::shared_ptr<const Entry> in_memory(const std::string& name) {
    const std::scoped_lock lock{mutex_};
    const std::shared_ptr<const Entry>* known = entries_.find(name);
    return known != nullptr ? *known : nullptr;
  }

  std::shared_ptr<const Entry> find_entry(const std::string& name) {
    if (std::shared_ptr<const Entry> known = in_memory(name)) return known;
    Result<std::string> read = folder_.read(name);
    return read ? remember(name, {*std::move(read), {.is_read = true}}) : nullptr;
  }

  std::shared_ptr<const Entry> keep_entry(const std::string& name, std::string value,
                                          std::string_view why_only_here) {
    if (std::shared_ptr<const Entry> known = in_memory(name)) return known;
    if (!why_only_here.empty())
      return remember(name, {std::move(value), {.why_not = std::string{why_only_here}}});
    Result<std::string> read = folder_.read(name);
    if (read) return remember(name, {*std::move(read), {.is_read = true}});
    Result<std::string> written = folder_.write(name, value);
    if (written) return remember(name, {*std::move(written), {.why_not = read.error().message()}});
    return remember(name, {std::move(value), {.why_not = written.error().message()}});
  }

  std::shared_ptr<const Entry> remember(const std::string& name, Entry given) {
    const std::scoped_lock lock{mutex_};
    std::shared_ptr<const Entry>& slot = entries_[name];
    if (slot) return slot;
    std::shared_ptr<const Entry> entry = slot = std::make_shared<const Entry>(std::move(given));
    bytes_ += bytes_of(*entry);
    while (bytes_ > most_bytes_) bytes_ -= bytes_of(*entries_.take_oldest());
    return entry;
  }

  StoreFolder folder_;
  std::size_t most_bytes_;
  std::mutex mutex_;
  LruMap<std::string, std::shared_ptr<const Entry>> entries_;
  std::size_t bytes_ = 0;
  std::set<std::string> being_made_;
  std::condition_variable made_;
};

/// The store of this process. It is never destroyed, so static objects may use it to the end.
inline KernelStore& kernel_store() {
  static auto* const store = new KernelStore{store_place(), {}};
  return *store;
}

}  // namespace reprise::detail
