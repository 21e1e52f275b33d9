#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include <headrace/counters.hpp>

#include "base/clock.hpp"

namespace headrace::transfer {

/// An engine's counters. Threads may share one.
class CounterTable {
 public:
  using Key = std::tuple<Route, Device, Direction>;

  void count(const Key& key, std::uint64_t bytes, base::Clock::duration latency);
  void count_error(const Key& key) noexcept;
  [[nodiscard]] std::vector<Counters> snapshot() const;

 private:
  Counters& entry(const Key& key);

  mutable std::mutex mutex_;
  std::map<Key, Counters> entries_;
};

}  // namespace headrace::transfer
