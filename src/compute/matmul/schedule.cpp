#include "compute/matmul/schedule.hpp"

#include <algorithm>
#include <utility>

#include "base/size.hpp"

namespace headrace::compute::matmul {
namespace {

using base::divide_up;

/// The first panels arrive an eighth at first, and the last tile leaves in eighths.
constexpr std::uint64_t ramp_parts = 8;

Interval part_of(std::uint64_t whole, std::uint64_t size, std::uint64_t index) {
  return {index * size, std::min(size, whole - (index * size))};
}

/// The index at `position` of a pass that goes backwards on every other `round`.
std::uint64_t serpentine(std::uint64_t position, std::uint64_t count, std::uint64_t round) {
  return round % 2 == 0 ? position : count - 1 - position;
}

Interval intersect(Interval one, Interval other) {
  const std::uint64_t first = std::max(one.first, other.first);
  return {first, std::max(first, std::min(one.end(), other.end())) - first};
}

Box intersect(const Box& one, const Box& other) {
  return {{intersect(one.edges[0], other.edges[0]), intersect(one.edges[1], other.edges[1])},
          intersect(one.depth, other.depth)};
}

/// The side of a box that counts a factor's lines.
Interval& lines_in(Box& box, const Problem& problem, std::size_t factor) {
  return problem.factors[factor].lies_by_depth ? box.depth : box.edges[factor];
}

/// The view of `part` in a dense copy of `whole`, which begins at the byte `start`.
View view_within(const Patch& whole, const Patch& part, std::uint64_t start, unsigned size) {
  const std::uint64_t skipped =
      ((part.lines.first - whole.lines.first) * whole.run.count) + part.run.first - whole.run.first;
  return {.offset = start + (skipped * size), .stride = whole.run.count};
}

View view_in_place(const Patch& part, std::uint64_t line_length, unsigned size) {
  View view = view_within({.run = {0, line_length}}, part, 0, size);
  view.is_in_place = true;
  return view;
}

Patch result_patch(const Box& box) { return {box.edges[0], box.edges[1]}; }

}  // namespace

Schedule::Schedule(const Problem& problem, const Tiling& tiling)
    : problem_{problem},
      tiling_{tiling},
      space_{lay_out(problem, tiling)},
      counts_{problem, tiling},
      blocks_{counts_.tiles() * counts_.layers},
      slots_{std::vector<PanelSlot>(tiling.panel_slots[0]),
             std::vector<PanelSlot>(tiling.panel_slots[1])} {}

std::optional<Step> Schedule::next() {
  if (ready_.empty() && next_block_ < blocks_) add_block();
  if (ready_.empty()) return std::nullopt;
  Step step = std::move(ready_.front());
  ready_.pop_front();
  return step;
}

Schedule::Block Schedule::block_at(std::uint64_t number) const {
  const std::size_t kept = tiling_.kept;
  const std::uint64_t tile = number / counts_.layers;
  const std::uint64_t layer = number % counts_.layers;
  const std::uint64_t per_sweep = counts_.along[1 - kept];
  std::array<std::uint64_t, 2> place{};
  place[kept] = tile / per_sweep;
  place[1 - kept] = serpentine(tile % per_sweep, per_sweep, place[kept]);

  Block block{.tile = tile, .starts_tile = layer == 0, .ends_tile = layer + 1 == counts_.layers};
  block.is_first_use[kept] = tile % per_sweep == 0;
  block.is_first_use[1 - kept] = place[kept] == 0;
  for (const std::size_t side : {0U, 1U}) {
    block.box.edges[side] = part_of(problem_.factors[side].edge, tiling_.edges[side], place[side]);
  }
  block.box.depth = part_of(problem_.depth, tiling_.depth, serpentine(layer, counts_.layers, tile));
  return block;
}

/// Finds the panel's slot, or gives it the one that has been unused longest. True if it is new.
bool Schedule::take_slot(Block& block, std::size_t factor) {
  std::vector<PanelSlot>& slots = slots_[factor];
  if (slots.empty()) return false;
  const std::optional corner = std::array{block.box.edges[factor].first, block.box.depth.first};
  auto slot = std::ranges::find(slots, corner, &PanelSlot::corner);
  const bool is_new = slot == slots.end();
  if (is_new) slot = std::ranges::min_element(slots, {}, &PanelSlot::used_until);
  slot->corner = corner;
  block.slots[factor] = static_cast<std::uint64_t>(slot - slots.begin());
  return is_new;
}

void Schedule::add_block() {
  Block block = block_at(next_block_++);
  std::vector<Step::Load> loads;
  for (const std::size_t factor : {0U, 1U}) {
    if (take_slot(block, factor)) loads.push_back(load_of(block, factor, block.box));
  }
  if (next_block_ == 1 && blocks_ > 1) {
    add_ramp(block);
    if (block.ends_tile) add_output(block, block.box);
  } else {
    add_strips(block, block.box, std::move(loads), true);
  }
  for (const std::size_t factor : {0U, 1U}) {
    if (!slots_[factor].empty()) slots_[factor][block.slots[factor]].used_until = steps_made_;
  }
}

/// Loads the first panels in growing parts, and multiplies what each part makes possible. Parts are
/// whole lines, so the panels end up as they would in one go, and later tiles can use them.
void Schedule::add_ramp(const Block& block) {
  std::array<Box, 2> loaded{block.box, block.box};  // What each factor allows so far.
  for (const std::size_t factor : {0U, 1U}) {
    if (!slots_[factor].empty()) lines_in(loaded[factor], problem_, factor).count = 0;
  }
  if (slots_[0].empty() && slots_[1].empty()) return add_strips(block, block.box, {}, false);

  std::vector<Step::Load> loads;
  for (std::uint64_t parts = ramp_parts; parts > 0; parts /= 2) {
    for (const std::size_t factor : {0U, 1U}) {
      const std::uint64_t all = patch_of(factor, block.box).lines.count;
      const bool is_large = space_.panels[factor].size >= tiling_.ramp_bytes;
      const std::uint64_t wanted = part_size(all, is_large ? parts : 1);
      Interval& lines = lines_in(loaded[factor], problem_, factor);
      if (wanted <= lines.count) continue;
      Box added = block.box;
      lines_in(added, problem_, factor) = {lines.end(), wanted - lines.count};
      lines.count = wanted;
      loads.push_back(load_of(block, factor, added));
      const Box box = intersect(added, loaded[1 - factor]);
      if (box.operations() > 0) add_strips(block, box, std::exchange(loads, {}), false);
    }
  }
}

/// Adds a box as one step, or as strips of rows. If it is a whole block, each strip is written out.
void Schedule::add_strips(const Block& block, const Box& box, std::vector<Step::Load> loads,
                          bool is_whole) {
  const bool is_last = is_whole && next_block_ == blocks_;
  const bool ramps_down =
      is_last && !problem_.is_result_in_place && space_.sums.size >= tiling_.ramp_bytes;
  const Interval rows = box.edges[0];
  const std::uint64_t height = part_size(
      rows.count,
      std::max(ramps_down ? ramp_parts : 1, divide_up(box.operations(), problem_.most_operations)));
  for (std::uint64_t index = 0; index < divide_up(rows.count, height); ++index) {
    Box strip = box;
    strip.edges[0] = part_of(rows.count, height, index);
    strip.edges[0].first += rows.first;
    ready_.push_back({.number = steps_made_++,
                      .loads = std::exchange(loads, {}),
                      .box = strip,
                      .factors = {factor_view(block, 0, strip), factor_view(block, 1, strip)},
                      .sums = tile_view(block, strip, space_.sums, problem_.sum_size),
                      .adds = !block.starts_tile || strip.depth.first != block.box.depth.first,
                      .after_stored = problem_.converts_sums ? 0 : stored_until_[block.tile % 2]});
    if (is_whole && block.ends_tile) add_output(block, strip);
  }
}

/// Gives the newest step the sums of `box`, which it completes.
void Schedule::add_output(const Block& block, const Box& box) {
  if (problem_.is_result_in_place && !problem_.converts_sums) return;
  Step& step = ready_.back();
  const View sums = tile_view(block, box, space_.sums, problem_.sum_size);
  step.output = {.patch = result_patch(box),
                 .sums = sums,
                 .result = problem_.converts_sums
                               ? tile_view(block, box, space_.results, problem_.result_size)
                               : sums};
  if (problem_.is_result_in_place) return;
  std::uint64_t& stored_until = stored_until_[block.tile % 2];
  step.after_stored = stored_until;
  if (box.edges[0].end() == block.box.edges[0].end()) stored_until = steps_made_;
}

Patch Schedule::patch_of(std::size_t factor, const Box& box) const {
  return problem_.factors[factor].lies_by_depth ? Patch{box.depth, box.edges[factor]}
                                                : Patch{box.edges[factor], box.depth};
}

View Schedule::factor_view(const Block& block, std::size_t factor, const Box& box) const {
  const auto [edge, lies_by_depth, is_in_place] = problem_.factors[factor];
  const Patch part = patch_of(factor, box);
  if (is_in_place) {
    return view_in_place(part, lies_by_depth ? edge : problem_.depth, problem_.factor_size);
  }
  return view_within(patch_of(factor, block.box), part,
                     space_.panels[factor].offset_of(block.slots[factor]), problem_.factor_size);
}

/// Where the sums of `box` lie: in a slot, or if there are none in the result itself.
View Schedule::tile_view(const Block& block, const Box& box, const SlotArray& slots,
                         unsigned size) const {
  if (slots.count == 0) return view_in_place(result_patch(box), problem_.factors[1].edge, size);
  return view_within(result_patch(block.box), result_patch(box),
                     slots.offset_of(block.tile % slots.count), size);
}

Step::Load Schedule::load_of(const Block& block, std::size_t factor, const Box& box) const {
  return {.factor = factor,
          .patch = patch_of(factor, box),
          .offset = factor_view(block, factor, box).offset,
          .after_multiplied = slots_[factor][block.slots[factor]].used_until,
          .is_first = block.is_first_use[factor]};
}

}  // namespace headrace::compute::matmul
