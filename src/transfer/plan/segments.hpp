#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "storage/source.hpp"
#include "transfer/plan/piece.hpp"

// The storage side of a chunk. Each replaces `segments`, and merges what meets.
namespace headrace::transfer {

/// For pieces whose own memory is on the host.
void segments_in_place(std::span<const Piece> pieces, std::vector<storage::Segment>& segments);

/// For pieces whose rows lie back to back in a block-aligned staging `buffer`. Gives their start,
/// which is as far into a block as in the file, so that direct I/O needs no copy.
std::byte* segments_packed(std::span<const Piece> pieces, std::byte* buffer,
                           std::vector<storage::Segment>& segments);

/// That same start, for a chunk at `offset` in the file.
[[nodiscard]] std::byte* packed_start(std::byte* buffer, std::uint64_t offset) noexcept;

}  // namespace headrace::transfer
