#pragma once

#include <condition_variable>
#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

namespace headrace::arrays {

/// Keeps the values that were used last. Threads may share one, and each value is made by only one
/// of them. A value that is evicted lives on for those that hold it.
template <typename Key, typename Value>
class LruCache {
 public:
  using Shared = std::shared_ptr<const Value>;

  explicit LruCache(std::size_t capacity) noexcept : capacity_{capacity} {}

  /// The key's value, from `make` if need be. If another thread is making it, this `waits` for
  /// that, or else gives null. If that thread fails, this one tries for itself.
  template <typename Make>
  [[nodiscard]] Shared get(const Key& key, bool waits, const Make& make) {
    std::unique_lock lock{mutex_};
    for (auto found = entries_.find(key); found != entries_.end(); found = entries_.find(key)) {
      if (const Entry& entry = found->second; entry.value) {
        by_use_.splice(by_use_.end(), by_use_, entry.use);
        return entry.value;
      }
      if (!waits) return nullptr;
      made_.wait(lock);
    }
    std::list<Key> use{key};
    const auto place = entries_.try_emplace(key).first;
    Shared evicted = by_use_.size() >= capacity_ ? evict() : nullptr;
    lock.unlock();
    evicted.reset();
    try {
      Shared value = make();
      lock.lock();
      place->second = {value, use.begin()};
      by_use_.splice(by_use_.end(), use);
      made_.notify_all();
      return value;
    } catch (...) {
      lock.lock();
      entries_.erase(place);
      made_.notify_all();
      throw;
    }
  }

 private:
  struct Entry {
    Shared value{};  ///< Null while it is being made.
    typename std::list<Key>::iterator use{};
  };

  Shared evict() {
    Shared value = std::move(entries_.extract(by_use_.front()).mapped().value);
    by_use_.pop_front();
    return value;
  }

  std::size_t capacity_;
  std::mutex mutex_;
  std::condition_variable made_;
  std::map<Key, Entry> entries_;
  std::list<Key> by_use_;  // Of the values that have been made, the longest unused first.
};

}  // namespace headrace::arrays
