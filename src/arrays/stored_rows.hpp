#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <headrace/chunks.hpp>

#include "arrays/row_cuts.hpp"
#include "arrays/row_file.hpp"

namespace headrace::compute {

/// The rows of some files as one array, and its chunks. The chunk streams of C++ and of Python add
/// only the memory. Threads may share one.
class StoredRows {
 public:
  /// Reads the headers, and throws as `chunks` does. It ignores the options for transfers.
  StoredRows(std::span<const std::filesystem::path> paths, const ChunkOptions& options,
             Engine engine);

  [[nodiscard]] const TensorInfo& array() const noexcept { return array_; }
  [[nodiscard]] const RowCuts& cuts() const noexcept { return cuts_; }

  [[nodiscard]] Shape shape_of(RowRange rows) const;
  [[nodiscard]] std::uint64_t bytes_of(RowRange rows) const noexcept {
    return rows.count() * row_bytes_;
  }

  /// One transfer, over however many files. `memory` is of the rows' size. The rows are a chunk of
  /// `cuts`, and each is read once, since checksums run from chunk to chunk.
  Transfer read_async(RowRange rows, std::span<std::byte> memory, TransferOptions options) const;

 private:
  [[nodiscard]] bool picks_cache(const TransferOptions& options) const;

  Engine engine_;
  std::vector<RowFile> files_;
  TensorInfo array_;
  std::uint64_t row_bytes_;
  RowCuts cuts_;
  bool fits_in_cache_;
};

}  // namespace headrace::compute
