#include <thread>

#include "cuda/context.hpp"
#include "support/test.hpp"
#include "transfer/access.hpp"

namespace headrace::routes_test {
namespace {

using Routes = GpuTest;
using FakeRoutes = FakeGpuTest;

const Bytes& bytes() {
  static const Bytes shared = random_bytes((9 * mib) + 11, 5);
  return shared;
}

template <typename Function>
Function driver_function(const char* name) {
  return cuda::driver().library.optional(name);
}

CUcontext current_context() {
  CUcontext context = nullptr;
  driver_function<decltype(&cuCtxGetCurrent)>("cuCtxGetCurrent")(&context);
  return context;
}

void check_round_trip(const File& file, std::span<std::byte> memory,
                      const std::filesystem::path& out) {
  fill(memory, poison);
  EXPECT_EQ(file.read(memory, 0, {.checksum = true}).crc32c, reference_crc(bytes()));
  File{out, Mode::write, detail::Access::engine(file)}.write(memory, 0, {.durable = true});
  EXPECT_TRUE(same_bytes(contents_of(out), bytes()));
}

TEST_F(Routes, EveryKindOfMemoryMovesBothWays) {
  const File file = file_with(bytes());
  for (const MemoryKind kind :
       {MemoryKind::pageable, MemoryKind::pinned, MemoryKind::mapped, MemoryKind::device,
        MemoryKind::stream_ordered, MemoryKind::managed}) {
    Buffer memory{bytes().size(), gpu, {.kind = kind}};
    check_round_trip(file, memory, folder() / "out");
    EXPECT_TRUE(went_by(file.read(memory), kind <= MemoryKind::mapped ? "host" : "staged"));
  }
}

TEST_F(Routes, TheDriversOwnPinnedMemoryMovesBothWays) {
  const cuda::ContextScope cuda{gpu};
  void* memory = nullptr;
  ASSERT_EQ(cuda->host_allocate(&memory, bytes().size(), 0), CUDA_SUCCESS);
  check_round_trip(file_with(bytes()), {static_cast<std::byte*>(memory), bytes().size()},
                   folder() / "out");
  cuda->host_free(memory);
}

TEST_F(Routes, MemoryMappedFromSeveralVirtualAllocationsIsOneRange) {
  const cuda::ContextScope scope{gpu};
  const auto reserve = driver_function<decltype(&cuMemAddressReserve)>("cuMemAddressReserve");
  if (reserve == nullptr) GTEST_SKIP() << "only a real driver has virtual memory management";
  constexpr std::size_t step = 2 * mib;
  constexpr std::size_t size = 5 * step;
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  CUdeviceptr start = 0;
  ASSERT_EQ(reserve(&start, size, 0, 0, 0), CUDA_SUCCESS);
  for (std::size_t at = 0; at < size; at += step) {
    CUmemGenericAllocationHandle block{};
    ASSERT_EQ(driver_function<decltype(&cuMemCreate)>("cuMemCreate")(&block, step, &properties, 0),
              CUDA_SUCCESS);
    ASSERT_EQ(driver_function<decltype(&cuMemMap)>("cuMemMap")(start + at, step, 0, block, 0),
              CUDA_SUCCESS);
    driver_function<decltype(&cuMemRelease)>("cuMemRelease")(block);
  }
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  ASSERT_EQ(driver_function<decltype(&cuMemSetAccess)>("cuMemSetAccess")(start, size, &access, 1),
            CUDA_SUCCESS);
  check_round_trip(file_with(bytes()), {cuda::as_pointer(start + 100), bytes().size()},
                   folder() / "out");
  driver_function<decltype(&cuMemUnmap)>("cuMemUnmap")(start, size);
  driver_function<decltype(&cuMemAddressFree)>("cuMemAddressFree")(start, size);
}

TEST_F(Routes, AThreadWithNoContextIsLeftWithNone) {
  const File file = file_with(bytes());
  Buffer memory{bytes().size(), gpu};
  std::thread{[&] {
    check_round_trip(file, memory, folder() / "out");
    file.read(memory.span().first(10));
    EXPECT_EQ(current_context(), nullptr);
  }}.join();
}

TEST_F(FakeRoutes, MemoryOnAnotherGpuLeavesTheThreadsContextAlone) {
  const File file = file_with(bytes());
  const cuda::ContextScope scope{gpu};
  CUcontext before = current_context();
  for (const int index : {1, 0, 1}) {
    Buffer memory{bytes().size(), Device::cuda(index)};
    check_round_trip(file, memory, folder() / "out");
    EXPECT_EQ(file.read(memory.span().first(10)).target, Device::cuda(index));
  }
  EXPECT_EQ(current_context(), before);
}

TEST_F(Routes, PinnedIsExactAtAnyOffsetWarmOrCold) {
  const File file = file_with(bytes());
  for (const std::size_t offset : {0UL, 4097UL, bytes().size() - 1}) {
    if (offset == 4097) make_cold(file.path());
    Buffer memory = poisoned(bytes().size() - offset + 1, gpu);
    const Report report =
        file.read(memory.span().subspan(1), offset, {.route = Route::pinned, .checksum = true});
    EXPECT_TRUE(went_by(report, "pinned"));
    EXPECT_EQ(report.crc32c, reference_crc(std::span{bytes()}.subspan(offset)));
    EXPECT_TRUE(same_bytes(download(memory.span().subspan(1)), std::span{bytes()}.subspan(offset)));
    EXPECT_EQ(download(memory)[0], std::byte{poison});
  }
}

TEST_F(Routes, OneThatIsForcedAndCannotWorkIsRefusedWithTheCause) {
  const File file = file_with(bytes(), Mode::update);
  Buffer memory = poisoned(mib, gpu);
  Bytes host(10);
  const std::vector<std::uint64_t> rows{5000, 0};
  const auto is_refused = [](const char* cause, const std::function<void()>& action) {
    return fails_with(ErrorCode::unsupported, cause, action);
  };
  EXPECT_TRUE(is_refused("on a GPU", [&] { file.read(memory, 0, {.route = Route::host}); }));
  EXPECT_TRUE(is_refused("on the host", [&] { file.read(host, 0, {.route = Route::staged}); }));
  EXPECT_TRUE(is_refused("only reads", [&] { file.write(memory, 0, {.route = Route::pinned}); }));
  EXPECT_TRUE(
      is_refused("scattered", [&] { file.gather(memory, rows, 10U, {.route = Route::pinned}); }));
  EXPECT_TRUE(is_refused(
      "bypass", [&] { file.read(memory, 0, {.route = Route::pinned, .cache = Cache::bypass}); }));
  EXPECT_TRUE(same_bytes(download(memory), Bytes(mib, std::byte{poison})));
  EXPECT_TRUE(same_bytes(contents_of(file.path()), bytes()));
}

TEST_F(FakeRoutes, ADriverErrorAtAnyCallReachesTheCallerAndTheEngineGoesOn) {
  const File file = file_with(bytes());
  Buffer memory{bytes().size(), gpu};
  for (const char* function : {"cuStreamCreate", "cuEventCreate", "cuMemcpyAsync", "cuLaunchKernel",
                               "cuEventRecord", "cuEventQuery"}) {
    const File again{file.path(), Mode::read, Engine{}};
    fake_driver()->fail_once(function, 0, CUDA_ERROR_UNKNOWN);
    EXPECT_TRUE(fails_with(ErrorCode::device, "CUDA_ERROR", [&] {
      again.read(memory, 0, {.checksum = true});
    })) << function;
    check_round_trip(again, memory, folder() / "out");
  }
}

TEST_F(FakeRoutes, StagingComesFromTheDriverWhereRegisteringIsRefused) {
  Buffer memory{bytes().size(), gpu};
  fake_driver()->fail("cuMemHostRegister", 0, CUDA_ERROR_OPERATING_SYSTEM);
  check_round_trip(file_with(bytes()), memory, folder() / "out");
}

TEST_F(FakeRoutes, PlainTransfersNeedNoKernel) {
  const File file = file_with(bytes(), Mode::update);
  Buffer memory{bytes().size(), gpu};
  const long launches = fake_driver()->calls("cuLaunchKernel");
  file.read(memory);
  file.write(memory);
  file.gather(memory, std::vector<std::uint64_t>(1000, 5), 100U);
  EXPECT_EQ(fake_driver()->calls("cuLaunchKernel"), launches);
}

}  // namespace
}  // namespace headrace::routes_test
