#include "cuda/kernels.hpp"
#include "support/test.hpp"

namespace headrace {
namespace {

using Memory = GpuTest;
using AnyMemory = TargetTest;
using FakeDriver = FakeGpuTest;
INSTANTIATE_TEST_SUITE_P(On, AnyMemory, TargetTest::targets(), TargetTest::name);

TEST(Devices, HaveNamesThatRoundTrip) {
  EXPECT_EQ(Device::parse("cpu"), Device::host());
  EXPECT_EQ(Device::parse("cuda"), Device::cuda(0));
  EXPECT_EQ(to_string(Device::parse("CUDA:3")), "cuda:3");
  EXPECT_EQ(to_string(Device::parse("host")), "host");
  for (const char* name : {"", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999"}) {
    EXPECT_TRUE(
        fails_with(ErrorCode::invalid_argument, "cuda:N", [&] { (void)Device::parse(name); }));
  }
}

TEST(Devices, OneThatIsNotThereIsAnErrorAndNoFallback) {
  for (const int index : {-1, gpu_count(), 1000}) {
    EXPECT_TRUE(fails_with(ErrorCode::no_device, "GPU",
                           [&] { const Buffer buffer{1, Device::cuda(index)}; }));
  }
}

TEST_F(Memory, ThePointerTellsItsKind) {
  for (const MemoryKind kind :
       {MemoryKind::mapped, MemoryKind::device, MemoryKind::stream_ordered, MemoryKind::managed}) {
    const Buffer buffer = poisoned(4096, gpu, {.kind = kind});
    EXPECT_EQ(locate(buffer.data() + 100).kind, kind);
    EXPECT_EQ(locate(buffer.data() + 100).device, gpu);
  }
  const int on_stack = 0;
  EXPECT_EQ(locate(&on_stack).kind, MemoryKind::pageable);
  EXPECT_EQ(locate(&on_stack).device, Device::host());
}

TEST_F(Memory, TooMuchIsAnErrorThatSaysWhatIsFree) {
  EXPECT_TRUE(fails_with(ErrorCode::out_of_memory, "are free",
                         [] { const Buffer buffer{4096 * gib, gpu}; }));
  EXPECT_TRUE(fails_with(ErrorCode::out_of_memory, "on host",
                         [] { const Buffer buffer{SIZE_MAX, Device::host()}; }));
}

TEST_P(AnyMemory, CopiesAndFillsInStreamOrder) {
  const Bytes bytes = random_bytes(1000);
  const Stream stream{target()};
  Buffer memory{2000, target()};
  Event start{target(), EventTiming::on};
  Event end{target(), EventTiming::on};
  start.record(stream);
  fill(memory, 7, stream);
  copy(memory, bytes, stream);
  end.record(stream);
  EXPECT_GT(end.seconds_since(start), 0);
  EXPECT_TRUE(stream.view().done());

  Bytes expected = bytes;
  expected.resize(2000, std::byte{7});
  EXPECT_TRUE(same_bytes(download(memory), expected));
  EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "only 10",
                         [&] { copy(memory.span().first(10), bytes); }));
}

TEST_P(AnyMemory, AnEmptyOrMovedFromBufferHasNoBytes) {
  Buffer first{0, target()};
  EXPECT_EQ(first.size(), 0);
  Buffer second{10, target()};
  first = std::move(second);
  EXPECT_EQ(first.size(), 10);
  EXPECT_EQ(second.size(), 0);  // NOLINT(bugprone-use-after-move, clang-analyzer-cplusplus.Move)
}

TEST_P(AnyMemory, HasTheChecksumOfItsBytesAtAnyAddressAndLength) {
  const Bytes bytes = random_bytes(300 * kib);
  const Buffer memory = upload(bytes, target());
  for (const std::size_t start : {0U, 1U, 15U, 16U, 4099U}) {
    for (const std::size_t length :
         {0U, 1U, 14U, 15U, 16U, 17U, 4096U, 65535U, 65536U, 65553U, 280001U}) {
      EXPECT_EQ(crc32c(memory.span().subspan(start, length)),
                reference_crc(part(bytes, start, length)))
          << start << " + " << length;
    }
  }
}

TEST_F(Memory, HasTheChecksumOfItsBytesWhenTilesGrow) {
  const Bytes bytes = random_bytes(70 * mib);
  EXPECT_EQ(crc32c(upload(bytes, gpu).span().subspan(3)),
            reference_crc(std::span{bytes}.subspan(3)));
}

TEST_F(Memory, OneStreamCanWaitForAnother) {
  Buffer memory = poisoned(100, gpu);
  const Stream first{gpu};
  const Stream second{gpu};
  Event filled{gpu};
  Gate gate{first};
  fill(memory, 1, first);
  filled.record(first);
  second.view().wait(filled);
  fill(memory.span().first(50), 2, second);
  EXPECT_FALSE(filled.done());
  EXPECT_FALSE(second.view().done());
  gate.open();
  second.synchronize();
  EXPECT_EQ(download(memory).front(), std::byte{2});
  EXPECT_EQ(download(memory).back(), std::byte{1});
}

TEST_F(FakeDriver, GpuMemoryFaultsOnTheHost) {
  Buffer memory{1, gpu};
  EXPECT_DEATH(*static_cast<volatile std::byte*>(memory.data()) = std::byte{1}, "");
}

TEST_F(FakeDriver, CountsWhatIsAllocated) {
  const fake::Resources before = fake_driver()->resources();
  const Buffer memory{123, gpu};
  EXPECT_EQ(fake_driver()->resources().device_bytes, before.device_bytes + 123);
}

TEST(KernelImages, OfADesktopGpuAndOfAJetsonDoNotServeEachOther) {
  constexpr cuda::KernelImage ampere{8, 0, false, nullptr};
  constexpr cuda::KernelImage orin{8, 7, false, nullptr};
  constexpr cuda::KernelImage ptx{5, 0, true, nullptr};
  EXPECT_TRUE(ampere.runs_on(8, 9));
  EXPECT_FALSE(ampere.runs_on(8, 7));
  EXPECT_FALSE(ampere.runs_on(9, 0));
  EXPECT_TRUE(orin.runs_on(8, 7));
  EXPECT_FALSE(orin.runs_on(8, 9));
  EXPECT_TRUE(ptx.runs_on(5, 3));
  EXPECT_TRUE(ptx.runs_on(11, 0));
}

}  // namespace
}  // namespace headrace
