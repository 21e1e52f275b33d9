#pragma once

#include <cstddef>
#include <cstdint>

#include <headrace/memory.hpp>

namespace headrace::cuda {

/// The allocation that a pointer is in. For pageable memory, whose borders are unknown, `size` is
/// 0.
struct Allocation {
  Location location{};
  std::uintptr_t start = 0;
  std::size_t size = 0;
};

/// Never starts CUDA.
[[nodiscard]] Allocation allocation_of(const void* pointer);

/// The same, for memory that is about to be touched. In a forked child the driver cannot be asked,
/// and GPU memory would pass for pageable; this throws `no_device` for it.
[[nodiscard]] Allocation allocation_to_use(const void* pointer);

/// Whether storage can be read straight into this kind of memory.
[[nodiscard]] constexpr bool is_host_memory(MemoryKind kind) noexcept {
  return kind == MemoryKind::pageable || kind == MemoryKind::pinned || kind == MemoryKind::mapped;
}

}  // namespace headrace::cuda
