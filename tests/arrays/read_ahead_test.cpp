#include "arrays/read_ahead.hpp"

#include "support/test.hpp"

namespace headrace::read_ahead_test {
namespace {

using Reads = arrays::ReadAhead<Bytes>;

class ReadAhead : public EngineTest {
 protected:
  static constexpr std::size_t size = 4 * kib;

  [[nodiscard]] Reads::Read start(std::size_t block) const {
    Bytes memory(size);
    Transfer transfer = file_.read_async(memory, block * size, {.cache = Cache::keep});
    return {std::move(memory), std::move(transfer)};
  }

  [[nodiscard]] auto block(std::size_t number) const { return part(bytes_, number * size, size); }

 private:
  Bytes bytes_ = random_bytes(5 * size);
  File file_ = file_with(bytes_);
};

TEST_F(ReadAhead, GivesReadsInOrderAndHoldsNoMoreThanItsLimit) {
  Reads reads{3};
  std::size_t started = 0;
  for (std::size_t taken = 0; taken < 5; ++taken) {
    while (started < 5 && reads.try_start([&] { return start(started); })) ++started;
    EXPECT_EQ(started, std::min<std::size_t>(taken + 3, 5));
    const auto [memory, report] = reads.take();
    EXPECT_TRUE(same_bytes(memory, block(taken)));
    EXPECT_EQ(report.bytes, size);
  }
  EXPECT_TRUE(reads.empty());
}

TEST_F(ReadAhead, AReadThatCannotStartThrowsInItsTurn) {
  const auto refuse = []() -> Reads::Read {
    throw Error{{.code = ErrorCode::out_of_range, .operation = "read", .cause = "no such block"}};
  };
  Reads reads{3};
  ASSERT_TRUE(reads.try_start([&] { return start(0); }));
  EXPECT_FALSE(reads.try_start(refuse));
  EXPECT_TRUE(same_bytes(reads.take().first, block(0)));
  EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "no such block",
                         [&] { std::ignore = reads.try_start(refuse); }));
}

using ReadAheadOnGpu = FakeGpuTest;

TEST_F(ReadAheadOnGpu, DroppingItCancelsTheReadsInFlight) {
  const File file = file_with(random_bytes(kib));
  Buffer memory = poisoned(kib, gpu);
  const Stream stream{gpu};
  Gate gate{stream};
  {
    Reads reads{1};
    ASSERT_TRUE(reads.try_start(
        [&] { return Reads::Read{{}, file.read_async(memory, 0, {.stream = stream})}; }));
  }
  gate.open();
  stream.synchronize();
  EXPECT_TRUE(same_bytes(download(memory), Bytes(kib, std::byte{poison})));
}

}  // namespace
}  // namespace headrace::read_ahead_test
