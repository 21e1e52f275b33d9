#pragma once

#include <cstdint>
#include <functional>

#include <headrace/matmul.hpp>

namespace headrace::compute::matmul {

/// What the reads of a product came to, or its writes.
struct Flow {
  double seconds = 0;  ///< With at least one in flight.
  std::uint64_t bytes = 0;
  std::uint64_t file_bytes = 0;  ///< The rest were an array's.
};

struct Stages {
  Flow read{};
  double arithmetic_seconds = 0;
  Flow write{};
};

/// Names what held up the busiest stage. Pure. `link_speed` gives bytes per second, is called only
/// if the answer depends on it, and is empty on the host.
[[nodiscard]] MatmulLimit limit_of(const Stages& stages, const std::function<double()>& link_speed);

/// By DMA from pinned memory, measured once in a process. Infinite if that cannot be done.
[[nodiscard]] double link_speed_of(Device gpu);

}  // namespace headrace::compute::matmul
