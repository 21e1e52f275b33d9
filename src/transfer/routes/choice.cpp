#include "transfer/routes/choice.hpp"

#include "base/size.hpp"

namespace headrace::transfer {
namespace {

constexpr const char* converted = "the bytes are converted on the way";

const char* obstacle_to_pinning(const RouteFacts& facts) {
  if (facts.is_converted) return converted;
  if (facts.direction == Direction::write) return "it only reads";
  if (facts.cache == Cache::bypass) return "it cannot bypass the page cache";
  if (facts.is_remote) return "the file is not local";
  if (facts.is_compressed) return "the file is compressed";
  if (!facts.is_dense_in_file) return "it needs long runs of the file, not scattered rows";
  return facts.can_pin ? nullptr : "this GPU cannot pin read-only pages";
}

/// The driver pins and unpins under one lock, about as fast as five threads copy. Unpinning waits
/// for every stream, so the read and the caller's kernels would take turns.
bool pinning_pays(const RouteFacts& facts) {
  return facts.threads <= 4 && !facts.overlaps_kernels && facts.bytes >= 128 * base::mib &&
         facts.bytes >= facts.rows * 256 * base::kib;
}

/// Whether the task has to reach the drive, and need not leave a copy in the page cache.
bool suits_gds(const RouteFacts& facts) {
  if (facts.direction == Direction::write) return is_direct(facts);
  return !facts.is_cached && facts.cache != Cache::keep;
}

}  // namespace

RouteChoice choose_route(const RouteFacts& facts) noexcept {
  // Eight copies for a task are still large enough to keep PCIe busy.
  const Route through_slot = facts.task_rows <= 8 ? Route::staged : Route::packed;
  if (!facts.has_whole_blocks) return {through_slot};
  if (facts.forced != Route::automatic) return {facts.forced};
  if (facts.is_on_host) return {Route::host};
  if (facts.is_pinned_memory || reads_pinned_pages(facts)) return {Route::pinned};
  if (pinning_pays(facts) && obstacle_to_pinning(facts) == nullptr) return {Route::pinned};
  if (!suits_gds(facts)) return {through_slot};
  if (facts.is_converted) return {through_slot, converted};
  if (facts.is_queued) return {through_slot, "the transfer was queued"};
  return {facts.has_gds ? Route::gds : through_slot};
}

// Each row takes a copy of its own, so many short ones are better packed.
bool reads_pinned_pages(const RouteFacts& facts) noexcept {
  return facts.has_pinned_pages && facts.forced == Route::automatic && !facts.is_converted &&
         facts.cache != Cache::bypass && facts.rows <= 256 + (facts.bytes / (128 * base::kib));
}

const char* obstacle_to_forced(const RouteFacts& facts) noexcept {
  if (facts.forced == Route::automatic) return nullptr;
  if (facts.forced == Route::host) return facts.is_on_host ? nullptr : "the memory is on a GPU";
  if (facts.is_on_host) return "the memory is on the host";
  if (facts.forced == Route::pinned) return obstacle_to_pinning(facts);
  if (!is_cufile(facts.forced)) return nullptr;
  if (facts.is_converted) return converted;
  return facts.cache == Cache::keep ? "it cannot keep data in the page cache" : nullptr;
}

bool is_direct(const RouteFacts& facts) noexcept {
  if (facts.cache == Cache::bypass) return true;
  if (facts.direction == Direction::read) return is_cufile(facts.forced);
  return facts.cache == Cache::automatic && facts.is_durable;
}

}  // namespace headrace::transfer
