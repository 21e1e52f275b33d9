#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include <headrace/array.hpp>

#include "arrays/row_file.hpp"

namespace headrace::arrays {

/// The open files of a `StoredArray`, and which rows each holds. Threads may share one.
class ArrayFiles {
 public:
  /// Throws unless the files, of which there is at least one, have the same kind of rows.
  ArrayFiles(std::vector<RowFile> files, Engine engine);

  [[nodiscard]] const Engine& engine() const noexcept { return engine_; }
  [[nodiscard]] std::span<const RowFile> files() const noexcept { return files_; }
  [[nodiscard]] const TensorInfo& info() const noexcept { return info_; }
  [[nodiscard]] std::uint64_t rows() const noexcept { return starts_.back(); }
  [[nodiscard]] std::uint64_t row_bytes() const noexcept { return row_bytes_; }

  /// The first row of a file, or for the number of files, `rows`.
  [[nodiscard]] std::uint64_t start_of(std::size_t file) const { return starts_[file]; }
  [[nodiscard]] std::size_t file_of(std::uint64_t row) const noexcept;

  /// Whether each row is one run of bytes in its file, and all have the same byte order.
  [[nodiscard]] bool has_dense_rows() const noexcept { return has_dense_rows_; }
  [[nodiscard]] bool needs_server() const noexcept { return needs_server_; }

  /// The most memory that a decoded block takes, or 0 if no file is a Zarr or chunked HDF5 array.
  [[nodiscard]] std::uint64_t largest_block() const noexcept { return largest_block_; }
  [[nodiscard]] bool is_all_in_blocks() const noexcept { return is_all_in_blocks_; }

 private:
  Engine engine_;
  std::vector<RowFile> files_;
  TensorInfo info_;
  std::vector<std::uint64_t> starts_{0};
  std::uint64_t row_bytes_ = 0;
  std::uint64_t largest_block_ = 0;
  bool has_dense_rows_ = true;
  bool is_all_in_blocks_ = true;
  bool needs_server_ = false;
};

using SharedFiles = std::shared_ptr<const ArrayFiles>;

[[nodiscard]] const SharedFiles& files_of(const StoredArray& array) noexcept;

/// Reads the headers of files whose patterns have been expanded, and throws as `open_array` does.
[[nodiscard]] SharedFiles open_array_files(std::span<const std::filesystem::path> paths,
                                           const ArrayOptions& options, const Engine& engine);

}  // namespace headrace::arrays
