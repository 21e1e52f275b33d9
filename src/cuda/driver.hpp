#pragma once

#include <source_location>
#include <string>
#include <string_view>

#include <cuda.h>

#include "base/shared_library.hpp"
#include "base/size.hpp"

namespace headrace::cuda {

/// The functions of libcuda. Each symbol is named in the version that driver 525 has.
struct Driver {
  base::SharedLibrary library{"libcuda.so.1"};

  template <auto Function>
  using As = decltype(Function);
  /// The headers of CUDA 13 declare only the second form, which driver 525 lacks.
  using Prefetch = CUresult (*)(CUdeviceptr, std::size_t, CUdevice, CUstream);

  // clang-format off
  As<cuDriverGetVersion> version = library.required("cuDriverGetVersion");
  As<cuInit> init = library.required("cuInit");
  As<cuGetErrorName> error_name = library.required("cuGetErrorName");
  As<cuGetErrorString> error_string = library.required("cuGetErrorString");

  As<cuDeviceGetCount> device_count = library.required("cuDeviceGetCount");
  As<cuDeviceGet> device_get = library.required("cuDeviceGet");
  As<cuDeviceGetName> device_name = library.required("cuDeviceGetName");
  As<cuDeviceGetPCIBusId> device_pci_address = library.required("cuDeviceGetPCIBusId");
  As<cuDeviceGetUuid> device_uuid = library.required("cuDeviceGetUuid");
  As<cuDeviceGetUuid> instance_uuid = library.required("cuDeviceGetUuid_v2");
  As<cuDeviceGetAttribute> device_attribute = library.required("cuDeviceGetAttribute");
  As<cuDeviceTotalMem> device_memory = library.required("cuDeviceTotalMem_v2");
  As<cuDevicePrimaryCtxRetain> context_retain = library.required("cuDevicePrimaryCtxRetain");
  As<cuDevicePrimaryCtxGetState> context_state = library.required("cuDevicePrimaryCtxGetState");
  As<cuCtxSynchronize> context_synchronize = library.required("cuCtxSynchronize");
  As<cuCtxGetCurrent> context_current = library.required("cuCtxGetCurrent");
  As<cuCtxEnablePeerAccess> context_enable_peer = library.required("cuCtxEnablePeerAccess");
  As<cuCtxDisablePeerAccess> context_disable_peer = library.required("cuCtxDisablePeerAccess");
  As<cuCtxPushCurrent> context_push = library.required("cuCtxPushCurrent_v2");
  As<cuCtxPopCurrent> context_pop = library.required("cuCtxPopCurrent_v2");

  As<cuMemGetInfo> memory_info = library.required("cuMemGetInfo_v2");
  As<cuMemAlloc> allocate = library.required("cuMemAlloc_v2");
  As<cuMemAllocManaged> allocate_managed = library.required("cuMemAllocManaged");
  As<cuMemAllocAsync> allocate_async = library.required("cuMemAllocAsync");
  As<cuMemFree> free = library.required("cuMemFree_v2");
  As<cuMemFreeAsync> free_async = library.required("cuMemFreeAsync");
  As<cuMemHostAlloc> host_allocate = library.required("cuMemHostAlloc");
  As<cuMemFreeHost> host_free = library.required("cuMemFreeHost");
  As<cuMemHostRegister> host_register = library.required("cuMemHostRegister_v2");
  As<cuMemHostUnregister> host_unregister = library.required("cuMemHostUnregister");
  As<cuPointerGetAttribute> pointer_attribute = library.required("cuPointerGetAttribute");
  As<cuPointerGetAttributes> pointer_attributes = library.required("cuPointerGetAttributes");
  As<cuMemcpyAsync> copy_async = library.required("cuMemcpyAsync");
  As<cuMemcpy2DAsync> copy_lines_async = library.required("cuMemcpy2DAsync_v2");
  As<cuMemsetD8Async> fill_async = library.required("cuMemsetD8Async");
  Prefetch prefetch_async = library.required("cuMemPrefetchAsync");

  As<cuStreamCreate> stream_create = library.required("cuStreamCreate");
  As<cuStreamDestroy> stream_destroy = library.required("cuStreamDestroy_v2");
  As<cuStreamGetId> stream_id = library.required("cuStreamGetId");
  As<cuStreamQuery> stream_query = library.required("cuStreamQuery");
  As<cuStreamIsCapturing> stream_is_capturing = library.required("cuStreamIsCapturing");
  As<cuThreadExchangeStreamCaptureMode> exchange_capture_mode =
      library.required("cuThreadExchangeStreamCaptureMode");
  As<cuStreamSynchronize> stream_synchronize = library.required("cuStreamSynchronize");
  As<cuStreamWaitEvent> stream_wait_event = library.required("cuStreamWaitEvent");
  As<cuStreamWaitValue32> stream_wait_value = library.required("cuStreamWaitValue32_v2");
  As<cuStreamWriteValue32> stream_write_value = library.required("cuStreamWriteValue32_v2");

  As<cuEventCreate> event_create = library.required("cuEventCreate");
  As<cuEventDestroy> event_destroy = library.required("cuEventDestroy_v2");
  As<cuEventRecord> event_record = library.required("cuEventRecord");
  As<cuEventQuery> event_query = library.required("cuEventQuery");
  As<cuEventSynchronize> event_synchronize = library.required("cuEventSynchronize");
  As<cuEventElapsedTime> event_elapsed = library.required("cuEventElapsedTime");

  As<cuModuleLoadData> module_load = library.required("cuModuleLoadData");
  As<cuModuleLoadDataEx> module_load_with = library.required("cuModuleLoadDataEx");
  As<cuModuleUnload> module_unload = library.required("cuModuleUnload");
  As<cuModuleGetGlobal> module_variable = library.required("cuModuleGetGlobal_v2");
  As<cuModuleGetFunction> module_function = library.required("cuModuleGetFunction");
  As<cuFuncGetAttribute> function_attribute = library.required("cuFuncGetAttribute");
  As<cuFuncSetAttribute> function_set_attribute = library.required("cuFuncSetAttribute");
  As<cuOccupancyMaxPotentialBlockSize> best_block_size =
      library.required("cuOccupancyMaxPotentialBlockSize");
  As<cuOccupancyMaxActiveBlocksPerMultiprocessor> resident_blocks =
      library.required("cuOccupancyMaxActiveBlocksPerMultiprocessor");
  As<cuLaunchKernel> launch = library.required("cuLaunchKernel");

  // Null before driver 550.
  As<cuModuleGetFunctionCount> module_function_count = library.optional("cuModuleGetFunctionCount");
  As<cuModuleEnumerateFunctions> module_functions = library.optional("cuModuleEnumerateFunctions");
  As<cuFuncGetName> function_name = library.optional("cuFuncGetName");
  As<cuFuncGetParamInfo> function_parameter = library.optional("cuFuncGetParamInfo");
  // clang-format on
};

/// The driver, started. Throws `no_device` with the cause if it cannot be used.
[[nodiscard]] const Driver& driver();

/// The driver if someone has started it and this process may call it; else null. It never starts
/// the driver, which takes long and makes a later fork useless for GPU work.
[[nodiscard]] const Driver* running_driver();

/// Whether a driver is installed, be it usable or not.
[[nodiscard]] bool driver_is_installed();

/// From now on the driver counts as gone, so that destructors leave it alone. For process exit.
void retire_driver() noexcept;

/// "CUDA_ERROR_NAME (its text)".
[[nodiscard]] std::string describe(CUresult result);

/// Throws `device` or `out_of_memory` unless `result` is success.
void check(CUresult result, std::string_view operation,
           std::source_location where = std::source_location::current());

/// For queries: false if the work is not ready, else as `check`.
[[nodiscard]] bool check_done(CUresult result, std::string_view operation,
                              std::source_location where = std::source_location::current());

[[nodiscard]] inline CUdeviceptr device_pointer(const void* pointer) noexcept {
  return base::address_of(pointer);
}

[[nodiscard]] inline std::byte* as_pointer(CUdeviceptr pointer) noexcept {
  return reinterpret_cast<std::byte*>(pointer);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace headrace::cuda
