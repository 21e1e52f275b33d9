#include "arrays/blocks/shuffle_windows.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "arrays/blocks/block_grid.hpp"
#include "base/size.hpp"

namespace headrace::arrays {
namespace {

/// A window should mix at least so many units, even if some array's blocks are then cut.
constexpr std::uint64_t fewest_units = 8;

/// The largest slabs of an array's files, and the size of all. A block counts as the array's
/// largest, as it does in the cache.
struct Slabs {
  const ArrayFiles* array;
  std::uint64_t rows = 1;
  std::uint64_t bytes = 0;
  std::uint64_t total_bytes = 0;

  explicit Slabs(const ArrayFiles& files) : array{&files} {
    for (const RowFile& file : files.files()) {
      if (!file.grid) continue;
      const std::uint64_t slab_bytes = file.grid->slab_blocks() * files.largest_block();
      rows = std::max(rows, file.grid->slab_rows());
      bytes = std::max(bytes, slab_bytes);
      total_bytes += file.grid->axes().front().blocks * slab_bytes;
    }
  }

  [[nodiscard]] std::uint64_t bytes_for(std::uint64_t unit_rows) const {
    return base::divide_up(unit_rows, rows) * bytes;
  }
};

}  // namespace

std::optional<ShuffleWindows> shuffle_windows_for(std::span<const SharedFiles> arrays,
                                                  std::uint64_t bytes) {
  std::vector<Slabs> large;  // The longest first, and equal ones in their given order.
  for (const SharedFiles& array : arrays) {
    const Slabs slabs{*array};
    if (slabs.total_bytes <= bytes) continue;
    large.insert(std::ranges::upper_bound(large, slabs.rows, std::greater{}, &Slabs::rows), slabs);
  }
  if (large.empty()) return std::nullopt;
  const auto bytes_for = [&](std::uint64_t unit_rows) {
    std::uint64_t sum = 0;
    for (const Slabs& slabs : large) sum += slabs.bytes_for(unit_rows);
    return sum;
  };
  const auto is_small = [&](std::uint64_t rows) { return bytes_for(rows) <= bytes / fewest_units; };

  // A unit is best whole slabs of every array, and else the longest slab that is small enough.
  const Slabs& leader =
      *std::ranges::find_if(large.begin(), large.end() - 1, is_small, &Slabs::rows);
  ShuffleWindows windows{.unit_rows = leader.rows};
  for (const Slabs& slabs : large) {
    const std::uint64_t common = std::lcm(windows.unit_rows, slabs.rows);
    if (common <= leader.array->rows() && is_small(common)) windows.unit_rows = common;
  }
  windows.units = std::max<std::uint64_t>(bytes / bytes_for(windows.unit_rows), 1);
  for (std::size_t file = 0; file <= leader.array->files().size(); ++file) {
    windows.file_starts.push_back(leader.array->start_of(file));
  }
  return windows;
}

// The reads in flight may lie in two windows, and a unit that cuts slabs touches one more.
ArrayReader::Reuse reuse_in_shuffle(const ArrayFiles& array,
                                    const std::optional<ShuffleWindows>& windows,
                                    std::uint64_t bytes) {
  const Slabs slabs{array};
  if (!windows || slabs.total_bytes <= bytes) return {slabs.total_bytes, true};
  const bool cuts = windows->unit_rows % slabs.rows != 0 || array.files().size() > 1;
  const std::uint64_t unit = slabs.bytes_for(windows->unit_rows) + (cuts ? slabs.bytes : 0);
  const bool fits = unit * windows->units / 2 <= bytes;
  return {.bytes = fits ? 2 * unit * windows->units : 4 * bytes, .holds_all = fits};
}

}  // namespace headrace::arrays
