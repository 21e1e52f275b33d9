#include "transfer/routes/copies.hpp"

#include <algorithm>
#include <array>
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
      throw std::logic_error{"a task has more rows than its arguments holds"};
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

bool is_one_run_of_memory(std::span<const Piece> pieces) noexcept {
  const auto is_gap = [](const Piece& piece, const Piece& next) {
    return !piece.meets_in_memory(next);
  };
  return pieces.front().is_dense_in_memory() &&
         std::ranges::adjacent_find(pieces, is_gap) == pieces.end();
}

void repack(cuda::Repack way, std::span<const Piece> pieces, std::byte* packed,
            std::span<std::byte> arguments, StreamView stream) {
  cuda::launch_repack(way, describe(pieces, arguments), packed, stream);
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

}  // namespace headrace::transfer
