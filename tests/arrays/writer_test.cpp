#include <thread>

#include "cuda/ordering.hpp"
#include "support/models.hpp"

namespace headrace::writer_test {
namespace {

Rows rows_of(std::span<const std::byte> memory) {
  return {DType::uint16, {memory.size() / 4, 2}, memory};
}

class Writing : public TargetTest {
 protected:
  [[nodiscard]] std::filesystem::path path() const { return folder() / "out.npy"; }
};
INSTANTIATE_TEST_SUITE_P(, Writing, TargetTest::targets(), TargetTest::name);

TEST_P(Writing, RowsOfAnySizeAreJoinedAndAppearAtTheCommit) {
  const Bytes bytes = random_bytes(1'000'000);
  const Buffer memory = upload(bytes, target());
  Writer writer{path(), {.write_behind = 512 * kib}, engine()};
  std::size_t at = 0;
  for (const std::size_t size : {4U, 0U, 4000U, 900'000U, 95'996U}) {
    writer.append(rows_of(memory.span().subspan(std::exchange(at, at + size), size)));
  }
  EXPECT_EQ(writer.progress().total_bytes, bytes.size());
  EXPECT_TRUE(folder().names().empty());
  EXPECT_EQ(writer.commit().bytes, bytes.size());

  const Bytes file = contents_of(path());
  EXPECT_TRUE(as_text(file).substr(10).starts_with(
      "{'descr': '<u2', 'fortran_order': False, 'shape': (250000, 2), }  "));
  EXPECT_TRUE(same_bytes(std::span{file}.subspan(4096), bytes));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "committed", [&] { writer.commit(); }));
}

TEST_P(Writing, RowsThatAreRefusedLeaveTheWriterAsItWas) {
  const Buffer memory = upload(random_bytes(8), target());
  Writer writer{path(), {}, engine()};
  const auto refuses = [&](ErrorCode code, std::string_view words, const Rows& rows) {
    return fails_with(code, words, [&] { writer.append(rows); });
  };
  EXPECT_TRUE(refuses(ErrorCode::unsupported, "bfloat16", {DType::bfloat16, {4}, memory}));
  writer.append(rows_of(memory));
  constexpr auto invalid = ErrorCode::invalid_argument;
  EXPECT_TRUE(refuses(invalid, "are uint16 of shape [2, 2]", {DType::int16, {2, 2}, memory}));
  EXPECT_TRUE(refuses(invalid, "shape [1, 4]", {DType::uint16, {1, 4}, memory}));
  EXPECT_TRUE(refuses(invalid, "have 8 bytes", {DType::uint16, {3, 2}, memory}));
  writer.commit();
  EXPECT_EQ(loaded(Model{path(), engine()}, "out"), as_text(download(memory)));
}

TEST_P(Writing, AfterAnyFailureThePathKeepsWhatItHad) {
  const Buffer memory = upload(random_bytes(8192), target());
  folder().write("out.npy", "old");
  for (const Call failing : {Call::write, Call::sync}) {
    Writer writer{path(), {.write_behind = 4 * kib}, engine()};
    {
      const IoFaults full{failing, ENOSPC};
      EXPECT_TRUE(fails_with(ErrorCode::no_space, "out.npy", [&] {
        writer.append(rows_of(memory));
        writer.commit();
      }));
    }
    EXPECT_TRUE(fails_with(ErrorCode::no_space, "out.npy", [&] { writer.commit(); }));
    EXPECT_EQ(folder().names(), std::vector<std::string>{"out.npy"});
  }
  Writer{path(), {}, engine()}.append(rows_of(memory));
  EXPECT_EQ(as_text(contents_of(path())), "old");
}

using WritingOnGpu = GpuTest;

TEST_F(WritingOnGpu, AppendFollowsItsStreamWithoutWaitingAndTheMemoryMayBeReused) {
  const Stream own{gpu};
  for (const auto stream : {std::optional{own.view()}, std::optional<StreamView>{}}) {
    const StreamView queue = stream.value_or(cuda::default_stream(gpu));
    Buffer memory = poisoned(4096, gpu);
    Writer writer{folder() / "out.npy", {}, engine()};
    Gate gate{queue};
    std::string expected;
    for (const char value : {'a', 'b', 'c'}) {
      fill(memory, static_cast<std::uint8_t>(value), queue);
      writer.append(rows_of(memory), stream);
      expected.append(4096, value);
    }
    fill(memory, 0, queue);
    EXPECT_FALSE(queue.done());
    gate.open();
    writer.commit();
    EXPECT_EQ(loaded(Model{folder() / "out.npy", engine()}, "out"), expected);
  }
}

TEST_F(WritingOnGpu, PinnedRowsAreTakenAfterTheCopyThatFillsThem) {
  const Stream stream{gpu};
  const Bytes bytes = random_bytes(4096);
  const Buffer source = upload(bytes, gpu);
  Buffer pinned = poisoned(4096, gpu, {.kind = MemoryKind::pinned});
  Writer writer{folder() / "out.npy", {}, engine()};
  Gate gate{stream};
  copy(pinned, source, stream);
  const std::jthread opener{[&] {
    std::this_thread::sleep_for(30ms);
    gate.open();
  }};
  writer.append(rows_of(pinned), stream);
  std::ranges::fill(pinned.span(), std::byte{});
  writer.commit();
  EXPECT_EQ(loaded(Model{folder() / "out.npy", engine()}, "out"), as_text(bytes));
}

using WritingOnFake = FakeGpuTest;

TEST_F(WritingOnFake, MemoryStaysWithinWriteBehindHoweverLargeTheRows) {
  const Buffer memory = upload(random_bytes(mib), gpu);
  const long before = fake_driver()->resources().device_bytes;
  Writer writer{folder() / "out.npy", {.write_behind = 64 * kib}, engine()};
  for (std::size_t size = 4; size <= mib; size *= 4) {
    writer.append(rows_of(memory.span().first(size)));
    EXPECT_LE(fake_driver()->resources().device_bytes - before, 64 * 1024);
  }
  writer.commit();
  EXPECT_EQ(fake_driver()->resources().device_bytes, before);
}

}  // namespace
}  // namespace headrace::writer_test
