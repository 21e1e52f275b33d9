#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <headrace/model.hpp>

#include "arrays/read_ahead.hpp"
#include "tensors/load/running_checksum.hpp"
#include "tensors/save/batch.hpp"

namespace headrace::cli::convert {

/// A whole tensor to read.
struct WantedTensor {
  const TensorInfo* stored;
  DType dtype;  ///< What it becomes.
  /// The size that it counts for in a batch, at least its own. Two readers whose tensors have the
  /// same shapes and costs cut them alike.
  std::uint64_t cost;
};

/// Reads tensors of any size in order, a few batches ahead of the caller. It checks their stored
/// checksums, at the latest before it gives their last piece.
class BatchReader {
 public:
  BatchReader(Model model, std::vector<WantedTensor> wanted, std::optional<Cache> cache = {});

  /// Gives nothing at the end.
  [[nodiscard]] std::optional<tensors::TensorBatch> next();

 private:
  using Queue = arrays::ReadAhead<tensors::TensorBatch>;

  /// A tensor that is larger than a batch.
  struct LargeTensor {
    std::shared_ptr<const tensors::Catalog> catalog;     ///< Of this tensor alone.
    std::shared_ptr<tensors::RunningChecksum> checksum;  ///< Null if its pieces are not summed.
    std::uint64_t position = 0;                          ///< The next element, in C order.
    bool is_one_run = true;  ///< Whether it is stored neither in blocks nor in parts.
  };

  [[nodiscard]] bool must_wait() const;
  [[nodiscard]] Queue::Read start_whole_tensors();
  [[nodiscard]] Queue::Read start_piece();
  [[nodiscard]] Transfer start_uncompressed(const TensorRead& read, std::uint64_t count) const;
  [[nodiscard]] LargeTensor open_large(const TensorInfo& tensor);

  Model model_;
  std::vector<WantedTensor> wanted_;
  TransferOptions options_;
  std::size_t next_ = 0;
  std::optional<LargeTensor> large_;  // The tensor `next_`, once it has been begun.
  tensors::BatchPool pool_;
  Queue reads_{tensors::batches_in_flight};
};

}  // namespace headrace::cli::convert
