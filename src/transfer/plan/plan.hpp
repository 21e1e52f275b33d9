#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "storage/local/blocks.hpp"
#include "storage/source.hpp"
#include "transfer/plan/extents.hpp"

// The planner, which cuts extents into tasks. Every function here is pure.
namespace headrace::transfer {

struct TaskLimits {
  /// A multiple of the block size, and a block more than any granule. A task fits a buffer of this
  /// size even when its first byte is placed as far into a block as it lies in the file.
  std::size_t size = 0;
  std::size_t rows = 0;
};

/// What one route moves at once: consecutive bytes of the extent list, all from one source.
struct Task {
  std::size_t extent = 0;     ///< The extent that it starts in,
  std::uint64_t skipped = 0;  ///< and the bytes of that extent which earlier tasks hold.
  std::uint64_t offset = 0;   ///< Its first byte in the file.
  std::uint32_t source = 0;
  std::uint32_t bytes = 0;
  std::uint32_t rows = 0;
  bool is_dense_in_file = true;
  bool is_dense_in_memory = true;

  [[nodiscard]] bool meets_in_file(const Task& next) const noexcept {
    return source == next.source && is_dense_in_file && next.is_dense_in_file &&
           offset + bytes == next.offset;
  }
};

/// Cuts the list into tasks that ignore the extents' borders. A run of the file is cut at
/// multiples of the task size, so that its tasks are whole blocks and whole huge pages.
[[nodiscard]] std::vector<Task> plan(const ExtentList& extents, TaskLimits limits);

/// Reorders a plan so that its sources take turns. Each keeps its own tasks in order.
void interleave_sources(std::span<Task> tasks);

/// The task size for a transfer: smaller than `largest` where that gives more threads a share.
[[nodiscard]] std::size_t task_size_for(std::uint64_t bytes, unsigned threads, std::size_t largest);

/// Replaces `pieces` with those of some consecutive tasks, merging what meets on both sides.
void pieces_of(const ExtentList& extents, std::span<const Task> tasks, std::vector<Piece>& pieces);

struct FileRun {
  std::uint32_t source = 0;
  storage::Range range{};
};

/// The longest runs of the files that dense tasks make.
[[nodiscard]] std::vector<FileRun> file_runs(std::span<const Task> tasks);

/// For pieces whose own memory is on the host.
void segments_in_place(std::span<const Piece> pieces, std::vector<storage::Segment>& segments);

/// For pieces whose rows lie back to back in a block-aligned staging `buffer`. Gives their start,
/// which is as far into a block as in the file, so that direct I/O needs no copy.
std::byte* segments_packed(std::span<const Piece> pieces, std::byte* buffer,
                           std::vector<storage::Segment>& segments);

/// That same start, for a task at `offset` in the file.
[[nodiscard]] std::byte* packed_start(std::byte* buffer, std::uint64_t offset) noexcept;

}  // namespace headrace::transfer
