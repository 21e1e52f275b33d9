#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "storage/source.hpp"

// The geometry of segments and disk blocks. All pure.
namespace headrace::storage {

/// What direct I/O aligns offsets, lengths and addresses to.
inline constexpr std::size_t block_size = 4096;

/// A segment cut at the first and last multiples of some unit in the file. Any part may be empty.
struct Aligned {
  Segment head;
  Segment body;
  Segment tail;
};

[[nodiscard]] Aligned cut_at(std::size_t unit, const Segment& segment) noexcept;

/// The range that the segments span, if they ascend and start `spacing` bytes apart on average at
/// most, or fill a quarter of it. There must be at least one.
[[nodiscard]] std::optional<Range> dense_span(std::span<const Segment> segments,
                                              std::size_t spacing) noexcept;

/// Whole blocks that hold the first `count` of some segments.
struct Window {
  Range range;
  std::size_t count = 0;
};

/// The blocks of the first segment, grown over the next ones while these touch them and the whole
/// stays within `capacity`. The count is 0 if not even the first fits.
[[nodiscard]] Window window_over(std::span<const Segment> segments, std::size_t capacity) noexcept;

[[nodiscard]] std::uint64_t total_length(std::span<const Segment> segments) noexcept;

}  // namespace headrace::storage
