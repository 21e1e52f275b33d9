#pragma once

#include <cstddef>
#include <cstdint>

#include <headrace/options.hpp>

namespace headrace::transfer {

/// How an engine's staging limit is shared out.
///
/// Half goes to the workers, and to one more share for a caller that stages a small transfer
/// itself: two slots, their mailboxes and the bounce buffers. The other half is for transfers
/// that are queued on streams. Where the CPU's cache has room, a worker's slots hold two chunks
/// each, which that half pays for. Workers that are few enough to pin leave room in their half for
/// the two buffers of side staging. On each GPU, each share may also take one chunk of scratch.
///
/// The workers that read URLs mostly wait, so their number does not follow the CPUs. Their slots
/// take up to half of the limit again.
struct Budget {
  static constexpr std::size_t device_limit = std::size_t{64} << 20;

  /// The most that one request brings. Object stores give their best from about half of this.
  static constexpr std::size_t request_size = std::size_t{16} << 20;

  /// Pinning has a fixed cost that this makes small, and a transfer has at most two runs at once.
  static constexpr std::size_t pinned_run_size = std::size_t{64} << 20;

  unsigned threads = 0;
  unsigned threads_beside_caller = 0;  ///< Of those, for a caller that needs a CPU itself.
  unsigned network_threads = 0;
  std::size_t chunk_size = 0;
  std::size_t slot_size = 0;  ///< Of the workers for local files. All others hold one chunk.
  std::size_t side_size = 0;  ///< Of a pinned run, what the other threads stage meanwhile.
  std::size_t queued_slots = 0;
  std::size_t lone_streams_slots = 0;  ///< Of those, for a stream while no other has any.

  [[nodiscard]] std::size_t chunk_rows() const noexcept { return chunk_size / 512; }
  [[nodiscard]] std::size_t bounce_size() const noexcept { return chunk_size / 2; }
  [[nodiscard]] std::size_t mailbox_size() const noexcept { return chunk_size / 8; }

  /// Of a mailbox, the part for a step that leaves the rest to the route.
  [[nodiscard]] std::size_t step_mailbox_size() const noexcept { return mailbox_size() / 8 * 3; }
};

/// `cache_size` is that of the CPU's shared cache. Throws `invalid_argument` if the options cannot
/// work.
[[nodiscard]] Budget divide_budget(const EngineOptions& options, unsigned usable_cpus,
                                   std::uint64_t cache_size = 0);

}  // namespace headrace::transfer
