#include <set>
#include <stdexcept>

#include <gtest/gtest.h>

#include <headrace/error.hpp>

#include "base/size.hpp"
#include "bench/benchmark.hpp"
#include "bench/checksums.hpp"
#include "bench/sweep.hpp"
#include "bench/trial.hpp"
#include "support/test.hpp"

namespace headrace::cli::bench {
namespace {

using base::kib;
using base::mib;
using storage::Range;

std::vector<Range> one_pass(Cursor& cursor) {
  std::vector<Range> ranges;
  while (const auto io = cursor.next()) ranges.push_back(io->range);
  return ranges;
}

TEST(Cursor, ARandomPassCoversEachBlockOnceAndTheNextHasAnotherOrder) {
  for (const std::uint64_t blocks : {1U, 2U, 3U, 64U, 1000U, 1025U}) {
    Cursor cursor{{.region = {40, blocks * 8}, .sizes = {8}, .is_random = true}};
    auto ranges = one_pass(cursor);
    cursor.rewind();
    if (blocks >= 64) {
      EXPECT_NE(one_pass(cursor), ranges);
      EXPECT_FALSE(std::ranges::is_sorted(ranges, {}, &Range::offset));
    }
    std::ranges::sort(ranges, {}, &Range::offset);
    ASSERT_EQ(ranges.size(), blocks);
    for (std::uint64_t i = 0; i < blocks; ++i) EXPECT_EQ(ranges[i], (Range{40 + (i * 8), 8}));
  }
}

TEST(Cursor, SizesGoRoundAndTheLastIsCutToFit) {
  Cursor cursor{{.region = {100, 9}, .sizes = {1, 3, 2}}};
  EXPECT_EQ(one_pass(cursor),
            (std::vector<Range>{{100, 1}, {101, 3}, {104, 1}, {105, 3}, {108, 1}}));
}

TEST(Cursor, AlignedOffsetsStayInTheRegion) {
  Cursor cursor{{.region = {10, 400}, .sizes = {4}, .is_random = true, .alignment = 100}};
  std::set<std::uint64_t> offsets;
  for (const Range range : one_pass(cursor)) offsets.insert(range.offset);
  EXPECT_EQ(offsets, (std::set<std::uint64_t>{100, 200, 300, 400}));
}

TEST(Cursor, SharesAreNeighboursOfWholeUnits) {
  EXPECT_EQ(share_out({5, 79}, 10, 3), (std::vector<Range>{{5, 30}, {35, 20}, {55, 20}}));
}

TEST(Latencies, PercentilesAreWithinOnePercent) {
  Latencies odd;
  Latencies all;
  for (int i = 1; i <= 10'000; ++i) (i % 2 == 0 ? all : odd).add(std::chrono::microseconds{i});
  all += odd;
  EXPECT_NEAR(all.percentile(0.5), 5000e-6, 50e-6);
  EXPECT_NEAR(all.percentile(0.99), 9900e-6, 99e-6);
  EXPECT_NEAR(all.percentile(0.001), 10e-6, 0.1e-6);
  EXPECT_DOUBLE_EQ(all.mean(), 5000.5e-6);
  all.add(std::chrono::hours{1000});
  EXPECT_GT(all.percentile(1), 3600);
}

TEST(Statistics, TrialsGoOnWhileTheyAreNoisyAndThereIsTime) {
  const std::vector noisy{9.0, 10.0, 11.0};
  EXPECT_DOUBLE_EQ(noise(noisy), 0.1);
  EXPECT_FALSE(are_enough(noisy, false));
  EXPECT_TRUE(are_enough(noisy, true));
  EXPECT_TRUE(are_enough(std::vector{10.0, 10.1, 10.0}, false));
  EXPECT_FALSE(are_enough(std::vector{10.0, 10.0}, true));
}

TEST(BlockSums, AWrongOrMissingBlockIsAFault) {
  const BlockSums source{1, 2, 3};
  const BlockSums before{0, 0, 0};
  EXPECT_EQ(find_fault(source, before, {1, 0, 3}, 8 * kib), std::nullopt);
  EXPECT_EQ(find_fault(source, before, {1, 3, 0}, 4 * kib), "the block at byte 4096 is wrong");
  EXPECT_EQ(find_fault(source, before, {1, 0, 0}, 8 * kib), "only 4096 of 8192 bytes arrived");
}

TEST(Sweep, LeavesOutRepeatsAndContradictions) {
  const Sweep sweep{.operations = {Operation::read, Operation::read},
                    .threads = {4},
                    .routes = {Route::pinned, Route::gds}};
  EXPECT_EQ(
      expand(sweep, {.file_size = 8 * mib}),
      (std::vector<Workload>{{Operation::read, CacheState::cold, 2 * mib, 4, Route::gds},
                             {Operation::read, CacheState::warm, 2 * mib, 4, Route::pinned}}));
  EXPECT_THROW(
      std::ignore = expand({.routes = {Route::gds}}, {.file_size = mib, .has_disk = false}), Error);
}

class Calling final : public Channel {
 public:
  explicit Calling(std::function<void()> call) : call_{std::move(call)} {}
  void move(std::span<const Io> /*batch*/) override { call_(); }

 private:
  std::function<void()> call_;
};

Worker calling(const std::function<void()>& call) {
  return {.patterns = {{.region = {0, 30}, .sizes = {10}}, {.region = {30, 10}, .sizes = {10}}},
          .open = [=] { return std::make_unique<Calling>(call); }};
}

TEST(Trial, ABatchTakesARequestFromEachPatternThatHasOneLeft) {
  const WorkerTotals all = sum(run_trial(std::vector(2, calling([] {})), {}).workers);
  EXPECT_EQ(all.bytes, 80U);
  EXPECT_EQ(all.requests, 8U);
  EXPECT_EQ(all.latencies.count(), 6U);
}

TEST(BenchResults, WarnOfNoiseAndOfThroughputAboveTheLimit) {
  const auto result = [](double speed, double noise, double limit_noise) {
    return WorkloadResult{.measurement = Measurement{.bytes_per_second = speed, .noise = noise},
                          .limit = {.bytes_per_second = 100, .noise = limit_noise}};
  };
  std::vector results{result(110, 0.1, 0.1), WorkloadResult{.refusal = "no GDS"}};
  EXPECT_EQ(noise_warning(results), std::nullopt);
  results.insert(results.end(), {result(130, 0, 0), result(90, 0.3, 0), result(90, 0, 0.3)});
  EXPECT_TRUE(noise_warning(results).value_or("").starts_with("3 of 5 workloads"));
}

TEST(Trial, OneFailureStopsAllWorkers) {
  constexpr Duration endless{.seconds = 1e6, .loops = true};
  std::vector workers{calling([] {}), calling([] { throw std::range_error{"moving"}; })};
  EXPECT_THROW(std::ignore = run_trial(workers, endless), std::range_error);
  workers[1].open = []() -> std::unique_ptr<Channel> { throw std::length_error{"opening"}; };
  EXPECT_THROW(std::ignore = run_trial(workers, endless), std::length_error);
}

/// Throughputs are in GB/s.
WorkloadResult measured(CacheState state, double throughput, const char* limit, double at_most,
                        double cpu_seconds_per_gb = 0, Operation operation = Operation::read) {
  return {.workload = {.operation = operation, .state = state},
          .measurement = Measurement{.bytes_per_second = throughput * 1e9,
                                     .cpu_seconds_per_gb = cpu_seconds_per_gb},
          .limit = {limit, at_most * 1e9}};
}

BenchResults on_a_gpu(std::vector<WorkloadResult> workloads) {
  return {.limits = {{"link", 50e9}}, .workloads = std::move(workloads), .cpus = 4};
}

TEST(Bottleneck, IsTheLimitThatTheFastestSequentialReadReaches) {
  EXPECT_EQ(
      describe_bottleneck(on_a_gpu({measured(CacheState::cold, 1, "disk-read", 3),
                                    measured(CacheState::cold, 2.9, "disk-read", 3),
                                    measured(CacheState::warm, 49, "link", 50, 0, Operation::write),
                                    measured(CacheState::warm, 48, "link", 50)})),
      "On this machine, cold reads (2.90 GB/s) are limited by the drive, and warm reads (48.0 "
      "GB/s) are limited by PCIe.");
}

TEST(Bottleneck, IsTheCpusOnlyIfTheyAreBusy) {
  // At 20 GB/s, 0.19 seconds for each GB keep 3.8 of the 4 CPUs busy, and 0.05 keep one busy.
  EXPECT_EQ(describe_bottleneck(on_a_gpu({measured(CacheState::warm, 20, "link", 50, 0.19)})),
            "On this machine, warm reads (20.0 GB/s) are limited by the CPUs; the drive was not "
            "measured.");
  EXPECT_EQ(describe_bottleneck(on_a_gpu({measured(CacheState::warm, 20, "link", 50, 0.05)})),
            "On this machine, warm reads (20.0 GB/s) reach no hardware limit (40% of what PCIe "
            "allows); the drive was not measured.");
}

TEST(Bottleneck, NamesWhatWasNotMeasured) {
  const WorkloadResult skipped{.workload = {.state = CacheState::cold}, .refusal = "no GDS"};
  EXPECT_EQ(describe_bottleneck(
                {.workloads = {skipped, measured(CacheState::warm, 9, "page-cache", 10)}}),
            "On this machine, warm reads (9.00 GB/s) are limited by the page cache; the drive and "
            "PCIe were not measured.");
  EXPECT_EQ(describe_bottleneck(on_a_gpu(
                {measured(CacheState::cold, 2, "disk-write", 2, 0, Operation::random_write)})),
            "On this machine, cold random writes (2.00 GB/s) are limited by the drive; the page "
            "cache was not measured.");
}

TEST(Bottleneck, IsNotClaimedFromDoubtfulResults) {
  BenchResults results = on_a_gpu({measured(CacheState::cold, 6, "disk-read", 3)});
  EXPECT_EQ(describe_bottleneck(results),
            "On this machine, cold reads (6.00 GB/s) exceed what was measured for the drive, so "
            "their limit is unclear; the page cache was not measured.");
  results.has_holes = true;
  EXPECT_EQ(describe_bottleneck(results),
            "A file with holes cannot show what limits this machine.");
}

TEST(Storage, IsNamedByTheMountAndTheDriveBelowIt) {
  const Folder machine;
  const auto put = [&](const std::string& name, const char* text) {
    std::filesystem::create_directories((machine / name).parent_path());
    std::ignore = machine.write(name, text);
  };
  put("proc/self/mountinfo",
      "1 0 0:9 / / rw - tmpfs none rw\n2 1 8:1 / /data rw - xfs /dev/sda1 rw\n");
  put("sys/block/sda/device/model", "Quick Drive 9   \n");
  put("sys/block/sda/sda1/partition", "1\n");
  put("sys/dev/block/other", "");
  put("data/file", "");
  std::filesystem::create_symlink("../../block/sda/sda1", machine / "sys/dev/block/8:1");
  const auto storage_of = [&](const char* path) {
    Pairing pairing{path, Device::host(), ""};
    identify_storage(pairing, machine.path());
    return pairing.file_system + " on " + pairing.drive;
  };
  EXPECT_EQ(storage_of("/data/file"), "xfs on sda Quick Drive 9");
  EXPECT_EQ(storage_of("/proc"), "tmpfs on unknown");
}

}  // namespace
}  // namespace headrace::cli::bench
