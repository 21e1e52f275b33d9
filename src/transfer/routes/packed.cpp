#include "transfer/routes/packed.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "cuda/driver.hpp"
#include "transfer/routes/staged.hpp"

namespace headrace::transfer {
namespace {

/// The most that one block moves, so that a large piece among small ones is still shared out.
constexpr std::uint64_t group_size = 16 * base::kib;

std::span<cuda::RowGroup> describe(std::span<const Piece> pieces, std::span<std::byte> mailbox) {
  const std::span groups{reinterpret_cast<cuda::RowGroup*>(mailbox.data()),
                         mailbox.size() / sizeof(cuda::RowGroup)};
  std::size_t count = 0;
  std::uint64_t packed_offset = 0;
  const auto add = [&](const Piece& part) {
    if (count == groups.size())
      throw std::logic_error{"a chunk has more rows than its mailbox holds"};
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

bool is_one_run_of_memory(std::span<const Piece> pieces) noexcept {
  const auto is_gap = [](const Piece& piece, const Piece& next) {
    return !piece.meets_in_memory(next);
  };
  return pieces.front().is_dense_in_memory() &&
         std::ranges::adjacent_find(pieces, is_gap) == pieces.end();
}

void repack(cuda::Repack way, std::span<const Piece> pieces, std::byte* packed,
            std::span<std::byte> mailbox, StreamView stream) {
  cuda::launch_repack(way, describe(pieces, mailbox), packed, stream);
}

void copy_packed(Direction direction, std::span<const Piece> pieces, std::byte* staging,
                 std::span<std::byte> mailbox, Lane& lane) {
  const std::array whole{Piece{.memory = lane.scratch(), .length = count_bytes(pieces)}};
  if (direction == Direction::write) {
    repack(cuda::Repack::pack, pieces, lane.scratch(), mailbox, lane.stream());
  }
  copy_staged(direction, whole, staging, lane.stream());
  if (direction == Direction::read) {
    repack(cuda::Repack::unpack, pieces, lane.scratch(), mailbox, lane.stream());
  }
}

}  // namespace headrace::transfer
