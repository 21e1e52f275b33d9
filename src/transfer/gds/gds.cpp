#include "transfer/gds/gds.hpp"

#include <algorithm>
#include <mutex>

#include "cuda/context.hpp"
#include "transfer/routes/copies.hpp"

namespace headrace::transfer {
namespace {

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
