#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <headrace/memory.hpp>

namespace headrace::cuda {

/// Whether storage can be read straight into this kind of memory.
[[nodiscard]] constexpr bool is_host_memory(MemoryKind kind) noexcept {
  return kind == MemoryKind::pageable || kind == MemoryKind::pinned || kind == MemoryKind::mapped;
}

/// The allocation that a pointer is in. Pageable memory has no known bounds, so its `size` is 0.
struct Allocation {
  Location location{};
  std::uintptr_t start = 0;
  std::size_t size = 0;

  /// As `device_of`. For pinned memory, `location.device` is the GPU that it was pinned for.
  [[nodiscard]] Device device() const noexcept {
    return is_host_memory(location.kind) ? Device::host() : location.device;
  }
};

/// Never starts CUDA.
[[nodiscard]] Allocation allocation_of(const void* pointer);

/// The same, for memory that is about to be touched. In a forked child the driver cannot be asked,
/// and GPU memory would pass for pageable; this throws `no_device` for it.
[[nodiscard]] Allocation allocation_to_use(const void* pointer);

/// The device whose memory this is. That is the host for pinned memory, and for an empty span.
[[nodiscard]] inline Device device_of(std::span<const std::byte> memory) {
  return memory.empty() ? Device::host() : allocation_to_use(memory.data()).device();
}

/// Queues the migration of managed memory to a GPU or the host.
void prefetch(std::span<const std::byte> memory, Device to, StreamView stream);

}  // namespace headrace::cuda
