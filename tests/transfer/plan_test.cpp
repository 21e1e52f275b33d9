#include "transfer/plan/plan.hpp"

#include <algorithm>
#include <set>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "support/test.hpp"
#include "transfer/plan/overlap.hpp"
#include "transfer/settings.hpp"

namespace headrace::transfer::plan_test {
namespace {

constexpr TaskLimits limits{.size = 8192, .rows = 16};

std::byte* memory_at(std::size_t offset) {
  static Bytes memory(mib);
  return &memory[offset];
}

std::uint64_t any(std::uint64_t low, std::uint64_t high) {
  return *rc::gen::resize(100, rc::gen::inRange(low, high + 1));
}

/// Mostly small; often such that it continues the one before it, in the file or in memory.
Piece any_piece(const Piece& previous) {
  Piece piece{.length = any(0, 3) == 0 ? any(1, 20000) : any(1, 300)};
  piece.count = piece.length > 300 ? any(1, 2) : any(0, 1) * any(0, 40) + 1;
  piece.file_stride = any(0, 1) == 0 ? piece.length : any(1, 2 * piece.length);
  piece.memory_stride = piece.length + (any(0, 1) * any(0, 9));
  piece.offset = any(0, 1) == 0 ? previous.offset + previous.bytes() : any(0, 100000);
  piece.memory = previous.memory + (previous.count * previous.memory_stride) + any(0, 1);
  piece.source = static_cast<std::uint32_t>(any(0, 3) / 3);
  piece.allocation = static_cast<std::uint32_t>(any(0, 3) / 3);
  return piece;
}

std::vector<Piece> any_pieces() {
  std::vector<Piece> pieces;
  Piece previous{.memory = memory_at(0)};
  for (std::uint64_t left = any(0, 20); left > 0; --left)
    pieces.push_back(previous = any_piece(previous));
  return pieces;
}

struct Move {
  std::uint32_t source;
  std::uint64_t offset;
  std::uintptr_t address;
  std::uint32_t allocation;

  auto operator<=>(const Move&) const = default;
};

/// The meaning of some pieces, byte by byte.
std::vector<Move> moves_of(std::span<const Piece> pieces) {
  std::vector<Move> moves;
  for (const Piece& piece : pieces) {
    for (std::uint64_t row = 0; row < piece.count; ++row) {
      for (std::uint64_t i = 0; i < piece.length; ++i) {
        moves.push_back({piece.source, piece.offset + (row * piece.file_stride) + i,
                         base::address_of(piece.memory) + (row * piece.memory_stride) + i,
                         piece.allocation});
      }
    }
  }
  return moves;
}

void check_task(const Task& task, std::span<const Piece> pieces) {
  const std::vector<Move> moves = moves_of(pieces);
  RC_ASSERT(moves.size() == task.bytes);
  RC_ASSERT(moves.front().offset == task.offset);
  RC_ASSERT((task.offset % 4096) + task.bytes <= limits.size);
  RC_ASSERT(count_rows(pieces) <= limits.rows);
  bool is_dense_in_file = true;
  bool is_dense_in_memory = true;
  for (std::size_t i = 0; i < moves.size(); ++i) {
    RC_ASSERT(moves[i].source == task.source);
    is_dense_in_file = is_dense_in_file && moves[i].offset == moves[0].offset + i;
    is_dense_in_memory = is_dense_in_memory && moves[i].address == moves[0].address + i &&
                         moves[i].allocation == moves[0].allocation;
  }
  RC_ASSERT(task.is_dense_in_file == is_dense_in_file);
  RC_ASSERT(task.is_dense_in_memory == is_dense_in_memory);
}

std::vector<Move> planned_moves(const ExtentList& list) {
  std::vector<Move> moves;
  std::vector<Piece> pieces;
  for (const Task& task : plan(list, limits)) {
    pieces_of(list, {&task, 1}, pieces);
    check_task(task, pieces);
    std::ranges::copy(moves_of(pieces), std::back_inserter(moves));
  }
  return moves;
}

RC_GTEST_PROP(Plan, MovesEveryByteOnceInTasksThatKeepTheLimits, ()) {
  const std::vector<Piece> pieces = any_pieces();
  std::vector<Move> planned = planned_moves(ExtentList::sorted(pieces));
  std::ranges::sort(planned, {}, &Move::address);
  RC_ASSERT(std::ranges::equal(planned, moves_of(pieces)));
}

RC_GTEST_PROP(Plan, NeverCutsANumberNorMergesTwoTags, ()) {
  std::vector<Piece> pieces = any_pieces();
  for (std::uint32_t tag = 0; Piece & piece : pieces) {
    piece.granule = 1U << any(0, 3);
    piece.length = std::max<std::uint64_t>(base::align_down(piece.length, piece.granule), 1);
    if (piece.length == 1) piece.granule = 1;
    piece.tag = tag++;
  }
  const ExtentList list = ExtentList::sorted(pieces);
  RC_ASSERT(planned_moves(list).size() == count_bytes(pieces));
  std::vector<std::uint64_t> bytes_by_tag(pieces.size());
  std::vector<Piece> parts;
  for (const Task& task : plan(list, limits)) {
    pieces_of(list, {&task, 1}, parts);
    for (const Piece& part : parts) {
      RC_ASSERT(part.length % part.granule == 0U);
      bytes_by_tag[part.tag] += part.bytes();
    }
  }
  RC_ASSERT(std::ranges::equal(bytes_by_tag, pieces, {}, {}, &Piece::bytes));
}

RC_GTEST_PROP(Plan, KeepsAPackedListInOrder, ()) {
  std::vector<std::uint64_t> offsets;
  std::vector<std::uint64_t> lengths;
  std::vector<Piece> pieces;
  for (const Piece& piece : any_pieces()) {
    offsets.push_back(piece.offset);
    lengths.push_back(any(0, 4) == 0 ? 0 : piece.length);
    pieces.push_back({.offset = piece.offset,
                      .memory = memory_at(count_bytes(pieces)),
                      .length = lengths.back()});
  }
  RC_ASSERT(std::ranges::equal(planned_moves(ExtentList::packed(memory_at(0), offsets, lengths)),
                               moves_of(pieces)));
}

RC_GTEST_PROP(Plan, CutsRowsOfOneLengthAsIfEachHadItsOwn, ()) {
  const std::uint64_t length = any(0, 3) == 0 ? any(1, 10000) : any(1, 1000);
  std::vector<std::uint64_t> offsets{0};
  for (std::uint64_t left = any(0, 60); left > 0; --left) {
    offsets.push_back(any(0, 1) == 0 ? offsets.back() + length : any(0, 100000));
  }
  const std::vector<std::uint64_t> lengths(offsets.size(), length);
  const ExtentList uniform = ExtentList::packed(memory_at(0), offsets, length);
  const ExtentList spelled_out = ExtentList::packed(memory_at(0), offsets, lengths);
  RC_ASSERT(std::ranges::equal(planned_moves(uniform), planned_moves(spelled_out)));
  RC_ASSERT(std::ranges::equal(plan(uniform, limits), plan(spelled_out, limits), {}, &Task::rows,
                               &Task::rows));
}

TEST(Plan, InterleavedSourcesTakeTurnsAndKeepTheirOwnOrder) {
  std::vector<Task> tasks{{.offset = 0, .source = 0}, {.offset = 1, .source = 0},
                          {.offset = 2, .source = 0}, {.offset = 3, .source = 1},
                          {.offset = 4, .source = 2}, {.offset = 5, .source = 2}};
  interleave_sources(tasks);
  const std::vector<std::uint64_t> expected{0, 3, 4, 1, 5, 2};
  EXPECT_TRUE(std::ranges::equal(tasks, expected, {}, &Task::offset));
}

TEST(Plan, CutsARunAtMultiplesOfTheTaskSizeWhateverItsExtents) {
  // Listed backwards, and apart in memory, as the tensors of a model may be.
  std::vector<Piece> tensors;
  for (std::size_t i = 10; i-- > 0;) {
    tensors.push_back({.offset = 100 + (i * 2000), .memory = memory_at(i * 3000), .length = 2000});
  }
  const std::vector<Task> tasks = plan(ExtentList::sorted(tensors), limits);
  ASSERT_EQ(tasks.size(), 3);
  EXPECT_EQ(tasks[0].offset, 100);
  EXPECT_EQ(tasks[1].offset, 8192);
  EXPECT_EQ(tasks[2].offset, 16384);
  ASSERT_EQ(file_runs(tasks).size(), 1);
  EXPECT_EQ(file_runs(tasks)[0].range, (storage::Range{100, 20000}));
}

TEST(Plan, KeepsStridedRowsCompact) {
  const ExtentList list = ExtentList::sorted({{.memory = memory_at(0),
                                               .length = 1,
                                               .count = 1000000,
                                               .file_stride = 64,
                                               .memory_stride = 1}});
  const std::vector<Task> tasks = plan(list, {.size = 2 * mib, .rows = 4096});
  EXPECT_LE(tasks.size(), 250);
  std::vector<Piece> pieces;
  pieces_of(list, std::span{tasks}.subspan(100, 1), pieces);
  ASSERT_EQ(pieces.size(), 1);
  EXPECT_EQ(pieces[0].count, 4096);
}

RC_GTEST_PROP(Overlap, IsFoundExactlyWhenTwoRowsShareAByte, ()) {
  std::vector<Stripe> stripes;
  std::multiset<std::pair<std::uint32_t, std::uint64_t>> bytes;
  for (std::uint64_t left = any(0, 5); left > 0; --left) {
    const Stripe stripe{static_cast<std::uint32_t>(any(0, 1)), any(0, 150), any(1, 4), any(1, 6),
                        any(1, 40)};
    stripes.push_back(stripe);
    for (std::uint64_t i = 0; i < stripe.count * stripe.length; ++i) {
      bytes.emplace(stripe.space,
                    stripe.start + (i / stripe.length * stripe.stride) + (i % stripe.length));
    }
  }
  const auto overlap = find_overlap(stripes);
  RC_ASSERT(overlap.has_value() == (std::ranges::adjacent_find(bytes) != bytes.end()));
  if (overlap) RC_ASSERT(bytes.count({overlap->space, overlap->position}) > 1U);
}

TEST(Budget, StaysWithinBothLimitsForAnyNumberOfThreads) {
  for (unsigned threads = 1; threads <= EngineOptions::max_threads; ++threads) {
    const Budget budget = divide_budget({.threads = threads}, 1);
    const std::size_t each =
        2 * (budget.task_size + budget.arguments_size() + budget.bounce_size());
    EXPECT_LT(((threads + 1) * each) + (budget.queued_slots * budget.task_size), 256 * mib);
    EXPECT_GE(budget.queued_slots, 16);
    EXPECT_LE((threads + 1) * budget.task_size, 64 * mib);
  }
}

TEST(Budget, UrlsAddAtMostHalfOfTheLimit) {
  for (const std::size_t limit : {2 * mib, 37 * mib, 256 * mib, 4096 * mib}) {
    for (const unsigned cpus : {1U, 5U, 16U}) {
      const Budget budget = divide_budget({.staging_limit = limit}, cpus);
      const std::size_t shares = budget.network_threads + 1;
      EXPECT_GE(budget.network_threads, 2U);
      EXPECT_LE(shares * 2 * (budget.task_size + budget.arguments_size()), limit / 2);
      EXPECT_LE(shares * budget.task_size, 66 * mib);
    }
  }
  EXPECT_EQ(divide_budget({}, 16).network_threads, 27U);
}

TEST(Budget, SparesAnEighthOfTheCpusForACallerUnlessTheThreadsWereChosen) {
  EXPECT_EQ(divide_budget({}, 2).threads_beside_caller, 2);
  EXPECT_EQ(divide_budget({}, 16).threads_beside_caller, 14);
  EXPECT_EQ(divide_budget({}, 64).threads_beside_caller, 16);
  EXPECT_EQ(divide_budget({.threads = 16}, 16).threads_beside_caller, 16);
}

TEST(Budget, FollowsTheCpusAndShedsThreadsForASmallLimit) {
  EXPECT_EQ(divide_budget({}, 3).threads, 3);
  EXPECT_EQ(divide_budget({}, 200).threads, 16);
  EXPECT_EQ(divide_budget({.staging_limit = 2 * mib}, 200).threads, 1);
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "at least",
                         [] { const Engine engine{{.staging_limit = 16}}; }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "too many",
                         [] { const Engine engine{{.threads = 1000}}; }));
}

}  // namespace
}  // namespace headrace::transfer::plan_test
