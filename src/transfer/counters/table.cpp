#include "transfer/counters/table.hpp"

#include <algorithm>
#include <bit>
#include <memory>
#include <tuple>

#include "transfer/counters/published.hpp"

namespace headrace::transfer {
namespace {

using counter_layout::Tally;

constexpr auto add_atomically = [](std::uint64_t& number, std::uint64_t amount) noexcept {
  std::atomic_ref{number}.fetch_add(amount, std::memory_order_relaxed);
};

/// For a number that others only read.
constexpr auto add_alone = [](std::uint64_t& number, std::uint64_t amount) noexcept {
  const std::atomic_ref shown{number};
  shown.store(shown.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
};

std::uint64_t& bucket_of(Histogram& histogram, std::uint64_t value) noexcept {
  return histogram[std::min<std::size_t>(std::bit_width(value / 2), histogram.size() - 1)];
}

}  // namespace

DeviceCounters::DeviceCounters(Device device)
    : published_{published_counters(device)}, device_{device} {}

template <typename Change>
void DeviceCounters::change_rows(Route route, Direction direction, const Change& change) noexcept {
  const auto change_both = [&](Tally counter_layout::Row::* tally, const auto& add) {
    change(counter_layout::row_of(own_, route, direction).*tally, add);
    if (published_ == nullptr) return;
    change(counter_layout::row_of(*published_, route, direction).*tally, add);
  };
  // One turn serves both blocks, and all the engines that share the published one.
  const std::atomic_ref is_taken{(published_ != nullptr ? *published_ : own_).is_turn_taken};
  if (is_taken.exchange(true, std::memory_order_acquire)) {
    return change_both(&counter_layout::Row::out_of_turn, add_atomically);
  }
  change_both(&counter_layout::Row::in_turn, add_alone);
  is_taken.store(false, std::memory_order_release);
}

void DeviceCounters::count(Route route, Direction direction, std::uint64_t bytes,
                           base::Clock::time_point start) noexcept {
  const auto nanoseconds =
      static_cast<std::uint64_t>(std::chrono::nanoseconds{base::Clock::now() - start}.count());
  change_rows(route, direction, [&](Tally& tally, const auto& add) {
    add(bucket_of(tally.size_bytes, bytes), 1);
    add(bucket_of(tally.latency_nanoseconds, nanoseconds), 1);
    add(tally.nanoseconds, nanoseconds);
    add(tally.bytes, bytes);
  });
}

void DeviceCounters::count_error(Route route, Direction direction) noexcept {
  change_rows(route, direction, [](Tally& tally, const auto& add) { add(tally.errors, 1); });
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
