#pragma once

#include <cstddef>
#include <cstdint>

#include <headrace/options.hpp>

#include "platform/system_files.hpp"

namespace headrace::transfer {

/// How an engine's staging limit is divided.
///
/// Half goes to the workers, and to one caller that stages a small transfer itself. Each of them
/// has two slots, the kernel arguments for both, and bounce buffers. On each GPU, each may also
/// take one task's worth of scratch. The other half is for transfers that are queued on streams.
///
/// The workers that read URLs mostly wait, so their number does not follow the CPUs. Their slots
/// take up to half of the limit again.
struct Budget {
  static constexpr std::size_t device_limit = std::size_t{64} << 20;

  /// The most that one request brings. Each costs a round trip, in which its connection is idle.
  static constexpr std::size_t request_size = std::size_t{64} << 20;

  /// How much is pinned at once. Pinning has a fixed cost, which this makes small.
  static constexpr std::size_t pinned_run_size = std::size_t{64} << 20;

  unsigned threads = 0;
  unsigned threads_beside_caller = 0;  ///< The most that work while a caller needs a CPU itself.
  unsigned network_threads = 0;
  std::size_t task_size = 0;  ///< The most bytes in a task, and the size of a slot.
  std::size_t queued_slots = 0;

  /// Whether a transfer fills each worker's slots more than once.
  [[nodiscard]] bool is_long(std::uint64_t bytes) const noexcept {
    return bytes > 2 * task_size * threads;
  }

  [[nodiscard]] std::size_t task_rows() const noexcept { return task_size / 512; }
  [[nodiscard]] std::size_t bounce_size() const noexcept { return task_size / 2; }

  /// The buffer through which a slot is filled past the CPU's cache. It fits in a core's own cache.
  [[nodiscard]] std::size_t window_size() const noexcept { return task_size / 16; }

  /// The room for the arguments of one task's kernels.
  [[nodiscard]] std::size_t arguments_size() const noexcept { return task_size / 8; }

  /// The step's part of that room, where the route's kernel needs the rest.
  [[nodiscard]] std::size_t step_arguments_size() const noexcept {
    return arguments_size() / 8 * 3;
  }
};

/// The smallest staging limit that gives so many threads tasks of that size.
[[nodiscard]] std::size_t staging_limit_for(std::size_t task_size, unsigned threads) noexcept;

/// Throws `invalid_argument` if the options cannot work.
[[nodiscard]] Budget divide_budget(const EngineOptions& options, unsigned usable_cpus);

/// What is fixed when an engine is made.
struct EngineSettings {
  EngineOptions options;
  platform::SystemFiles system;
  Budget budget;
};

}  // namespace headrace::transfer
