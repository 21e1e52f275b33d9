#pragma once

#include <array>
#include <exception>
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
[[nodiscard]] std::string name(Device device);
[[nodiscard]] std::string pci_address(Device device);

/// The UUIDs of the whole GPU and of its MIG instance, which are equal without MIG.
[[nodiscard]] std::array<CUuuid, 2> uuids(Device device);

}  // namespace headrace::cuda
