#include <fcntl.h>
#include <sys/mman.h>

#include <fstream>
#include <mutex>

#include "support/test.hpp"
#include "transfer/access.hpp"

namespace headrace::read_test {
namespace {

namespace fs = std::filesystem;

class Read : public TargetTest {
 protected:
  /// Reads into the middle of a poisoned buffer, and checks all of that.
  Report check_read(const File& file, std::size_t offset, std::size_t length, std::size_t lead = 0,
                    const TransferOptions& options = {}) {
    Buffer memory = poisoned(lead + length + 100, target());
    Report report = file.read(memory.span().subspan(lead, length), offset, options);
    Bytes expected(memory.size(), std::byte{poison});
    put(part(bytes(), offset, length), &expected[lead]);
    EXPECT_TRUE(same_bytes(download(memory), expected))
        << offset << " + " << length << " to " << lead;
    EXPECT_EQ(report.bytes, length);
    return report;
  }

  Report check_whole(const File& file, const TransferOptions& options = {}) {
    return check_read(file, 0, bytes().size(), 0, options);
  }

  /// Reads the file, while `change` is made once from inside the read.
  void read_during(const File& file, const std::function<void()>& change) {
    Buffer memory{bytes().size(), target()};
    std::once_flag once;
    const IoFaults faults{[&](Call call, std::uint64_t) {
      if (call == Call::read) std::call_once(once, change);
      return Fault{};
    }};
    file.read(memory);
    EXPECT_TRUE(same_bytes(download(memory), bytes()));
  }

  static const Bytes& bytes() {
    static const Bytes shared = random_bytes((17 * mib) + 123);
    return shared;
  }
};

class ColdRead : public Read {
 protected:
  void SetUp() override {
    Read::SetUp();
    if (!has_ended() && !folder().is_on_disk()) GTEST_SKIP() << "files here cannot be cold";
  }

  File cold_file() {
    File file = file_with(bytes());
    make_cold(file.path());
    return file;
  }
};

INSTANTIATE_TEST_SUITE_P(On, Read, TargetTest::targets(), TargetTest::name);
INSTANTIATE_TEST_SUITE_P(On, ColdRead, TargetTest::targets(), TargetTest::name);

TEST_P(Read, ReportsWhatItDid) {
  const Report report = check_whole(file_with(bytes()), {.checksum = true});
  EXPECT_TRUE(went_by(report, route_or_host("staged")));
  EXPECT_EQ(report.target, target());
  EXPECT_EQ(report.cached_bytes, report.bytes);
  EXPECT_EQ(report.crc32c, reference_crc(bytes()));
  EXPECT_GT(report.seconds, 0);
  EXPECT_TRUE(report.notes.empty());
}

TEST_P(Read, IsExactAtAnyOffsetLengthAndAddress) {
  const File file = file_with(bytes());
  for (const Cache cache : {Cache::keep, Cache::bypass}) {
    for (const std::size_t offset : {0UL, 1UL, 4095UL, (2 * mib) - 1}) {
      for (const std::size_t length : {1UL, 4096UL, 4097UL, (3 * mib) + 5}) {
        for (const std::size_t lead : {0U, 1U, 4095U})
          check_read(file, offset, length, lead, {.cache = cache});
      }
    }
    const Report report =
        check_read(file, 7, bytes().size() - 7, 3, {.cache = cache, .checksum = true});
    EXPECT_EQ(report.crc32c, reference_crc(std::span{bytes()}.subspan(7)));
  }
}

TEST_P(Read, StopsShortAtTheEnd) {
  const File file = file_with(part(bytes(), 0, 1000));
  Buffer memory = poisoned(5000, target());
  EXPECT_EQ(file.read(memory, 900).bytes, 100);
  EXPECT_EQ(file.read(memory, 1000).bytes, 0);
  EXPECT_EQ(file.read(memory, 1UL << 60).bytes, 0);
  EXPECT_TRUE(same_bytes(part(download(memory), 0, 100), part(bytes(), 900, 100)));
  EXPECT_EQ(download(memory)[100], std::byte{poison});
  EXPECT_TRUE(
      fails_with(ErrorCode::out_of_range, "overflow", [&] { file.read(memory, UINT64_MAX); }));
}

TEST_P(Read, OfAnEmptyFileIsZeroBytes) {
  Buffer memory{0, target()};
  const Report report = file_with({}).read(memory, 0, {.checksum = true});
  EXPECT_EQ(report.bytes, 0);
  EXPECT_EQ(report.crc32c, 0);
  EXPECT_TRUE(report.routes.empty());
}

TEST_P(Read, ReachesOffsetsBeyondFourGibibytes) {
  const File file = file_with({});
  std::ofstream{file.path()}.seekp(5 * gib).write("far out", 7);
  for (const Cache cache : {Cache::keep, Cache::bypass}) {
    Buffer memory{100, target()};
    EXPECT_EQ(file.read(memory, (5 * gib) + 4, {.cache = cache}).bytes, 3);
    EXPECT_EQ(download(memory)[0], std::byte{'o'});
  }
}

TEST_P(Read, IsExactAboveTwoGibibytes) {
  if (fake_driver() != nullptr || gpu_count() == 0) GTEST_SKIP() << "it needs a real GPU";
  const File file = file_with(bytes());
  std::ofstream{file.path(), std::ios::in}.seekp(4 * gib).write(
      reinterpret_cast<const char*>(bytes().data()), 5000);
  Buffer memory = poisoned(file.size(), target());
  const Report report = file.read(memory, 0, {.cache = Cache::bypass, .checksum = true});
  EXPECT_EQ(report.bytes, (4 * gib) + 5000);
  EXPECT_EQ(report.crc32c, crc32c(memory));
  EXPECT_TRUE(same_bytes(download(memory.span().last(5000)), part(bytes(), 0, 5000)));
  EXPECT_TRUE(same_bytes(download(memory.span().subspan(3 * gib, 100)), Bytes(100)));
}

TEST_P(Read, WorksOnTmpfs) {
  const Folder in_memory{"/dev/shm"};
  const File file{in_memory.write("file", bytes()), Mode::read, engine()};
  EXPECT_EQ(check_whole(file).cached_bytes, bytes().size());
  EXPECT_TRUE(has_note(check_whole(file, {.cache = Cache::bypass}), "no cache to bypass"));
}

TEST_P(Read, OutlastsInterruptedAndShortCalls) {
  const File file = file_with(bytes());
  std::atomic<int> calls{0};
  const IoFaults faults{[&](Call, std::uint64_t) {
    const int turn = calls++ % 3;
    return Fault{.error = turn == 0 ? EINTR : 0, .is_short = turn == 1};
  }};
  check_whole(file);
  check_read(file, 5, 9 * mib, 1, {.cache = Cache::bypass});
}

TEST_P(Read, ThatFailsGivesTheRealErrnoOnceAllTasksHaveStopped) {
  const File file = file_with(bytes());
  Buffer memory{bytes().size(), target()};
  const IoFaults faults{
      [](Call, std::uint64_t offset) { return Fault{.error = offset == 4 * mib ? EIO : 0}; }};
  try {
    file.read(memory);
    FAIL() << "the read succeeded";
  } catch (const Error& error) {
    fill(memory, poison);
    EXPECT_EQ(error.details().system_error, EIO);
    EXPECT_EQ(error.details().offset, 4 * mib);
    EXPECT_EQ(error.details().path, file.path());
  }
  std::this_thread::sleep_for(20ms);
  EXPECT_TRUE(same_bytes(download(memory), Bytes(bytes().size(), std::byte{poison})));
}

TEST_P(Read, OfAFileThatShrinksIsAnError) {
  const File file = file_with(bytes());
  EXPECT_TRUE(fails_with(ErrorCode::file_changed, "shrank", [&] {
    read_during(file, [&] { fs::resize_file(file.path(), 5 * mib); });
  }));
}

TEST_P(Read, OfAFileThatSomeoneOverwritesIsAnError) {
  const File file = file_with(bytes());
  fs::last_write_time(file.path(), fs::last_write_time(file.path()) - 1s);
  EXPECT_TRUE(fails_with(ErrorCode::file_changed, "changed", [&] {
    read_during(file, [&] { std::ofstream{file.path(), std::ios::in} << "new"; });
  }));
}

TEST_P(Read, OfAFileThatIsReplacedGivesTheOldBytes) {
  const File file = file_with(bytes());
  read_during(file, [&] { fs::rename(folder().write("new", "new"), file.path()); });
  check_read(file, 0, mib, 0, {.cache = Cache::bypass});
}

TEST_P(Read, IsNotDisturbedByTheEnginesOwnWrites) {
  const File file = file_with(bytes());
  const File again{file.path(), Mode::update, engine()};
  read_during(file, [&] { again.write(part(bytes(), 0, 10), bytes().size()); });
}

TEST_P(ColdRead, LeavesTheFileWarm) {
  const File file = cold_file();
  EXPECT_LT(check_whole(file).cached_bytes, bytes().size());
  EXPECT_EQ(cached_share(file.path()), 1);
  EXPECT_EQ(check_whole(file).cached_bytes, bytes().size());
}

TEST_P(ColdRead, ThatBypassesLeavesItCold) {
  const File file = cold_file();
  EXPECT_EQ(check_whole(file, {.cache = Cache::bypass}).cached_bytes, 0);
  check_read(file, 1, 5 * mib, 2, {.cache = Cache::bypass});
  EXPECT_EQ(cached_share(file.path()), 0);
}

TEST_P(ColdRead, ThatWouldNotFitUsesWhatIsCachedAndAddsNothing) {
  const Folder machine;
  machine.write("proc/meminfo", "MemAvailable: 1024 kB\n");
  use_engine(detail::Access::make_engine({}, platform::SystemFiles{machine.path()}));
  const File file = cold_file();
  const base::Descriptor plain{::open(file.path().c_str(), O_RDONLY | O_CLOEXEC)};
  ::posix_fadvise(plain.get(), 0, 0, POSIX_FADV_RANDOM);
  Bytes start(4 * mib);
  ASSERT_EQ(::read(plain.get(), start.data(), start.size()), std::ssize(start));
  const double share = cached_share(file.path());

  const Report report = check_whole(file);
  EXPECT_TRUE(has_note(report, "would not fit"));
  EXPECT_EQ(report.cached_bytes, start.size());
  EXPECT_EQ(cached_share(file.path()), share);
  check_whole(file, {.cache = Cache::keep});
  EXPECT_EQ(cached_share(file.path()), 1);
}

TEST_P(ColdRead, WorksWhereDirectReadsAreRefused) {
  const File file = cold_file();
  const IoFaults faults{[](Call call, std::uint64_t) {
    thread_local bool is_second_try = true;
    if (call == Call::read) is_second_try = !is_second_try;
    return Fault{.error = call == Call::read && !is_second_try ? EINVAL : 0};
  }};
  EXPECT_TRUE(
      has_note(check_read(file, 0, 8 * mib, 0, {.cache = Cache::bypass}), "O_DIRECT was refused"));
}

TEST_F(EngineTest, MemoryThatCannotBeWrittenIsAnErrorAndNoSignal) {
  const File file = file_with(random_bytes(mib));
  const base::Mapping memory = base::Mapping::anonymous(mib);
  ASSERT_EQ(::mprotect(memory.data(), mib, PROT_READ), 0);
  std::vector<std::uint64_t> offsets(1000);
  for (std::size_t i = 0; i < offsets.size(); ++i) offsets[i] = i * 16;
  for (const Cache cache : {Cache::keep, Cache::bypass}) {
    EXPECT_TRUE(fails_with(ErrorCode::io, "read-only",
                           [&] { file.read(memory.pages(), 1, {.cache = cache}); }));
    EXPECT_TRUE(fails_with(ErrorCode::io, "read-only",
                           [&] { file.gather(memory.pages(), offsets, 8U, {.cache = cache}); }));
  }
}

}  // namespace
}  // namespace headrace::read_test
