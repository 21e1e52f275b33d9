#include <cstring>
#include <new>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>

#include "base/mapping.hpp"
#include "base/system_error.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"

namespace headrace {
namespace {

using Owner = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;
using cuda::ContextScope;

std::string allocating(std::size_t size, Location location) {
  const bool is_pinned = location.kind == MemoryKind::pinned || location.kind == MemoryKind::mapped;
  return fmt::format("allocate {} {} {}", base::format_size(size),
                     is_pinned ? "of pinned memory for" : "on", to_string(location.device));
}

Owner from_allocator(std::size_t size, Location location, std::shared_ptr<Allocator> allocator) {
  std::optional<ContextScope> scope;
  if (!location.device.is_host()) scope.emplace(location.device);
  void* const memory = allocator->allocate(size, location);
  if (memory == nullptr) {
    throw Error{{.code = ErrorCode::out_of_memory,
                 .operation = allocating(size, location),
                 .cause = "the program's allocator gave none"}};
  }
  return {static_cast<std::byte*>(memory),
          [size, location, allocator = std::move(allocator)](std::byte* pointer) {
            const auto release = [&](const auto&...) {
              allocator->deallocate(pointer, size, location);
            };
            location.device.is_host() ? release() : cuda::release_on(location.device, release);
          }};
}

Owner pageable(std::size_t size) {
  auto mapping = std::make_shared<base::Mapping>();
  *mapping = base::Mapping::anonymous(size);
  if (!*mapping) throw base::system_error(ENOMEM, allocating(size, {}));
  return {mapping->data(), [mapping](std::byte*) { *mapping = {}; }};
}

/// A mapping for each of a model's small tensors would waste pages, and run into the system's
/// limit.
Owner from_heap(std::size_t size) {
  static constexpr std::align_val_t alignment{64};
  return {static_cast<std::byte*>(::operator new(size, alignment)),
          [](std::byte* pointer) { ::operator delete(pointer, alignment); }};
}

/// Registering huge pages is several times faster than the driver's own allocation. Gives nothing
/// where that fails, or where kernels would see the memory at another address.
Owner registered(std::size_t size, Device device) {
  if (cuda::attribute(device, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) == 0) {
    return {};
  }
  const std::shared_ptr<std::byte> memory = pageable(size);
  // Touched here, where threads can do it side by side, and not under the driver's lock.
  for (std::size_t at = 0; at < size; at += base::page_size()) memory.get()[at] = std::byte{};
  constexpr unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  if (ContextScope(device)->host_register(memory.get(), size, flags) != CUDA_SUCCESS) return {};
  return {memory.get(), [memory, device](std::byte* pointer) {
            cuda::release_on(device, [&](const auto& cuda) { cuda->host_unregister(pointer); });
          }};
}

Owner pinned(std::size_t size, Location location) {
  if (Owner memory = registered(size, location.device)) return memory;
  void* memory = nullptr;
  constexpr unsigned flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
  cuda::check(ContextScope(location.device)->host_allocate(&memory, size, flags),
              allocating(size, location));
  return {static_cast<std::byte*>(memory), [location](std::byte* pointer) {
            cuda::release_on(location.device, [&](const auto& cuda) { cuda->host_free(pointer); });
          }};
}

Owner on_device(std::size_t size, Location location, StreamView stream) {
  const ContextScope cuda{location.device};
  const bool is_ordered = location.kind == MemoryKind::stream_ordered;
  CUdeviceptr memory = 0;
  CUresult result{};
  if (is_ordered) {
    result = cuda->allocate_async(&memory, size, cuda::handle(stream));
  } else if (location.kind == MemoryKind::managed) {
    result = cuda->allocate_managed(&memory, size, CU_MEM_ATTACH_GLOBAL);
  } else {
    result = cuda->allocate(&memory, size);
  }
  std::size_t free = 0;
  std::size_t total = 0;
  if (result == CUDA_ERROR_OUT_OF_MEMORY && cuda->memory_info(&free, &total) == CUDA_SUCCESS) {
    throw Error{{.code = ErrorCode::out_of_memory,
                 .operation = allocating(size, location),
                 .cause = fmt::format("only {} of its {} are free", base::format_size(free),
                                      base::format_size(total)),
                 .hint = "Free some GPU memory (see `nvidia-smi`), or use the host"}};
  }
  cuda::check(result, allocating(size, location));
  return {cuda::as_pointer(memory), [=](std::byte*) {
            cuda::release_on(location.device, [&](const auto& api) {
              is_ordered ? api->free_async(memory, cuda::handle(stream)) : api->free(memory);
            });
          }};
}

Location location_for(Device device, const BufferOptions& options) {
  const MemoryKind kind =
      options.kind.value_or(device.is_host() ? MemoryKind::pageable : MemoryKind::device);
  if (kind == MemoryKind::pageable) return {};
  const auto refuse = [](const char* cause, const char* hint) {
    return Error{{.code = ErrorCode::invalid_argument,
                  .operation = "allocate a buffer",
                  .cause = cause,
                  .hint = hint}};
  };
  if (device.is_host()) throw refuse("this kind of memory needs a GPU", "Name the GPU it is for");
  if (options.stream && options.stream->device() != device) {
    throw refuse("its stream is on another device", "Give a stream of the same GPU");
  }
  const ContextScope is_usable{device};
  return {kind, device};
}

}  // namespace

Buffer::Buffer(std::size_t size, Device device, const BufferOptions& options)
    : size_{size}, location_{location_for(device, options)} {
  if (size == 0) return;
  if (options.allocator) {
    memory_ = from_allocator(size, location_, options.allocator);
  } else if (location_.kind == MemoryKind::pageable) {
    memory_ = size < 128 * base::kib ? from_heap(size) : pageable(size);
  } else if (location_.kind == MemoryKind::pinned || location_.kind == MemoryKind::mapped) {
    memory_ = pinned(size, location_);
  } else {
    memory_ = on_device(size, location_, options.stream.value_or(cuda::default_stream(device)));
  }
}

}  // namespace headrace
