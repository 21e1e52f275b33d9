#include <headrace/error.hpp>

#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "gdsio/channel.hpp"

namespace headrace::cli::gdsio {
namespace {

/// The driver's functions that only gdsio calls. The other commands work without them.
struct MemoryCalls {
  base::SharedLibrary library{"libcuda.so.1"};

  template <auto Function>
  using As = decltype(Function);

  // clang-format off
  // CUDA 13's header gives this name to a later form.
  CUresult (*prefetch_async)(CUdeviceptr, std::size_t, CUdevice, CUstream) =
      library.required("cuMemPrefetchAsync");

  As<cuMemGetAllocationGranularity> pages_unit = library.required("cuMemGetAllocationGranularity");
  As<cuMemCreate> pages_create = library.required("cuMemCreate");
  As<cuMemRelease> pages_release = library.required("cuMemRelease");
  As<cuMemAddressReserve> address_reserve = library.required("cuMemAddressReserve");
  As<cuMemAddressFree> address_free = library.required("cuMemAddressFree");
  As<cuMemMap> address_map = library.required("cuMemMap");
  As<cuMemUnmap> address_unmap = library.required("cuMemUnmap");
  As<cuMemSetAccess> address_set_access = library.required("cuMemSetAccess");
  // clang-format on
};

const MemoryCalls& memory_calls(const char* operation) {
  static const MemoryCalls calls;
  if (calls.library.problem().empty()) return calls;
  throw Error{{.code = ErrorCode::unsupported,
               .operation = operation,
               .cause = calls.library.problem(),
               .hint = "Use ordinary GPU memory, with -m 0"}};
}

}  // namespace

std::shared_ptr<std::byte> allocate_virtual(std::size_t size, Device device) {
  constexpr const char* operation = "allocate virtual GPU memory";

  const cuda::ContextScope cuda{device};
  const MemoryCalls* const calls = &memory_calls(operation);
  CUmemAllocationProp kind{};
  kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  kind.location.id = device.index();
  kind.allocFlags.gpuDirectRDMACapable = static_cast<unsigned char>(
      cuda::attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));
  std::size_t unit = 0;
  cuda::check(calls->pages_unit(&unit, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM), operation);
  size = base::align_up(size, unit);

  CUdeviceptr address = 0;
  cuda::check(calls->address_reserve(&address, size, 0, 0, 0), operation);
  std::shared_ptr<std::byte> memory{cuda::as_pointer(address), [=](std::byte*) {
                                      cuda::release_on(device, [&](const auto&) {
                                        calls->address_unmap(address, size);
                                        calls->address_free(address, size);
                                      });
                                    }};
  CUmemGenericAllocationHandle pages = 0;
  cuda::check(calls->pages_create(&pages, size, &kind, 0), operation);
  const CUresult mapped = calls->address_map(address, size, 0, pages, 0);
  calls->pages_release(pages);  // The mapping keeps them.
  cuda::check(mapped, operation);
  const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  cuda::check(calls->address_set_access(address, size, &access, 1), operation);
  return memory;
}

void prefetch(std::span<const std::byte> memory, Device to, StreamView stream) {
  const cuda::ContextScope cuda{stream.device()};
  constexpr const char* operation = "prefetch managed memory";
  CUdevice device = CU_DEVICE_CPU;
  if (!to.is_host()) cuda::check(cuda->device_get(&device, to.index()), "find a GPU");
  cuda::check(memory_calls(operation).prefetch_async(cuda::device_pointer(memory.data()),
                                                     memory.size(), device, cuda::handle(stream)),
              operation);
}

void enable_peer_access() {
  constexpr const char* operation = "enable peer access";
  const int gpus = gpu_count();
  for (int to = 0; gpus > 1 && to < gpus; ++to) {
    CUcontext peer = nullptr;
    {
      const cuda::ContextScope scope{Device::cuda(to)};
      cuda::check(scope->context_current(&peer), operation);
    }
    for (int from = 0; from < gpus; ++from) {
      if (from == to) continue;
      const cuda::ContextScope scope{Device::cuda(from)};
      const CUresult result = scope->context_enable_peer(peer, 0);
      if (result != CUDA_ERROR_PEER_ACCESS_UNSUPPORTED &&
          result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
        cuda::check(result, operation);
      }
    }
  }
}

}  // namespace headrace::cli::gdsio
