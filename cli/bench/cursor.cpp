#include "bench/cursor.hpp"

#include <algorithm>
#include <bit>

#include "base/size.hpp"

namespace headrace::cli::bench {
namespace {

/// Where a shuffle of `count` places puts `index`, with no table. Each step is one-to-one on the
/// next power of two, and is repeated until it lands below `count` again.
std::uint64_t shuffled(std::uint64_t index, std::uint64_t count, std::uint64_t key) noexcept {
  const std::uint64_t mask = std::bit_ceil(count) - 1;
  const int shift = (std::popcount(mask) / 2) + 1;
  do {
    for (int round = 0; round < 4; ++round) {
      index = ((index * 0x9e3779b97f4a7c15U) + std::rotr(key, 16 * round)) & mask;
      index ^= index >> shift;
    }
  } while (index >= count);
  return index;
}

}  // namespace

Cursor::Cursor(const Pattern& pattern) noexcept : pattern_{pattern}, random_{pattern.seed} {
  if (pattern_.alignment == 0 && pattern_.sizes.vary()) pattern_.alignment = storage::block_size;
  rewind();
}

void Cursor::rewind() noexcept {
  order_ = random_.next();
  done_ = 0;
  size_ = pattern_.sizes.least;
}

std::uint64_t Cursor::offset_for(std::uint64_t length) noexcept {
  const storage::Range region = pattern_.region;
  const std::uint64_t alignment = pattern_.alignment;
  if (!pattern_.is_random) return region.offset + done_;
  if (alignment == 0) {
    return region.offset + (shuffled(done_ / length, region.length / length, order_) * length);
  }
  const std::uint64_t first = base::align_up(region.offset, alignment);
  const std::uint64_t last = region.end() - length;
  if (first > last) return region.offset;
  return first + (random_.next() % (((last - first) / alignment) + 1) * alignment);
}

std::optional<Io> Cursor::next() noexcept {
  const std::uint64_t length = std::min(size_, pattern_.region.length - done_);
  if (length == 0) return std::nullopt;
  // Always drawn, so that reads retrace the writes that had the same seed.
  const bool is_read = random_.next() % 100 < pattern_.read_percent;
  const Io io{is_read ? Direction::read : Direction::write, {offset_for(length), length}};
  done_ += length;
  size_ += pattern_.sizes.step;
  if (size_ > pattern_.sizes.most) size_ = pattern_.sizes.least;
  return io;
}

std::vector<storage::Range> share_out(storage::Range whole, std::uint64_t unit, unsigned parts) {
  const std::uint64_t units = whole.length / unit;
  std::vector<storage::Range> shares;
  for (std::uint64_t part = 0, at = whole.offset; part < parts; ++part) {
    shares.push_back({at, ((units / parts) + (part < units % parts ? 1 : 0)) * unit});
    at = shares.back().end();
  }
  return shares;
}

}  // namespace headrace::cli::bench
