#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <headrace/batches.hpp>

#include "arrays/array_reader.hpp"
#include "arrays/epoch_order.hpp"
#include "base/size.hpp"

namespace headrace::arrays {

/// Which positions of an epoch each of a rank's batches has, and how they are read. It does no I/O.
class BatchPlan {
 public:
  /// Throws as `batches` does. It ignores the options for transfers. `shuffle_window` is the most
  /// decoded bytes of blocks whose rows are mixed.
  BatchPlan(std::span<const StoredArray> arrays, const BatchOptions& options,
            std::uint64_t shuffle_window = 256 * base::mib);

  /// The batches of this rank in an epoch.
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }

  /// The position of a batch's first row, or for `size` the end of the last.
  [[nodiscard]] std::uint64_t start_of(std::uint64_t batch) const noexcept;
  [[nodiscard]] std::uint64_t rows_in(std::uint64_t batch) const noexcept {
    return start_of(batch + 1) - start_of(batch);
  }

  /// A *group* is the consecutive batches of one transfer, which share its fixed costs.
  /// This gives the size of the one that starts at a batch.
  [[nodiscard]] std::uint64_t group_from(std::uint64_t batch) const noexcept {
    return std::min(group_size_, size_ - batch);
  }
  [[nodiscard]] std::size_t groups_in_flight() const noexcept { return groups_in_flight_; }
  [[nodiscard]] std::size_t batches_in_flight() const noexcept {
    return groups_in_flight_ * group_size_;
  }

  /// The type, shape and size of so many rows of an array, as they arrive.
  [[nodiscard]] TensorInfo info_of(std::size_t array, std::uint64_t rows) const;

  /// Nothing unless some array has more blocks than a window holds.
  [[nodiscard]] const std::optional<ShuffleWindows>& windows() const noexcept { return windows_; }

 private:
  friend class EpochReads;

  struct Array {
    SharedFiles files;
    std::optional<DType> cast;
    std::uint64_t row_bytes;
    ArrayReader::Reuse reuse{};
  };

  void divide(std::uint64_t rows, const BatchOptions& options);

  std::vector<Array> arrays_;
  bool shuffles_;
  std::uint64_t batch_rows_;
  std::uint64_t first_position_ = 0;
  std::uint64_t positions_ = 0;
  std::uint64_t size_ = 0;
  std::uint64_t group_size_ = 1;
  std::size_t groups_in_flight_ = 2;
  std::optional<ShuffleWindows> windows_;
};

/// The reads of one epoch. The batch streams of C++ and of Python add only the memory. For one
/// thread at a time.
class EpochReads {
 public:
  /// The plan must outlive it.
  EpochReads(const BatchPlan& plan, std::uint64_t seed, std::uint64_t epoch, bool verifies);

  /// The rows of `count` batches from `first`.
  [[nodiscard]] std::vector<std::uint64_t> rows_of(std::uint64_t first, std::uint64_t count);

  /// Reads those rows as one transfer. For each array, `memories` has that of each batch.
  [[nodiscard]] Transfer read_async(const std::vector<std::uint64_t>& rows,
                                    std::span<const std::vector<std::span<std::byte>>> memories,
                                    const TransferOptions& options) const;

 private:
  const BatchPlan* plan_;
  std::optional<EpochOrder> order_;  // Nothing without shuffling.
  std::vector<ArrayReader> readers_;
};

}  // namespace headrace::arrays
