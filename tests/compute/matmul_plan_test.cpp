#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "base/size.hpp"
#include "compute/matmul/limit.hpp"
#include "compute/matmul/schedule.hpp"

namespace headrace::compute::matmul::matmul_plan_test {
namespace {

using base::gib;
using base::mib;

/// Of float32 in C order, none of it in place.
Problem plain(std::uint64_t rows, std::uint64_t depth, std::uint64_t columns) {
  return {.factors = {{{.edge = rows}, {.edge = columns, .lies_by_depth = true}}}, .depth = depth};
}

/// A matrix in C order times a vector, as the transposed product.
Problem by_vector(std::uint64_t rows, std::uint64_t depth) {
  return {.factors = {{{.edge = 1}, {.edge = rows}}}, .depth = depth};
}

std::vector<Step> steps_of(const Problem& problem, const Tiling& tiling) {
  std::vector<Step> steps;
  for (Schedule schedule{problem, tiling}; auto step = schedule.next();) steps.push_back(*step);
  return steps;
}

std::uint64_t elements_in(const Patch& patch) { return patch.lines.count * patch.run.count; }

std::uint64_t elements_read(const Problem& problem, std::uint64_t limit) {
  std::uint64_t elements = 0;
  for (const Step& step : steps_of(problem, choose_tiling(problem, limit))) {
    for (const Step::Load& load : step.loads) elements += elements_in(load.patch);
  }
  return elements;
}

/// Runs a schedule on whole numbers, at the worst timing that its waits allow: every load as early
/// as it may start, and every store as late as it may end.
class Rehearsal {
 public:
  using Numbers = std::vector<std::int64_t>;

  Rehearsal(const Problem& problem, const Tiling& tiling, std::mt19937_64& random)
      : problem_{problem},
        steps_{steps_of(problem, tiling)},
        workspace_(lay_out(problem, tiling).bytes(), unset),
        result_(problem.factors[0].edge * problem.factors[1].edge, unset) {
    for (const std::size_t side : {0U, 1U}) {
      factors_[side].resize(problem.factors[side].edge * problem.depth);
      for (std::int64_t& number : factors_[side]) number = static_cast<std::int64_t>(random() % 99);
    }
  }

  Numbers run() {
    std::vector<Step::Load> loads;
    std::vector<std::size_t> loads_needed;
    for (const Step& step : steps_) {
      loads.insert(loads.end(), step.loads.begin(), step.loads.end());
      loads_needed.push_back(loads.size());
    }
    std::size_t loaded = 0;
    for (const Step& step : steps_) {
      while (loaded < loads.size() && loads[loaded].after_multiplied <= step.number) {
        load(loads[loaded++]);
      }
      EXPECT_GE(loaded, loads_needed[step.number]) << "a load waits for the step that needs it";
      EXPECT_LE(step.after_stored, step.number) << "a step waits for its own store";
      store_until(step.after_stored);
      multiply(step);
      if (step.output && problem_.converts_sums) convert(*step.output);
    }
    store_until(steps_.size());
    return result_;
  }

  [[nodiscard]] Numbers expected() const {
    const auto [rows, columns] = std::pair{problem_.factors[0].edge, problem_.factors[1].edge};
    const auto number = [&](std::size_t side, std::uint64_t edge, std::uint64_t depth) {
      const Problem::Factor& factor = problem_.factors[side];
      return factors_[side][factor.lies_by_depth ? (depth * factor.edge) + edge
                                                 : (edge * problem_.depth) + depth];
    };
    Numbers sums(rows * columns);
    for (std::uint64_t i = 0; i < sums.size(); ++i) {
      for (std::uint64_t depth = 0; depth < problem_.depth; ++depth) {
        sums[i] += number(0, i / columns, depth) * number(1, i % columns, depth);
      }
    }
    return sums;
  }

 private:
  static constexpr std::int64_t unset = -1'000'000;

  /// The workspace has a number for each byte, and a matrix one for each element.
  std::int64_t& at(const View& view, Numbers& matrix, unsigned size, std::uint64_t line,
                   std::uint64_t along) {
    const std::uint64_t index = (line * view.stride) + along;
    return view.is_in_place ? matrix.at((view.offset / size) + index)
                            : workspace_.at(view.offset + (index * size));
  }

  template <typename Visit>
  static void for_each(const Patch& patch, const Visit& visit) {
    for (std::uint64_t line = 0; line < patch.lines.count; ++line) {
      for (std::uint64_t along = 0; along < patch.run.count; ++along) visit(line, along);
    }
  }

  void load(const Step::Load& load) {
    const Problem::Factor& factor = problem_.factors[load.factor];
    const std::uint64_t length = factor.lies_by_depth ? factor.edge : problem_.depth;
    const View dense{.offset = load.offset, .stride = load.patch.run.count};
    Numbers& matrix = factors_[load.factor];
    for_each(load.patch, [&](std::uint64_t line, std::uint64_t along) {
      at(dense, matrix, problem_.factor_size, line, along) =
          matrix.at(((load.patch.lines.first + line) * length) + load.patch.run.first + along);
    });
  }

  void multiply(const Step& step) {
    const auto number = [&](std::size_t side, std::uint64_t edge, std::uint64_t depth) {
      if (problem_.factors[side].lies_by_depth) std::swap(edge, depth);
      return at(step.factors[side], factors_[side], problem_.factor_size, edge, depth);
    };
    for_each({step.box.edges[0], step.box.edges[1]}, [&](std::uint64_t row, std::uint64_t column) {
      std::int64_t& sum = at(step.sums, result_, problem_.sum_size, row, column);
      if (!step.adds) sum = 0;
      for (std::uint64_t depth = 0; depth < step.box.depth.count; ++depth) {
        sum += number(0, row, depth) * number(1, column, depth);
      }
    });
  }

  void convert(const Step::Output& output) {
    EXPECT_EQ(output.sums.stride, output.patch.run.count);
    for_each(output.patch, [&](std::uint64_t line, std::uint64_t along) {
      at(output.result, result_, problem_.result_size, line, along) =
          at(output.sums, result_, problem_.sum_size, line, along);
    });
  }

  void store_until(std::uint64_t steps) {
    for (; stored_ < steps; ++stored_) {
      const auto& output = steps_[stored_].output;
      if (!output || output->result.is_in_place) continue;
      const Patch& patch = output->patch;
      const View dense{.offset = output->result.offset, .stride = patch.run.count};
      for_each(patch, [&](std::uint64_t line, std::uint64_t along) {
        result_.at(((patch.lines.first + line) * problem_.factors[1].edge) + patch.run.first +
                   along) = at(dense, result_, problem_.result_size, line, along);
      });
    }
  }

  Problem problem_;
  std::vector<Step> steps_;
  std::array<Numbers, 2> factors_;
  Numbers workspace_;
  Numbers result_;
  std::uint64_t stored_ = 0;
};

Problem random_problem(std::mt19937_64& random) {
  const auto size = [&] { return random() % 6 == 0 ? 1 + (random() % 3) : 20 + (random() % 120); };
  const auto one_in = [&](unsigned count) { return random() % count == 0; };
  Problem problem{.depth = size(), .is_result_in_place = one_in(4), .converts_sums = one_in(3)};
  for (Problem::Factor& factor : problem.factors) factor = {size(), one_in(2), one_in(5)};
  if (problem.converts_sums) problem.factor_size = problem.result_size = 2;
  if (one_in(4)) problem.most_operations = 100'000;
  return problem;
}

TEST(MatmulSchedule, GivesTheProductWithinTheLimitAtTheWorstTiming) {
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random{seed};
    const Problem problem = random_problem(random);
    const std::uint64_t limit = least_memory(problem) + (seed % 5 == 0 ? 0 : random() % 100'000);
    const Tiling tiling = choose_tiling(problem, limit);
    ASSERT_LE(lay_out(problem, tiling).bytes(), limit);
    Rehearsal rehearsal{problem, tiling, random};
    ASSERT_TRUE(rehearsal.run() == rehearsal.expected());
  }
}

TEST(MatmulTiling, ReadsEachElementOnceIfEitherFactorOrTheResultFits) {
  for (const auto [rows, depth, columns] : std::vector<std::array<std::uint64_t, 3>>{
           {1'000'000, 9000, 9000}, {9000, 9000, 1'000'000}, {9000, 1'000'000, 9000}}) {
    EXPECT_EQ(elements_read(plain(rows, depth, columns), gib), (rows + columns) * depth);
  }
}

TEST(MatmulTiling, TrafficIsNearTheLowerBound) {
  // No order reads less than 2 n^3 / sqrt(memory). Two slots for tiles cost a factor of sqrt(2).
  for (const std::uint64_t limit : {mib, 64 * mib, 4 * gib}) {
    const double side = std::sqrt(static_cast<double>(limit) / 4);
    const auto size = static_cast<std::uint64_t>(5 * side);
    const double bound = 2 * std::pow(static_cast<double>(size), 3) / side;
    EXPECT_LT(static_cast<double>(elements_read(plain(size, size, size), limit)), 2 * bound);
  }
}

TEST(MatmulSchedule, EveryTileStartsWithAPanelThatIsThereAlready) {
  const Problem problem = plain(96, 128, 96);
  const Tiling tiling{.edges = {32, 32}, .depth = 32, .panel_slots = {2, 2}, .sum_slots = 2};
  std::uint64_t loads = 0;
  for (const Step& step : steps_of(problem, tiling)) loads += step.loads.size();
  // Nine tiles of four layers, and two slots' worth saved at each of eight turns.
  EXPECT_EQ(loads, (9 * 4 * 2) - (8 * 2));
}

TEST(MatmulSchedule, ALargeProductStartsAndEndsWithASmallPart) {
  const Problem problem = plain(32768, 32768, 32768);
  const Tiling tiling = choose_tiling(problem, 4 * gib);
  const std::vector<Step> steps = steps_of(problem, tiling);
  std::uint64_t first = 0;
  for (const Step::Load& load : steps.front().loads) first += 4 * elements_in(load.patch);
  EXPECT_LE(first, 128 * mib);
  EXPECT_LE(4 * elements_in(steps.back().output.value().patch), 256 * mib);
  EXPECT_GE(std::min({tiling.edges[0], tiling.edges[1], tiling.depth}), 4096U);
  EXPECT_LE(elements_read(problem, 4 * gib), 4ULL * 32768 * 32768);
}

TEST(MatmulTiling, AVectorTakesWholeLinesInMemoryThatDoesNotGrow) {
  const Problem small = by_vector(6144, 65536);
  const Problem large = by_vector(61440, 65536);
  const Tiling tiling = choose_tiling(large, 4 * gib);
  EXPECT_EQ(tiling.depth, large.depth);
  EXPECT_EQ(elements_read(large, 4 * gib), 61441ULL * 65536);
  EXPECT_NEAR(static_cast<double>(lay_out(large, tiling).bytes()),
              static_cast<double>(lay_out(small, choose_tiling(small, 4 * gib)).bytes()), 4096);
}

TEST(MatmulTiling, WhatIsAllInPlaceTakesNoMemory) {
  Problem problem = plain(5000, 5000, 5000);
  problem.factors[0].is_in_place = problem.factors[1].is_in_place = true;
  problem.is_result_in_place = true;
  EXPECT_EQ(least_memory(problem), 0U);
  EXPECT_EQ(steps_of(problem, choose_tiling(problem, gib)).size(), 1U);
}

TEST(MatmulLimit, IsWhatHeldUpTheBusiestStage) {
  const auto link = [] { return 50.0; };
  const Flow fast_file{.seconds = 2, .bytes = 90, .file_bytes = 90};
  const Flow slow_file{.seconds = 3, .bytes = 6, .file_bytes = 6};
  const Flow array{.seconds = 3, .bytes = 6};
  EXPECT_EQ(limit_of({fast_file, 4, slow_file}, link), MatmulLimit::arithmetic);
  EXPECT_EQ(limit_of({fast_file, 1, {}}, link), MatmulLimit::link);
  EXPECT_EQ(limit_of({slow_file, 1, {}}, link), MatmulLimit::storage);
  EXPECT_EQ(limit_of({fast_file, 1, slow_file}, link), MatmulLimit::storage);
  EXPECT_EQ(limit_of({fast_file, 1, array}, link), MatmulLimit::link);
  EXPECT_EQ(limit_of({fast_file, 1, {}}, {}), MatmulLimit::storage);
  EXPECT_EQ(limit_of({array, 1, {}}, {}), MatmulLimit::arithmetic);
}

}  // namespace
}  // namespace headrace::compute::matmul::matmul_plan_test
