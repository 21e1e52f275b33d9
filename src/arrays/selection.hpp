#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <headrace/tensor.hpp>

#include "arrays/array_files.hpp"
#include "tensors/load/indexing.hpp"

// Which elements a read of an array takes, and which files hold them. It does no I/O.
namespace headrace::arrays {

using tensors::Indices;

struct Selection {
  Indices range{};                    ///< The rows, unless there is a `list`.
  std::vector<std::uint64_t> list{};  ///< The rows, in any order.
  std::vector<Indices> within_row{};  ///< One for each axis after the first.
  Shape shape{};                      ///< Of the result.

  [[nodiscard]] std::uint64_t rows() const noexcept {
    return list.empty() ? range.count : list.size();
  }
};

/// These throw as `shape_of` does. With a list, the slice must leave the first axis whole.
[[nodiscard]] Selection select(const TensorInfo& array, const Slice& slice);
[[nodiscard]] Selection select(const TensorInfo& array, std::span<const std::int64_t> rows,
                               const Slice& slice = {});

/// For rows that are known to be in the array. Consecutive ones become a range.
[[nodiscard]] Selection select_rows(const TensorInfo& array, std::vector<std::uint64_t> rows);

[[nodiscard]] bool takes_whole_rows(const TensorInfo& array, const Selection& selection);

/// The slice that takes the same of some rows of a file.
[[nodiscard]] Slice slice_of(const Selection& selection, Indices rows);

/// The memory that one row of the selection takes. Throws as `bytes_of` does.
[[nodiscard]] std::uint64_t row_bytes_of(const TensorInfo& array, const Selection& selection,
                                         std::optional<DType> dtype);

/// Rows of one file that arrive one after the other.
struct RowRun {
  std::size_t file = 0;
  Indices rows{};  ///< Counted from the start of the file.
  std::byte* memory = nullptr;
};

/// The selected rows fill the `memories` in turn, each of which is a whole number of them.
[[nodiscard]] std::vector<RowRun> runs_of(const ArrayFiles& array, const Selection& selection,
                                          std::span<const std::span<std::byte>> memories,
                                          std::uint64_t row_bytes);

}  // namespace headrace::arrays
