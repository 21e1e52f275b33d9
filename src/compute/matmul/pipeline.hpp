#pragma once

#include <array>
#include <functional>

#include <headrace/engine.hpp>

#include "compute/matmul/limit.hpp"
#include "compute/matmul/processor.hpp"
#include "compute/matmul/stored_matrix.hpp"
#include "compute/matmul/tiling.hpp"

namespace headrace::compute::matmul {

struct Work {
  Problem problem{};
  Tiling tiling{};
  std::array<const StoredMatrix*, 2> factors{};
  const StoredMatrix* result = nullptr;
  std::optional<Cache> read_cache{};
  /// Whether its reads count towards each factor's stored checksum.
  std::array<bool, 2> verifies{};
};

struct Tally {
  Report transfers{};
  Stages stages{};
};

/// Runs a product's schedule with reads, arithmetic and writes side by side. When it returns or
/// throws, all three have stopped.
[[nodiscard]] Tally run_pipeline(const Work& work, Processor& processor, const Engine& engine,
                                 const std::function<void(double)>& on_progress);

}  // namespace headrace::compute::matmul
