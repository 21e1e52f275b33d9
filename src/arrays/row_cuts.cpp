#include "arrays/row_cuts.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include <headrace/error.hpp>

namespace headrace::arrays {
namespace {

// With one, each read would start only when a kernel ends, and every delay between them would add
// up. With two, the engine always has the next read at hand.
constexpr std::uint64_t usual_ahead = 2;
constexpr std::uint64_t most_ahead = 8;

Error refusal(ErrorCode code, std::string cause, std::string hint) {
  return Error{{.code = code,
                .operation = "cut the rows into chunks",
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

RowRange wanted_of(std::uint64_t rows, const ChunkOptions& options) {
  if (options.start > rows) {
    throw refusal(ErrorCode::out_of_range,
                  fmt::format("the start is row {}, but there are only {}", options.start, rows),
                  "Count it in rows, not in bytes");
  }
  if (options.stop && *options.stop < options.start) {
    throw refusal(
        ErrorCode::invalid_argument,
        fmt::format("the stop, {}, is before the start, {}", *options.stop, options.start),
        "Give it as a row's number, not as a count");
  }
  return {options.start, std::min(options.stop.value_or(rows), rows)};
}

}  // namespace

RowCuts::RowCuts(std::vector<std::uint64_t> file_ends, std::uint64_t row_bytes,
                 const ChunkOptions& options)
    : file_ends_{std::move(file_ends)},
      wanted_{wanted_of(file_ends_.back(), options)},
      overlap_{std::min(options.overlap, wanted_.count())},
      most_files_{options.rows ? file_ends_.size() : most_files} {
  if (options.size == 0) {
    throw refusal(ErrorCode::invalid_argument, "the size is 0", "Give one such as 256MiB");
  }
  if (options.rows && *options.rows <= options.overlap) {
    throw refusal(ErrorCode::invalid_argument,
                  fmt::format("a chunk of {} rows with an overlap of {} has no new row",
                              *options.rows, options.overlap),
                  "Give more `rows`");
  }
  const std::uint64_t fitting =
      options.rows.value_or(row_bytes == 0 ? wanted_.count() : options.size / row_bytes);
  most_rows_ = std::min(std::max(fitting, overlap_ + 1), wanted_.count());
  const std::uint64_t most_bytes = std::max<std::uint64_t>(most_rows_ * row_bytes, 1);
  ahead_ = options.read_ahead
               ? std::clamp<std::uint64_t>(*options.read_ahead / most_bytes, 1, most_ahead)
               : usual_ahead;
}

std::size_t RowCuts::file_of(std::uint64_t row) const {
  return static_cast<std::size_t>(std::ranges::upper_bound(file_ends_, row) - file_ends_.begin());
}

std::optional<RowRange> RowCuts::after(std::optional<RowRange> previous) const {
  if ((previous ? previous->stop : wanted_.first) == wanted_.stop) return std::nullopt;
  const std::uint64_t first = previous ? previous->stop - overlap_ : wanted_.first;
  const std::size_t files = std::min(file_of(first + overlap_) + most_files_, file_ends_.size());
  return RowRange{first, std::min({first + most_rows_, file_ends_[files - 1], wanted_.stop})};
}

std::vector<FileRows> RowCuts::by_file(RowRange rows) const {
  std::vector<FileRows> parts;
  while (rows.first < rows.stop) {
    const std::size_t file = file_of(rows.first);
    const std::uint64_t origin = file == 0 ? 0 : file_ends_[file - 1];
    const std::uint64_t stop = std::min(rows.stop, file_ends_[file]);
    parts.push_back({file, {rows.first - origin, stop - origin}});
    rows.first = stop;
  }
  return parts;
}

}  // namespace headrace::arrays
