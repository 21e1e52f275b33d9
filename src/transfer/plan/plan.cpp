#include "transfer/plan/plan.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/size.hpp"

namespace headrace::transfer {
namespace {

class Planner {
 public:
  explicit Planner(ChunkLimits limits) : limits_{limits} {}

  void add(std::size_t index, const Piece& extent) {
    std::uint64_t row = 0;
    std::uint64_t within = 0;
    while (row < extent.count) {
      const Piece rest = extent.within(row, within, extent.length - within);
      if (!accepts(rest)) open(index, (row * extent.length) + within, rest);
      if (rest.length > room_) {
        const std::uint64_t cut = base::align_down(room_, extent.granule);
        within += cut;
        take(rest.within(0, 0, cut));
      } else if (within > 0 || row + 1 == extent.count || chunk().rows == 0) {
        take(rest);
        ++row;
        within = 0;
      } else {
        const std::uint64_t rows =
            std::min({extent.count - row, room_ / extent.length, limits_.rows - chunk().rows});
        take(extent.rows(row, rows));
        row += rows;
      }
    }
  }

  /// Adds up to `most` rows that follow the last in memory, without a look at their offsets, which
  /// do not matter to a chunk that is scattered already. Gives how many.
  std::size_t add_unseen(std::uint64_t length, std::size_t most) {
    Chunk& open = chunk();
    if (open.is_dense_in_file) return 0;
    const std::uint64_t rows = std::min({most, free_room() / length, limits_.rows - open.rows});
    open.bytes += static_cast<std::uint32_t>(rows * length);
    open.rows += static_cast<std::uint32_t>(rows);
    last_.memory += rows * length;
    return rows;
  }

  std::vector<Chunk> finish() && { return std::move(chunks_); }

 private:
  Chunk& chunk() { return chunks_.back(); }

  std::uint64_t free_room() {
    return limits_.size - (chunk().offset % storage::block_size) - chunk().bytes;
  }

  /// Whether the open chunk takes at least some of `row`. Only a run of the file is worth cutting
  /// a row for. Anything else may use the whole buffer, since it has no alignment to keep.
  bool accepts(const Piece& row) {
    if (chunks_.empty() || row.source != chunk().source || chunk().rows == limits_.rows)
      return false;
    if (chunk().is_dense_in_file && last_.meets_in_file(row)) return room_ >= row.granule;
    room_ = free_room();
    return row.length <= room_;
  }

  void open(std::size_t index, std::uint64_t skipped, const Piece& row) {
    chunks_.push_back(
        {.extent = index, .skipped = skipped, .offset = row.offset, .source = row.source});
    room_ = limits_.size - (row.offset % limits_.size);
    if (room_ < row.granule) room_ = limits_.size - (row.offset % storage::block_size);
  }

  void take(const Piece& piece) {
    Chunk& open = chunk();
    if (open.rows > 0) {
      open.is_dense_in_file = open.is_dense_in_file && last_.meets_in_file(piece);
      open.is_dense_in_memory = open.is_dense_in_memory && last_.meets_in_memory(piece);
    }
    open.bytes += static_cast<std::uint32_t>(piece.bytes());
    open.rows += static_cast<std::uint32_t>(piece.count);
    room_ -= piece.bytes();
    last_ = piece;
  }

  ChunkLimits limits_;
  std::vector<Chunk> chunks_;
  std::uint64_t room_ = 0;  // In the open chunk.
  Piece last_;
};

void append(std::vector<Piece>& pieces, const Piece& piece) {
  if (!pieces.empty() && pieces.back().tag == piece.tag && pieces.back().meets_in_file(piece) &&
      pieces.back().meets_in_memory(piece)) {
    pieces.back() = pieces.back().within(0, 0, pieces.back().bytes() + piece.bytes());
  } else {
    pieces.push_back(piece);
  }
}

/// Appends `bytes` of `extent` from its byte `first`: at most part of a row, rows, and part of one.
void append_part(std::vector<Piece>& pieces, const Piece& extent, std::uint64_t first,
                 std::uint64_t bytes) {
  std::uint64_t row = first / extent.length;
  if (const std::uint64_t within = first % extent.length; within > 0) {
    const std::uint64_t head = std::min(bytes, extent.length - within);
    append(pieces, extent.within(row++, within, head));
    bytes -= head;
  }
  const std::uint64_t rows = bytes / extent.length;
  if (rows > 0) append(pieces, extent.rows(row, rows));
  if (const std::uint64_t tail = bytes % extent.length) {
    append(pieces, extent.within(row + rows, 0, tail));
  }
}

}  // namespace

std::vector<Chunk> plan(const ExtentList& extents, ChunkLimits limits) {
  Planner planner{limits};
  for (std::size_t index = 0; index < extents.size(); ++index) {
    const Piece extent = extents[index];
    if (extent.length == 0) continue;
    planner.add(index, extent);
    // No worker can start meanwhile, and a million rows one by one took a fifth of their gather.
    if (extents.is_uniform())
      index += planner.add_unseen(extent.length, extents.size() - index - 1);
  }
  return std::move(planner).finish();
}

std::size_t chunk_size_for(std::uint64_t bytes, unsigned threads, std::size_t largest) {
  constexpr std::uint64_t smallest = 256 * base::kib;  // Below this, threads queue at the driver.
  return std::min<std::uint64_t>(largest, std::bit_floor(std::max(smallest, bytes / threads)));
}

void pieces_of(const ExtentList& extents, std::span<const Chunk> chunks,
               std::vector<Piece>& pieces) {
  pieces.clear();
  std::uint64_t left = 0;
  for (const Chunk& chunk : chunks) left += chunk.bytes;
  std::uint64_t skipped = chunks.front().skipped;
  for (std::size_t index = chunks.front().extent; left > 0; ++index, skipped = 0) {
    const Piece extent = extents[index];
    const std::uint64_t bytes = std::min(left, extent.bytes() - skipped);
    if (bytes == 0) continue;
    if (bytes == extent.bytes()) {
      append(pieces, extent);
    } else {
      append_part(pieces, extent, skipped, bytes);
    }
    left -= bytes;
  }
}

std::vector<FileRun> file_runs(std::span<const Chunk> chunks) {
  std::vector<FileRun> runs;
  const Chunk* previous = nullptr;
  for (const Chunk& chunk : chunks) {
    if (previous != nullptr && previous->meets_in_file(chunk)) {
      runs.back().range.length += chunk.bytes;
    } else if (chunk.is_dense_in_file) {
      runs.push_back({chunk.source, {chunk.offset, chunk.bytes}});
    }
    previous = &chunk;
  }
  return runs;
}

}  // namespace headrace::transfer
