#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "arrays/array_files.hpp"
#include "arrays/selection.hpp"
#include "base/size.hpp"

// Cuts a read of blocks into parts that one thread decodes. Every function here is pure.
namespace headrace::arrays {

/// The most bytes of blocks that are decoded side by side, unless one block has more. A cache keeps
/// twice as much.
inline constexpr std::uint64_t decoding_limit = 256 * base::mib;

/// Some of the indices that a selection takes of one axis.
struct TileAxis {
  std::uint64_t position = 0;  ///< Of the first among all those.
  Indices indices{};
};

/// A box within a selected row: one item for each axis after the first.
using Tile = std::vector<TileAxis>;

/// The same tile of some rows.
struct BlockPart {
  std::vector<RowRun> runs{};
  Tile tile{};
};

[[nodiscard]] Tile whole_tile(const Selection& selection);

/// Each part lies in one large block or a few small ones, and no other part needs those, whatever
/// the order of the rows. A selected row takes `row_bytes` of memory.
[[nodiscard]] std::vector<BlockPart> cut_into_parts(const ArrayFiles& array,
                                                    const Selection& selection,
                                                    std::vector<RowRun> runs,
                                                    std::uint64_t row_bytes);

/// A *wave* is the parts that are decoded side by side.
[[nodiscard]] std::size_t parts_per_wave(const ArrayFiles& array, unsigned threads);
[[nodiscard]] std::uint64_t wave_bytes(const ArrayFiles& array, unsigned threads);

}  // namespace headrace::arrays
