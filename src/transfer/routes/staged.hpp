#pragma once

#include <cstddef>
#include <span>

#include <headrace/counters.hpp>
#include <headrace/stream.hpp>

#include "transfer/plan/piece.hpp"

namespace headrace::transfer {

/// Queues DMA between rows in GPU memory and pinned memory where they lie back to back, in as few
/// copies as their places allow. A read goes to the GPU.
class StagedCopies {
 public:
  StagedCopies(Direction direction, StreamView stream) noexcept
      : direction_{direction}, stream_{stream} {}

  /// What is added between two flushes must be in one allocation of pinned memory.
  void add(std::span<const Piece> pieces, std::byte* staging);
  void flush();

 private:
  void add_run(const Piece& run, std::byte* staging);

  Direction direction_;
  StreamView stream_;
  Piece run_;  // Dense in memory, and not yet queued.
  std::byte* staging_ = nullptr;
};

/// The `staged` route's crossing of the link, for one chunk.
void copy_staged(Direction direction, std::span<const Piece> pieces, std::byte* staging,
                 StreamView stream);

}  // namespace headrace::transfer
