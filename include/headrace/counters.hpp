#pragma once

#include <array>
#include <cstdint>

#include <headrace/device.hpp>
#include <headrace/options.hpp>

namespace headrace {

enum class Direction { read, write };

/// Bucket i counts the values from 2^i up to 2^(i+1). The first and the last take all beyond them.
using Histogram = std::array<std::uint64_t, 40>;

/// What one route has done for one device since the engine started. An operation is one task, or
/// a run of them that moved as one.
struct Counters {
  Route route = Route::host;
  Device device{};
  Direction direction = Direction::read;
  std::uint64_t operations = 0;  ///< Those that succeeded. The bytes and histograms count these.
  std::uint64_t bytes = 0;
  std::uint64_t errors = 0;
  Histogram size_bytes{};
  Histogram latency_nanoseconds{};
};

}  // namespace headrace
