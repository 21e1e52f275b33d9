// What needs NVRTC is tested from Python and by the examples: the sanitizers would report its
// leaks.

#include "cuda/kernels.hpp"

#include <elf.h>

#include <random>

#include "compute/kernels/compiler.hpp"
#include "compute/kernels/function.hpp"
#include "compute/kernels/packing.hpp"
#include "compute/timeit.hpp"
#include "cuda/kernels.hpp"
#include "support/test.hpp"

namespace headrace::compute::kernels_test {
namespace {

namespace fs = std::filesystem;

/// `add(int* x, int amount, unsigned count)` of the fake's kernels, for one block.
constexpr std::string_view add_ptx = R"(.version 7.0
.target sm_75
.address_size 64
.visible .entry _Z3addPiij(.param .u64 x, .param .u32 amount, .param .u32 count) {
  .reg .pred %p; .reg .b32 %r<4>; .reg .b64 %rd<2>;
  mov.u32 %r0, %tid.x;
  ld.param.u32 %r1, [count];
  setp.ge.u32 %p, %r0, %r1;
  @%p ret;
  ld.param.u64 %rd0, [x];
  mad.wide.u32 %rd1, %r0, 4, %rd0;
  ld.param.u32 %r2, [amount];
  ld.u32 %r3, [%rd1];
  add.s32 %r3, %r3, %r2;
  st.u32 [%rd1], %r3;
  ret;
})";

std::string built_in_cubin() {
  const auto* const bytes = reinterpret_cast<const char*>(cuda::kernel_images().front().data);
  Elf64_Ehdr header;
  std::memcpy(&header, bytes, sizeof header);
  return {bytes, std::max(header.e_phoff + (header.e_phnum * sizeof(Elf64_Phdr)),
                          header.e_shoff + (header.e_shnum * sizeof(Elf64_Shdr)))};
}

template <typename Value>
Value packed(std::string_view type, const Argument& argument) {
  const Signature signature = signature_of({.symbol = "k", .parameters = {{.size = sizeof(Value)}}},
                                           "k(" + std::string{type} + ")");
  PackedArguments arguments{signature, {&argument, 1}};
  Value value;
  std::memcpy(&value, arguments.places()[0], sizeof value);
  return value;
}

TEST(Contents, DamagedCodeIsReadOrRefusedWithinItsBounds) {
  EXPECT_EQ(read_contents(built_in_cubin()).entries.size(), 5);
  std::mt19937 random{1};
  int refusals = 0;
  for (const std::string& whole : {built_in_cubin(), std::string{add_ptx}}) {
    for (int round = 0; round < 400; ++round) {
      std::vector<char> code{whole.begin(), whole.end()};
      for (int i = 0; i < 20; ++i) {
        const std::size_t near = random() % std::min<std::size_t>(code.size() - 8, 4096);
        code[i % 2 == 0 ? 8 + near : code.size() - 1 - near] = static_cast<char>(random());
      }
      try {
        static_cast<void>(read_contents({code.data(), code.size()}));
      } catch (const Error& error) {
        refusals += error.code() == ErrorCode::bad_format ? 1 : -1000;
      }
    }
  }
  EXPECT_GT(refusals, 0);
}

TEST(Contents, MismatchFollowsCudasRulesOfCompatibility) {
  EXPECT_FALSE(mismatch({.cubin_chips = {80}}, 86, 12000));
  EXPECT_TRUE(mismatch({.cubin_chips = {86}}, 80, 12000));
  EXPECT_TRUE(mismatch({.cubin_chips = {86}}, 90, 12000));
  EXPECT_FALSE(mismatch({.cubin_chips = {86}, .ptx_chips = {86}, .ptx_version = 87}, 90, 12080));
  EXPECT_TRUE(mismatch({.ptx_chips = {86}, .ptx_version = 88}, 90, 12080));
  EXPECT_FALSE(mismatch({.ptx_chips = {86}, .ptx_version = 90}, 90, 13000));
}

TEST(Compiler, BuildsPtxOnlyForAGenerationThatNvrtcDoesNotKnow) {
  constexpr std::array known{75, 80, 86, 90};
  EXPECT_EQ(architecture_for(90, known), "sm_90");
  EXPECT_EQ(architecture_for(89, known), "sm_86");
  EXPECT_EQ(architecture_for(120, known), "compute_90");
  EXPECT_EQ(architecture_for(61, known), "");
}

TEST(Compiler, TakesOnlyHeadersOfItsOwnMajorVersion) {
  const Folder root;
  for (const char* folder : {"nvidia/cuda_nvrtc/lib", "nvidia/cuda_nvcc/include",
                             "nvidia/cu13/include/cccl", "toolkit/include"}) {
    fs::create_directories(root / folder);
  }
  root.write("toolkit/include/cuda_runtime_api.h", "#define CUDART_VERSION  13010\n");
  const fs::path nvrtc = root.write("nvidia/cuda_nvrtc/lib/libnvrtc.so", "");
  const fs::path home = fs::canonical(root.path());
  EXPECT_EQ(cuda_include_folders(nvrtc, 12, {root / "toolkit/lib64"}),
            std::vector{home / "nvidia/cuda_nvcc/include"});
  EXPECT_EQ(cuda_include_folders(nvrtc, 13, {root / "toolkit/lib64"}),
            (std::vector{home / "nvidia/cu13/include", home / "nvidia/cu13/include/cccl",
                         home / "toolkit/include"}));
}

TEST(DiskCache, DropsWhatWasUsedLongestAgoAndOnlyItsOwn) {
  const Folder folder;
  folder.write("notes.cu", std::string(5000, 'x'));
  const DiskCache cache{folder.path(), 2500};
  const std::vector<std::string> parts{std::string(1000, '\n'), "", "end"};
  cache.keep("a", parts);
  cache.keep("b", parts);
  for (const std::string& name : folder.names()) {
    fs::last_write_time(folder / name, fs::file_time_type::clock::now() - 1h);
  }
  EXPECT_EQ(cache.find("a"), parts);
  cache.keep("c", parts);
  EXPECT_TRUE(cache.find("a") && cache.find("c") && fs::exists(folder / "notes.cu"));
  EXPECT_FALSE(cache.find("b"));
}

TEST(Packing, RoundsToTheSmallFloats) {
  EXPECT_EQ(packed<std::uint16_t>("__half", 1.5), 0x3e00);
  EXPECT_EQ(packed<std::uint16_t>("__nv_bfloat16", -2), 0xc000);
  EXPECT_EQ(packed<std::uint16_t>("__half", 65504), 0x7bff);
  EXPECT_TRUE(fails_with(ErrorCode::out_of_range, "cannot hold 70000",
                         [] { packed<std::uint16_t>("__half", 70000); }));
}

TEST(Packing, TakesCppValuesByTheirTypes) {
  enum class Mode : short { fast = 7 };
  EXPECT_EQ(packed<short>("Mode", Mode::fast), 7);
  EXPECT_EQ((packed<std::array<int, 2>>("int2", std::array{1, -2})), (std::array{1, -2}));
  const float pair[] = {1, 2};
  EXPECT_EQ((packed<std::array<float, 2>>("float2", pair)), (std::array{1.F, 2.F}));
  EXPECT_EQ(packed<long>("long", INT64_MIN), INT64_MIN);
  EXPECT_EQ(packed<void*>("float*", nullptr), nullptr);
  const float constant = 0;
  double wide = 0;
  EXPECT_THROW(packed<void*>("float*", &constant), SignatureError);
  EXPECT_THROW(packed<void*>("float*", &wide), SignatureError);
}

TEST(Geometry, CoversTheThreadsWithBlocksThatFitAndHaveNoneToSpare) {
  constexpr std::array<std::uint64_t, 7> sizes{1, 2, 31, 33, 100, 1025, 60000};
  for (const std::uint64_t best : {1U, 32U, 640U, 1024U}) {
    for (std::size_t i = 0; i < 7 * 7 * 7; ++i) {
      const Dimensions threads{sizes[i % 7], sizes[i / 7 % 7], sizes[i / 49]};
      const auto [grid, block] = plan_launch({.threads = threads}, {1024, best}, "k");
      EXPECT_LE(block.x * block.y * block.z, best);
      for (const auto axis : {&Dimensions::x, &Dimensions::y, &Dimensions::z}) {
        EXPECT_GE(grid.*axis * block.*axis, threads.*axis);
        EXPECT_LT((grid.*axis - 1) * block.*axis, threads.*axis);
      }
    }
  }
  EXPECT_EQ(plan_launch({.threads = 1 << 20}, {1024, 640}, "k").block, Dimensions{640});
  EXPECT_EQ(plan_launch({.threads = {{4096, 4096}}}, {1024, 640}, "k").block, Dimensions(32, 20));
}

TEST(Timing, EventsAreBelievedOnlyIfTheySawTheWholeWork) {
  constexpr double us = 1e-6;
  EXPECT_TRUE(events_saw_the_work({150 * us, 8 * us, 165 * us}));
  EXPECT_TRUE(events_saw_the_work({5 * us, 8 * us, 15 * us}));
  EXPECT_FALSE(events_saw_the_work({35 * us, 16 * us, 170 * us}));  // Most is on another stream.
  EXPECT_FALSE(events_saw_the_work({5 * us, 900 * us, 905 * us}));  // Most is on the CPU.
}

class Launch : public GpuTest {};

TEST_F(Launch, QueuesOnItsStreamAndCopiesHostArraysInOrder) {
  const Kernel add = Module{add_ptx}.kernel("add");
  EXPECT_EQ(add.signature(), "add(int*, int, unsigned int)");
  std::vector<int> values{1, 2, 3};
  Buffer memory = upload(std::as_bytes(std::span{values}), gpu);
  const Stream stream{gpu};
  add({.threads = 3, .stream = stream}, InOut{values}, 10, 2);
  EXPECT_EQ(values, (std::vector{11, 12, 3}));
  {
    const Gate gate{stream};
    add({.block = 32, .stream = stream}, memory, -1, values.size());
    EXPECT_FALSE(stream.view().done());
  }
  copy(std::as_writable_bytes(std::span{values}), memory, stream);
  stream.synchronize();
  EXPECT_EQ(values, (std::vector{0, 1, 2}));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, "cannot reach",
                         [&] { add({.threads = 3}, values, 1, 3); }));
}

TEST_F(Launch, TimeitLeavesNoWorkQueuedAndNoStreamHeld) {
  const Kernel add = Module{add_ptx}.kernel("add");
  Buffer count = upload(Bytes(sizeof(int)), gpu);
  const Stream stream{gpu};
  int calls = 0;
  const auto work = [&] {
    add({.threads = 1, .stream = stream}, count, 1, 1);
    ++calls;
  };
  EXPECT_EQ(timeit(work, {.repeats = 4, .stream = stream}).samples.size(), 4);
  EXPECT_TRUE(stream.view().done());
  EXPECT_TRUE(same_bytes(download(count), std::as_bytes(std::span{&calls, 1})));
}

class FakeLaunch : public FakeGpuTest {};

TEST_F(FakeLaunch, AFailureLeavesTheHostArrayAndNoCopy) {
  const Kernel add = Module{add_ptx}.kernel("add");
  std::vector<int> values{1};
  fake_driver()->fail_once("cuLaunchKernel", 0, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
  EXPECT_TRUE(fails_with(ErrorCode::device, "launch add(int*",
                         [&] { add({.threads = 1}, Out{values}, 1, 1); }));
  EXPECT_EQ(values[0], 1);
}

}  // namespace
}  // namespace headrace::compute::kernels_test
