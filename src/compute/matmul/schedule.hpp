#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "compute/matmul/tiling.hpp"

// The order of a matmul's work, in the terms of tiling.hpp. It does no I/O.
namespace headrace::compute::matmul {

struct Interval {
  std::uint64_t first = 0;
  std::uint64_t count = 0;

  [[nodiscard]] std::uint64_t end() const noexcept { return first + count; }
};

/// Part of a matrix as it is stored: the same run of elements in each of some lines.
struct Patch {
  Interval lines{};
  Interval run{};
};

/// Part of the arithmetic.
struct Box {
  std::array<Interval, 2> edges{};
  Interval depth{};

  [[nodiscard]] std::uint64_t operations() const noexcept {
    return 2 * edges[0].count * edges[1].count * depth.count;
  }
};

/// Where the arithmetic finds a patch.
struct View {
  bool is_in_place = false;  ///< In the matrix itself, not in the workspace.
  std::uint64_t offset = 0;  ///< In bytes.
  std::uint64_t stride = 0;  ///< From line to line, in elements.
};

/// One matmul of two patches, and all that it waits for. A wait is a number of steps, counted from
/// the first, that a stage must have finished.
struct Step {
  /// A panel is loaded densely, which needs only DMA. A kernel would queue behind the arithmetic.
  struct Load {
    std::size_t factor = 0;
    Patch patch{};
    std::uint64_t offset = 0;
    std::uint64_t after_multiplied = 0;
    bool is_first = false;  ///< Such loads cover each factor exactly once.
  };

  /// Complete sums, which are dense. They are converted to `result`, or are that already.
  struct Output {
    Patch patch{};
    View sums{};
    View result{};
  };

  std::uint64_t number = 0;
  std::vector<Load> loads{};
  Box box{};
  std::array<View, 2> factors{};
  View sums{};
  bool adds = false;  ///< To earlier sums, instead of starting them.
  std::uint64_t after_stored = 0;
  std::optional<Output> output{};
};

/// Yields the steps one by one, so that its memory does not grow with their number.
///
/// Tiles go in serpentine order, and each goes through the depth against the direction of the
/// last. So every tile starts with panels that the one before has left in their slots.
class Schedule {
 public:
  Schedule(const Problem& problem, const Tiling& tiling);

  [[nodiscard]] std::optional<Step> next();

 private:
  /// One layer of one tile: a step, unless it is cut into several.
  struct Block {
    Box box{};
    std::uint64_t tile = 0;
    bool starts_tile = false;
    bool ends_tile = false;
    std::array<std::uint64_t, 2> slots{};
    std::array<bool, 2> is_first_use{};  ///< Of each factor's panel.
  };

  struct PanelSlot {
    std::optional<std::array<std::uint64_t, 2>> corner{};  ///< Of the panel in it.
    std::uint64_t used_until = 0;
  };

  [[nodiscard]] Block block_at(std::uint64_t number) const;
  [[nodiscard]] bool take_slot(Block& block, std::size_t factor);
  void add_block();
  void add_ramp(const Block& block);
  void add_strips(const Block& block, const Box& box, std::vector<Step::Load> loads, bool is_whole);
  void add_output(const Block& block, const Box& box);

  [[nodiscard]] Patch patch_of(std::size_t factor, const Box& box) const;
  [[nodiscard]] View factor_view(const Block& block, std::size_t factor, const Box& box) const;
  [[nodiscard]] View tile_view(const Block& block, const Box& box, const SlotArray& slots,
                               unsigned size) const;
  [[nodiscard]] Step::Load load_of(const Block& block, std::size_t factor, const Box& box) const;

  Problem problem_;
  Tiling tiling_;
  Workspace space_;
  TileCounts counts_;
  std::uint64_t blocks_;
  std::uint64_t next_block_ = 0;
  std::uint64_t steps_made_ = 0;
  std::array<std::vector<PanelSlot>, 2> slots_;
  std::array<std::uint64_t, 2> stored_until_{};  // For the even tiles and for the odd.
  std::deque<Step> ready_;
};

}  // namespace headrace::compute::matmul
