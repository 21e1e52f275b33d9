#pragma once

#include <array>
#include <exception>
#include <memory>
#include <span>
#include <string>

#include <headrace/device.hpp>

#include "cuda/driver.hpp"

namespace headrace::cuda {

inline constexpr int max_devices = 64;

/// Makes a GPU's primary context current, and puts the thread's own back at the end of the scope.
///
/// The thread's capture mode is relaxed meanwhile. In the default mode, a query, a wait or an
/// allocation fails while any thread captures a CUDA graph, and ruins that capture too.
class ContextScope {
 public:
  /// Throws `no_device` if the GPU cannot be used.
  explicit ContextScope(Device device);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

  const Driver* operator->() const noexcept { return driver_; }

 private:
  const Driver* driver_;
  CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// For destructors: calls `release(scope)`, unless the driver is gone by exit, fork or failure,
/// in which case the resource is gone too.
template <typename Release>
void release_on(Device device, const Release& release) noexcept {
  try {
    if (running_driver() != nullptr) release(ContextScope{device});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): see above.
  }
}

[[nodiscard]] int attribute(Device device, CUdevice_attribute which);
/// As 90 for 9.0.
[[nodiscard]] int compute_capability(Device device);
/// As 12040 for 12.4.
[[nodiscard]] int driver_version();
[[nodiscard]] std::string name(Device device);
[[nodiscard]] std::string pci_address(Device device);
/// In bytes. Asking starts no context.
[[nodiscard]] std::size_t memory_size(Device device);
/// The peak that the memory's clock and bus allow, in bytes a second.
[[nodiscard]] double memory_bandwidth(Device device);

/// The UUIDs of the whole GPU and of its MIG instance, which are equal without MIG.
[[nodiscard]] std::array<CUuuid, 2> uuids(Device device);

/// Keeps pages that may only be read, such as a file's, pinned for DMA.
class ReadOnlyRegistration {
 public:
  ReadOnlyRegistration() = default;

  ReadOnlyRegistration(std::span<std::byte> pages, Device device) : pages_{nullptr, {device}} {
    check(ContextScope(device)->host_register(pages.data(), pages.size(),
                                              CU_MEMHOSTREGISTER_READ_ONLY),
          "pin the file's pages");
    pages_.reset(pages.data());
  }

  [[nodiscard]] static bool is_supported(Device device) {
    return attribute(device, CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED) != 0;
  }

 private:
  struct Unregister {
    Device device;
    void operator()(std::byte* pages) const noexcept {
      release_on(device, [&](const auto& cuda) { cuda->host_unregister(pages); });
    }
  };

  std::unique_ptr<std::byte, Unregister> pages_{nullptr, {}};
};

}  // namespace headrace::cuda
