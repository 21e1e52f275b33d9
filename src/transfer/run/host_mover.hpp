#pragma once

#include <vector>

#include "storage/io_context.hpp"
#include "transfer/budget.hpp"
#include "transfer/job/job.hpp"

namespace headrace::transfer {

/// Moves chunks between storage and host memory for one thread. It never calls the driver.
/// A failure goes to the job.
class HostMover {
 public:
  explicit HostMover(const Budget& budget) : io_{budget.bounce_size()} {}

  /// The `host` route: to or from the caller's own memory. If the request needs a landing,
  /// the bytes pass through `landing`, which has a chunk's size.
  void move(const Claim& claim, std::byte* landing) noexcept;

  /// To or from a staging slot that someone else connects to the GPU.
  void move_staged(const Claim& claim, std::byte* slot) noexcept;

  /// Reads or writes segments of the claim's source, in the way that its router says. This throws.
  void access(const Claim& claim, std::span<const storage::Segment> segments, bool is_cached);

 private:
  void write_copy(const Claim& claim, const Chunk& chunk, std::byte* landing);
  void move_segments(const Claim& claim, Route route, base::Clock::time_point start);

  storage::IoContext io_;
  std::vector<Piece> pieces_;
  std::vector<Part> parts_;
  std::vector<storage::Segment> segments_;
};

}  // namespace headrace::transfer
