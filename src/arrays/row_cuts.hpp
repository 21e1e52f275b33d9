#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <headrace/chunks.hpp>

namespace headrace::arrays {

/// The rows from `first` up to `stop`.
struct RowRange {
  std::uint64_t first = 0;
  std::uint64_t stop = 0;

  [[nodiscard]] std::uint64_t count() const noexcept { return stop - first; }
  friend bool operator==(const RowRange&, const RowRange&) = default;
};

/// Rows of one file, counted from the start of that file.
struct FileRows {
  std::size_t file = 0;
  RowRange rows{};
};

/// Where the chunks of a stream begin and end. It does no I/O, and computes each chunk on demand.
class RowCuts {
 public:
  /// A read holds its files open, so a chunk takes new rows from this many at most, unless
  /// its rows are fixed.
  static constexpr std::size_t most_files = 32;

  /// `file_ends` are the running totals of the files' rows. Throws for options that cannot work.
  RowCuts(std::vector<std::uint64_t> file_ends, std::uint64_t row_bytes,
          const ChunkOptions& options);

  /// The chunk that follows `previous`, or without one the first. Nothing after the last.
  [[nodiscard]] std::optional<RowRange> after(std::optional<RowRange> previous) const;

  /// The first of a chunk's rows that the chunk before it lacked.
  [[nodiscard]] std::uint64_t first_new_row(RowRange chunk) const noexcept {
    return chunk.first == wanted_.first ? chunk.first : chunk.first + overlap_;
  }

  /// Splits the rows at the ends of files. The parts are in order, and none is empty.
  [[nodiscard]] std::vector<FileRows> by_file(RowRange rows) const;

  /// The rows of all chunks together.
  [[nodiscard]] RowRange wanted() const noexcept { return wanted_; }

  /// How many chunks are read beyond the one that the consumer waits for.
  [[nodiscard]] std::size_t ahead() const noexcept { return ahead_; }

 private:
  [[nodiscard]] std::size_t file_of(std::uint64_t row) const;

  std::vector<std::uint64_t> file_ends_;
  RowRange wanted_;
  std::uint64_t overlap_ = 0;
  std::size_t most_files_;
  std::uint64_t most_rows_ = 0;
  std::size_t ahead_ = 0;
};

}  // namespace headrace::arrays
