#include "arrays/blocks/block_parts.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "arrays/blocks/block_grid.hpp"

namespace headrace::arrays {
namespace {

/// Small blocks are grouped up to this size, so that a part is worth a task and a DMA.
constexpr std::uint64_t part_size = base::mib;

/// Each block also costs a request or an open file, which threads should share.
constexpr std::uint64_t most_blocks = 64;

std::uint64_t blocks_per_part(const ArrayFiles& array) {
  if (array.needs_server()) return 1;
  return std::clamp<std::uint64_t>(part_size / array.largest_block(), 1, most_blocks);
}

/// Cuts the indices into groups that touch at most `blocks` blocks, and divides that number by
/// how many a group does touch.
std::vector<TileAxis> cut_axis(Indices indices, std::uint64_t block_size, std::uint64_t& blocks) {
  std::vector<TileAxis> groups;
  std::uint64_t touched = 0;
  for (std::uint64_t position = 0; position < indices.count; ++touched) {
    const std::uint64_t count = indices.count_in_block(position, block_size);
    if (touched % blocks == 0) groups.push_back({position, indices.part(position, 0)});
    groups.back().indices.count += count;
    position += count;
  }
  blocks /= std::min(touched, blocks);
  return groups;
}

std::vector<Tile> tiles_of(const Selection& selection, const BlockGrid& grid,
                           std::uint64_t& blocks) {
  std::vector<Tile> tiles{whole_tile(selection)};
  for (std::size_t axis = selection.within_row.size(); axis-- > 0;) {
    std::vector<Tile> finer;
    const std::uint64_t block_size = grid.axes()[axis + 1].block_size;
    for (const TileAxis& group : cut_axis(selection.within_row[axis], block_size, blocks)) {
      for (const Tile& tile : tiles) finer.emplace_back(tile)[axis] = group;
    }
    tiles = std::move(finer);
  }
  return tiles;
}

/// Cuts the sorted runs of one file into groups that touch at most `slabs` slabs.
std::vector<std::vector<RowRun>> group_by_slabs(std::span<const RowRun> runs,
                                                std::uint64_t slab_rows, std::uint64_t slabs,
                                                std::uint64_t row_bytes) {
  std::vector<std::vector<RowRun>> groups;
  std::uint64_t touched = 0;
  std::optional<std::uint64_t> last_slab;
  for (const RowRun& run : runs) {
    for (std::uint64_t position = 0; position < run.rows.count;) {
      const std::uint64_t slab = run.rows[position] / slab_rows;
      if (std::exchange(last_slab, slab) != slab && touched++ % slabs == 0) groups.emplace_back();
      std::vector<RowRun>& group = groups.back();
      if (position == 0 || group.empty()) {
        group.push_back(
            {run.file, run.rows.part(position, 0), run.memory + (position * row_bytes)});
      }
      const std::uint64_t count = run.rows.count_in_block(position, slab_rows);
      group.back().rows.count += count;
      position += count;
    }
  }
  return groups;
}

}  // namespace

Tile whole_tile(const Selection& selection) {
  Tile tile;
  for (const Indices& axis : selection.within_row) tile.push_back({0, axis});
  return tile;
}

std::vector<BlockPart> cut_into_parts(const ArrayFiles& array, const Selection& selection,
                                      std::vector<RowRun> runs, std::uint64_t row_bytes) {
  std::ranges::sort(runs, {},
                    [](const RowRun& run) { return std::pair{run.file, run.rows.first}; });
  std::vector<BlockPart> parts;
  for (auto first = runs.begin(); first != runs.end();) {
    const auto last = std::ranges::upper_bound(first, runs.end(), first->file, {}, &RowRun::file);
    const BlockGrid& grid = *array.files()[first->file].grid;
    std::uint64_t blocks = blocks_per_part(array);
    const std::vector<Tile> tiles = tiles_of(selection, grid, blocks);
    for (const auto& group : group_by_slabs({first, last}, grid.slab_rows(), blocks, row_bytes)) {
      for (const Tile& tile : tiles) parts.push_back({group, tile});
    }
    first = last;
  }
  return parts;
}

std::size_t parts_per_wave(const ArrayFiles& array, unsigned threads) {
  return std::clamp<std::size_t>(decoding_limit / array.largest_block(), 1, threads);
}

std::uint64_t wave_bytes(const ArrayFiles& array, unsigned threads) {
  return parts_per_wave(array, threads) * blocks_per_part(array) * array.largest_block();
}

}  // namespace headrace::arrays
