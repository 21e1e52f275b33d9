#include "transfer/counter_table.hpp"

#include <algorithm>
#include <bit>

namespace headrace::transfer {
namespace {

void add(Histogram& histogram, std::uint64_t value) {
  ++histogram[std::min<std::size_t>(std::bit_width(value / 2), histogram.size() - 1)];
}

}  // namespace

Counters& CounterTable::entry(const Key& key) {
  const auto [place, is_new] = entries_.try_emplace(key);
  Counters& counters = place->second;
  if (is_new) std::tie(counters.route, counters.device, counters.direction) = key;
  return counters;
}

void CounterTable::count(const Key& key, std::uint64_t bytes, base::Clock::duration latency) {
  const std::scoped_lock lock{mutex_};
  Counters& counters = entry(key);
  ++counters.operations;
  counters.bytes += bytes;
  add(counters.size_bytes, bytes);
  add(counters.latency_nanoseconds,
      static_cast<std::uint64_t>(std::chrono::nanoseconds{latency}.count()));
}

void CounterTable::count_error(const Key& key) noexcept {
  const std::scoped_lock lock{mutex_};
  ++entry(key).errors;
}

std::vector<Counters> CounterTable::snapshot() const {
  const std::scoped_lock lock{mutex_};
  std::vector<Counters> all;
  all.reserve(entries_.size());
  for (const auto& [key, counters] : entries_) all.push_back(counters);
  return all;
}

}  // namespace headrace::transfer
