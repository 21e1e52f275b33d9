#include "support/gpu.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <fstream>
#include <thread>

#include "cuda/context.hpp"
#include "cuda/ordering.hpp"

namespace support {
namespace {

namespace fs = std::filesystem;
using namespace headrace;
using namespace std::chrono_literals;

/// One counter for each gate that there will ever be. Never freed, since that waits for the GPU.
std::span<std::atomic<std::uint32_t>> gate_flags() {
  constexpr std::size_t count = 4096;
  static auto* const memory = new Buffer{poisoned(count * 4, gpu, {.kind = MemoryKind::mapped})};
  return {reinterpret_cast<std::atomic<std::uint32_t>*>(memory->data()), count};
}

long engine_threads() {
  long count = 0;
  for (const auto& task : fs::directory_iterator{"/proc/self/task"}) {
    std::string name;
    std::ifstream{task.path() / "comm"} >> name;
    count += name.starts_with("headrace-") ? 1 : 0;
  }
  return count;
}

long descriptors_of(const fs::path& folder) {
  long count = 0;
  for (const auto& entry : fs::directory_iterator{"/proc/self/fd"}) {
    std::error_code ignored;
    const std::string target = fs::read_symlink(entry, ignored);
    count += target.starts_with(folder.native()) || target == "anon_inode:[io_uring]" ? 1 : 0;
  }
  return count;
}

/// For what ends just after the call that ends it, as a joined thread's entry in /proc does.
template <typename Check>
bool soon(const Check& check) {
  for (int tries = 0; tries < 500 && !check(); ++tries) std::this_thread::sleep_for(10ms);
  return check();
}

}  // namespace

const fake::Control* fake_driver() {
  static void* const driver = ::dlopen("libcuda.so.1", RTLD_LAZY);
  return driver == nullptr
             ? nullptr
             : static_cast<const fake::Control*>(::dlsym(driver, "headrace_fake_control"));
}

void skip_for_hardware(const char* reason) {
  if (std::getenv("HEADRACE_REQUIRE_GPU") != nullptr && fake_driver() == nullptr) FAIL() << reason;
  GTEST_SKIP() << reason;
}

bool has_ended() { return testing::Test::HasFatalFailure() || testing::Test::IsSkipped(); }

Buffer upload(std::span<const std::byte> bytes, Device device, const BufferOptions& options) {
  Buffer buffer{bytes.size(), device, options};
  copy(buffer, bytes);
  return buffer;
}

Bytes download(std::span<const std::byte> memory) {
  Bytes bytes(memory.size());
  copy(bytes, memory);
  return bytes;
}

Buffer poisoned(std::size_t size, Device device, const BufferOptions& options) {
  Buffer buffer{size, device, options};
  fill(buffer, poison);
  return buffer;
}

Gate::Gate(StreamView stream) : stream_{stream} {
  static std::size_t gates_made = 0;
  std::atomic<std::uint32_t>& flag = gate_flags()[gates_made++ % gate_flags().size()];
  flag.store(0);
  cuda::check(
      cuda::ContextScope { stream.device() } -> stream_wait_value(
          cuda::handle(stream), cuda::device_pointer(&flag), 1, CU_STREAM_WAIT_VALUE_GEQ),
      "close a gate");
  keeper_ = std::async(std::launch::async, [&flag, opened = opened_.get_future()] {
    EXPECT_EQ(opened.wait_for(10s), std::future_status::ready)
        << "something waited for a held stream";
    flag.store(1);
  });
}

Gate::~Gate() {
  open();
  cuda::quiesce(stream_);
}

void Gate::open() {
  if (!keeper_.valid()) return;
  opened_.set_value();
  keeper_.get();
}

EngineTest::EngineTest() {
  if (gpu_count() > 0) gate_flags();
  if (fake_driver() != nullptr) resources_before_ = fake_driver()->resources();
}

EngineTest::~EngineTest() {
  if (fake_driver() != nullptr) fake_driver()->heal();
  engine_ = Engine{};
  EXPECT_TRUE(soon([] { return engine_threads() == 0; }));
  EXPECT_EQ(descriptors_of(folder_.path()), 0);
  if (fake_driver() != nullptr) {
    EXPECT_TRUE(soon([&] { return fake_driver()->resources() == resources_before_; }));
  }
}

File EngineTest::file_with(std::span<const std::byte> bytes, Mode mode) {
  return File{folder_.write("file" + std::to_string(files_made_++), bytes), mode, engine_};
}

void GpuTest::SetUp() {
  if (gpu_count() == 0) skip_for_hardware("there is no GPU");
}

void FakeGpuTest::SetUp() {
  if (fake_driver() == nullptr) GTEST_SKIP() << "only the fake driver can do this";
}

void TargetTest::SetUp() {
  if (!target().is_host() && gpu_count() == 0) skip_for_hardware("there is no GPU");
}

}  // namespace support
