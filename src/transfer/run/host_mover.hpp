#pragma once

#include <vector>

#include "storage/io_context.hpp"
#include "transfer/job/job.hpp"
#include "transfer/settings.hpp"

namespace headrace::transfer {

/// Moves tasks between storage and host memory for one thread. It never calls the driver.
/// A failure goes to the job.
class HostMover {
 public:
  explicit HostMover(const Budget& budget)
      : io_{budget.bounce_size()}, window_size_{budget.window_size()} {}

  /// The `host` route: to or from the caller's own memory. If the request needs host scratch,
  /// the bytes pass through `scratch`, which has a task's size.
  void move(const Claim& claim, std::byte* scratch) noexcept;

  /// For a queued task: to or from the slot that the caller's stream copies.
  void move_staged(const Claim& claim, std::byte* slot) noexcept;

  /// Reads or writes segments of the claim's source, in the way that its router says. This throws.
  void access(const Claim& claim, std::span<const storage::Segment> segments, bool is_cached);

  /// Reads the one run of a file that the claim's tasks make, with one request. This throws.
  void stream(const Claim& claim, const storage::Sink& sink);

  /// Reads cached segments that lie back to back in a slot, and leaves them in RAM instead of in
  /// this core's cache. DMA from a core's cache runs at a third of its usual speed, and slower
  /// still while the core sleeps.
  void read_past_cpu_cache(const Claim& claim, std::span<const storage::Segment> segments);

 private:
  void write_copy(const Claim& claim, const Task& task, std::byte* scratch);
  void deliver_streamed(const Claim& claim, std::byte* scratch);
  void move_segments(const Claim& claim, base::Clock::time_point start);

  storage::IoContext io_;
  std::size_t window_size_;
  std::vector<std::byte> window_;
  std::vector<Piece> pieces_;
  std::vector<Part> parts_;
  std::vector<storage::Segment> segments_;
};

}  // namespace headrace::transfer
