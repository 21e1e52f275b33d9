#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>

#include "base/mapping.hpp"
#include "support/test.hpp"

namespace headrace::write_test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

using Write = TargetTest;
INSTANTIATE_TEST_SUITE_P(On, Write, TargetTest::targets(), TargetTest::name);

const Bytes& bytes() {
  static const Bytes shared = random_bytes((17 * mib) + 123, 2);
  return shared;
}

TEST_P(Write, MakesANewFileCachedOrDurable) {
  const Buffer memory = upload(bytes(), target());
  for (const bool durable : {false, true}) {
    const File file{folder() / "new", Mode::write, engine()};
    const Report report = file.write(memory, 0, {.durable = durable, .checksum = true});
    EXPECT_TRUE(went_by(report, route_or_host("staged")));
    EXPECT_EQ(report.crc32c, reference_crc(bytes()));
    EXPECT_EQ(file.size(), bytes().size());
    if (folder().is_on_disk()) {
      EXPECT_NEAR(cached_share(file.path()), durable ? 0 : 1, 0.01);
    }
    EXPECT_TRUE(same_bytes(contents_of(file.path()), bytes()));
  }
}

TEST_P(Write, TouchesNoNeighbourAtAnyOffsetLengthAndAddress) {
  Bytes expected = random_bytes(5 * mib, 3);
  const File file = file_with(expected, Mode::update);
  const Buffer memory = upload(bytes(), target());
  std::size_t lead = 0;
  for (const Cache cache : {Cache::keep, Cache::bypass}) {
    for (const std::size_t offset : {0UL, 4095UL, (2 * mib) + 1, 6 * mib}) {
      for (const std::size_t length : {1UL, 4097UL, 128 * kib, (11 * mib) + 5}) {
        lead = (lead + 1365) % 4096;
        file.write(memory.span().subspan(lead, length), offset, {.cache = cache});
        expected.resize(std::max(expected.size(), offset + length));
        put(part(bytes(), lead, length), &expected[offset]);
        ASSERT_TRUE(same_bytes(contents_of(file.path()), expected)) << offset << " + " << length;
      }
    }
  }
}

TEST_P(Write, LeavesAnotherWritersPartOfTheSameBlock) {
  const Buffer memory = upload(bytes(), target());
  const File ours{folder() / "shared", Mode::write, engine()};
  const File theirs{ours.path(), Mode::update, Engine{}};
  constexpr std::size_t length = (128 * kib) + 1000;
  constexpr std::size_t parts = 20;
  std::vector<Transfer> writes;
  writes.reserve(parts);
  for (std::size_t i = 0; i < parts; ++i) {
    writes.push_back(
        (i % 2 == 0 ? ours : theirs)
            .write_async(memory.span().subspan(i * length, length), i * length, {.durable = true}));
  }
  for (const Transfer& write : writes) write.wait();
  EXPECT_TRUE(same_bytes(contents_of(ours.path()), part(bytes(), 0, parts * length)));
}

TEST_P(Write, WorksOnTmpfs) {
  const Folder in_memory{"/dev/shm"};
  const File file{in_memory / "file", Mode::write, engine()};
  const Buffer memory = upload(bytes(), target());
  file.write(memory, 0, {.durable = true});
  EXPECT_TRUE(same_bytes(contents_of(file.path()), bytes()));
}

TEST_P(Write, OntoADiskThatFillsIsAnError) {
  const Buffer memory = upload(bytes(), target());
  const IoFaults faults{[](Call call, std::uint64_t offset) {
    const bool is_full = call == Call::kernel_copy || (call == Call::write && offset >= 8 * mib);
    return Fault{.error = is_full ? ENOSPC : call == Call::allocate ? EOPNOTSUPP : 0};
  }};
  for (const bool durable : {false, true}) {
    const File file{folder() / "new", Mode::write, engine()};
    EXPECT_TRUE(fails_with(ErrorCode::no_space, "No space",
                           [&] { file.write(memory, 0, {.durable = durable}); }));
  }
}

TEST_P(Write, ThatCannotBeSyncedIsNeverCalledDurable) {
  const File file{folder() / "new", Mode::write, engine()};
  const Buffer memory = upload(part(bytes(), 0, 100), target());
  const auto write_durably = [&] { file.write(memory, 0, {.durable = true}); };
  {
    const IoFaults faults{Call::sync, EIO};
    file.write(memory);
    EXPECT_TRUE(fails_with(ErrorCode::io, "cannot sync", write_durably));
  }
  EXPECT_TRUE(fails_with(ErrorCode::io, "cannot sync", write_durably));
}

TEST_P(Write, ThatMakesNoSenseIsRefusedWithTheFileUnchanged) {
  const Bytes before = random_bytes(100);
  const File file = file_with(before, Mode::update);
  const Buffer memory = upload(part(bytes(), 0, 100), target());
  EXPECT_TRUE(fails_with(ErrorCode::permission_denied, "reading only",
                         [&] { File{file.path()}.write(memory); }));
  EXPECT_TRUE(
      fails_with(ErrorCode::out_of_range, "overflow", [&] { file.write(memory, INT64_MAX - 50); }));
  const std::vector<std::uint64_t> offsets{500, 0, 509};
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "offset 509: two ranges",
                         [&] { file.scatter(memory, offsets, 10U); }));
  const File again{file.path(), Mode::update, engine()};
  const std::vector<ConstExtent> twice{{&file, 0, 10, memory.data()},
                                       {&again, 5, 10, memory.data()}};
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "overlap", [&] { engine().write(twice); }));
  EXPECT_TRUE(same_bytes(contents_of(file.path()), before));
}

TEST_F(EngineTest, AWriteLargerThanTheDiskIsRefusedWithTheFileUnchanged) {
  const Folder in_memory{"/dev/shm"};
  const File file{in_memory / "file", Mode::write, engine()};
  const std::uint64_t size = fs::space(in_memory.path()).capacity + gib;
  const Buffer memory{gib, Device::host()};
  std::vector<ConstExtent> extents;
  for (std::uint64_t at = 0; at < size; at += gib)
    extents.push_back({&file, at, gib, memory.data()});
  EXPECT_TRUE(fails_with(ErrorCode::no_space, "the disk has", [&] { engine().write(extents); }));
  EXPECT_EQ(file.size(), 0);
}

TEST_F(EngineTest, AWritePastTheFileSizeLimitIsAnErrorAndNoSignal) {
  const File file{folder() / "new", Mode::write, engine()};
  rlimit before{};
  ::getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{.rlim_cur = mib, .rlim_max = before.rlim_max};
  ::setrlimit(RLIMIT_FSIZE, &small);
  EXPECT_TRUE(fails_with(ErrorCode::no_space, "ulimit -f", [&] { file.write(bytes()); }));
  EXPECT_TRUE(fails_with(ErrorCode::no_space, "ulimit -f",
                         [&] { file.write(part(bytes(), 0, 10), 2 * mib); }));
  ::setrlimit(RLIMIT_FSIZE, &before);
}

TEST_F(EngineTest, AWriteFromMemoryThatCannotBeReadIsAnErrorAndNoSignal) {
  const File file{folder() / "new", Mode::write, engine()};
  const base::Mapping memory = base::Mapping::anonymous(mib);
  ASSERT_EQ(::mprotect(memory.data() + (mib / 2), mib / 2, PROT_NONE), 0);
  for (const bool durable : {false, true}) {
    EXPECT_TRUE(fails_with(ErrorCode::io, "Bad address", [&] {
      file.write(memory.pages().subspan(1), 0, {.durable = durable});
    }));
  }
}

class Replace : public EngineTest {
 protected:
  [[nodiscard]] fs::path path() const { return folder() / "model"; }
  [[nodiscard]] File written() const {
    File file{path(), Mode::replace, engine()};
    file.write(bytes());
    return file;
  }
  [[nodiscard]] bool is_as_before() const {
    return contents_of(path()).size() == 3 && folder().names() == Names{"model"};
  }
  void SetUp() override { folder().write("model", "old"); }
};

TEST_F(Replace, ShowsTheOldFileUntilTheCommitAndKeepsItsMode) {
  ASSERT_EQ(::chmod(path().c_str(), 0640), 0);
  const File file = written();
  EXPECT_EQ(contents_of(path()).size(), 3);
  file.commit();
  EXPECT_TRUE(same_bytes(contents_of(path()), bytes()));
  EXPECT_EQ(fs::status(path()).permissions(), fs::perms{0640});
  EXPECT_EQ(folder().names(), Names{"model"});
  EXPECT_TRUE(fails_with(ErrorCode::permission_denied, "committed", [&] { file.write(bytes()); }));
}

TEST_F(Replace, HonoursTheUmaskForANewFile) {
  fs::remove(path());
  const mode_t before = ::umask(0027);
  written().commit();
  ::umask(before);
  EXPECT_EQ(fs::status(path()).permissions(), fs::perms{0640});
}

TEST_F(Replace, LeavesALinksTargetAlone) {
  fs::rename(path(), folder() / "blob");
  fs::create_symlink("blob", path());
  written().commit();
  EXPECT_EQ(contents_of(folder() / "blob").size(), 3);
  EXPECT_TRUE(same_bytes(contents_of(path()), bytes()));
}

TEST_F(Replace, WithNoCommitLeavesNothing) {
  EXPECT_EQ(written().size(), bytes().size());
  EXPECT_TRUE(is_as_before());
}

TEST_F(Replace, IsRefusedAfterAFailedWrite) {
  {
    const File file = written();
    const IoFaults faults{Call::write, EIO};
    EXPECT_TRUE(fails_with(ErrorCode::io, "write", [&] { file.write(part(bytes(), 0, 10)); }));
    EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "failed", [&] { file.commit(); }));
  }
  EXPECT_TRUE(is_as_before());
}

TEST_F(Replace, IsRefusedWhileAWriteIsInFlight) {
  const File file = written();
  std::promise<void> go;
  const IoFaults faults{[waiting = go.get_future().share()](Call call, std::uint64_t) {
    if (call == Call::write) waiting.wait();
    return Fault{};
  }};
  const Transfer write = file.write_async(part(bytes(), 0, 10));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "in flight", [&] { file.commit(); }));
  go.set_value();
  write.wait();
  file.commit();
  EXPECT_TRUE(same_bytes(contents_of(path()), bytes()));
}

TEST_F(Replace, ThatCannotBeSyncedKeepsTheOldFile) {
  const IoFaults faults{Call::sync, EIO};
  EXPECT_TRUE(fails_with(ErrorCode::io, "replace", [&] { written().commit(); }));
  EXPECT_TRUE(is_as_before());
}

using ForkedReplace = Replace;

TEST_F(ForkedReplace, KilledAtAnyMomentLeavesTheOldFileOrTheNew) {
  const Bytes& whole = bytes();
  for (auto delay = 0ms; delay < 100ms; delay += 1ms + delay / 2) {
    const pid_t child = ::fork();
    if (child == 0) {
      for (;;) written().commit();
    }
    std::this_thread::sleep_for(delay);
    ::kill(child, SIGKILL);
    int status = 0;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(WTERMSIG(status), SIGKILL);
    const Bytes found = contents_of(path());
    EXPECT_TRUE(found.size() == 3 || same_bytes(found, whole));
  }
}

}  // namespace
}  // namespace headrace::write_test
