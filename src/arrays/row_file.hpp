#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <headrace/chunks.hpp>

#include "storage/source.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/load/running_checksum.hpp"

namespace headrace::arrays {

/// The tensor that one file adds to a chunk stream. A raw file is described as a tensor too.
struct RowFile {
  std::filesystem::path path;  ///< Absolute, since the working folder may change.
  tensors::Entry tensor;
  /// Null if the tensor has no stored checksum, or is in blocks, which each have their own.
  std::shared_ptr<tensors::RunningChecksum> checksum{};
  storage::Identity identity;
  storage::Version version;  ///< When the header was read.
  /// Null if there are too many files to keep open.
  std::shared_ptr<storage::Source> source;

  /// Throws `file_changed` if this is no longer the file whose header was read.
  [[nodiscard]] std::shared_ptr<storage::Source> open() const;
};

/// Reads the headers. Throws for an empty list, and unless all files have the same kind of rows.
[[nodiscard]] std::vector<RowFile> list_row_files(std::span<const std::filesystem::path> paths,
                                                  const ChunkOptions& options);

/// Whether two tensors can be joined along their first axis, which each must have.
[[nodiscard]] bool have_like_rows(const TensorInfo& one, const TensorInfo& other);

/// Such as "float32 of shape [5, 3]".
[[nodiscard]] std::string describe_rows(const TensorInfo& tensor);

}  // namespace headrace::arrays
