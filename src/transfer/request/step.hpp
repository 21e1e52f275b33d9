#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <headrace/report.hpp>
#include <headrace/stream.hpp>

#include "transfer/plan/piece.hpp"

namespace headrace::transfer {

/// Consecutive bytes of a chunk that have one tag.
struct Part {
  std::uint32_t tag = 0;
  const std::byte* place = nullptr;    ///< The `memory` that their extent gives them.
  std::span<const std::byte> bytes{};  ///< Where they are: there, unless the engine has a copy.
};

/// Replaces `parts` with those of pieces that are dense in memory. The bytes lie back to back at
/// `landing`, or in their places if that is null.
void parts_of(std::span<const Piece> pieces, const std::byte* landing, std::vector<Part>& parts);

/// Work on each chunk as it passes, so that nothing needs a second pass. Chunks come in any order,
/// on many threads at once.
class Step {
 public:
  Step() = default;
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  virtual ~Step() = default;

  /// Whether a read's chunks should land in the engine's own memory on the target, for the step to
  /// bring them to the caller's in another form.
  [[nodiscard]] virtual bool delivers() const noexcept { return false; }

  /// Whether it has nothing to do for the chunks, so that the transfer can still be queued.
  [[nodiscard]] virtual bool is_idle() const noexcept { return false; }

  /// For host memory, which includes the staged bytes of a write from a GPU.
  virtual void run(std::span<const Part> parts) = 0;

  /// For GPU memory: queues the work. The mapped `mailbox` has 24 bytes for each row that a chunk
  /// may have, or 64 if the step delivers.
  virtual void launch(std::span<const Part> parts, std::span<std::byte> mailbox,
                      StreamView stream) = 0;

  /// Called once that work has run. It may use the mailbox and the stream again, until it returns.
  virtual void collect(std::span<const Part> parts, std::span<std::byte> mailbox,
                       StreamView stream) = 0;

  /// These are called after the last chunk, if all went well. The first may fail the transfer.
  virtual void verify() const {}
  virtual void add_to(Report& /*report*/) const {}
};

}  // namespace headrace::transfer
