// The table of routes in docs/architecture.md, row by row.

#include "transfer/routes/choice.hpp"

#include "support/test.hpp"

namespace headrace::transfer::choice_test {
namespace {

/// A cached task of one long read to a GPU, on 16 threads. Nothing on the machine rules out a
/// route.
constexpr RouteFacts cached_read{.threads = 16, .bytes = gib, .rows = 1, .is_cached = true};

template <typename Value>
RouteFacts with(RouteFacts facts, Value RouteFacts::* fact, std::type_identity_t<Value> value) {
  facts.*fact = value;
  return facts;
}

Route route(const RouteFacts& facts) { return choose_route(facts).route; }

const RouteFacts cold_read = with(cached_read, &RouteFacts::is_cached, false);
const RouteFacts on_four_threads = with(cached_read, &RouteFacts::threads, 4);
const RouteFacts plain_write = with(cold_read, &RouteFacts::direction, Direction::write);

TEST(Choice, AForcedRouteIsTaken) {
  for (const Route forced : {Route::staged, Route::packed, Route::pinned, Route::gds}) {
    EXPECT_EQ(route(with(cached_read, &RouteFacts::forced, forced)), forced);
  }
}

TEST(Choice, HostMemoryTakesHost) {
  for (const RouteFacts& facts : {cached_read, cold_read, on_four_threads, plain_write}) {
    EXPECT_EQ(route(with(facts, &RouteFacts::is_on_host, true)), Route::host);
  }
}

TEST(Choice, MemoryThatIsPinnedAlreadyIsNotStaged) {
  for (const RouteFacts& facts : {cached_read, plain_write}) {
    EXPECT_EQ(route(with(facts, &RouteFacts::is_pinned_memory, true)), Route::pinned);
  }
}

TEST(Choice, PagesThatStayPinnedAreReadInPlace) {
  const RouteFacts pinned = with(cached_read, &RouteFacts::has_pinned_pages, true);
  EXPECT_EQ(route(pinned), Route::pinned);
  for (const RouteFacts& facts : {with(pinned, &RouteFacts::is_converted, true),
                                  with(pinned, &RouteFacts::cache, Cache::bypass),
                                  with(pinned, &RouteFacts::forced, Route::staged),
                                  with(pinned, &RouteFacts::rows, 1'000'000)}) {
    EXPECT_EQ(route(facts), Route::staged);
  }
}

TEST(Choice, ALargeCachedReadOnUpToFourThreadsIsPinned) {
  EXPECT_EQ(route(on_four_threads), Route::pinned);
  EXPECT_EQ(route(with(on_four_threads, &RouteFacts::bytes, 128 * mib)), Route::pinned);
  EXPECT_EQ(route(with(on_four_threads, &RouteFacts::rows, 4096)), Route::pinned);
  for (const RouteFacts& facts :
       {with(on_four_threads, &RouteFacts::threads, 5),
        with(on_four_threads, &RouteFacts::bytes, (128 * mib) - 1),
        with(on_four_threads, &RouteFacts::rows, 4097),
        with(on_four_threads, &RouteFacts::can_pin, false),
        with(on_four_threads, &RouteFacts::overlaps_kernels, true),
        with(on_four_threads, &RouteFacts::is_converted, true),
        with(on_four_threads, &RouteFacts::is_remote, true),
        with(on_four_threads, &RouteFacts::is_compressed, true),
        with(on_four_threads, &RouteFacts::is_dense_in_file, false),
        with(on_four_threads, &RouteFacts::cache, Cache::bypass),
        with(on_four_threads, &RouteFacts::direction, Direction::write)}) {
    EXPECT_EQ(route(facts), Route::staged);
  }
}

TEST(Choice, AColdReadOrADirectWriteTakesGdsWhereThatIsProved) {
  const RouteFacts durable_write = with(plain_write, &RouteFacts::is_durable, true);
  for (const RouteFacts& facts :
       {cold_read, durable_write, with(plain_write, &RouteFacts::cache, Cache::bypass)}) {
    EXPECT_EQ(route(facts), Route::gds);
    EXPECT_EQ(route(with(facts, &RouteFacts::has_gds, false)), Route::staged);
    EXPECT_EQ(route(with(facts, &RouteFacts::cache, Cache::keep)), Route::staged);
    EXPECT_EQ(route(with(facts, &RouteFacts::has_whole_blocks, false)), Route::staged);
  }
  EXPECT_EQ(route(plain_write), Route::staged);
}

TEST(Choice, SaysWhyAConvertedOrQueuedTaskMissesGds) {
  for (const auto& [fact, reason] :
       {std::pair{&RouteFacts::is_converted, "the bytes are converted on the way"},
        std::pair{&RouteFacts::is_queued, "the transfer was queued"}}) {
    const RouteChoice choice = choose_route(with(cold_read, fact, true));
    EXPECT_EQ(choice.route, Route::staged);
    EXPECT_STREQ(choice.obstacle_to_gds, reason);
    EXPECT_EQ(choose_route(with(cached_read, fact, true)).obstacle_to_gds, nullptr);
  }
}

TEST(Choice, UpToEightRowsAreStaged) {
  EXPECT_EQ(route(cached_read), Route::staged);
  EXPECT_EQ(route(with(cached_read, &RouteFacts::task_rows, 8)), Route::staged);
}

TEST(Choice, MoreRowsArePacked) {
  EXPECT_EQ(route(with(cached_read, &RouteFacts::task_rows, 9)), Route::packed);
}

TEST(Choice, CuFileCompatIsTakenOnlyIfForcedAndOnlyForWholeBlocks) {
  EXPECT_EQ(route(with(cold_read, &RouteFacts::has_gds, false)), Route::staged);
  const RouteFacts forced = with(cold_read, &RouteFacts::forced, Route::cufile_compat);
  EXPECT_EQ(route(forced), Route::cufile_compat);
  EXPECT_EQ(route(with(forced, &RouteFacts::has_whole_blocks, false)), Route::staged);
}

}  // namespace
}  // namespace headrace::transfer::choice_test
