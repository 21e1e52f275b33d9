#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include <headrace/counters.hpp>
#include <headrace/device.hpp>

#include "base/clock.hpp"
#include "base/per_process.hpp"
#include "transfer/counters/layout.hpp"

namespace headrace::transfer {

/// Where all engines of this process count for `device`, in sight of `headrace stats`. It lasts as
/// long as the process. Null where the system allows no such memory. May call the driver.
///
/// The memory is a sealed memfd. Others reach it through /proc/PID/fd, so only the owner and root
/// can. It has no name to leave behind, and takes no room in /dev/shm.
[[nodiscard]] counter_layout::Block* published_counters(Device device);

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
  /// They last as long as the table. The first call for a GPU may call the driver.
  [[nodiscard]] DeviceCounters& of(Device device);

  /// Sorted by route, device and direction.
  [[nodiscard]] std::vector<Counters> snapshot() const;

 private:
  std::array<base::Lazy<std::unique_ptr<DeviceCounters>>, counter_layout::device_count> devices_{};
};

}  // namespace headrace::transfer
