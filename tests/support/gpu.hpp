#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <span>
#include <string>

#include <gtest/gtest.h>

#include <headrace/headrace.hpp>

#include "fake/control.hpp"
#include "support/files.hpp"

namespace support {

inline constexpr headrace::Device gpu = headrace::Device::cuda(0);

/// Null unless the driver is the fake one.
const fake::Control* fake_driver();

/// Skips the test for want of a GPU or of cuFile, or fails it if HEADRACE_REQUIRE_GPU is set.
/// The test must return afterwards.
void skip_for_hardware(const char* reason);

/// Whether a test must return at once: it has failed fatally or been skipped.
bool has_ended();

headrace::Buffer upload(std::span<const std::byte> bytes, headrace::Device device,
                        const headrace::BufferOptions& options = {});
Bytes download(std::span<const std::byte> memory);

/// A buffer in which every byte is `poison`.
inline constexpr std::uint8_t poison = 0xee;
headrace::Buffer poisoned(std::size_t size, headrace::Device device,
                          const headrace::BufferOptions& options = {});

/// Holds a stream's later work until it is opened. It opens by itself after a while, so that a test
/// which would hang fails instead.
class Gate {
 public:
  explicit Gate(headrace::StreamView stream);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate();

  void open();

 private:
  headrace::StreamView stream_;
  std::promise<void> opened_;
  std::future<void> keeper_;
};

/// A test with a folder and an engine. It fails if the fake driver or the process is left with more
/// than before: memory, streams, events, threads or descriptors.
class EngineTest : public testing::Test {
 protected:
  EngineTest();
  ~EngineTest() override;

  /// Opens a new file that holds `bytes`.
  headrace::File file_with(std::span<const std::byte> bytes,
                           headrace::Mode mode = headrace::Mode::read);

  [[nodiscard]] const headrace::Engine& engine() const { return engine_; }
  void use_engine(headrace::Engine engine) { engine_ = std::move(engine); }
  [[nodiscard]] const Folder& folder() const { return folder_; }

 private:
  fake::Resources resources_before_{};
  Folder folder_;
  headrace::Engine engine_{{.threads = 5}};
  int files_made_ = 0;
};

/// Runs on a real GPU or the fake one.
class GpuTest : public EngineTest {
 protected:
  void SetUp() override;
};

/// Needs the fake driver's controls or its second GPU.
class FakeGpuTest : public EngineTest {
 protected:
  void SetUp() override;
};

/// Runs once with host memory and once with GPU memory.
class TargetTest : public EngineTest, public testing::WithParamInterface<headrace::Device> {
 public:
  static auto targets() { return testing::Values(headrace::Device::host(), gpu); }
  static std::string name(const testing::TestParamInfo<headrace::Device>& info) {
    return info.param.is_host() ? "host" : "gpu";
  }

 protected:
  void SetUp() override;
  static headrace::Device target() { return GetParam(); }

  /// The route that `gpu_route` becomes for this target.
  static const char* route_or_host(const char* gpu_route) {
    return target().is_host() ? "host" : gpu_route;
  }
};

}  // namespace support
