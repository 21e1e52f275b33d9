#include "transfer/counters/table.hpp"

#include <algorithm>
#include <bit>
#include <memory>
#include <tuple>

#include "transfer/counters/published.hpp"

namespace headrace::transfer {
namespace {

void increase(std::uint64_t& number, std::uint64_t amount) noexcept {
  std::atomic_ref{number}.fetch_add(amount, std::memory_order_relaxed);
}

std::uint64_t& bucket_of(Histogram& histogram, std::uint64_t value) noexcept {
  return histogram[std::min<std::size_t>(std::bit_width(value / 2), histogram.size() - 1)];
}

}  // namespace

DeviceCounters::DeviceCounters(Device device)
    : published_{published_counters(device)}, device_{device} {}

void DeviceCounters::count(Route route, Direction direction, std::uint64_t bytes,
                           base::Clock::time_point start) noexcept {
  const auto nanoseconds =
      static_cast<std::uint64_t>(std::chrono::nanoseconds{base::Clock::now() - start}.count());
  for (counter_layout::Block* const block : {&own_, published_}) {
    if (block == nullptr) continue;
    counter_layout::Row& row = counter_layout::row_of(*block, route, direction);
    increase(bucket_of(row.size_bytes, bytes), 1);
    increase(bucket_of(row.latency_nanoseconds, nanoseconds), 1);
    increase(row.nanoseconds, nanoseconds);
    increase(row.bytes, bytes);
  }
}

void DeviceCounters::count_error(Route route, Direction direction) noexcept {
  for (counter_layout::Block* const block : {&own_, published_}) {
    if (block != nullptr) increase(counter_layout::row_of(*block, route, direction).errors, 1);
  }
}

std::vector<Counters> DeviceCounters::snapshot() {
  return counter_layout::used_rows(own_, device_);
}

CounterTable::~CounterTable() {
  for (const auto& device : devices_) delete device.load();
}

DeviceCounters& CounterTable::of(Device device) {
  auto& place = devices_.at(counter_layout::block_of(device));
  DeviceCounters* kept = place.load();
  if (kept != nullptr) return *kept;
  auto made = std::make_unique<DeviceCounters>(device);
  return place.compare_exchange_strong(kept, made.get()) ? *made.release() : *kept;
}

std::vector<Counters> CounterTable::snapshot() const {
  std::vector<Counters> all;
  for (const auto& place : devices_) {
    if (DeviceCounters* const device = place.load()) {
      for (const Counters& counters : device->snapshot()) all.push_back(counters);
    }
  }
  std::ranges::sort(
      all, {}, [](const Counters& row) { return std::tie(row.route, row.device, row.direction); });
  return all;
}

}  // namespace headrace::transfer
