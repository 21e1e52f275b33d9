#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "tensors/formats/entry.hpp"
#include "transfer/plan/extents.hpp"
#include "transfer/request/steps.hpp"

namespace headrace::tensors {

/// Which blocks the reads of compressed tensors need, and what each read takes of them. It does no
/// I/O.
///
/// The engine reads *runs*: blocks that follow each other in a file, of whatever tensors. A run's
/// index is the tag of its extent.
class BlockPlan {
 public:
  /// A block of a run that has arrived.
  struct Block {
    std::uint32_t read;   ///< The tag that `add` was given.
    std::uint64_t start;  ///< Where its plain bytes start in the tensor.
    std::uint32_t plain_size;
    codec::BlockCode code;
    const std::byte* stored;
  };

  /// `extents` are what the read would take of the plain tensor at offset 0, in ascending order.
  /// The tags must ascend, and `blocks` must outlive the plan.
  void add(std::uint32_t tag, std::span<const StoredBlock> blocks, std::uint64_t tensor_bytes,
           std::vector<transfer::Piece> extents);

  [[nodiscard]] bool empty() const noexcept { return reads_.empty(); }

  /// The bytes that the reads take.
  [[nodiscard]] std::uint64_t plain_bytes() const noexcept { return plain_bytes_; }

  /// The bytes of the blocks that they need.
  [[nodiscard]] std::uint64_t stored_bytes() const noexcept { return stored_bytes_; }

  /// After the last `add`: gives an extent for each run, which the engine will not cut. A run is at
  /// most `largest` bytes, or one block.
  [[nodiscard]] std::vector<transfer::Piece> cut_into_runs(std::uint64_t largest);

  [[nodiscard]] std::size_t run_count() const noexcept { return run_starts_.size() - 1; }

  void append_blocks(const transfer::Part& run, std::vector<Block>& blocks) const;

  /// The `Part::place` of a block that its read takes whole, and otherwise null.
  [[nodiscard]] std::byte* place_of(const Block& block) const;

  /// Visits what the block's read takes of it, where its plain bytes lie at `plain`.
  void for_each_part(const Block& block, const std::byte* plain,
                     const std::function<void(const transfer::Part&)>& visit) const;

 private:
  struct CompressedRead {
    std::span<const StoredBlock> blocks{};
    std::uint64_t tensor_bytes = 0;
    std::vector<transfer::Piece> extents{};
  };

  /// The blocks of a read's tensor from `first` to before `end`.
  struct BlockRange {
    std::uint32_t read;
    std::uint64_t first;
    std::uint64_t end;
  };

  struct NeededBlock {
    std::uint32_t read;
    const StoredBlock* stored;
  };

  void need(std::uint32_t read, std::uint64_t offset, std::uint64_t end);

  /// The extents of the block's read, from the first that ends after the block's start.
  [[nodiscard]] std::span<const transfer::Piece> extents_from(const Block& block) const;

  std::vector<CompressedRead> reads_;  // By tag.
  std::vector<BlockRange> ranges_;
  std::vector<NeededBlock> needed_;         // In the order of the runs.
  std::vector<std::size_t> run_starts_{0};  // In that list, and the end of the last.
  std::uint64_t plain_bytes_ = 0;
  std::uint64_t stored_bytes_ = 0;
};

}  // namespace headrace::tensors
