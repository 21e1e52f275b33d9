#include "storage/local/replacement.hpp"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <deque>
#include <thread>

#include "cuda/cufile.hpp"
#include "storage/local/locked_folder.hpp"
#include "support/test.hpp"
#include "transfer/access.hpp"

namespace headrace::replacement_test {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using storage::Replacement;

/// Runs `work` on a thread for which the kernel refuses O_TMPFILE, as NFS and Lustre do.
void without_nameless_files(const std::function<void()>& work) {
  std::thread{[&] {
    auto steps = std::to_array<sock_filter>({
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_TMPFILE & ~O_DIRECTORY, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    });
    const sock_fprog filter{steps.size(), steps.data()};
    ASSERT_EQ(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ASSERT_EQ(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
    work();
  }}.join();
}

void replace(const fs::path& path) {
  Replacement replacement{path};
  replacement.publish(replacement.create(), storage::Withstands::kill);
}

/// Kills a process from within `work`, while a child that it has forked lives on.
class KilledParent {
 public:
  explicit KilledParent(const std::function<void(const std::function<void()>& die)>& work) {
    std::array<int, 2> alive{};
    std::array<int, 2> started{};
    EXPECT_EQ(::pipe(alive.data()) | ::pipe(started.data()), 0);
    keeps_child_ = base::Descriptor{alive[1]};
    char byte = 0;
    const pid_t parent = ::fork();
    if (parent == 0) {
      keeps_child_ = {};
      work([&] {
        if (::fork() == 0 && ::write(started[1], "", 1) == 1)
          std::ignore = ::read(alive[0], &byte, 1);
        std::raise(SIGKILL);
      });
      ::_exit(1);
    }
    for (const int end : {alive[0], started[1]}) ::close(end);
    EXPECT_EQ(::read(base::Descriptor{started[0]}.get(), &byte, 1), 1);
    ::waitpid(parent, nullptr, 0);
  }

 private:
  base::Descriptor keeps_child_;
};

TEST(NamedReplacement, IsPrivateUntilItGetsTheUmasksOrTheInheritedMode) {
  const Folder folder;
  fs::permissions(folder.write("previous", "old"), fs::perms{0604});
  const mode_t before = ::umask(0027);
  without_nameless_files([&] {
    for (const auto& [previous, mode] : {std::pair{"absent", 0640U}, {"previous", 0604U}}) {
      Replacement replacement{folder / "new"};
      const base::Descriptor file = replacement.create();
      if (const auto inherited = storage::Permissions::of(folder / previous)) {
        replacement.inherit_permissions(*inherited);
      }
      ASSERT_EQ(folder.names().size(), 2);
      EXPECT_EQ(fs::status(folder / folder.names().front()).permissions(), fs::perms{0600});
      replacement.publish(file);
      EXPECT_EQ(folder.names(), (Names{"new", "previous"}));
      EXPECT_EQ(fs::status(folder / "new").permissions(), fs::perms{mode});
      fs::remove(folder / "new");
    }
  });
  ::umask(before);
}

TEST(NamedReplacement, OutlivesOtherSavesAndLeavesNothingWhenDropped) {
  const Folder folder;
  without_nameless_files([&] {
    Replacement live{folder / "live"};
    const base::Descriptor file = live.create();
    replace(folder / "other");
    live.publish(file);
    std::ignore = Replacement{folder / "dropped"}.create();
  });
  EXPECT_EQ(folder.names(), (Names{"live", "other"}));
}

TEST(Leftovers, OnlyHeadracesOwnNamesAreRemoved) {
  const Folder folder;
  const Names kept{".headrace-0123456789abcdef.tmp.bak", ".headrace-notes.tmp", "new"};
  for (const std::string& name : kept) folder.write(name, "x");
  folder.write(".headrace-0123456789abcdef.tmp", "x");
  fs::last_write_time(folder / ".headrace-0123456789abcdef.tmp",
                      fs::file_time_type::clock::now() - 48h);
  replace(folder / "new");
  EXPECT_EQ(folder.names(), kept);
}

TEST(Leftovers, ALargeFolderIsNotSearchedForEveryFile) {
  const Folder folder;
  for (int i = 0; i < 300; ++i) folder.write(std::to_string(i), "");
  replace(folder / "0");
  const fs::path leftover = folder.write(".headrace-0123456789abcdef.tmp", "x");
  fs::last_write_time(leftover, fs::file_time_type::clock::now() - 48h);
  replace(folder / "0");
  EXPECT_TRUE(fs::exists(leftover));
  for (int i = 0; i < 30; ++i) replace(folder / "0");
  EXPECT_FALSE(fs::exists(leftover));
}

TEST(ForkedChild, DoesNotKeepItsKilledParentsFileFromBeingRemoved) {
  const Folder folder;
  const KilledParent killed{[&](const auto& die) {
    Replacement replacement{folder / "model"};
    std::ignore = replacement.name(replacement.create());
    die();
  }};
  EXPECT_EQ(folder.names().size(), 1);
  replace(folder / "other");
  EXPECT_EQ(folder.names(), Names{"other"});
}

TEST(ForkedChild, DoesNotKeepItsKilledParentsFolderLocked) {
  const Folder folder;
  const KilledParent killed{[&](const auto& die) {
    storage::LockedFolder locked{folder.path()};
    if (locked.try_lock()) die();
  }};
  EXPECT_TRUE(storage::LockedFolder{folder.path()}.try_lock());
}

constexpr std::size_t large_group = 1'000'000;

/// More than are cached, so that the first is closed. Each holds its own name.
std::deque<storage::LocalFile> write_large_group(const Folder& folder) {
  std::deque<storage::LocalFile> files;
  storage::IoContext io{2 * storage::block_size};
  for (int i = 0; i < 40; ++i) {
    std::string name = std::to_string(i);
    auto& file = files.emplace_back(folder / name, std::make_unique<Replacement>(folder / name));
    file.set_group_size(large_group);
    const storage::Segment bytes{0, reinterpret_cast<std::byte*>(name.data()), name.size()};
    file.write({&bytes, 1}, {}, io);
  }
  return files;
}

void check_large_group() {
  const Folder folder;
  std::ignore = write_large_group(folder);
  EXPECT_EQ(folder.names(), Names{});

  auto files = write_large_group(folder);
  replace(folder / "0");  // It removes leftovers, and must not take the closed files for those.
  for (storage::LocalFile& file : files) file.commit(storage::Withstands::kill);
  EXPECT_EQ(folder.names().size(), files.size());
  for (const std::string& name : folder.names()) {
    EXPECT_TRUE(same_bytes(contents_of(folder / name), std::as_bytes(std::span{name})));
  }

  const Folder other;
  const KilledParent killed{[&](const auto& die) {
    const auto unfinished = write_large_group(other);
    die();
  }};
  EXPECT_GE(other.names().size(), files.size());
  replace(other / "next");
  EXPECT_EQ(other.names(), Names{"next"});
}

TEST(LargeGroup, IsCommittedOrLeavesNothingBehind) { check_large_group(); }

TEST(LargeGroup, NeedsNoNamelessFiles) { without_nameless_files(check_large_group); }

TEST(LargeGroup, ReopensOnlyTheFileThatWasFirstOpened) {
  const Folder folder;
  std::deque<storage::LocalFile> files;
  for (int i = 0; i < 40; ++i) {
    files.emplace_back(folder.write(std::to_string(i), "old"), O_RDONLY)
        .set_group_size(large_group);
  }
  const auto time = fs::last_write_time(folder / "0");
  for (const char* name : {"0", "1", "2"}) fs::remove(folder / name);
  fs::last_write_time(folder.write("0", "new"), time);  // It may get the same inode number too.
  fs::create_directory(folder / "2");
  folder.write("3", "longer");
  for (std::size_t i = 0; i < 4; ++i) {
    EXPECT_TRUE(fails_with(ErrorCode::file_changed, "while it was closed",
                           [&] { std::ignore = files[i].open(); }));
  }
  EXPECT_EQ(files[4].open()->version().size, 3);
}

using Closing = EngineTest;

TEST_F(Closing, ThrowsTheErrorOfADroppedWriteButNotOneThatWasHeard) {
  const Bytes data = random_bytes(10);
  const IoFaults faults{Call::write, EIO};
  File dropped{folder() / "a", Mode::write, engine()};
  std::ignore = dropped.write_async(data);
  EXPECT_TRUE(fails_with(ErrorCode::io, "write", [&] { dropped.close(); }));
  dropped.close();

  File heard{folder() / "b", Mode::write, engine()};
  EXPECT_TRUE(fails_with(ErrorCode::io, "write", [&] { heard.write_async(data).wait(); }));
  std::ignore = heard.write_async(data, 0, {.on_done = [](const Report&, const auto&) {}});
  heard.close();
}

TEST_F(Closing, LeavesAReplacementOpenForItsCommit) {
  const Bytes data = random_bytes(10);
  File file{folder() / "new", Mode::replace, engine()};
  file.write(data);
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "commit()", [&] { file.close(); }));
  file.commit();
  file.close();
  EXPECT_EQ(contents_of(folder() / "new"), data);
}

class SaveByCuFile : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (has_ended()) return;
    if (!base::SharedLibrary{"libcufile.so.0"}.is_loaded()) {
      skip_for_hardware("there is no libcufile");
    }
  }

  void TearDown() override {
    use_engine(Engine{});
    GpuTest::TearDown();
  }

  void check_save(const Folder& place, Route route) {
    const Bytes data = random_bytes(3 * mib);
    const Buffer memory = upload(data, gpu);
    const std::vector<TensorWrite> writes{{"w", DType::uint8, {data.size()}, memory}};
    const Report report = save(place / "m.safetensors", writes, {.route = route}, engine());
    EXPECT_GT(report.routes.at(std::string{to_string(route)}), 2 * mib);
    EXPECT_EQ(place.names(), Names{"m.safetensors"});
    const Bytes stored = contents_of(place / "m.safetensors");
    EXPECT_TRUE(same_bytes(std::span{stored}.last(data.size()), data));
  }
};

TEST_F(SaveByCuFile, WorksInCompatMode) { check_save(Folder{"/dev/shm"}, Route::cufile_compat); }

TEST_F(SaveByCuFile, TakesTheRouteGdsWhereThatIsProved) {
  using Count = long (*)();
  const Count is_fake = cuda::cufile().library.optional("headrace_fake_cufile_resources");
  if (is_fake == nullptr) GTEST_SKIP() << "it needs the fake cuFile";
  if (!folder().is_on_disk()) GTEST_SKIP() << "files here cannot be cold";
  const Folder machine;
  machine.write("proc/driver/nvidia-fs/version", "2.25");
  machine.write("dev/nvidia-fs0", "");
  use_engine(detail::Access::make_engine({}, platform::SystemFiles{machine.path()}));
  check_save(folder(), Route::gds);
}

}  // namespace
}  // namespace headrace::replacement_test
