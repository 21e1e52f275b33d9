#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <headrace/chunks.hpp>

#include "arrays/array_reader.hpp"
#include "arrays/row_cuts.hpp"
#include "arrays/row_file.hpp"

namespace headrace::arrays {

/// The rows of some files as one array, and its chunks. The chunk streams of C++ and of Python add
/// only the memory. It is thread-safe.
class StoredRows {
 public:
  /// Reads the headers, and throws as `chunks` does. It ignores the options for transfers.
  StoredRows(std::span<const std::filesystem::path> paths, const ChunkOptions& options,
             Engine engine);
  StoredRows(const StoredArray& array, const ChunkOptions& options, Engine engine);

  [[nodiscard]] const TensorInfo& array() const noexcept { return array_; }
  [[nodiscard]] const RowCuts& cuts() const noexcept { return cuts_; }

  [[nodiscard]] Shape shape_of(RowRange rows) const;
  [[nodiscard]] std::uint64_t bytes_of(RowRange rows) const noexcept {
    return rows.count() * row_bytes_;
  }

  /// Reads one chunk of `cuts` into `memory`, which has its size, as one transfer. Each chunk may
  /// be read only once, since a tensor's checksum is summed up over its chunks.
  Transfer read_async(RowRange rows, std::span<std::byte> memory, TransferOptions options) const;

 private:
  StoredRows(std::vector<RowFile> files, const ChunkOptions& options, Engine engine);

  [[nodiscard]] bool picks_cache(const TransferOptions& options) const;

  Engine engine_;
  std::vector<RowFile> files_;
  TensorInfo array_;
  std::uint64_t row_bytes_;
  RowCuts cuts_;
  bool fits_in_cache_;
  std::optional<ArrayReader> reader_;
};

}  // namespace headrace::arrays
