#include "transfer/plan/plan.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <utility>

#include "base/size.hpp"
#include "storage/local/blocks.hpp"

namespace headrace::transfer {
namespace {

class Planner {
 public:
  explicit Planner(TaskLimits limits) : limits_{limits} {}

  void add(std::size_t index, const Piece& extent) {
    std::uint64_t row = 0;
    std::uint64_t within = 0;
    while (row < extent.count) {
      const Piece rest = extent.within(row, within, extent.length - within);
      if (!accepts(rest)) open(index, (row * extent.length) + within, rest);
      if (rest.length > room_) {
        const std::uint64_t cut = base::align_down(room_, extent.granule);
        within += cut;
        take(rest.within(0, 0, cut));
      } else if (within > 0 || row + 1 == extent.count || task().rows == 0) {
        take(rest);
        ++row;
        within = 0;
      } else {
        const std::uint64_t rows =
            std::min({extent.count - row, room_ / extent.length, limits_.rows - task().rows});
        take(extent.rows(row, rows));
        row += rows;
      }
    }
  }

  /// Adds up to `most` rows that follow the last in memory, without a look at their offsets, which
  /// do not matter to a task that is scattered already. Gives how many.
  std::size_t add_unseen(std::uint64_t length, std::size_t most) {
    Task& open = task();
    if (open.is_dense_in_file) return 0;
    const std::uint64_t rows = std::min({most, free_room() / length, limits_.rows - open.rows});
    open.bytes += static_cast<std::uint32_t>(rows * length);
    open.rows += static_cast<std::uint32_t>(rows);
    last_.memory += rows * length;
    return rows;
  }

  std::vector<Task> finish() && { return std::move(tasks_); }

 private:
  Task& task() { return tasks_.back(); }

  std::uint64_t free_room() {
    return limits_.size - (task().offset % storage::block_size) - task().bytes;
  }

  /// Whether the open task takes at least some of `row`. Only a run of the file is worth cutting
  /// a row for. Anything else may use the whole buffer, since it has no alignment to keep.
  bool accepts(const Piece& row) {
    if (tasks_.empty() || row.source != task().source || task().rows == limits_.rows) return false;
    if (task().is_dense_in_file && last_.meets_in_file(row)) return room_ >= row.granule;
    room_ = free_room();
    return row.length <= room_;
  }

  void open(std::size_t index, std::uint64_t skipped, const Piece& row) {
    tasks_.push_back(
        {.extent = index, .skipped = skipped, .offset = row.offset, .source = row.source});
    room_ = limits_.size - (row.offset % limits_.size);
    if (room_ < row.granule) room_ = limits_.size - (row.offset % storage::block_size);
  }

  void take(const Piece& piece) {
    Task& open = task();
    if (open.rows > 0) {
      open.is_dense_in_file = open.is_dense_in_file && last_.meets_in_file(piece);
      open.is_dense_in_memory = open.is_dense_in_memory && last_.meets_in_memory(piece);
    }
    open.bytes += static_cast<std::uint32_t>(piece.bytes());
    open.rows += static_cast<std::uint32_t>(piece.count);
    room_ -= piece.bytes();
    last_ = piece;
  }

  TaskLimits limits_;
  std::vector<Task> tasks_;
  std::uint64_t room_ = 0;  // In the open task.
  Piece last_;
};

void append(std::vector<Piece>& pieces, const Piece& piece) {
  if (!pieces.empty() && pieces.back().tag == piece.tag && pieces.back().meets_in_file(piece) &&
      pieces.back().meets_in_memory(piece)) {
    pieces.back() = pieces.back().within(0, 0, pieces.back().bytes() + piece.bytes());
  } else {
    pieces.push_back(piece);
  }
}

/// Appends `bytes` of `extent` from its byte `first`: at most part of a row, rows, and part of one.
void append_part(std::vector<Piece>& pieces, const Piece& extent, std::uint64_t first,
                 std::uint64_t bytes) {
  std::uint64_t row = first / extent.length;
  if (const std::uint64_t within = first % extent.length; within > 0) {
    const std::uint64_t head = std::min(bytes, extent.length - within);
    append(pieces, extent.within(row++, within, head));
    bytes -= head;
  }
  const std::uint64_t rows = bytes / extent.length;
  if (rows > 0) append(pieces, extent.rows(row, rows));
  if (const std::uint64_t tail = bytes % extent.length) {
    append(pieces, extent.within(row + rows, 0, tail));
  }
}

void append(std::vector<storage::Segment>& segments, const storage::Segment& next) {
  if (!segments.empty() && segments.back().end() == next.offset &&
      segments.back().memory + segments.back().length == next.memory) {
    segments.back().length += next.length;
  } else {
    segments.push_back(next);
  }
}

}  // namespace

ExtentList ExtentList::sorted(std::vector<Piece> pieces) {
  const auto by_file = [](const Piece& left, const Piece& right) {
    return left.source != right.source ? left.source < right.source : left.offset < right.offset;
  };
  if (!std::ranges::is_sorted(pieces, by_file)) std::ranges::sort(pieces, by_file);
  ExtentList list;
  for (Piece& piece : pieces) {
    list.largest_granule_ = std::max(list.largest_granule_, piece.granule);
    if (piece.is_dense_in_file() && piece.is_dense_in_memory()) {
      piece = piece.within(0, 0, piece.bytes());
    }
  }
  list.bytes_ = count_bytes(pieces);
  list.pieces_ = std::move(pieces);
  return list;
}

ExtentList ExtentList::packed(std::byte* memory, std::span<const std::uint64_t> offsets,
                              std::uint64_t length) {
  ExtentList list;
  list.is_packed_ = true;
  list.bytes_ = length * offsets.size();
  list.memory_ = memory;
  list.offsets_ = offsets;
  list.length_ = length;
  return list;
}

ExtentList ExtentList::packed(std::byte* memory, std::span<const std::uint64_t> offsets,
                              std::span<const std::uint64_t> lengths) {
  ExtentList list = packed(memory, offsets, 0);
  list.starts_.resize(lengths.size() + 1);
  std::inclusive_scan(lengths.begin(), lengths.end(), list.starts_.begin() + 1);
  list.bytes_ = list.starts_.back();
  return list;
}

void ExtentList::keep() {
  if (!kept_offsets_.empty()) return;
  kept_offsets_.assign(offsets_.begin(), offsets_.end());
  offsets_ = kept_offsets_;
}

std::vector<Task> plan(const ExtentList& extents, TaskLimits limits) {
  Planner planner{limits};
  for (std::size_t index = 0; index < extents.size(); ++index) {
    const Piece extent = extents[index];
    if (extent.length == 0) continue;
    planner.add(index, extent);
    // No worker can start during the planning, and looking at each of a million rows would take a
    // fifth as long as gathering them.
    if (extents.is_uniform())
      index += planner.add_unseen(extent.length, extents.size() - index - 1);
  }
  return std::move(planner).finish();
}

void interleave_sources(std::span<Task> tasks) {
  std::map<std::uint32_t, std::size_t> counts;
  std::multimap<std::size_t, Task> by_turn;
  for (const Task& task : tasks) by_turn.emplace(counts[task.source]++, task);
  std::ranges::transform(by_turn, tasks.begin(), [](const auto& turn) { return turn.second; });
}

std::size_t task_size_for(std::uint64_t bytes, unsigned threads, std::size_t largest) {
  constexpr std::uint64_t smallest = 256 * base::kib;  // Below this, threads queue at the driver.
  return std::min<std::uint64_t>(largest, std::bit_floor(std::max(smallest, bytes / threads)));
}

void pieces_of(const ExtentList& extents, std::span<const Task> tasks, std::vector<Piece>& pieces) {
  pieces.clear();
  std::uint64_t left = 0;
  for (const Task& task : tasks) left += task.bytes;
  std::uint64_t skipped = tasks.front().skipped;
  for (std::size_t index = tasks.front().extent; left > 0; ++index, skipped = 0) {
    const Piece extent = extents[index];
    const std::uint64_t bytes = std::min(left, extent.bytes() - skipped);
    if (bytes == 0) continue;
    if (bytes == extent.bytes()) {
      append(pieces, extent);
    } else {
      append_part(pieces, extent, skipped, bytes);
    }
    left -= bytes;
  }
}

std::vector<FileRun> file_runs(std::span<const Task> tasks) {
  std::vector<FileRun> runs;
  const Task* previous = nullptr;
  for (const Task& task : tasks) {
    if (previous != nullptr && previous->meets_in_file(task)) {
      runs.back().range.length += task.bytes;
    } else if (task.is_dense_in_file) {
      runs.push_back({task.source, {task.offset, task.bytes}});
    }
    previous = &task;
  }
  return runs;
}

void segments_in_place(std::span<const Piece> pieces, std::vector<storage::Segment>& segments) {
  segments.clear();
  for_each_row(pieces,
               [&](const Piece& row) { append(segments, {row.offset, row.memory, row.length}); });
}

std::byte* segments_packed(std::span<const Piece> pieces, std::byte* buffer,
                           std::vector<storage::Segment>& segments) {
  segments.clear();
  if (pieces.empty()) return buffer;
  std::byte* const start = packed_start(buffer, pieces.front().offset);
  std::byte* next = start;
  for_each_row(pieces, [&](const Piece& row) {
    append(segments, {row.offset, next, row.length});
    next += row.length;
  });
  return start;
}

std::byte* packed_start(std::byte* buffer, std::uint64_t offset) noexcept {
  return buffer + (offset % storage::block_size);
}

}  // namespace headrace::transfer
