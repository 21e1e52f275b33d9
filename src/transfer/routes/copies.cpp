#include "transfer/routes/copies.hpp"

#include <algorithm>
#include <array>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "cuda/context.hpp"
#include "cuda/driver.hpp"
#include "cuda/ordering.hpp"

namespace headrace::transfer {
namespace {

/// The most that one block moves, so that a large piece among small ones is still shared out.
constexpr std::uint64_t group_size = 16 * base::kib;

std::span<cuda::RowGroup> describe(std::span<const Piece> pieces, std::span<std::byte> arguments) {
  const std::span groups{reinterpret_cast<cuda::RowGroup*>(arguments.data()),
                         arguments.size() / sizeof(cuda::RowGroup)};
  std::size_t count = 0;
  std::uint64_t packed_offset = 0;
  const auto add = [&](const Piece& part) {
    if (count == groups.size())
      throw std::logic_error{"a task has more rows than its arguments hold"};
    groups[count++] = {.memory = cuda::device_pointer(part.memory),
                       .stride = part.count == 1 ? 0 : part.memory_stride,
                       .packed_offset = packed_offset,
                       .length = static_cast<unsigned>(part.length),
                       .count = static_cast<unsigned>(part.count)};
    packed_offset += part.bytes();
  };
  for (const Piece& piece : pieces) {
    const std::uint64_t rows_per_group = group_size / piece.length;
    for (std::uint64_t row = 0; row < piece.count;
         row += std::max<std::uint64_t>(rows_per_group, 1)) {
      if (rows_per_group > 0) {
        add(piece.rows(row, std::min(rows_per_group, piece.count - row)));
        continue;
      }
      for (std::uint64_t first = 0; first < piece.length; first += group_size) {
        add(piece.within(row, first, std::min(group_size, piece.length - first)));
      }
    }
  }
  return groups.first(count);
}

/// Queues the kernel that moves a task's rows between their places and GPU memory where they lie
/// back to back.
void repack(cuda::Repack way, std::span<const Piece> pieces, std::byte* packed,
            std::span<std::byte> arguments, StreamView stream) {
  cuda::launch_repack(way, describe(pieces, arguments), packed, stream);
}

/// Rows cut into their whole blocks, and the partial ones at their ends.
struct Cut {
  std::vector<Piece> bodies;
  std::vector<Piece> edges;
};

Cut cut_at_blocks(std::span<const Piece> pieces) {
  Cut cut;
  for_each_row(pieces, [&](const Piece& row) {
    const auto add = [&](std::vector<Piece>& list, const storage::Segment& part) {
      if (part.length > 0) list.push_back(row.within(0, part.offset - row.offset, part.length));
    };
    const auto parts = storage::cut_at(storage::block_size, {row.offset, row.memory, row.length});
    add(cut.edges, parts.head);
    add(cut.bodies, parts.body);
    add(cut.edges, parts.tail);
  });
  return cut;
}

/// Where the bodies lie back to back in `scratch`, merging those that meet in the file.
std::vector<cuda::CuFileRange> ranges_in(std::byte* scratch, std::span<const Piece> bodies) {
  std::vector<cuda::CuFileRange> ranges;
  std::size_t used = 0;
  for (const Piece& body : bodies) {
    if (!ranges.empty() && ranges.back().file_offset + ranges.back().size == body.offset) {
      ranges.back().size += body.length;
    } else {
      ranges.push_back({body.offset, scratch, used, body.length});
    }
    used += body.length;
  }
  return ranges;
}

void move_ranges(const CuFilePath& path, CUfileOpcode_t way,
                 std::span<const cuda::CuFileRange> ranges) {
  const auto is_too_large = [](const cuda::CuFileRange& range) {
    return range.size > cuda::CuFileHandle::max_batch_entry_size;
  };
  if (!path.may_batch || ranges.size() == 1 || std::ranges::any_of(ranges, is_too_large)) {
    for (const cuda::CuFileRange& range : ranges) path.handle()->move(way, range);
    return;
  }
  // In compat mode all batches of the process draw on one small pool, and hang when it is empty.
  static std::mutex compat_pool;
  std::unique_lock turn{compat_pool, std::defer_lock};
  if (path.route == Route::cufile_compat) turn.lock();
  path.handle()->move_batched(way, ranges);
}

void run_step(Step& step, std::span<const Piece> bodies, const std::byte* scratch,
              std::span<std::byte> arguments, StreamView stream) {
  std::vector<Part> parts;
  parts_of(bodies, scratch, parts);
  step.launch(parts, arguments, stream);
  stream.synchronize();
  step.collect(parts, arguments, stream);
}

}  // namespace

void StagedCopies::add(std::span<const Piece> pieces, std::byte* staging) {
  for (const Piece& piece : pieces) {
    const std::uint64_t runs = piece.is_dense_in_memory() ? 1 : piece.count;
    const std::uint64_t length = piece.is_dense_in_memory() ? piece.bytes() : piece.length;
    for (std::uint64_t run = 0; run < runs; ++run, staging += length) {
      add_run(piece.within(run, 0, length), staging);
    }
  }
}

void StagedCopies::add_run(const Piece& run, std::byte* staging) {
  if (run_.length > 0 && run_.meets_in_memory(run) && staging_ + run_.length == staging) {
    run_.length += run.length;
    return;
  }
  flush();
  run_ = run;
  staging_ = staging;
}

void StagedCopies::flush() {
  const std::uint64_t length = std::exchange(run_.length, 0);
  if (length == 0) return;
  CUdeviceptr to = cuda::device_pointer(run_.memory);
  CUdeviceptr from = cuda::device_pointer(staging_);
  if (direction_ == Direction::write) std::swap(to, from);
  cuda::check(
      cuda::ContextScope { stream_.device() }
      -> copy_async(to, from, length, cuda::handle(stream_)),
      direction_ == Direction::read ? "copy to the GPU" : "copy from the GPU");
}

void copy_staged(Direction direction, std::span<const Piece> pieces, std::byte* staging,
                 StreamView stream) {
  StagedCopies copies{direction, stream};
  copies.add(pieces, staging);
  copies.flush();
}

void copy_from_pinned_pages(const SourceSet& sources, std::span<const Piece> pieces,
                            StreamView stream) {
  StagedCopies copies{Direction::read, stream};
  const std::byte* window_end = nullptr;
  for_each_row(pieces, [&](const Piece& row) {
    const storage::PinnedPages& pages = sources[row.source].local()->pinned_pages();
    for (std::uint64_t done = 0; done < row.length;) {
      const std::span<std::byte> pinned = pages.from(row.offset + done, stream.device());
      if (pinned.empty()) throw std::logic_error{"a job reads pages that are not pinned"};
      const std::byte* const end = pinned.data() + pinned.size();
      if (std::exchange(window_end, end) != end) copies.flush();
      const Piece part = row.within(0, done, std::min(row.length - done, pinned.size()));
      copies.add({&part, 1}, pinned.data());
      done += part.length;
    }
  });
  copies.flush();
}

bool is_one_run_of_memory(std::span<const Piece> pieces) noexcept {
  const auto is_gap = [](const Piece& piece, const Piece& next) {
    return !piece.meets_in_memory(next);
  };
  return pieces.front().is_dense_in_memory() &&
         std::ranges::adjacent_find(pieces, is_gap) == pieces.end();
}

void copy_packed(Direction direction, std::span<const Piece> pieces, std::byte* staging,
                 std::span<std::byte> arguments, WorkerStream& worker) {
  const std::array whole{Piece{.memory = worker.scratch(), .length = count_bytes(pieces)}};
  if (direction == Direction::write) {
    repack(cuda::Repack::pack, pieces, worker.scratch(), arguments, worker.stream());
  }
  copy_staged(direction, whole, staging, worker.stream());
  if (direction == Direction::read) {
    repack(cuda::Repack::unpack, pieces, worker.scratch(), arguments, worker.stream());
  }
}

std::vector<Piece> move_by_cufile(const CuFilePath& path, const Request& request,
                                  std::span<const Piece> pieces, std::span<std::byte> arguments,
                                  WorkerStream& worker) {
  auto [bodies, edges] = cut_at_blocks(pieces);
  const bool is_read = request.direction() == Direction::read;
  const CUfileOpcode_t way = is_read ? CUFILE_READ : CUFILE_WRITE;
  const cuda::ContextScope scope{worker.stream().device()};

  // The proof covers only plain device memory, and many rows gain from a registered buffer.
  const bool is_in_place = bodies.size() <= 8 && request.placement().is_plain_device_memory() &&
                           !request.steps_on_copy();
  if (bodies.empty() || is_in_place) {
    for (const Piece& body : bodies)
      path.handle()->move(way, {body.offset, body.memory, 0, body.length});
    return std::move(edges);
  }
  std::byte* const scratch = worker.registered_scratch();
  if (!is_read) repack(cuda::Repack::pack, bodies, scratch, arguments, worker.stream());
  // cuFile ignores streams, and an earlier task may still be using the scratch.
  worker.stream().synchronize();
  move_ranges(path, way, ranges_in(scratch, bodies));
  if (is_read) {
    repack(cuda::Repack::unpack, bodies, scratch, arguments, worker.stream());
    worker.stream().synchronize();
  } else if (request.steps_on_copy()) {
    run_step(*request.task_step(), bodies, scratch, arguments, worker.stream());
  }
  return std::move(edges);
}

}  // namespace headrace::transfer
