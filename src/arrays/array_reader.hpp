#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "arrays/array_files.hpp"
#include "arrays/selection.hpp"
#include "transfer/request/request.hpp"

namespace headrace::arrays {

class BlockCache;

/// Turns selections of an array into requests. The reads of one reader share their decoded blocks.
/// Threads may share one.
class ArrayReader {
 public:
  /// How the reads of a stream return to the same blocks.
  struct Reuse {
    std::uint64_t bytes = 0;  ///< How much to keep of the decoded blocks.
    /// Whether that holds all the blocks of the reads in flight, so that rows can be put together
    /// in their final order. Otherwise a read goes block by block.
    bool holds_all = false;
  };

  ArrayReader(SharedFiles array, Reuse reuse, bool verifies);

  /// Appends the requests that fill the `memories` in turn, each with a whole number of rows.
  void add_requests(const Selection& selection, std::span<const std::span<std::byte>> memories,
                    std::optional<DType> dtype, const TransferOptions& options,
                    const Engine& engine, std::vector<transfer::Request>& requests) const;

  /// Throws `out_of_range` if the memory is too small.
  [[nodiscard]] Transfer start(const Selection& selection, const ArrayRead& into,
                               const TransferOptions& options, const Engine& engine,
                               transfer::Caller caller) const;

 private:
  SharedFiles array_;
  std::shared_ptr<BlockCache> blocks_;  // Null if the array has none.
  bool holds_all_;
};

/// The whole array in C order, with the byte order of its first file, for reads of any ranges. Null
/// unless it `has_dense_rows` or `is_all_in_blocks`.
[[nodiscard]] std::shared_ptr<storage::Source> source_of(const SharedFiles& array);

/// For reads that go through the rows in order: enough for the blocks at their borders.
[[nodiscard]] ArrayReader::Reuse reuse_in_order(const ArrayFiles& array);

/// Starts the requests as one transfer, even if there are none.
[[nodiscard]] Transfer start_requests(std::vector<transfer::Request> requests,
                                      const TransferOptions& options, const Engine& engine,
                                      transfer::Caller caller);

}  // namespace headrace::arrays
