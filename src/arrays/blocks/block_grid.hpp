#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <headrace/tensor.hpp>

#include "arrays/blocks/codecs.hpp"
#include "storage/source.hpp"

// Arrays that are stored as a regular grid of blocks, each encoded by itself. Zarr and HDF5 call
// them chunks. This describes them, and does no I/O.
namespace headrace::arrays {

/// Blocks that lie in the array's own file, as in HDF5.
struct BlockTable {
  struct Entry {
    std::uint64_t block = 0;  ///< Its number, in C order of the grid.
    storage::Range range{};
    std::uint32_t skipped_codecs = 0;  ///< Bit i is set if `codecs[i]` was not applied to it.
  };

  std::vector<Entry> entries{};  ///< Of the blocks that were written.
};

/// One block that the metadata holds, as in a compact HDF5 dataset.
struct InlineBlock {
  std::string bytes{};
};

/// Blocks that lie in files beside the array's metadata, as in Zarr.
struct BlockFiles {
  /// A file that holds a grid of blocks, and an index with the offset and length of each.
  struct Shards {
    Shape blocks{};  ///< How many it has along each axis.
    std::vector<Codec> index_codecs{};
    bool is_index_first = false;
  };

  /// A file's name is this, and its coordinates with the separator between them.
  std::string prefix{};
  std::string separator{};
  std::optional<Shards> shards{};
};

struct BlockLayout {
  Shape block_shape{};
  /// The array's axes as a block stores them, the slowest first. Empty for C order.
  std::vector<std::size_t> axis_order{};
  std::vector<Codec> codecs{};  ///< In the order in which the writer applied them.
  std::string fill{};           ///< The decoded element that fills a block which was never written.
  std::variant<BlockTable, InlineBlock, BlockFiles> storage{};
};

/// A checked layout. Its axes are the array's and one more, for the bytes of an element.
class BlockGrid {
 public:
  /// The most bytes in a decoded block, or in a shard's index.
  static constexpr std::uint64_t max_block_bytes = std::uint64_t{1} << 31;

  /// Throws `bad_format` for a layout that does not fit the shape or passes the limit.
  BlockGrid(const Shape& shape, BlockLayout layout, const std::string& path);

  struct Axis {
    std::uint64_t block_size = 0;   ///< In indices.
    std::uint64_t stride = 0;       ///< Between two indices of a decoded block, in bytes.
    std::uint64_t blocks = 0;       ///< Along it.
    std::uint64_t grid_stride = 0;  ///< Between the numbers of two neighbouring blocks.
  };

  [[nodiscard]] const BlockLayout& layout() const noexcept { return layout_; }
  [[nodiscard]] std::span<const Axis> axes() const noexcept { return axes_; }
  [[nodiscard]] std::uint64_t block_bytes() const noexcept { return block_bytes_; }

  /// A *slab* is all the blocks that hold the same rows.
  [[nodiscard]] std::uint64_t slab_rows() const noexcept { return axes_.front().block_size; }
  [[nodiscard]] std::uint64_t slab_blocks() const noexcept { return axes_.front().grid_stride; }

  [[nodiscard]] Shape coordinates_of(std::uint64_t block) const;

 private:
  BlockLayout layout_;
  std::vector<Axis> axes_;
  std::uint64_t block_bytes_ = 0;
};

}  // namespace headrace::arrays
