#pragma once

#include <cstdint>

#include <headrace/counters.hpp>
#include <headrace/options.hpp>

// The rules by which a task gets its route. Every function here is pure.
namespace headrace::transfer {

/// All that the route of a task depends on.
struct RouteFacts {
  // What was asked for.
  Route forced = Route::automatic;
  Cache cache = Cache::automatic;
  Direction direction = Direction::read;
  bool is_durable = false;
  bool is_on_host = false;        ///< The caller's memory is not on a GPU.
  bool is_converted = false;      ///< The bytes reach that memory only through a step.
  bool overlaps_kernels = false;  ///< The caller's kernels are meant to run meanwhile.
  unsigned threads = 1;

  // The whole transfer.
  std::uint64_t bytes = 0;
  std::uint64_t rows = 0;
  bool is_remote = false;
  bool is_compressed = false;
  bool is_pinned_memory = false;  ///< In the place of a file is memory that DMA reaches.
  bool has_pinned_pages = false;  ///< Its files keep all that it reads pinned for its GPU.
  bool is_dense_in_file = true;

  // The task.
  std::uint64_t task_rows = 1;
  bool is_cached = false;
  bool is_queued = false;        ///< It is on the caller's stream, so its thread has no driver.
  bool has_whole_blocks = true;  ///< False for the edges that cuFile has left of a task.

  // These take time to find out. The router assumes them, and checks one only if the choice rests
  // on it.
  bool can_pin = true;  ///< The file is cached on huge pages, and the GPU can pin those.
  bool has_gds = true;  ///< GPUDirect Storage is proved for the file.
};

struct RouteChoice {
  Route route;
  /// Set if the task would have gone through GPUDirect Storage, but for the kind of transfer.
  const char* obstacle_to_gds = nullptr;
};

/// The one place where a route is chosen. A forced route must have passed `obstacle_to_forced`.
[[nodiscard]] RouteChoice choose_route(const RouteFacts& facts) noexcept;

/// Whether the route is `pinned` because the pages are pinned already.
[[nodiscard]] bool reads_pinned_pages(const RouteFacts& facts) noexcept;

/// Why the forced route cannot serve the transfer, or null. cuFile may have reasons of its own.
[[nodiscard]] const char* obstacle_to_forced(const RouteFacts& facts) noexcept;

/// Whether the transfer is sure to bypass the page cache.
[[nodiscard]] bool is_direct(const RouteFacts& facts) noexcept;

[[nodiscard]] constexpr bool is_cufile(Route route) noexcept {
  return route == Route::gds || route == Route::cufile_compat;
}

}  // namespace headrace::transfer
