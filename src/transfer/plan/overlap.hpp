#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace headrace::transfer {

/// Rows on one side of a transfer: in a file, or in memory. None is empty.
struct Stripe {
  std::uint32_t space = 0;  ///< Stripes of different spaces never overlap.
  std::uint64_t start = 0;
  std::uint64_t length = 0;
  std::uint64_t count = 1;
  std::uint64_t stride = 0;
};

struct Overlap {
  std::uint32_t space;
  std::uint64_t position;
};

/// A place that two rows share, if there is one. Memory follows the number of stripes, not of rows;
/// so does time, except where stripes interleave.
[[nodiscard]] std::optional<Overlap> find_overlap(std::vector<Stripe> stripes);

}  // namespace headrace::transfer
