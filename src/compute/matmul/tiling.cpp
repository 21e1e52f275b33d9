#include "compute/matmul/tiling.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "base/size.hpp"

namespace headrace::compute::matmul {
namespace {

using base::divide_up;
using Sizes = std::vector<std::uint64_t>;

/// BLAS counts in 32 bits. This also keeps a workspace's size within 64.
constexpr std::uint64_t largest_edge = 1 << 26;
/// The schedule searches the slots at every step, so there must not be many.
constexpr std::uint64_t most_slots = 256;
/// A panel of this size keeps PCIe busy. Larger ones would only take more memory.
constexpr std::uint64_t ample_panel_bytes = 256 * base::mib;

double real(std::uint64_t value) { return static_cast<double>(value); }

/// Two slots for whatever moves: one to fill or empty while the arithmetic has the other.
Tiling double_buffered(const Problem& problem, std::array<std::uint64_t, 2> edges,
                       std::uint64_t depth) {
  Tiling tiling{.edges = edges, .depth = depth};
  const TileCounts counts{problem, tiling};
  for (const std::size_t factor : {0U, 1U}) {
    if (problem.factors[factor].is_in_place) continue;
    tiling.panel_slots[factor] = std::min<std::uint64_t>(2, counts.panels(factor));
  }
  const std::uint64_t leaving =
      problem.is_result_in_place ? 0 : std::min<std::uint64_t>(2, counts.tiles());
  tiling.sum_slots = problem.converts_sums ? 1 : leaving;
  tiling.result_slots = problem.converts_sums ? leaving : 0;
  return tiling;
}

/// Gives a factor up to `wanted` slots, as far as the limit allows.
Tiling with_slots(const Problem& problem, Tiling tiling, std::size_t factor, std::uint64_t wanted,
                  std::uint64_t limit) {
  const Workspace space = lay_out(problem, tiling);
  std::uint64_t& slots = tiling.panel_slots[factor];
  if (slots == 0) return tiling;
  const std::uint64_t room = (limit - space.bytes()) / space.panels[factor].size;
  slots = std::max(slots, std::min({wanted, slots + room, most_slots}));
  return tiling;
}

/// Spends what memory is left on keeping a factor's panels for the next tile.
Tiling keeping(const Problem& problem, Tiling tiling, std::size_t kept, std::uint64_t limit) {
  const TileCounts counts{problem, tiling};
  tiling.kept = kept;
  if (counts.along[1 - kept] == 1) return tiling;
  return with_slots(problem, tiling, kept, counts.layers, limit);
}

/// How often a factor is read. Each tile goes through the depth against the direction of the last,
/// and so starts with the panels that are still in their slots.
double passes_over(std::size_t factor, const Tiling& tiling, const TileCounts& counts) {
  const double reused = std::min(1.0, real(tiling.panel_slots[factor]) / real(counts.layers));
  const double uses = real(counts.along[1 - factor]);
  // The other factor's panels are shared only where the order turns back.
  const double share = factor == tiling.kept ? 1 : 1 / real(counts.along[factor]);
  return uses - ((uses - 1) * reused * share);
}

/// Estimates the time as bytes moved: an overhead counts as the bytes that could move meanwhile.
/// The overheads are scaled down for a small limit, where they would outweigh all traffic.
double cost_of(const Problem& problem, const Tiling& tiling, std::uint64_t limit) {
  const double run_cost = std::min(2048.0, std::sqrt(real(limit)) / 32);  // A system call.
  const double step_cost = real(std::min(16 * base::mib, limit / 64));    // A launch, and its tail.
  const TileCounts counts{problem, tiling};
  const Workspace space = lay_out(problem, tiling);

  // Each step also passes over the tile, in memory that is much faster than PCIe.
  double cost = real(counts.tiles()) * real(counts.layers) * step_cost;
  cost += real(counts.layers) * real(problem.factors[0].edge) * real(problem.factors[1].edge) *
          problem.sum_size / 32;
  // The first read and the last write overlap with no arithmetic.
  std::uint64_t exposed = space.sums.count > 0 ? space.sums.size : 0;
  for (const std::size_t factor : {0U, 1U}) {
    const auto [edge, lies_by_depth, is_in_place] = problem.factors[factor];
    if (is_in_place) continue;
    const std::uint64_t cuts = lies_by_depth ? counts.along[factor] : counts.layers;
    const double runs = cuts == 1 ? 0 : real(cuts) * real(lies_by_depth ? problem.depth : edge);
    const double bytes = real(edge) * real(problem.depth) * problem.factor_size;
    cost += passes_over(factor, tiling, counts) * (bytes + (runs * run_cost));
    exposed += space.panels[factor].size;
  }
  if (!problem.is_result_in_place && counts.along[1] > 1) {
    cost += real(counts.along[1]) * real(problem.factors[0].edge) * run_cost;
  }
  return cost + (real(exposed) / 8);
}

/// In ascending order: the powers of two, and even parts whose number grows by about `growth`.
Sizes sizes_to_try(std::uint64_t whole, double growth) {
  Sizes sizes;
  for (std::uint64_t size = least_edge; size < whole; size *= 2) sizes.push_back(size);
  for (std::uint64_t parts = 1; parts == 1 || whole / parts >= least_edge;) {
    sizes.push_back(part_size(whole, parts));
    parts = std::max(parts + 1, static_cast<std::uint64_t>(real(parts) * growth));
  }
  std::erase_if(sizes, [](std::uint64_t size) { return size > largest_edge; });
  std::ranges::sort(sizes);
  sizes.erase(std::ranges::unique(sizes).begin(), sizes.end());
  return sizes;
}

bool is_worth_trying(const Workspace& space, std::uint64_t limit) {
  const std::uint64_t ample = std::max(ample_panel_bytes, space.sums.size / 4);
  return space.bytes() <= limit && std::ranges::all_of(space.panels, [&](const SlotArray& panels) {
           return panels.count == 0 || panels.size <= ample;
         });
}

}  // namespace

std::uint64_t part_size(std::uint64_t whole, std::uint64_t parts) noexcept {
  const std::uint64_t size = divide_up(whole, parts);
  // The GPU works in blocks of up to 256, but rounding a small size to that would waste memory.
  return std::min(whole, base::align_up(size, size >= 2048 ? 256 : least_edge));
}

Workspace lay_out(const Problem& problem, const Tiling& tiling) noexcept {
  std::uint64_t end = 0;
  const auto take = [&](std::uint64_t bytes, std::uint64_t count) {
    const SlotArray slots{.start = end, .size = base::align_up(bytes, 256), .count = count};
    end = slots.end();
    return slots;
  };
  const auto [rows, columns] = tiling.edges;
  const std::uint64_t line_bytes = tiling.depth * problem.factor_size;
  return {.panels = {take(rows * line_bytes, tiling.panel_slots[0]),
                     take(columns * line_bytes, tiling.panel_slots[1])},
          .sums = take(rows * columns * problem.sum_size, tiling.sum_slots),
          .results = take(rows * columns * problem.result_size, tiling.result_slots)};
}

std::uint64_t least_memory(const Problem& problem) noexcept {
  // A side that is not cut at all may need a slot less.
  const auto ends = [](std::uint64_t whole) {
    return std::array{std::min(whole, least_edge), std::min(whole, largest_edge)};
  };
  std::uint64_t least = UINT64_MAX;
  for (const std::uint64_t rows : ends(problem.factors[0].edge)) {
    for (const std::uint64_t columns : ends(problem.factors[1].edge)) {
      for (const std::uint64_t depth : ends(problem.depth)) {
        const Tiling tiling = double_buffered(problem, {rows, columns}, depth);
        least = std::min(least, lay_out(problem, tiling).bytes());
      }
    }
  }
  return least;
}

Tiling choose_tiling(const Problem& problem, std::uint64_t limit) {
  const Sizes all_columns = sizes_to_try(problem.factors[1].edge, 1.25);
  const Sizes depths = sizes_to_try(problem.depth, 2);
  Tiling best;
  double least_cost = std::numeric_limits<double>::infinity();
  for (const std::uint64_t rows : sizes_to_try(problem.factors[0].edge, 1.25)) {
    for (const std::uint64_t columns : all_columns) {
      for (const std::uint64_t depth : depths) {
        const Tiling plain = double_buffered(problem, {rows, columns}, depth);
        if (!is_worth_trying(lay_out(problem, plain), limit)) continue;
        for (const std::size_t kept : {0U, 1U}) {
          const Tiling tiling = keeping(problem, plain, kept, limit);
          const double cost = cost_of(problem, tiling, limit);
          if (cost >= least_cost) continue;
          least_cost = cost;
          best = tiling;
        }
      }
    }
  }
  // With a third slot, the next read is under way before the last one ends.
  const TileCounts counts{problem, best};
  for (const std::size_t factor : {1 - best.kept, best.kept}) {
    best =
        with_slots(problem, best, factor, std::min<std::uint64_t>(3, counts.panels(factor)), limit);
  }
  best.ramp_bytes = std::min(16 * base::mib, limit / 16);
  return best;
}

}  // namespace headrace::compute::matmul
