#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "tensors/save/batch.hpp"

namespace headrace::cli::convert {

/// Where a tensor is to be written.
struct TensorPlace {
  std::size_t file = 0;
  std::uint64_t offset = 0;

  friend auto operator<=>(const TensorPlace&, const TensorPlace&) = default;
};

/// Moves the end of each batch into the next, so that batches meet at whole blocks of their file.
///
/// A partial block is written through the page cache. Such a write takes the file's lock, so it
/// waits for all direct writes in flight, and the disk's queue would run empty after each batch.
class AlignedBatches {
 public:
  /// `next` gives the pieces in the order of their `places`, which are by tensor.
  AlignedBatches(tensors::NextBatch next, std::vector<TensorPlace> places);

  /// Gives nothing at the end.
  [[nodiscard]] std::optional<tensors::TensorBatch> next();

 private:
  /// Takes the pieces after the last boundary out of `pieces`, and copies them.
  [[nodiscard]] tensors::TensorBatch split_off_end(std::vector<tensors::TensorPiece>& pieces) const;

  tensors::NextBatch next_;
  std::vector<TensorPlace> places_;
  std::optional<tensors::TensorBatch> carried_;
};

}  // namespace headrace::cli::convert
