// The fake driver's memory. GPU addresses fault on the host; their bytes lie elsewhere.

#include <sys/mman.h>
#include <sys/uio.h>

#include <cstring>
#include <utility>

#include "fake/state.hpp"

namespace fake {
namespace {

constexpr std::size_t granule = 512;
constexpr std::size_t huge_page = std::size_t{2} << 20;

std::size_t memory_per_gpu() {
  return static_cast<std::size_t>(setting("HEADRACE_FAKE_MEMORY", 1L << 30));
}

std::size_t used_on(int device) {
  std::size_t used = 0;
  for (const auto& [start, region] : state().regions) {
    if (region.kind != Kind::pinned && region.device == device) used += region.size;
  }
  return used;
}

std::byte* map(std::size_t size, int protection) {
  return static_cast<std::byte*>(
      ::mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

CUresult allocate(const char* name, CUdeviceptr* pointer, std::size_t size, Kind kind) {
  return call(name, Needs::context, [&](Lock&) {
    if (size == 0) return CUDA_ERROR_INVALID_VALUE;
    if (size > memory_per_gpu() - used_on(current_device())) return CUDA_ERROR_OUT_OF_MEMORY;
    std::byte* const bytes = map(size, PROT_READ | PROT_WRITE);
    *pointer = kind == Kind::managed ? reinterpret_cast<CUdeviceptr>(bytes) : new_address(size);
    state().regions.emplace(*pointer, Region{kind, current_device(), size, bytes});
    state().resources.device_bytes += static_cast<long>(size);
    return CUDA_SUCCESS;
  });
}

Region forget(std::uintptr_t start) {
  auto entry = state().regions.extract(start);
  if (!entry) misuse("memory was freed that is not allocated");
  const Region region = entry.mapped();
  Resources& resources = state().resources;
  (region.kind == Kind::pinned ? resources.pinned_bytes : resources.device_bytes) -=
      static_cast<long>(region.size);
  return region;
}

CUresult free_memory(std::uintptr_t start) {
  const Region region = forget(start);
  ::munmap(region.bytes, region.size);
  return CUDA_SUCCESS;
}

CUresult pin(void* memory, std::size_t size, bool is_read_only) {
  const auto start = reinterpret_cast<std::uintptr_t>(memory);
  if (region_at(start) != nullptr) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  state().regions.emplace(start, Region{Kind::pinned, current_device(), size,
                                        static_cast<std::byte*>(memory), is_read_only});
  state().resources.pinned_bytes += static_cast<long>(size);
  return CUDA_SUCCESS;
}

bool is_pageable(std::uintptr_t address) { return region_at(address) == nullptr; }

bool leaves_its_region(std::uintptr_t address, std::size_t size) {
  const auto* const entry = region_at(address);
  return entry != nullptr && address + size > entry->first + entry->second.size;
}

/// Peer access does not extend to a pool's memory.
bool can_reach(int device, const Region& region) {
  if (region.device == device || region.kind == Kind::pinned || region.kind == Kind::managed) {
    return true;
  }
  return device >= 0 && region.kind == Kind::device &&
         state().contexts.at(static_cast<std::size_t>(device)).peers.contains(region.device);
}

/// Counts a copy between two GPUs. False if its bytes are lost on the way.
bool crosses_safely(std::uintptr_t to, std::uintptr_t from) {
  if (is_pageable(to) || is_pageable(from)) return true;
  const Region& target = region_at(to)->second;
  const Region& source = region_at(from)->second;
  if (target.kind == Kind::pinned || source.kind == Kind::pinned) return true;
  if (target.device == source.device) return true;
  const bool is_direct = can_reach(current_device(), target) && can_reach(current_device(), source);
  ++state().calls[is_direct ? "peer copy" : "bounced copy"];
  return !is_direct || !are_false_peers(target.device, source.device);
}

/// What is copied from here to a GPU counts among the calls, as "byte to a GPU".
bool is_on_host(std::uintptr_t address) {
  return is_pageable(address) || region_at(address)->second.kind == Kind::pinned;
}

/// A file's pinned pages stay readable to DMA when the file is cut, where the CPU would get SIGBUS.
void read_like_dma(std::byte* to, std::uintptr_t from, std::size_t size) {
  std::byte* const bytes = resolve(from, size);
  if (!region_at(from)->second.is_read_only) {
    std::memmove(to, bytes, size);
    return;
  }
  const iovec local{bytes, size};
  const iovec remote{to, size};
  ::process_vm_writev(::getpid(), &local, 1, &remote, 1, 0);
}

}  // namespace

std::uintptr_t new_address(std::size_t size) {
  static std::uintptr_t next = 0;
  static std::uintptr_t end = 0;
  size = (size + granule - 1) / granule * granule;
  if (next + size > end) {
    const std::size_t arena = size + (std::size_t{1} << 30);
    next = (reinterpret_cast<std::uintptr_t>(map(arena + (2 * huge_page), PROT_NONE)) + huge_page) &
           -huge_page;
    end = next + arena;
  }
  return std::exchange(next, next + size);
}

const std::pair<const std::uintptr_t, Region>* region_at(std::uintptr_t address) {
  const auto after = state().regions.upper_bound(address);
  if (after == state().regions.begin()) return nullptr;
  const auto& entry = *std::prev(after);
  return address < entry.first + entry.second.size ? &entry : nullptr;
}

std::byte* resolve(std::uintptr_t address, std::size_t size) {
  if (is_pageable(address) || leaves_its_region(address, size)) {
    misuse("the GPU touched memory that is freed, unpinned or out of bounds");
  }
  const auto& [start, region] = *region_at(address);
  return region.bytes + (address - start);
}

}  // namespace fake

using namespace fake;

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return call(__func__, Needs::context, [&](Lock&) {
    *total = memory_per_gpu();
    *free = *total - used_on(current_device());
    if (fake::setting("HEADRACE_FAKE_INTEGRATED", 0) != 0)
      *free = 0;  // The page cache has the rest.
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) {
  *bytes = memory_per_gpu();
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* pointer, std::size_t size) {
  return allocate("cuMemAlloc", pointer, size, Kind::device);
}

CUresult cuMemAllocManaged(CUdeviceptr* pointer, std::size_t size, unsigned /*flags*/) {
  return allocate(__func__, pointer, size, Kind::managed);
}

CUresult cuMemAllocAsync(CUdeviceptr* pointer, std::size_t size, CUstream /*stream*/) {
  return allocate(__func__, pointer, size, Kind::pool);
}

CUresult cuMemFree(CUdeviceptr pointer) {
  return call(__func__, Needs::nothing, [&](Lock& lock) {
    wait_for_all_exclusively(lock);
    return free_memory(pointer);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
  return call(__func__, Needs::context,
              [&](Lock&) { return push(stream, {{}, [=] { free_memory(pointer); }}); });
}

CUresult cuMemHostAlloc(void** memory, std::size_t size, unsigned /*flags*/) {
  return call(__func__, Needs::context, [&](Lock&) {
    *memory = map(size, PROT_READ | PROT_WRITE);
    return pin(*memory, size, false);
  });
}

CUresult cuMemFreeHost(void* memory) { return cuMemFree(reinterpret_cast<CUdeviceptr>(memory)); }

CUresult cuMemHostRegister(void* memory, std::size_t size, unsigned flags) {
  return call("cuMemHostRegister", Needs::context, [&](Lock&) {
    return pin(memory, size, (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0);
  });
}

CUresult cuMemHostUnregister(void* memory) {
  return call(__func__, Needs::nothing, [&](Lock&) {
    forget(reinterpret_cast<std::uintptr_t>(memory));
    return CUDA_SUCCESS;
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr pointer) {
  return call(__func__, Needs::nothing, [&](Lock&) {
    const auto* const entry = region_at(pointer);
    for (unsigned i = 0; entry != nullptr && i < count; ++i) {
      const auto give = [&](auto value) { std::memcpy(values[i], &value, sizeof value); };
      const Kind kind = entry->second.kind;
      switch (attributes[i]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
          give(kind == Kind::pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
          break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: give(kind == Kind::managed ? 1U : 0U); break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: give(entry->second.device); break;
        case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: give(kind == Kind::pool ? 1UL : 0UL); break;
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: give(pointer); break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: give(entry->first); break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: give(entry->second.size); break;
        default: return CUDA_ERROR_INVALID_VALUE;
      }
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return call(__func__, Needs::context, [&](Lock&) {
    const auto* const entry = region_at(pointer);
    if (entry == nullptr || attribute != CU_POINTER_ATTRIBUTE_ACCESS_FLAGS) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    const auto flags = can_reach(current_device(), entry->second)
                           ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE
                           : CU_POINTER_ATTRIBUTE_ACCESS_FLAG_NONE;
    std::memcpy(value, &flags, sizeof flags);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* lines, CUstream stream) {
  return call("cuMemcpy2DAsync", Needs::context, [&](Lock&) {
    const std::size_t width = lines->WidthInBytes;
    if (width > lines->srcPitch || width > lines->dstPitch) return CUDA_ERROR_INVALID_VALUE;
    if (!crosses_safely(lines->dstDevice, lines->srcDevice)) return CUDA_SUCCESS;
    return push(stream, {{}, [all = *lines, width] {
                           for (std::size_t line = 0; line < all.Height; ++line) {
                             std::memmove(resolve(all.dstDevice + (line * all.dstPitch), width),
                                          resolve(all.srcDevice + (line * all.srcPitch), width),
                                          width);
                           }
                         }});
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  bool is_blocking = false;
  const CUresult result = call(__func__, Needs::context, [&](Lock&) {
    if (leaves_its_region(to, size) || leaves_its_region(from, size))
      return CUDA_ERROR_INVALID_VALUE;
    if (!crosses_safely(to, from)) return CUDA_SUCCESS;
    const bool is_to_pageable = is_pageable(to);
    const bool is_from_pageable = is_pageable(from);
    is_blocking = is_to_pageable || is_from_pageable;
    if (is_on_host(from) && !is_on_host(to))
      state().calls["byte to a GPU"] += static_cast<long>(size);
    // NOLINTBEGIN(performance-no-int-to-ptr)
    return push(stream, {{}, [=] {
                           auto* bytes = is_to_pageable ? reinterpret_cast<std::byte*>(to)
                                                        : resolve(to, size);
                           if (is_from_pageable) {
                             std::memmove(bytes, reinterpret_cast<std::byte*>(from), size);
                           } else {
                             read_like_dma(bytes, from, size);
                           }
                         }});
    // NOLINTEND(performance-no-int-to-ptr)
  });
  return result == CUDA_SUCCESS && is_blocking ? cuStreamSynchronize(stream) : result;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t size, CUstream stream) {
  return call(__func__, Needs::context, [&](Lock&) {
    if (is_pageable(to) || leaves_its_region(to, size)) return CUDA_ERROR_INVALID_VALUE;
    return push(stream, {{}, [=] { std::memset(resolve(to, size), value, size); }});
  });
}

// In the form that driver 525 has, which newer headers turn into another.
#undef cuMemPrefetchAsync
extern "C" __attribute__((visibility("default"))) CUresult cuMemPrefetchAsync(CUdeviceptr start,
                                                                              std::size_t size,
                                                                              CUdevice target,
                                                                              CUstream stream) {
  return call(__func__, Needs::context, [&](Lock&) {
    if (size == 0 || is_pageable(start) || region_at(start)->second.kind != Kind::managed) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    ++state().calls[target == CU_DEVICE_CPU ? "prefetch to the host" : "prefetch to a GPU"];
    return push(stream, {{}, [=] { resolve(start, size); }});
  });
}
