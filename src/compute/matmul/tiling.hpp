#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/size.hpp"

// Chooses how a matmul is cut up. It does no I/O.
//
// The *factors* are the two inputs. The *depth* is the axis that they share, and a factor's *edge*
// is its other axis: the result's rows for factor 0, on the left, and its columns for factor 1.
// A *tile* of the result stays in memory until its sums are complete. It is computed from *panels*
// of the factors, each as wide as the tile and covering one *layer* of the depth. Tiles and panels
// lie in *slots* of one workspace.
namespace headrace::compute::matmul {

/// No tile or panel is cut finer than this, in elements.
inline constexpr std::uint64_t least_edge = 32;

/// A matmul whose result is in C order. No size is 0.
struct Problem {
  struct Factor {
    std::uint64_t edge = 0;
    bool lies_by_depth = false;  ///< It is stored as `depth` lines of `edge` elements.
    bool is_in_place = false;    ///< The arithmetic reads it where it lies.
  };

  std::array<Factor, 2> factors{};
  std::uint64_t depth = 0;
  bool is_result_in_place = false;
  bool converts_sums = false;  ///< The result has another type than the sums.
  /// Of one element, as the arithmetic sees it.
  unsigned factor_size = 4;
  unsigned sum_size = 4;
  unsigned result_size = 4;
  /// The most arithmetic to start at once, since it cannot be interrupted.
  std::uint64_t most_operations = UINT64_MAX;
};

struct Tiling {
  std::array<std::uint64_t, 2> edges{};
  std::uint64_t depth = 0;
  std::size_t kept = 0;  ///< The factor whose panels consecutive tiles share.
  std::array<std::uint64_t, 2> panel_slots{};
  std::uint64_t sum_slots = 0;
  std::uint64_t result_slots = 0;  ///< For converted sums on their way out.
  /// From this size on, the first panels and the last tile move in parts.
  std::uint64_t ramp_bytes = UINT64_MAX;
};

struct TileCounts {
  std::array<std::uint64_t, 2> along{};  ///< Tiles along each factor's edge.
  std::uint64_t layers = 0;              ///< Panels in the depth.

  TileCounts(const Problem& problem, const Tiling& tiling)
      : along{base::divide_up(problem.factors[0].edge, tiling.edges[0]),
              base::divide_up(problem.factors[1].edge, tiling.edges[1])},
        layers{base::divide_up(problem.depth, tiling.depth)} {}

  [[nodiscard]] std::uint64_t tiles() const { return along[0] * along[1]; }
  [[nodiscard]] std::uint64_t panels(std::size_t factor) const { return along[factor] * layers; }
};

/// Slots of one size that follow one another in the workspace.
struct SlotArray {
  std::uint64_t start = 0;
  std::uint64_t size = 0;
  std::uint64_t count = 0;

  [[nodiscard]] std::uint64_t offset_of(std::uint64_t slot) const noexcept {
    return start + (slot * size);
  }
  [[nodiscard]] std::uint64_t end() const noexcept { return offset_of(count); }
};

struct Workspace {
  std::array<SlotArray, 2> panels{};
  SlotArray sums{};
  SlotArray results{};

  [[nodiscard]] std::uint64_t bytes() const noexcept { return results.end(); }
};

[[nodiscard]] Workspace lay_out(const Problem& problem, const Tiling& tiling) noexcept;

/// The memory that the smallest tiles take.
[[nodiscard]] std::uint64_t least_memory(const Problem& problem) noexcept;

/// The tiling with the least traffic within `limit`, which is at least `least_memory`.
[[nodiscard]] Tiling choose_tiling(const Problem& problem, std::uint64_t limit);

/// The size of each of `parts` parts of `whole`, rounded up to what the arithmetic handles best.
[[nodiscard]] std::uint64_t part_size(std::uint64_t whole, std::uint64_t parts) noexcept;

}  // namespace headrace::compute::matmul
