#include <numeric>
#include <set>
#include <thread>

#include <rapidcheck.h>

#include "arrays/row_cuts.hpp"
#include "cuda/ordering.hpp"
#include "support/models.hpp"
#include "transfer/access.hpp"

namespace headrace::chunks_test {
namespace {

using arrays::RowCuts;
using arrays::RowRange;
using Paths = std::vector<std::filesystem::path>;
using Ranges = std::vector<RowRange>;

Ranges all_of(const RowCuts& cuts) {
  Ranges ranges;
  for (auto rows = cuts.after({}); rows; rows = cuts.after(rows)) ranges.push_back(*rows);
  return ranges;
}

TEST(RowCuts, ChunksAreAsLargeAsTheSizeAllowsAndCrossFiles) {
  EXPECT_EQ(all_of({{3, 3, 10}, 8, {.size = 39}}), (Ranges{{0, 4}, {4, 8}, {8, 10}}));
  EXPECT_EQ(all_of({{10}, 8, {.size = 32, .start = 3, .stop = 9, .overlap = 1}}),
            (Ranges{{3, 7}, {6, 9}}));
}

TEST(RowCuts, AChunkAlwaysHasANewRow) {
  EXPECT_EQ(all_of({{2}, 100, {.size = 1}}), (Ranges{{0, 1}, {1, 2}}));
  EXPECT_EQ(all_of({{4}, 100, {.size = 1, .overlap = 2}}), (Ranges{{0, 3}, {1, 4}}));
  EXPECT_EQ(all_of({{4}, 100, {.size = 1, .overlap = ~0ULL}}), (Ranges{{0, 4}}));
}

TEST(RowCuts, ReadAheadIsCountedInWholeChunks) {
  const auto ahead = [](std::optional<std::uint64_t> bytes) {
    return RowCuts{{1000}, 10, {.size = 105, .read_ahead = bytes}}.ahead();
  };
  EXPECT_EQ((std::array{ahead({}), ahead(0), ahead(399), ahead(gib)}),
            (std::array<std::size_t, 4>{2, 1, 3, 8}));
}

TEST(RowCuts, EachWantedRowIsNewInExactlyOneChunk) {
  EXPECT_TRUE(rc::check([] {
    const auto below = [](std::uint64_t end) {
      return *rc::gen::resize(100, rc::gen::inRange<std::uint64_t>(0, end));
    };
    std::vector<std::uint64_t> ends(1 + below(80));
    std::uint64_t rows = 0;
    for (std::uint64_t& end : ends) end = rows += below(4);
    const std::uint64_t start = below(rows + 1);
    const ChunkOptions options{
        .size = 1 + below(300), .start = start, .stop = start + below(200), .overlap = below(6)};
    const std::uint64_t row_bytes = below(5);
    const RowCuts cuts{ends, row_bytes, options};

    std::uint64_t reached = start;
    for (const RowRange chunk : all_of(cuts)) {
      RC_ASSERT(chunk.first + (reached == start ? 0 : options.overlap) == reached);
      RC_ASSERT(chunk.stop > reached);
      RC_ASSERT(chunk.count() * row_bytes <= options.size || chunk.count() <= options.overlap + 1);
      const auto parts = cuts.by_file(chunk);
      RC_ASSERT(parts.size() <= RowCuts::most_files + options.overlap);
      reached = chunk.first;
      for (const auto& [file, own] : parts) {
        RC_ASSERT((file == 0 ? 0 : ends[file - 1]) + own.first == reached);
        reached += own.count();
        RC_ASSERT(reached <= ends[file]);
      }
      RC_ASSERT(reached == chunk.stop);
    }
    RC_ASSERT(reached == std::min(*options.stop, rows));
  }));
}

class Chunks : public TargetTest {
 protected:
  /// All the chunks' bytes, taken only when the stream has ended.
  [[nodiscard]] std::string kept(const Paths& paths, ChunkOptions options) const {
    options.device = target();
    std::vector<Chunk> all;
    for (Chunk& chunk : chunks(paths, options, engine())) all.push_back(std::move(chunk));
    std::string bytes;
    for (const Chunk& chunk : all) bytes += as_text(download(chunk.memory));
    return bytes;
  }
};
INSTANTIATE_TEST_SUITE_P(, Chunks, TargetTest::targets(), TargetTest::name);

TEST_P(Chunks, TellTheirRowsShapeAndReport) {
  const Bytes bytes = random_bytes(10 * 12);
  const auto path = folder().write(
      "a.npy", npy_file("{'descr':'<f4','fortran_order':False,'shape':(10,3)}", as_text(bytes)));
  ChunkStream stream =
      chunks(path, {.size = 50, .device = target(), .start = 2, .overlap = 1}, engine());
  EXPECT_EQ(stream.array().shape, (Shape{10, 3}));
  EXPECT_EQ(stream.array().dtype, DType::float32);
  for (const auto& [first, count] : {std::pair{2U, 4U}, {5, 4}, {8, 2}}) {
    const Chunk chunk = stream.next().value();
    EXPECT_EQ(chunk.first_row, first);
    EXPECT_EQ(chunk.shape, (Shape{count, 3}));
    EXPECT_EQ(chunk.report.bytes, count * 12);
    EXPECT_EQ(chunk.memory.location().device, target());
    EXPECT_TRUE(same_bytes(download(chunk.memory), part(bytes, first * 12, count * 12)));
  }
  EXPECT_FALSE(stream.next());
}

TEST_P(Chunks, ThoseThatAreKeptAreNeverOverwritten) {
  const Bytes bytes = random_bytes((20 * 4096) + 7);
  EXPECT_EQ(kept({folder().write("a.bin", bytes)}, {.size = 4096}), as_text(bytes));
}

TEST_P(Chunks, FilesOfAnyOrderEndianessAndFormatAreOneArray) {
  using Numbers = std::vector<std::uint16_t>;
  const Paths paths{
      folder().write("x.npy", npy_file("{'descr':'<u2','fortran_order':True,'shape':(3,2)}",
                                       as_text(Numbers{0, 2, 4, 1, 3, 5}))),
      folder().write("y.npy", npy_file("{'descr':'<u2','fortran_order':False,'shape':(0,2)}")),
      folder().write("z.npy", npy_file("{'descr':'>u2','fortran_order':False,'shape':(2,2)}",
                                       as_text(Numbers{0x600, 0x700, 0x800, 0x900}))),
      folder().write("w.safetensors",
                     safetensors_file(R"({"w":{"dtype":"U16","shape":[1,2],"data_offsets":[0,4]}})",
                                      as_text(Numbers{10, 11})))};
  std::vector<float> expected(12);
  std::iota(expected.begin(), expected.end(), 0.0F);
  EXPECT_EQ(kept(paths, {.size = 16, .dtype = DType::float32}), as_text(expected));
}

TEST_P(Chunks, AFailedChunkIsNeverSkipped) {
  const auto path = folder().write("a.bin", random_bytes(4 * 4096));
  ChunkStream stream = chunks(path, {.size = 4096, .device = target()}, engine());
  const IoFaults faults{[](Call call, std::uint64_t offset) {
    return Fault{.error = call == Call::read && offset == 4096 ? EIO : 0};
  }};
  EXPECT_EQ(stream.next().value().first_row, 0);
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_TRUE(fails_with(ErrorCode::io, "a.bin", [&] { (void)stream.next(); }));
  }
}

TEST_P(Chunks, AStreamThatIsLargerThanTheMemoryLeavesTheCacheAlone) {
  if (!folder().is_on_disk()) GTEST_SKIP() << "files here cannot be cold";
  std::filesystem::create_directory(folder() / "proc");
  folder().write("proc/meminfo", "MemAvailable: 4096 kB\n");
  use_engine(detail::Access::make_engine({.threads = 2}, platform::SystemFiles{folder().path()}));
  const Bytes bytes = random_bytes(6 * mib);
  const auto path = folder().write("a.bin", bytes);
  make_cold(path);
  EXPECT_TRUE(kept({path}, {.size = 2 * mib}) == as_text(bytes));
  EXPECT_LT(cached_share(path), 0.1);
  EXPECT_TRUE(kept({path}, {.size = 2 * mib, .stop = 4 * mib}) == as_text(part(bytes, 0, 4 * mib)));
  EXPECT_GT(cached_share(path), 0.6);
}

using ChunksOnGpu = GpuTest;

TEST_F(ChunksOnGpu, ADroppedChunkIsReusedButOnlyAfterTheWorkThatReadsIt) {
  const Bytes bytes = random_bytes(12 * 4096);
  const auto path = folder().write("a.bin", bytes);
  const Stream own{gpu};
  for (const auto stream : {std::optional{own.view()}, std::optional<StreamView>{}}) {
    const StreamView queue = stream.value_or(cuda::default_stream(gpu));
    Buffer seen = poisoned(bytes.size(), gpu);
    std::set<const std::byte*> addresses;
    std::optional<Gate> gate;
    std::jthread opener;
    for (Chunk& chunk : chunks(path, {.size = 4096, .device = gpu, .stream = stream}, engine())) {
      if (chunk.first_row == 4 * 4096) {
        gate.emplace(queue);
        opener = std::jthread{[&] {
          std::this_thread::sleep_for(50ms);
          gate->open();
        }};
      }
      copy(seen.span().subspan(chunk.first_row), chunk.memory, queue);
      addresses.insert(chunk.memory.data());
    }
    queue.synchronize();
    EXPECT_TRUE(same_bytes(download(seen), bytes));
    EXPECT_EQ(addresses.size(), 3);
  }
}

TEST_F(ChunksOnGpu, TheChunksAheadArriveWhileTheStreamIsBusy) {
  const Stream stream{gpu};
  const auto path = folder().write("a.bin", random_bytes(8 * 4096));
  ChunkStream walk = chunks(path, {.size = 4096, .device = gpu, .stream = stream}, engine());
  (void)walk.next();
  Gate gate{stream};
  EXPECT_EQ(walk.next().value().first_row, 4096);
  EXPECT_EQ(walk.next().value().first_row, 8192);
  EXPECT_FALSE(stream.view().done());
  gate.open();
}

using ChunksOnFake = FakeGpuTest;

TEST_F(ChunksOnFake, AChunkThatOutlivesItsStreamHoldsOnlyItsOwnMemory) {
  const auto path = folder().write("a.bin", random_bytes(8 * 4096));
  const long before = fake_driver()->resources().device_bytes;
  std::optional<Chunk> last;
  for (Chunk& chunk : chunks(path, {.size = 4096, .device = gpu}, engine()))
    last = std::move(chunk);
  EXPECT_EQ(fake_driver()->resources().device_bytes - before, 4096);
}

}  // namespace
}  // namespace headrace::chunks_test
