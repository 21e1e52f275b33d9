#include <deque>
#include <thread>

#include "cuda/context.hpp"
#include "cuda/kernels.hpp"
#include "cuda/ordering.hpp"
#include "support/test.hpp"

namespace headrace::stream_test {
namespace {

const Bytes& bytes() {
  static const Bytes shared = random_bytes((12 * mib) + 9, 7);
  return shared;
}

class StreamOrder : public GpuTest {
 protected:
  /// A stream, and memory that the test file can fill.
  struct Track {
    Stream stream{gpu};
    Buffer memory = poisoned(bytes().size(), gpu);
  };

  /// Small, so that every transfer goes round its slots several times.
  void use_small_staging() { use_engine(Engine{{.threads = 3, .staging_limit = 8 * mib}}); }

  static TransferOptions queued_on(const Stream& stream) {
    return {.stream = stream, .enqueue = true};
  }

  /// Does `next` while a queued read is held up by slow storage, and another transfer keeps the
  /// workers in the driver. This is what deadlocks if a stream waits for a thread that needs CUDA.
  void check_survives(const std::function<void(StreamView)>& next) {
    const File file = file_with(bytes());
    Track queued;
    Track other;
    const IoFaults slow{[](Call, std::uint64_t) {
      std::this_thread::sleep_for(30ms);
      return Fault{};
    }};
    const Transfer busy = file.read_async(other.memory, 0, {.stream = other.stream});
    const Transfer read = file.read_async(queued.memory, 0, queued_on(queued.stream));
    next(queued.stream);
    EXPECT_TRUE(read.wait().notes.empty());
    busy.wait();
    EXPECT_TRUE(same_bytes(download(queued.memory), bytes()));
    EXPECT_TRUE(same_bytes(download(other.memory), bytes()));
  }
};

TEST_F(StreamOrder, AReadStartsAfterTheEarlierWork) {
  const File file = file_with(bytes());
  Track track;
  for (const bool is_default : {false, true}) {
    const StreamView stream = is_default ? cuda::default_stream(gpu) : track.stream.view();
    Gate gate{stream};
    fill(track.memory, 1, stream);
    const Transfer read = file.read_async(
        track.memory, 0, is_default ? TransferOptions{} : TransferOptions{.stream = stream});
    EXPECT_FALSE(read.wait_for(30ms));
    gate.open();
    read.wait();
    EXPECT_TRUE(same_bytes(download(track.memory), bytes()));
  }
}

TEST_F(StreamOrder, AWriteSeesTheEarlierWork) {
  const File file{folder() / "out", Mode::write, engine()};
  const Stream stream{gpu};
  const Buffer source = upload(bytes(), gpu);
  for (const MemoryKind kind : {MemoryKind::device, MemoryKind::pinned}) {
    Buffer memory = poisoned(bytes().size(), gpu, {.kind = kind});
    Gate gate{stream};
    copy(memory, source, stream);
    const std::jthread opener{[&] {
      std::this_thread::sleep_for(30ms);
      gate.open();
    }};
    file.write(memory, 0, {.stream = stream});
    EXPECT_TRUE(same_bytes(contents_of(file.path()), bytes()));
  }
}

TEST_F(StreamOrder, ReadsOnThreeStreamsWaitNeitherForAHeldStreamNorForTheDefaultOne) {
  const File file = file_with(bytes());
  std::array<Track, 3> tracks;
  Track held;
  Gate gate{held.stream};
  Gate default_gate{cuda::default_stream(gpu)};
  const Transfer waiting = file.read_async(held.memory, 0, {.stream = held.stream});
  {
    std::vector<std::jthread> threads;
    threads.reserve(tracks.size());
    for (Track& track : tracks)
      threads.emplace_back([&] { file.read(track.memory, 0, {.stream = track.stream}); });
  }
  EXPECT_FALSE(waiting.done());
  gate.open();
  default_gate.open();
  for (const Track& track : tracks) EXPECT_TRUE(same_bytes(download(track.memory), bytes()));
}

TEST_F(StreamOrder, ATransferThatStillWaitsForItsStreamCanBeCancelled) {
  const File file = file_with(bytes());
  Track track;
  Gate gate{track.stream};
  const Transfer read = file.read_async(track.memory, 0, {.stream = track.stream});
  read.cancel();
  EXPECT_TRUE(fails_with(ErrorCode::cancelled, "cancelled", [&] { read.wait(); }));
  gate.open();
  std::this_thread::sleep_for(20ms);
  EXPECT_TRUE(same_bytes(download(track.memory), Bytes(bytes().size(), std::byte{poison})));
}

TEST_F(StreamOrder, LaterWorkSeesAQueuedReadAndTheHostDoesNotWait) {
  use_small_staging();
  const File file = file_with(bytes());
  for (const MemoryKind kind : {MemoryKind::device, MemoryKind::managed, MemoryKind::pinned}) {
    Track track;
    Buffer first = poisoned(bytes().size() - 5, gpu, {.kind = kind});
    Gate gate{track.stream};
    const Transfer read = file.read_async(first, 5, queued_on(track.stream));
    copy(track.memory, first, track.stream);
    EXPECT_FALSE(read.wait_for(10ms));
    EXPECT_EQ(read.progress().bytes, 0);
    gate.open();
    track.stream.synchronize();
    EXPECT_TRUE(same_bytes(download(track.memory.span().first(first.size())),
                           std::span{bytes()}.subspan(5)));
    EXPECT_TRUE(read.wait().notes.empty());
  }
}

TEST_F(StreamOrder, QueuedWritesAndReadsOfOneFileRunInOrder) {
  use_small_staging();
  const File file{folder() / "out", Mode::write, engine()};
  Buffer source = upload(bytes(), gpu);
  Track track;
  const IoFaults as_on_nfs{Call::allocate, EOPNOTSUPP};
  Gate gate{track.stream};
  TransferOptions durably = queued_on(track.stream);
  durably.durable = true;
  const Transfer write = file.write_async(source, 3, durably);
  fill(source, 0, track.stream);
  const Transfer read = file.read_async(track.memory, 3, queued_on(track.stream));
  const Transfer overwrite = file.write_async(source, 3, queued_on(track.stream));
  gate.open();
  track.stream.synchronize();
  EXPECT_TRUE(same_bytes(contents_of(file.path()), Bytes(bytes().size() + 3)));
  EXPECT_TRUE(same_bytes(download(track.memory), bytes()));
  for (const Transfer* transfer : {&write, &read, &overwrite})
    EXPECT_TRUE(went_by(transfer->wait(), "staged"));
}

TEST_F(StreamOrder, AGatherCanBeQueued) {
  const File file = file_with(bytes());
  Track track;
  Gate gate{track.stream};
  const Transfer read = file.gather_async(track.memory, std::vector<std::uint64_t>(50000, 8), 1U,
                                          queued_on(track.stream));
  gate.open();
  EXPECT_TRUE(went_by(read.wait(), "packed"));
  EXPECT_TRUE(same_bytes(download(track.memory.span().first(50000)), Bytes(50000, bytes()[8])));
}

TEST_F(StreamOrder, AHeldStreamHoldsUpNoOtherStreamsQueue) {
  const File file = file_with(bytes());
  Track held;
  Track free;
  Gate gate{held.stream};
  const Transfer waiting = file.read_async(held.memory, 0, queued_on(held.stream));
  EXPECT_TRUE(file.read(free.memory, 0, queued_on(free.stream)).notes.empty());
  EXPECT_FALSE(waiting.done());
  gate.open();
}

TEST_F(StreamOrder, WhereQueuingIsNotSafeTheCallWaitsAndSaysWhy) {
  const File file = file_with(bytes());
  Track track;
  const auto has_waited = [](const Transfer& transfer, const char* reason) {
    return transfer.done() ? has_note(transfer.wait(), reason)
                           : testing::AssertionFailure() << "it is in flight";
  };
  TransferOptions options = queued_on(track.stream);
  EXPECT_TRUE(has_waited(
      engine().read_async({{Extent{&file, 0, 8, track.memory.data(), 5000, 8, 16}}}, options),
      "scattered"));
  options.checksum = true;
  EXPECT_TRUE(has_waited(file.read_async(track.memory, 0, options), "checksum"));
  Bytes host(10);
  EXPECT_TRUE(has_waited(file.read_async(host, 0, {.enqueue = true}), "no GPU stream"));
}

TEST_F(StreamOrder, ALateFailureFreesTheStreamAndReachesTheCaller) {
  use_small_staging();
  const File file = file_with(bytes(), Mode::update);
  Track track;
  const IoFaults faults{
      [](Call, std::uint64_t offset) { return Fault{.error = offset >= 6 * mib ? EIO : 0}; }};
  const Transfer read = file.read_async(track.memory, 0, queued_on(track.stream));
  track.stream.synchronize();
  EXPECT_TRUE(fails_with(ErrorCode::io, "Input/output", [&] { read.wait(); }));
  EXPECT_TRUE(same_bytes(download(track.memory.span().last(6 * mib)), Bytes(6 * mib)))
      << "stale bytes were delivered";

  const Transfer write = file.write_async(track.memory, 0, queued_on(track.stream));
  track.stream.synchronize();
  EXPECT_TRUE(fails_with(ErrorCode::io, "Input/output", [&] { write.wait(); }));
}

TEST_F(StreamOrder, ACancelledQueuedTransferFreesTheStream) {
  const File file = file_with(bytes());
  Track track;
  Gate gate{track.stream};
  const Transfer read = file.read_async(track.memory, 0, queued_on(track.stream));
  read.cancel();
  gate.open();
  track.stream.synchronize();
  EXPECT_TRUE(fails_with(ErrorCode::cancelled, "cancelled", [&] { read.wait(); }));
}

TEST_F(StreamOrder, AQueuedTransferWhoseEventFailsOnceEndsOnlyWithItsCopies) {
  if (fake_driver() == nullptr) GTEST_SKIP() << "it needs the fake driver";
  const File file = file_with(bytes());
  Track track;
  Gate gate{track.stream};
  const Transfer read = file.read_async(track.memory, 0, queued_on(track.stream));
  fake_driver()->fail_once("cuEventQuery", 0, CUDA_ERROR_UNKNOWN);
  EXPECT_FALSE(read.wait_for(300ms));
  gate.open();
  EXPECT_THROW(read.wait(), Error);
  EXPECT_TRUE(StreamView{track.stream}.done());
}

TEST_F(StreamOrder, AQueuedReadSurvivesAFree) {
  Buffer doomed{4 * mib, gpu};
  check_survives([&](StreamView) { doomed = {}; });
}

Buffer empty_tile() {
  Buffer memory{sizeof(cuda::CrcTile), gpu, {.kind = MemoryKind::mapped}};
  const cuda::CrcTile tile{
      .begin = cuda::device_pointer(memory.data()), .length = 0, .remainder = 0};
  put(std::as_bytes(std::span{&tile, 1}), memory.data());
  return memory;
}

TEST_F(StreamOrder, AQueuedReadSurvivesTheFirstLaunchOfAKernel) {
  const Buffer tile = empty_tile();
  check_survives([&](StreamView stream) {
    const cuda::ContextScope cuda{gpu};
    CUmodule module = nullptr;
    for (const cuda::KernelImage& image : cuda::kernel_images()) {
      if (cuda->module_load(&module, image.data) == CUDA_SUCCESS) break;
    }
    CUfunction kernel = nullptr;
    ASSERT_EQ(cuda->module_function(&kernel, module, "headrace_crc"), CUDA_SUCCESS);
    cuda::CrcParameters nothing{cuda::device_pointer(tile.data()), base::crc::Polynomial::zip};
    std::array<void*, 1> arguments{&nothing};
    EXPECT_EQ(cuda->launch(kernel, 1, 1, 1, cuda::crc_threads, 1, 1, 0, cuda::handle(stream),
                           arguments.data(), nullptr),
              CUDA_SUCCESS);
  });
}

TEST_F(StreamOrder, AQueuedReadSurvivesAllocationsAndCopies) {
  check_survives([](StreamView stream) {
    Buffer device{4 * mib, gpu};
    Buffer pinned{4 * mib, gpu, {.kind = MemoryKind::pinned}};
    const cuda::ContextScope cuda{gpu};
    void* drivers_own = nullptr;
    ASSERT_EQ(cuda->host_allocate(&drivers_own, mib, 0), CUDA_SUCCESS);
    copy(device, pinned);
    copy(pinned, device, stream);
    stream.synchronize();
    cuda->host_free(drivers_own);
  });
}

TEST_F(StreamOrder, AQueuedReadSurvivesFiveThousandLaunches) {
  Buffer tile = empty_tile();
  const std::span tiles{reinterpret_cast<cuda::CrcTile*>(tile.data()), 1};
  check_survives([&](StreamView stream) {
    for (int i = 0; i < 5000; ++i) cuda::launch_crc(base::crc::Polynomial::zip, tiles, stream);
  });
}

TEST_F(StreamOrder, SixtyFourStreamsQueueAtOnceEvenWithTooFewSlots) {
  constexpr std::size_t share = 192 * kib;
  for (const bool is_small : {false, true}) {
    if (is_small) use_small_staging();
    const File file = file_with(bytes());
    Buffer memory = poisoned(64 * share, gpu);
    const IoFaults slow{[](Call, std::uint64_t) {
      std::this_thread::sleep_for(3ms);
      return Fault{};
    }};
    std::deque<Stream> streams;
    std::deque<Transfer> reads;
    for (std::size_t at = 0; at < memory.size(); at += share) {
      reads.push_back(file.read_async(memory.span().subspan(at, share), at,
                                      queued_on(streams.emplace_back(gpu))));
    }
    for (const Stream& stream : streams) stream.synchronize();
    EXPECT_TRUE(same_bytes(download(memory), part(bytes(), 0, memory.size())));
    for (const Transfer& read : reads) EXPECT_EQ(read.wait().bytes, share);
  }
}

TEST_F(StreamOrder, AGpuFaultEndsTransfersThatWaitForTheStream) {
  // A real fault would end all later tests.
  if (fake_driver() == nullptr) GTEST_SKIP() << "it needs the fake driver";
  const File file = file_with(bytes());
  Track track;
  Gate gate{track.stream};
  const Transfer queued = file.read_async(track.memory, 0, queued_on(track.stream));
  const Transfer waiting = file.read_async(track.memory, 0, {.stream = track.stream});
  fake_driver()->crash();
  EXPECT_TRUE(fails_with(ErrorCode::device, "CUDA_ERROR", [&] { queued.wait(); }));
  EXPECT_TRUE(fails_with(ErrorCode::device, "CUDA_ERROR", [&] { waiting.wait(); }));
  fake_driver()->heal();
}

}  // namespace
}  // namespace headrace::stream_test
