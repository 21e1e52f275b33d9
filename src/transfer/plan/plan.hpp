#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "storage/local/blocks.hpp"
#include "transfer/plan/extent_list.hpp"
#include "transfer/plan/piece.hpp"

// The planner. All pure.
namespace headrace::transfer {

struct ChunkLimits {
  /// A multiple of the block size. A chunk fits a buffer of this size even when its first byte is
  /// placed as far into a block as it lies in the file.
  std::size_t size = 0;
  std::size_t rows = 0;
};

/// What one route moves at once: consecutive bytes of the extent list, all from one source.
struct Chunk {
  std::size_t extent = 0;     ///< The extent that it starts in,
  std::uint64_t skipped = 0;  ///< and the bytes of that extent which earlier chunks hold.
  std::uint64_t offset = 0;   ///< Its first byte in the file.
  std::uint32_t source = 0;
  std::uint32_t bytes = 0;
  std::uint32_t rows = 0;
  bool is_dense_in_file = true;
  bool is_dense_in_memory = true;

  [[nodiscard]] bool meets_in_file(const Chunk& next) const noexcept {
    return source == next.source && is_dense_in_file && next.is_dense_in_file &&
           offset + bytes == next.offset;
  }
};

/// Cuts the list into chunks that ignore the extents' borders. A run of the file is cut at
/// multiples of the chunk size, so that its chunks are whole blocks and whole huge pages.
[[nodiscard]] std::vector<Chunk> plan(const ExtentList& extents, ChunkLimits limits);

/// The chunk size for a transfer: smaller than `largest` where that gives more threads a share.
[[nodiscard]] std::size_t chunk_size_for(std::uint64_t bytes, unsigned threads,
                                         std::size_t largest);

/// Replaces `pieces` with those of some consecutive chunks, merging what meets on both sides.
void pieces_of(const ExtentList& extents, std::span<const Chunk> chunks,
               std::vector<Piece>& pieces);

struct FileRun {
  std::uint32_t source = 0;
  storage::Range range{};
};

/// The longest runs of the files that dense chunks make.
[[nodiscard]] std::vector<FileRun> file_runs(std::span<const Chunk> chunks);

}  // namespace headrace::transfer
