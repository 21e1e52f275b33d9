#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "arrays/assembled_source.hpp"
#include "arrays/blocks/block_cache.hpp"
#include "arrays/blocks/block_parts.hpp"

namespace headrace::arrays {

/// The elements of a part, in C order and little-endian. A read decodes the blocks that it needs,
/// on the thread that makes it, so one task is decoded while another crosses PCIe.
class BlockSource final : public AssembledSource {
 public:
  BlockSource(SharedFiles files, std::shared_ptr<BlockCache> blocks, const BlockPart& part);

  [[nodiscard]] storage::Version version() const override {
    return {.size = run_starts_.back() * strides_.front()};
  }

  /// Decoding is slow wherever its input is, and each block's file is asked when that is read.
  [[nodiscard]] bool is_cached(std::span<const storage::Segment> /*segments*/) const override {
    return false;
  }
  void read(std::span<const storage::Segment> segments, storage::ReadMode mode,
            storage::IoContext& io) const override;

 private:
  class CopyList;

  std::shared_ptr<BlockCache> blocks_;
  std::vector<RowRun> runs_;
  std::vector<std::uint64_t> run_starts_{0};  // In the part's rows, and the end of the last.
  // By axis, as in a `BlockGrid`. The first axis has its indices in `runs_`.
  std::vector<Indices> indices_{{}};
  std::vector<std::uint64_t> strides_;
};

}  // namespace headrace::arrays
