#include "cuda/allocation.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>
#include <headrace/memory.hpp>

#include "base/crc.hpp"
#include "cuda/context.hpp"
#include "cuda/driver.hpp"
#include "cuda/kernels.hpp"
#include "cuda/ordering.hpp"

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

void prefetch(std::span<const std::byte> memory, Device to, StreamView stream) {
  if (memory.empty()) return;
  const ContextScope cuda{stream.device()};
  CUdevice target = CU_DEVICE_CPU;
  if (!to.is_host()) check(cuda->device_get(&target, to.index()), "find the GPU");
  check(cuda->prefetch_async(device_pointer(memory.data()), memory.size(), target, handle(stream)),
        "prefetch managed memory");
}

}  // namespace headrace::cuda

namespace headrace {
namespace {

/// The caller's GPU stream if there is one, else the default stream of `device`.
StreamView stream_for(std::optional<StreamView> stream, Device device) {
  return stream && !stream->device().is_host() ? *stream : cuda::default_stream(device);
}

}  // namespace

Location locate(const void* pointer) { return cuda::allocation_of(pointer).location; }

void copy(std::span<std::byte> destination, std::span<const std::byte> source,
          std::optional<StreamView> stream) {
  if (destination.size() < source.size()) {
    throw Error{{.code = ErrorCode::out_of_range,
                 .operation = fmt::format("copy {} bytes", source.size()),
                 .cause = fmt::format("the destination holds only {}", destination.size())}};
  }
  if (source.empty()) return;
  const Location to = cuda::allocation_to_use(destination.data()).location;
  const Location from = cuda::allocation_to_use(source.data()).location;
  const bool is_download = to.device.is_host() || !cuda::is_host_memory(from.kind);
  const StreamView queue = stream_for(stream, is_download ? from.device : to.device);
  if (queue.device().is_host()) {
    std::memmove(destination.data(), source.data(), source.size());
    return;
  }
  cuda::check(
      cuda::ContextScope(queue.device())
          ->copy_async(cuda::device_pointer(destination.data()),
                       cuda::device_pointer(source.data()), source.size(), cuda::handle(queue)),
      "copy memory");
  if (!stream || stream->device().is_host()) queue.synchronize();
}

void fill(std::span<std::byte> memory, std::uint8_t value, std::optional<StreamView> stream) {
  if (memory.empty()) return;
  const Location location = cuda::allocation_to_use(memory.data()).location;
  const StreamView queue = stream_for(stream, location.device);
  if (cuda::is_host_memory(location.kind)) {
    queue.synchronize();
    std::memset(memory.data(), value, memory.size());
    return;
  }
  cuda::check(cuda::ContextScope(queue.device())
                  ->fill_async(cuda::device_pointer(memory.data()), value, memory.size(),
                               cuda::handle(queue)),
              "fill memory");
  if (!stream || stream->device().is_host()) queue.synchronize();
}

std::uint32_t crc32c(std::span<const std::byte> memory, std::optional<StreamView> stream) {
  constexpr auto polynomial = base::crc::Polynomial::castagnoli;
  const Location location =
      memory.empty() ? Location{} : cuda::allocation_to_use(memory.data()).location;
  StreamView queue = stream_for(stream, location.device);
  if (cuda::is_host_memory(location.kind)) {
    queue.synchronize();
    return base::crc::checksum(polynomial, memory);
  }
  if (queue.device() != location.device) {
    queue.synchronize();
    queue = cuda::default_stream(location.device);
  }
  Buffer tiles{16 * base::kib, location.device, {.kind = MemoryKind::mapped}};
  cuda::CrcBatch{tiles}.launch(polynomial, {&memory, 1}, queue);
  queue.synchronize();
  const std::uint32_t remainder = cuda::CrcBatch{tiles}.collect(polynomial, memory.size());
  return base::crc::finish(polynomial, remainder, memory.size());
}

}  // namespace headrace
