// The driver's calls that only `headrace gdsio` makes.

#include "fake/state.hpp"

using namespace fake;

namespace {

CUresult succeed(const char* name) {
  return call(name, Needs::context, [](Lock&) { return CUDA_SUCCESS; });
}

}  // namespace

// Virtual memory is an ordinary allocation, made when its addresses are reserved.

CUresult cuMemGetAllocationGranularity(std::size_t* unit, const CUmemAllocationProp* /*kind*/,
                                       CUmemAllocationGranularity_flags /*flags*/) {
  *unit = std::size_t{2} << 20;
  return succeed(__func__);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t /*alignment*/,
                             CUdeviceptr /*wanted*/, unsigned long long /*flags*/) {
  return cuMemAlloc(address, size);
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t /*size*/) { return cuMemFree(address); }

CUresult cuMemCreate(CUmemGenericAllocationHandle* pages, std::size_t size,
                     const CUmemAllocationProp* /*kind*/, unsigned long long /*flags*/) {
  *pages = size;
  return succeed(__func__);
}

CUresult cuMemMap(CUdeviceptr /*address*/, std::size_t size, std::size_t /*offset*/,
                  CUmemGenericAllocationHandle pages, unsigned long long /*flags*/) {
  return size == pages && size % (2 << 20) == 0 ? succeed(__func__) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle /*pages*/) { return succeed(__func__); }
CUresult cuMemUnmap(CUdeviceptr /*address*/, std::size_t /*size*/) { return succeed(__func__); }

CUresult cuMemSetAccess(CUdeviceptr /*address*/, std::size_t /*size*/,
                        const CUmemAccessDesc* /*access*/, std::size_t /*count*/) {
  return succeed(__func__);
}
