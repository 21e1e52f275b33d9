// What becomes of an engine when its process forks or exits.

#include <sys/wait.h>

#include <cstdlib>
#include <thread>

#include "support/test.hpp"
#include "support/turnstile.hpp"

namespace headrace::process_test {
namespace {

using Processes = TargetTest;
INSTANTIATE_TEST_SUITE_P(On, Processes, TargetTest::targets(), TargetTest::name);

const Bytes& bytes() {
  static const Bytes shared = random_bytes(16 * mib, 9);
  return shared;
}

TEST_P(Processes, AForkedChildReadsToTheHostAndIsToldThatTheGpuIsNotItsOwn) {
  const File file = file_with(bytes());
  Buffer memory{bytes().size(), target()};
  const std::vector<std::uint64_t> rows{900000, 0, 500000};
  file.gather(memory, rows, 100U, {.cache = Cache::bypass});  // So that there is a ring to inherit.
  Turnstile turnstile;
  std::optional<Transfer> read = file.read_async(memory);
  turnstile.await_arrival();

  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(60);
    Bytes host(mib);
    EXPECT_TRUE(engine().counters().empty());
    file.read(host);
    EXPECT_TRUE(same_bytes(host, part(bytes(), 0, mib)));
    file.gather(host, rows, 100U, {.cache = Cache::bypass});
    EXPECT_TRUE(same_bytes(part(host, 0, 100), part(bytes(), rows[0], 100)));
    EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "forked", [&] { read->wait(); }));
    if (!target().is_host()) {
      EXPECT_TRUE(fails_with(ErrorCode::no_device, "forked", [&] { file.read(memory); }));
      EXPECT_TRUE(fails_with(ErrorCode::no_device, "forked", [&] { fill(memory, 0); }));
      EXPECT_TRUE(fails_with(ErrorCode::no_device, "forked", [&] { download(memory); }));
      EXPECT_TRUE(fails_with(ErrorCode::no_device, "forked", [&] { (void)crc32c(memory); }));
      EXPECT_TRUE(fails_with(ErrorCode::no_device, "forked", [] { const Buffer more{1, gpu}; }));
    }
    read.reset();
    memory = {};
    std::fflush(stdout);
    ::_exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  turnstile.open();
  read->wait();
  EXPECT_TRUE(same_bytes(download(memory), bytes()));
}

TEST_F(EngineTest, ForkedChildThatExitsFinishesItsWrites) {
  const Bytes whole = random_bytes(16 * mib);  // Not a static, which exit would destroy first.
  std::fflush(stdout);
  const pid_t child = ::fork();
  if (child == 0) {
    const Transfer write =
        File{folder() / "out", Mode::write, engine()}.write_async(whole, 0, {.durable = true});
    std::exit(0);
  }
  ::waitpid(child, nullptr, 0);
  EXPECT_TRUE(same_bytes(contents_of(folder() / "out"), whole));
}

[[noreturn]] void exit_in_flight(const File& file, Device device) {
  static Buffer memory{2 * bytes().size(), device};
  static const IoFaults slow{[](Call, std::uint64_t) {
    std::this_thread::sleep_for(20ms);
    return Fault{};
  }};
  const Transfer read = file.read_async(memory.span().first(bytes().size()));
  const Transfer queued =
      file.read_async(memory.span().last(bytes().size()), 0, {.enqueue = !device.is_host()});
  std::exit(7);
}

TEST_P(Processes, MayExitWithTransfersInFlight) {
  EXPECT_EXIT(
      {
        const File file = file_with(bytes());
        std::filesystem::remove_all(folder().path());
        exit_in_flight(file, target());
      },
      testing::ExitedWithCode(7), "^$");
}

}  // namespace
}  // namespace headrace::process_test
