#pragma once

#include <memory>
#include <span>

#include <headrace/device.hpp>

#include "cuda/context.hpp"

namespace headrace::cuda {

/// Keeps pages that may only be read, such as a file's, pinned for DMA.
class ReadOnlyRegistration {
 public:
  ReadOnlyRegistration() = default;

  ReadOnlyRegistration(std::span<std::byte> pages, Device device) : pages_{nullptr, {device}} {
    check(
        ContextScope { device }
        -> host_register(pages.data(), pages.size(), CU_MEMHOSTREGISTER_READ_ONLY),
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
