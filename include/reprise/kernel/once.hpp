#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

namespace reprise::detail {

/// The process's one `Value` for `key`, made by the first caller while others with that key wait.
/// A failure is not remembered. Values are never destroyed, so static objects may use them to the
/// end, and no graph or pending launch can outlive them.
template <class Value>
const std::shared_ptr<const Value>& once_per_process(
    const std::string& key, c10::function_ref<std::shared_ptr<const Value>()> make) {
  struct Entry {
    std::mutex making;
    std::shared_ptr<const Value> value;
  };
  struct Table {
    std::mutex mutex;
    std::unordered_map<std::string, std::shared_ptr<Entry>> entries;
  };
  static auto* const table = new Table;

  while (true) {
    std::unique_lock lookup{table->mutex};
    std::shared_ptr<Entry>& slot = table->entries[key];
    if (!slot) slot = std::make_shared<Entry>();
    const std::shared_ptr<Entry> entry = slot;
    lookup.unlock();

    const std::lock_guard making{entry->making};
    if (entry->value) return entry->value;
    lookup.lock();
    const auto listed = table->entries.find(key);
    if (listed == table->entries.end() || listed->second != entry) continue;  // Its maker failed.
    lookup.unlock();
    try {
      entry->value = make();
    } catch (...) {
      lookup.lock();
      table->entries.erase(key);
      throw;
    }
    return entry->value;
  }
}

}  // namespace reprise::detail
