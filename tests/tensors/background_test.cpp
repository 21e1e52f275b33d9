#include <fcntl.h>
#include <sys/file.h>
#include <sys/wait.h>

#include "base/descriptor.hpp"
#include "support/models.hpp"
#include "tensors/save/background_saves.hpp"
#include "tensors/save/snapshot.hpp"

namespace headrace::background_test {
namespace {

using tensors::snapshot_memory;

constexpr std::size_t size = (3 * mib) + 1;

class Background : public TargetTest {
 protected:
  void TearDown() override {
    hold_ = {};
    tensors::BackgroundSaves::instance().wait_for("/", {});
    free_snapshot_memory();
  }

  /// Saves memory that is all `letter`, and spoils it as soon as the call returns.
  PendingSave save_letter(char letter, const SaveOptions& options = {}) {
    Buffer memory{size, target()};
    fill(memory, static_cast<std::uint8_t>(letter));
    const std::string name = "w";
    PendingSave pending =
        save_async(folder().path(), std::vector<TensorWrite>{{name, DType::uint8, {size}, memory}},
                   options, engine());
    fill(memory, '?');
    return pending;
  }

  [[nodiscard]] bool holds(char letter) const {
    return loaded(Model{folder().path(), engine()}, "w") == std::string(size, letter);
  }

  /// Plays another saver, so that ours cannot end.
  void hold_folder() {
    hold_ = base::Descriptor{::open(folder().path().c_str(), O_RDONLY)};
    ASSERT_EQ(::flock(hold_.get(), LOCK_EX), 0);
  }
  void release_folder() { hold_ = {}; }

 private:
  base::Descriptor hold_;
};

INSTANTIATE_TEST_SUITE_P(, Background, TargetTest::targets(), TargetTest::name);

TEST_P(Background, ReturnsBeforeTheDiskAndEndsInCallOrder) {
  hold_folder();
  const PendingSave first = save_letter('a');
  for (const char letter : {'b', 'c', 'd'}) save_letter(letter);
  const PendingSave last = save_letter('e');
  EXPECT_FALSE(first.wait_for(10ms));
  release_folder();
  EXPECT_EQ(last.wait().bytes, size);
  EXPECT_TRUE(first.done());
  EXPECT_EQ(last.progress().bytes, size);
  EXPECT_TRUE(holds('e'));
}

TEST_P(Background, ReusesItsSnapshotUntilThatIsFreed) {
  save_letter('a').wait();
  const std::uint64_t kept = snapshot_memory();
  EXPECT_GE(kept, size);
  save_letter('b').wait();
  EXPECT_EQ(snapshot_memory(), kept);
  free_snapshot_memory();
  EXPECT_EQ(snapshot_memory(), 0U);
  EXPECT_TRUE(holds('b'));
}

TEST_P(Background, PastTheLimitItWaitsForEarlierSavesOrForItsOwn) {
  hold_folder();
  const PendingSave first = save_letter('a');
  save_letter('b', {.snapshot_limit = 4 * mib, .on_progress = [&](Progress) { release_folder(); }});
  EXPECT_LE(snapshot_memory(), 4 * mib);
  const PendingSave third = save_letter('c', {.snapshot_limit = mib});
  EXPECT_TRUE(third.done());
  EXPECT_TRUE(has_note(third.wait(), "waited for the disk"));
  EXPECT_TRUE(holds('c'));
}

TEST_P(Background, KeptMemoryIsFreedWhereItWouldPassALowerLimit) {
  hold_folder();
  save_letter('a');
  const PendingSave second = save_letter('b');
  release_folder();
  second.wait();
  EXPECT_GE(snapshot_memory(), 2 * size);
  save_letter('c', {.snapshot_limit = 4 * mib}).wait();
  EXPECT_LE(snapshot_memory(), 4 * mib);
  EXPECT_TRUE(holds('c'));
}

TEST_P(Background, OneThatIsCancelledOrFailsLeavesTheModelAndTheOrderWhole) {
  save_letter('a').wait();
  hold_folder();
  const PendingSave cancelled = save_letter('b');
  cancelled.cancel();
  EXPECT_TRUE(fails_with(ErrorCode::cancelled, "cancelled", [&] { cancelled.wait(); }));
  release_folder();
  const IoFaults faults{Call::write, ENOSPC};
  EXPECT_TRUE(fails_with(ErrorCode::no_space, "space", [&] { save_letter('c').wait(); }));
  EXPECT_TRUE(holds('a'));
}

TEST_P(Background, TheSnapshotFollowsTheStream) {
  if (target().is_host()) GTEST_SKIP() << "the host has no streams";
  const Stream stream{target()};
  Buffer memory = poisoned(size, target());
  fill(memory, 's', stream);
  save_async(folder().path(), std::vector<TensorWrite>{{"w", DType::uint8, {size}, memory}},
             {.stream = stream}, engine())
      .wait();
  EXPECT_TRUE(holds('s'));
}

TEST_F(EngineTest, ForkedChildThatExitsFinishesItsSave) {
  const Bytes data = random_bytes(size);
  std::fflush(stdout);
  const pid_t child = ::fork();
  if (child == 0) {
    save_async(folder() / "m", std::vector<TensorWrite>{{"w", DType::uint8, {size}, data}}, {},
               engine());
    std::exit(0);
  }
  ::waitpid(child, nullptr, 0);
  EXPECT_TRUE(loaded(Model{folder() / "m", engine()}, "w") == as_text(data));
}

}  // namespace
}  // namespace headrace::background_test
