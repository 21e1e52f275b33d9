#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include <headrace/counters.hpp>

#include "base/clock.hpp"
#include "transfer/counters/layout.hpp"

namespace headrace::transfer {

/// Counts for one device, both in an engine's own counters and in those that the process publishes.
/// It never waits and never calls the driver. It is thread-safe.
class DeviceCounters {
 public:
  explicit DeviceCounters(Device device);

  /// Counts an operation that began at `start` and ends now.
  void count(Route route, Direction direction, std::uint64_t bytes,
             base::Clock::time_point start) noexcept;
  void count_error(Route route, Direction direction) noexcept;

  [[nodiscard]] std::vector<Counters> snapshot();

 private:
  counter_layout::Block own_{};
  counter_layout::Block* published_;
  Device device_;
};

/// An engine's counters. It is thread-safe.
class CounterTable {
 public:
  CounterTable() = default;
  CounterTable(const CounterTable&) = delete;
  CounterTable& operator=(const CounterTable&) = delete;
  ~CounterTable();

  /// They last as long as the table. The first call for a GPU may call the driver.
  [[nodiscard]] DeviceCounters& of(Device device);

  /// Sorted by route, device and direction.
  [[nodiscard]] std::vector<Counters> snapshot() const;

 private:
  std::array<std::atomic<DeviceCounters*>, counter_layout::device_count> devices_{};
};

}  // namespace headrace::transfer
