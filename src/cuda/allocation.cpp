#include "cuda/allocation.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "cuda/driver.hpp"

namespace headrace::cuda {
namespace {

bool is_unreadable(const void* pointer) noexcept {
  std::byte copy{};
  const iovec from{.iov_base = const_cast<void*>(pointer), .iov_len = 1};
  const iovec to{.iov_base = &copy, .iov_len = 1};
  return ::process_vm_writev(::getpid(), &from, 1, &to, 1, 0) < 0 && errno == EFAULT;
}

}  // namespace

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

Allocation allocation_to_use(const void* pointer) {
  if (running_driver() != nullptr || !driver_is_installed() || !is_unreadable(pointer)) {
    return allocation_of(pointer);
  }
  throw Error{
      {.code = ErrorCode::no_device,
       .operation = fmt::format("use the memory at {:#x}", base::address_of(pointer)),
       .cause = "it is not host memory, and CUDA is not running in this process",
       .hint = "A process forked after CUDA had started cannot use the GPU; start it by spawn"}};
}

}  // namespace headrace::cuda
