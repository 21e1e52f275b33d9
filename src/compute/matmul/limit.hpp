#pragma once

#include <cstdint>
#include <functional>

#include <headrace/matmul.hpp>

namespace headrace::compute::matmul {

/// The totals of a matmul's reads, or of its writes.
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

/// The bottleneck of the busiest stage. `pcie_throughput` returns bytes per second. It is called
/// only if the answer depends on it, and is empty on the host.
[[nodiscard]] MatmulLimit limit_of(const Stages& stages,
                                   const std::function<double()>& pcie_throughput);

/// Bytes per second by DMA from pinned memory, measured once in a process. Infinite on failure.
[[nodiscard]] double pcie_throughput_of(Device gpu);

}  // namespace headrace::compute::matmul
