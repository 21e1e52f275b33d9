#include "arrays/blocks/block_source.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace headrace::arrays {
namespace {

struct CopyAxis {
  std::uint64_t count;
  std::int64_t from_stride;
  std::uint64_t to_stride;
};

/// With its length known, a short copy is one instruction.
[[gnu::always_inline]] inline void copy_along(const CopyAxis& axis, const std::byte* from,
                                              std::byte* to, std::size_t length) {
  for (std::uint64_t i = 0; i < axis.count; ++i) {
    std::memcpy(to + (i * axis.to_stride), from + (static_cast<std::int64_t>(i) * axis.from_stride),
                length);
  }
}

void copy_strided(std::span<const CopyAxis> axes, const std::byte* from, std::byte* to,
                  std::size_t length) {
  if (axes.empty()) {
    std::memcpy(to, from, length);
  } else if (const CopyAxis axis = axes.front(); axes.size() > 1) {
    for (std::uint64_t i = 0; i < axis.count; ++i) {
      copy_strided(axes.subspan(1), from + (static_cast<std::int64_t>(i) * axis.from_stride),
                   to + (i * axis.to_stride), length);
    }
  } else {
    switch (length) {
      case 1: copy_along(axis, from, to, 1); break;
      case 2: copy_along(axis, from, to, 2); break;
      case 4: copy_along(axis, from, to, 4); break;
      case 8: copy_along(axis, from, to, 8); break;
      default: copy_along(axis, from, to, length);
    }
  }
}

}  // namespace

/// The strided copies out of blocks that fill some segments. A segment is cut into boxes, and each
/// box at the borders of the blocks.
class BlockSource::CopyList {
 public:
  struct Copy {
    BlockCache::Key block{};
    std::uint64_t from = 0;  ///< In the decoded block.
    std::byte* to = nullptr;
    std::size_t length = 1;  ///< Of what is dense on both sides.
    std::size_t first_axis = 0;
    std::size_t axes = 0;
  };

  explicit CopyList(const BlockSource& source)
      : source_{&source}, box_(source.strides_.size()), in_block_(box_.size()) {}

  /// Takes a range of the bytes that have the indices of `box_` on the axes before `axis`.
  void add(storage::Segment rest, std::size_t axis = 0) {
    const std::uint64_t stride = source_->strides_[axis];
    while (rest.length > 0) {
      const std::uint64_t within = rest.offset % stride;
      const std::uint64_t count = within == 0 ? rest.length / stride : 0;
      const std::uint64_t bytes =
          count > 0 ? count * stride : std::min(rest.length, stride - within);
      box_[axis] = {rest.offset / stride, std::max<std::uint64_t>(count, 1)};
      if (count == 0) {
        add({within, rest.memory, bytes}, axis + 1);
      } else {
        for (std::size_t i = axis + 1; i < box_.size(); ++i)
          box_[i] = {0, source_->indices_[i].count};
        add_box(rest.memory);
      }
      rest = rest.after(bytes);
    }
  }

  /// The copies of each block, in the order of the blocks.
  [[nodiscard]] std::vector<std::span<const Copy>> by_block() {
    std::ranges::sort(copies_, {}, &Copy::block);
    std::vector<std::span<const Copy>> groups;
    for (auto first = copies_.begin(); first != copies_.end();) {
      const auto last =
          std::ranges::upper_bound(first, copies_.end(), first->block, {}, &Copy::block);
      groups.emplace_back(std::exchange(first, last), last);
    }
    return groups;
  }

  void run(const Copy& copy, const std::byte* block) const {
    copy_strided(std::span{axes_}.subspan(copy.first_axis, copy.axes), block + copy.from, copy.to,
                 copy.length);
  }

 private:
  void add_box(std::byte* to) {
    const std::vector<std::uint64_t>& starts = source_->run_starts_;
    const auto [first, count] = box_.front();
    auto run =
        static_cast<std::size_t>(std::ranges::upper_bound(starts, first) - starts.begin()) - 1;
    for (std::uint64_t row = first; row < first + count; row = starts[++run]) {
      const auto& [file, rows, memory] = source_->runs_[run];
      grid_ = source_->array().files()[file].grid.get();
      cut(0, rows.part(row - starts[run], std::min(first + count, starts[run + 1]) - row),
          {.block = {file, 0}, .to = to + ((row - first) * source_->strides_.front())});
    }
  }

  void cut(std::size_t axis, Indices indices, const Copy& outer) {
    const BlockGrid::Axis& grid = grid_->axes()[axis];
    const std::uint64_t to_stride = source_->strides_[axis];
    for (std::uint64_t i = 0; i < indices.count; i += in_block_[axis].count) {
      in_block_[axis] = {indices.count_in_block(i, grid.block_size),
                         indices.step * static_cast<std::int64_t>(grid.stride), to_stride};
      Copy copy = outer;
      copy.block.second += indices[i] / grid.block_size * grid.grid_stride;
      copy.from += indices[i] % grid.block_size * grid.stride;
      copy.to += i * to_stride;
      if (axis + 1 == box_.size()) {
        append(copy);
      } else {
        const auto [first, count] = box_[axis + 1];
        cut(axis + 1, source_->indices_[axis + 1].part(first, count), copy);
      }
    }
  }

  void append(Copy copy) {
    std::span outer{in_block_};
    for (; !outer.empty(); outer = outer.first(outer.size() - 1)) {
      const auto [count, from_stride, to_stride] = outer.back();
      const bool is_dense = to_stride == copy.length && std::cmp_equal(from_stride, copy.length);
      if (count > 1 && !is_dense) break;
      copy.length *= count;
    }
    copy.first_axis = axes_.size();
    std::ranges::copy_if(outer, std::back_inserter(axes_),
                         [](const CopyAxis& axis) { return axis.count > 1; });
    copy.axes = axes_.size() - copy.first_axis;
    copies_.push_back(copy);
  }

  const BlockSource* source_;
  // The box that is being cut: its first position and count on each axis, and its share of a block.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> box_;
  std::vector<CopyAxis> in_block_;
  const BlockGrid* grid_ = nullptr;
  std::vector<Copy> copies_;
  std::vector<CopyAxis> axes_;  // Of all the copies.
};

BlockSource::BlockSource(SharedFiles files, std::shared_ptr<BlockCache> blocks,
                         const BlockPart& part)
    : AssembledSource{std::move(files)}, blocks_{std::move(blocks)} {
  for (const RowRun& run : part.runs) {
    if (run.rows.count == 0) continue;
    runs_.push_back(run);
    run_starts_.push_back(run_starts_.back() + run.rows.count);
  }
  for (const TileAxis& axis : part.tile) indices_.push_back(axis.indices);
  indices_.push_back({0, array().files()[part.runs.front().file].grid->layout().fill.size()});
  strides_.assign(indices_.size(), 1);
  for (std::size_t axis = strides_.size() - 1; axis > 0; --axis) {
    strides_[axis - 1] = strides_[axis] * indices_[axis].count;
  }
}

void BlockSource::read(std::span<const storage::Segment> segments, storage::ReadMode mode,
                       storage::IoContext& io) const {
  CopyList list{*this};
  for (const storage::Segment& segment : segments) list.add(segment);
  // Threads that need the same blocks share the decoding, since each first passes over those that
  // another has begun.
  auto pending = list.by_block();
  for (const bool waits : {false, true}) {
    std::erase_if(pending, [&](std::span<const CopyList::Copy> copies) {
      const auto block = blocks_->get(copies.front().block, waits, mode, io);
      if (!block) return false;
      for (const CopyList::Copy& copy : copies) list.run(copy, block->data());
      return true;
    });
  }
}

}  // namespace headrace::arrays
