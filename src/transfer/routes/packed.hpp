#pragma once

#include <cstddef>
#include <span>

#include <headrace/counters.hpp>

#include "cuda/kernels.hpp"
#include "transfer/plan/piece.hpp"
#include "transfer/run/lane.hpp"

namespace headrace::transfer {

/// Whether the pieces make one run of memory, which needs no kernel.
[[nodiscard]] bool is_one_run_of_memory(std::span<const Piece> pieces) noexcept;

/// Queues the kernel that moves a chunk's rows between their places and GPU memory where they lie
/// back to back. The mapped `mailbox` must be left alone until it has run.
void repack(cuda::Repack way, std::span<const Piece> pieces, std::byte* packed,
            std::span<std::byte> mailbox, StreamView stream);

/// The `packed` route's crossing of the link for rows that lie apart in GPU memory: one DMA through
/// the lane's scratch, and that kernel.
void copy_packed(Direction direction, std::span<const Piece> pieces, std::byte* staging,
                 std::span<std::byte> mailbox, Lane& lane);

}  // namespace headrace::transfer
