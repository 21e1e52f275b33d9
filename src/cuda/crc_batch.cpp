#include "cuda/crc_batch.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "base/crc.hpp"
#include "cuda/driver.hpp"
#include "cuda/kernels.hpp"

namespace headrace::cuda {

void CrcBatch::launch(base::crc::Polynomial polynomial,
                      std::span<const std::span<const std::byte>> ranges, StreamView stream) const {
  if (ranges.size() >= tiles_.size()) throw std::logic_error{"more ranges than a arguments holds"};
  std::uint64_t bytes = 0;
  for (const auto& range : ranges) bytes += range.size();
  // Less would not repay a block's table, and each tile costs the link a read and a write. A power
  // of two is the cheapest to advance past.
  constexpr std::size_t enough_tiles = 1024;
  constexpr std::uint64_t smallest_tile = 64 * base::kib;
  const std::uint64_t tile_size = std::bit_ceil(
      std::max(smallest_tile,
               base::divide_up(bytes, std::min(enough_tiles, tiles_.size() - ranges.size()))));

  std::size_t count = 0;
  for (const auto& range : ranges) {
    for (std::uint64_t at = 0; at < range.size(); at += tile_size) {
      tiles_[count++] = {.begin = device_pointer(range.data()) + at,
                         .length = static_cast<unsigned>(std::min(tile_size, range.size() - at)),
                         .remainder = 0};
    }
  }
  launch_crc(polynomial, tiles_.first(count), stream);
}

std::uint32_t CrcBatch::collect(base::crc::Polynomial polynomial, std::uint64_t size) noexcept {
  std::uint32_t remainder = 0;
  for (std::uint64_t done = 0; done < size; tiles_ = tiles_.subspan(1)) {
    const CrcTile& tile = tiles_.front();
    if (done > 0) remainder = base::crc::advance(polynomial, remainder, tile.length);
    remainder ^= tile.remainder;
    done += tile.length;
  }
  return remainder;
}

}  // namespace headrace::cuda
