#include "arrays/selection.hpp"

#include <utility>

#include <fmt/core.h>

namespace headrace::arrays {
namespace {

Range range_of(Indices indices) {
  const auto first = static_cast<std::int64_t>(indices.first);
  const auto stop = static_cast<std::int64_t>(indices[indices.count]);
  return {first, stop < 0 ? std::nullopt : std::optional{stop}, indices.step};
}

/// The selected rows from the one at `position` that are evenly spaced in one file, at most `most`.
RowRun run_from(const ArrayFiles& array, const Selection& selection, std::uint64_t position,
                std::uint64_t most) {
  const std::vector<std::uint64_t>& list = selection.list;
  Indices rows = list.empty() ? selection.range.part(position, most) : Indices{list[position], 1};
  const std::size_t file = array.file_of(rows.first);
  const std::uint64_t end = array.start_of(file + 1);
  if (list.empty()) {
    rows.count = rows.count_within(0, array.start_of(file), end);
  } else {
    most = std::min(most, end - rows.first);
    while (rows.count < most && list[position + rows.count] == rows[rows.count]) ++rows.count;
  }
  rows.first -= array.start_of(file);
  return {file, rows};
}

}  // namespace

Selection select(const TensorInfo& array, const Slice& slice) {
  auto [axes, shape] = tensors::apply_slice(array, slice);
  Selection selection{.range = axes.front().indices, .shape = std::move(shape)};
  for (const tensors::SlicedAxis& axis : std::span{axes}.subspan(1)) {
    selection.within_row.push_back(axis.indices);
  }
  return selection;
}

Selection select(const TensorInfo& array, std::span<const std::int64_t> rows, const Slice& slice) {
  Selection selection = select(array, slice);
  selection.range = {};
  selection.shape.front() = rows.size();
  selection.list.reserve(rows.size());
  const auto length = static_cast<std::int64_t>(array.shape.front());
  for (const std::int64_t row : rows) {
    if (row < -length || row >= length) {
      throw tensors::slice_error(array, ErrorCode::out_of_range,
                                 fmt::format("the index {} is outside axis 0", row));
    }
    selection.list.push_back(static_cast<std::uint64_t>(row < 0 ? row + length : row));
  }
  return selection;
}

Selection select_rows(const TensorInfo& array, std::vector<std::uint64_t> rows) {
  Selection selection = select(array, std::span<const std::int64_t>{});
  selection.shape.front() = rows.size();
  const auto is_gap = [](std::uint64_t row, std::uint64_t next) { return next != row + 1; };
  if (!rows.empty() && std::ranges::adjacent_find(rows, is_gap) == rows.end()) {
    selection.range = {rows.front(), rows.size()};
  } else {
    selection.list = std::move(rows);
  }
  return selection;
}

bool takes_whole_rows(const TensorInfo& array, const Selection& selection) {
  const auto is_whole = [](const Indices& axis, std::uint64_t size) {
    return axis.count == size && axis.step == 1;
  };
  return std::ranges::equal(selection.within_row, std::span{array.shape}.subspan(1), is_whole);
}

Slice slice_of(const Selection& selection, Indices rows) {
  Slice slice{range_of(rows)};
  for (const Indices& axis : selection.within_row) slice.emplace_back(range_of(axis));
  return slice;
}

std::uint64_t row_bytes_of(const TensorInfo& array, const Selection& selection,
                           std::optional<DType> dtype) {
  return bytes_of(array, slice_of(selection, {0, 1}), dtype);
}

std::vector<RowRun> runs_of(const ArrayFiles& array, const Selection& selection,
                            std::span<const std::span<std::byte>> memories,
                            std::uint64_t row_bytes) {
  std::vector<RowRun> runs;
  std::uint64_t position = 0;
  for (std::span<std::byte> rest : memories) {
    while (!rest.empty()) {
      RowRun& run =
          runs.emplace_back(run_from(array, selection, position, rest.size() / row_bytes));
      run.memory = rest.data();
      position += run.rows.count;
      rest = rest.subspan(run.rows.count * row_bytes);
    }
  }
  return runs;
}

}  // namespace headrace::arrays
