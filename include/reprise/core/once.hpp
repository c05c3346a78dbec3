#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

namespace reprise::detail {

/// The process's one `Value` for `key`, made by the first caller while only others with that key
/// wait. A failure is not remembered. Values are never destroyed, so static objects may use them to
/// the end, and no graph or pending launch can outlive them.
template <class Value, class F>
const Value& once_per_process(const std::string& key, const F& make) {
  struct Entry {
    std::mutex making;
    const Value* value = nullptr;
  };
  static auto* const mutex = new std::mutex;
  static auto* const entries = new std::unordered_map<std::string, std::shared_ptr<Entry>>;

  std::unique_lock lookup{*mutex};
  std::shared_ptr<Entry>& slot = (*entries)[key];
  if (!slot) slot = std::make_shared<Entry>();
  const std::shared_ptr<Entry> entry = slot;
  lookup.unlock();

  const std::scoped_lock making{entry->making};
  try {
    if (entry->value == nullptr) entry->value = new Value{make()};
  } catch (...) {
    lookup.lock();
    if (entry.use_count() == 2) entries->erase(key);  // Nobody else waits to try again.
    throw;
  }
  return *entry->value;
}

}  // namespace reprise::detail
