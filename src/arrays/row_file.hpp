#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <headrace/chunks.hpp>

#include "storage/source.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/load/running_checksum.hpp"

namespace headrace::arrays {

class BlockGrid;

/// The tensor that one file adds to an array or a chunk stream. A raw file is described as a tensor
/// too, and so is a Zarr array, whose file is its metadata.
struct RowFile {
  std::filesystem::path path;  ///< Absolute, since the working folder may change.
  tensors::Entry tensor;
  std::optional<Format> format{};           ///< Nothing for raw bytes, Zarr and HDF5.
  std::shared_ptr<const BlockGrid> grid{};  ///< Null unless it is Zarr or chunked HDF5.
  /// Null if the tensor has no stored checksum, or is in blocks, which each have their own.
  std::shared_ptr<tensors::RunningChecksum> checksum{};
  storage::Identity identity;
  storage::Version version;  ///< When the header was read.
  /// Null if there are too many files to keep open.
  std::shared_ptr<storage::Source> source;

  /// Throws `file_changed` if this is no longer the file whose header was read.
  [[nodiscard]] std::shared_ptr<storage::Source> open() const;

  /// The same check, for a file that has its `source`.
  void require_unchanged() const;
};

/// In order, files are closed until they are reached. At random, as many stay open as can.
enum class FileAccess { in_order, random };

/// Reads the headers. Throws for an empty list, and unless all files have the same kind of rows.
[[nodiscard]] std::vector<RowFile> list_row_files(std::span<const std::filesystem::path> paths,
                                                  const ChunkOptions& options,
                                                  FileAccess access = FileAccess::in_order);

/// Throws `bad_format` unless the two have the same kind of rows.
void require_alike(const RowFile& file, const RowFile& first);

/// The files' rows together. Throws for a cast that cannot be made, and for packed rows that split
/// bytes.
[[nodiscard]] TensorInfo joined_info(std::span<const RowFile> files, std::optional<DType> cast);

/// Adds the file, which `source` has open, with its one tensor.
void add_to_catalog(const RowFile& file, std::shared_ptr<storage::Source> source,
                    tensors::Catalog& catalog);

/// Whether two tensors can be joined along their first axis, which each must have.
[[nodiscard]] bool have_like_rows(const TensorInfo& one, const TensorInfo& other);

/// Such as "float32 of shape [5, 3]".
[[nodiscard]] std::string describe_rows(const TensorInfo& tensor);

}  // namespace headrace::arrays
