#pragma once

#include <cstddef>
#include <span>

#include <headrace/report.hpp>
#include <headrace/stream.hpp>

#include "transfer/plan/piece.hpp"

namespace headrace::transfer {

/// Work on each chunk while its bytes are in the caller's memory, so that nothing needs a second
/// pass. Chunks come in any order, on many threads at once.
class Step {
 public:
  static constexpr std::size_t mailbox_size = 4096;

  Step() = default;
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  virtual ~Step() = default;

  /// For host memory.
  virtual void run(std::span<const Piece> pieces) = 0;

  /// For GPU memory: queues the work, which may leave results in the mapped `mailbox`.
  virtual void launch(std::span<const Piece> pieces, std::span<std::byte> mailbox,
                      StreamView stream) = 0;

  /// Called once that work has run.
  virtual void collect(std::span<const Piece> pieces, std::span<const std::byte> mailbox) = 0;

  /// Called after the last chunk of a transfer that succeeded.
  virtual void add_to(Report& report) const = 0;
};

}  // namespace headrace::transfer
