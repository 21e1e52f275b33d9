#include "tensors/load/block_plan.hpp"

#include <utility>

#include "base/size.hpp"
#include "tensors/formats/hrz/container.hpp"

namespace headrace::tensors {
namespace {

/// A run that expands to more than this is cut, so that other threads get a share of the decoding.
constexpr std::uint64_t largest_plain_run = 32 * base::mib;

std::uint64_t end_in_file(const transfer::Piece& extent) {
  return extent.rows(extent.count - 1, 1).offset + extent.length;
}

/// The first row of the extent that ends after `offset`.
std::uint64_t first_row_after(const transfer::Piece& extent, std::uint64_t offset) {
  if (offset < extent.offset + extent.length) return 0;
  return ((offset - extent.offset - extent.length) / extent.file_stride) + 1;
}

}  // namespace

void BlockPlan::add(std::uint32_t tag, std::span<const StoredBlock> blocks,
                    std::uint64_t tensor_bytes, std::vector<transfer::Piece> extents) {
  reads_.resize(tag + 1);
  reads_[tag] = {blocks, tensor_bytes, std::move(extents)};
  for (transfer::Piece& extent : reads_[tag].extents) {
    extent.memory_stride = extent.length;
    plain_bytes_ += extent.bytes();
    if (extent.count == 1 || extent.file_stride - extent.length < codec::block_size) {
      need(tag, extent.offset, end_in_file(extent));
      continue;
    }
    // These gaps may hold whole blocks.
    transfer::for_each_row({&extent, 1}, [&](const transfer::Piece& row) {
      need(tag, row.offset, row.offset + row.length);
    });
  }
}

void BlockPlan::need(std::uint32_t read, std::uint64_t offset, std::uint64_t end) {
  const std::uint64_t first = offset / codec::block_size;
  if (ranges_.empty() || ranges_.back().read != read || ranges_.back().end < first) {
    ranges_.push_back({read, first, first});
  }
  for (std::uint64_t& next = ranges_.back().end; next * codec::block_size < end; ++next) {
    stored_bytes_ += hrz::padded_size(reads_[read].blocks[next].code);
  }
}

std::vector<transfer::Piece> BlockPlan::cut_into_runs(std::uint64_t largest) {
  std::ranges::sort(ranges_, {}, [&](const BlockRange& range) {
    const CompressedRead& read = reads_[range.read];
    return std::pair{read.extents.front().source, read.blocks[range.first].offset};
  });
  std::vector<transfer::Piece> runs;
  std::uint64_t plain_run = 0;
  for (const auto& [tag, first, end] : ranges_) {
    const CompressedRead& read = reads_[tag];
    for (const StoredBlock& block : read.blocks.subspan(first, end - first)) {
      const transfer::Piece piece{.offset = block.offset,
                                  .length = hrz::padded_size(block.code),
                                  .source = read.extents.front().source,
                                  .tag = static_cast<std::uint32_t>(runs.size())};
      if (!runs.empty() && runs.back().meets_in_file(piece) &&
          runs.back().length + piece.length <= largest && plain_run < largest_plain_run) {
        runs.back().length += piece.length;
      } else {
        runs.push_back(piece);
        run_starts_.push_back(needed_.size());
        plain_run = 0;
      }
      needed_.push_back({tag, &block});
      ++run_starts_.back();
      plain_run += std::min<std::uint64_t>(codec::block_size, read.tensor_bytes);
    }
  }
  for (transfer::Piece& run : runs) run.granule = static_cast<std::uint32_t>(run.length);
  return runs;
}

void BlockPlan::append_blocks(const transfer::Part& run, std::vector<Block>& blocks) const {
  const std::byte* bytes = run.bytes.data();
  for (std::size_t i = run_starts_[run.tag]; i < run_starts_[run.tag + 1]; ++i) {
    const auto& [tag, stored] = needed_[i];
    const CompressedRead& read = reads_[tag];
    const auto start = static_cast<std::uint64_t>(stored - read.blocks.data()) * codec::block_size;
    const auto size = std::min<std::uint64_t>(codec::block_size, read.tensor_bytes - start);
    blocks.push_back({tag, start, static_cast<std::uint32_t>(size), stored->code, bytes});
    bytes += hrz::padded_size(stored->code);
  }
}

std::span<const transfer::Piece> BlockPlan::extents_from(const Block& block) const {
  const std::vector<transfer::Piece>& extents = reads_[block.read].extents;
  return {std::ranges::upper_bound(extents, block.start, {}, end_in_file), extents.end()};
}

std::byte* BlockPlan::place_of(const Block& block) const {
  const transfer::Piece& extent = extents_from(block).front();
  const transfer::Piece row = extent.rows(first_row_after(extent, block.start), 1);
  const bool is_within =
      row.offset <= block.start && block.start + block.plain_size <= row.offset + row.length;
  return is_within ? row.memory + (block.start - row.offset) : nullptr;
}

void BlockPlan::for_each_part(const Block& block, const std::byte* plain,
                              const std::function<void(const transfer::Part&)>& visit) const {
  const std::uint64_t end = block.start + block.plain_size;
  for (const transfer::Piece& extent : extents_from(block)) {
    for (std::uint64_t i = first_row_after(extent, block.start); i < extent.count; ++i) {
      const transfer::Piece row = extent.rows(i, 1);
      if (row.offset >= end) return;
      const std::uint64_t first = std::max(row.offset, block.start);
      const std::uint64_t length = std::min(row.offset + row.length, end) - first;
      visit(
          {block.read, row.memory + (first - row.offset), {plain + (first - block.start), length}});
    }
  }
}

}  // namespace headrace::tensors
