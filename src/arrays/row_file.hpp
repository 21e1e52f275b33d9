#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include <headrace/chunks.hpp>

#include "storage/source.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/load/running_checksum.hpp"

namespace headrace::compute {

/// The tensor that one file gives to a chunk stream. Raw bytes are described as one too.
struct RowFile {
  std::filesystem::path path;  ///< Absolute, since the working folder may change.
  tensors::Entry tensor;
  /// Null if the tensor has no stored checksum.
  std::shared_ptr<tensors::RunningChecksum> checksum{};
  storage::Identity identity;
  storage::Version version;  ///< When the header was read.
  /// Null if there are too many files to keep open.
  std::shared_ptr<storage::Source> source;

  /// Throws `file_changed` if this is no longer the file whose header was read.
  [[nodiscard]] std::shared_ptr<storage::Source> open() const;
};

/// At least one. Their tensors have rows, and all of one type and shape, or this throws.
[[nodiscard]] std::vector<RowFile> list_row_files(std::span<const std::filesystem::path> paths,
                                                  const ChunkOptions& options);

}  // namespace headrace::compute
