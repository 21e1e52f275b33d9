#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include <headrace/engine.hpp>

#include "compute/matmul/limit.hpp"
#include "compute/matmul/processor.hpp"
#include "compute/matmul/stored_matrix.hpp"
#include "compute/matmul/tiling.hpp"

namespace headrace::compute::matmul {

/// The part of a matmul that one device computes.
struct DeviceWork {
  Problem problem{};
  Tiling tiling{};
  std::array<StoredMatrix, 2> factors{};
  StoredMatrix result{};
  std::optional<Processor> processor{};
  std::optional<Cache> read_cache{};
  /// Whether its reads count towards each factor's stored checksum.
  std::array<bool, 2> verifies{};
};

struct DeviceReport {
  Report transfers{};
  Stages stages{};
};

/// Runs all devices at once, each with its reads, arithmetic and writes overlapped. `on_progress`
/// runs on the caller's thread. The first failure stops all devices, and is thrown once they have
/// stopped.
[[nodiscard]] std::vector<DeviceReport> run_pipelines(
    std::span<DeviceWork> works, const Engine& engine,
    const std::function<void(double)>& on_progress);

}  // namespace headrace::compute::matmul
