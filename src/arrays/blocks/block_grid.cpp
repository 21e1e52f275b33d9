#include "arrays/blocks/block_grid.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include <fmt/core.h>

#include "base/size.hpp"
#include "tensors/formats/entry.hpp"

namespace headrace::arrays {
namespace {

/// The bytes of a block or of a shard's index. Throws if there are none, or too many.
std::uint64_t checked_bytes(const Shape& shape, std::size_t rank, std::uint64_t item_bytes,
                            const char* what, const std::string& path) {
  const std::optional<std::uint64_t> bytes = tensors::count_bits(shape, item_bytes);
  if (shape.size() == rank && bytes > 0U && bytes <= BlockGrid::max_block_bytes) return *bytes;
  throw tensors::format_error(
      path,
      fmt::format("{} has the shape {}, but must have {} axes and from 1 byte to 2 GiB", what,
                  tensors::format_shape(shape), rank),
      "Store the array in smaller chunks");
}

}  // namespace

BlockGrid::BlockGrid(const Shape& shape, BlockLayout layout, const std::string& path)
    : layout_{std::move(layout)},
      axes_(shape.size()),
      block_bytes_{
          checked_bytes(layout_.block_shape, shape.size(), layout_.fill.size(), "a chunk", path)} {
  std::vector<std::size_t> c_order(shape.size());
  std::iota(c_order.begin(), c_order.end(), 0);
  if (layout_.axis_order.empty()) layout_.axis_order = c_order;
  if (!std::ranges::is_permutation(layout_.axis_order, c_order)) {
    throw tensors::format_error(path, "its transposition is no order of its axes");
  }
  std::uint64_t stride = layout_.fill.size();
  std::uint64_t blocks = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    const std::size_t stored = layout_.axis_order[i];
    axes_[stored].stride = std::exchange(stride, stride * layout_.block_shape[stored]);
    axes_[i].block_size = layout_.block_shape[i];
    axes_[i].blocks = base::divide_up(shape[i], layout_.block_shape[i]);
    axes_[i].grid_stride = std::exchange(blocks, blocks * axes_[i].blocks);
  }
  if (!tensors::count_bits({blocks}, block_bytes_)) {
    throw tensors::format_error(path, "its chunks have more than 2^63 bytes");
  }
  axes_.push_back({.block_size = layout_.fill.size(), .stride = 1, .blocks = 1});

  std::ranges::for_each(layout_.codecs, require_usable);
  if (auto* const table = std::get_if<BlockTable>(&layout_.storage)) {
    std::ranges::sort(table->entries, {}, &BlockTable::Entry::block);
  }
  if (const auto* const held = std::get_if<InlineBlock>(&layout_.storage)) {
    if (held->bytes.size() != block_bytes_) throw tensors::format_error(path, "it is cut short");
  }
  if (const auto* const files = std::get_if<BlockFiles>(&layout_.storage); files && files->shards) {
    checked_bytes(files->shards->blocks, shape.size(), 16, "a shard's index", path);
    std::ranges::for_each(files->shards->index_codecs, require_usable);
  }
}

Shape BlockGrid::coordinates_of(std::uint64_t block) const {
  Shape coordinates;
  for (const Axis& axis : axes().first(axes_.size() - 1)) {
    coordinates.push_back(block / axis.grid_stride % axis.blocks);
  }
  return coordinates;
}

}  // namespace headrace::arrays
