#include "storage/local/blocks.hpp"

#include <algorithm>

#include "base/size.hpp"

namespace headrace::storage {

using base::align_down;
using base::align_up;

std::uint64_t total_length(std::span<const Segment> segments) noexcept {
  std::uint64_t bytes = 0;
  for (const Segment& segment : segments) bytes += segment.length;
  return bytes;
}

Aligned cut_at(std::size_t unit, const Segment& segment) noexcept {
  const std::uint64_t first = align_up(segment.offset, unit);
  const std::uint64_t last = align_down(segment.end(), unit);
  if (first >= last) return {.head = segment, .body = {}, .tail = {}};
  const auto part = [&](std::uint64_t begin, std::uint64_t end) {
    return Segment{begin, segment.memory + (begin - segment.offset), end - begin};
  };
  return {part(segment.offset, first), part(first, last), part(last, segment.end())};
}

std::optional<Range> dense_span(std::span<const Segment> segments, std::size_t spacing) noexcept {
  const std::uint64_t begin = segments.front().offset;
  std::uint64_t previous = begin;
  std::uint64_t end = begin;
  std::uint64_t bytes = 0;
  for (const Segment& segment : segments) {
    if (segment.offset < previous) return std::nullopt;
    previous = segment.offset;
    end = std::max(end, segment.end());
    bytes += segment.length;
  }
  if (end - begin > std::max<std::uint64_t>(4 * bytes, spacing * segments.size()))
    return std::nullopt;
  return Range{begin, end - begin};
}

Window window_over(std::span<const Segment> segments, std::size_t capacity) noexcept {
  const std::uint64_t begin = align_down(segments.front().offset, block_size);
  std::uint64_t end = begin;
  std::size_t count = 0;
  for (const Segment& segment : segments) {
    const std::uint64_t grown = std::max(end, align_up(segment.end(), block_size));
    const bool touches = segment.offset >= begin && align_down(segment.offset, block_size) <= end;
    if (!touches || grown - begin > capacity) break;
    end = grown;
    ++count;
  }
  return {.range = {begin, end - begin}, .count = count};
}

}  // namespace headrace::storage
