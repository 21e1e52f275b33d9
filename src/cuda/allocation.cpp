#include "cuda/allocation.hpp"

#include <array>

#include "cuda/driver.hpp"

namespace headrace::cuda {

Allocation allocation_of(const void* pointer) {
  const Driver* const api = running_driver();
  if (api == nullptr) return {};

  unsigned type = 0;
  unsigned is_managed = 0;
  int ordinal = 0;
  CUmemoryPool pool = nullptr;
  CUdeviceptr for_kernels = 0;
  CUdeviceptr start = 0;
  std::size_t size = 0;
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                        CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  std::array<void*, attributes.size()> values{
      &type, &is_managed, &ordinal, static_cast<void*>(&pool), &for_kernels, &start, &size};
  check(api->pointer_attributes(attributes.size(), attributes.data(), values.data(),
                                device_pointer(pointer)),
        "tell what kind of memory this is");
  if (type == 0) return {};

  MemoryKind kind = pool == nullptr ? MemoryKind::device : MemoryKind::stream_ordered;
  if (is_managed != 0) {
    kind = MemoryKind::managed;
  } else if (type == CU_MEMORYTYPE_HOST) {
    // A thread with no context is told no address, and all pinned memory has one by default.
    const bool is_same = for_kernels == 0 || for_kernels == device_pointer(pointer);
    kind = is_same ? MemoryKind::mapped : MemoryKind::pinned;
  }
  return {.location = {kind, Device::cuda(ordinal)}, .start = start, .size = size};
}

}  // namespace headrace::cuda
