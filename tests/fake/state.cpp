// The fake driver's shared state, its devices and contexts, and its controls.

#include "fake/state.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "fake/twins.hpp"

namespace fake {
namespace {

// With no destructor, since the driver is also called while a thread or the process ends.
thread_local std::array<CUcontext, 16> context_stack{};
thread_local std::size_t context_depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUcontext current_context() {
  return context_depth == 0 ? nullptr : context_stack.at(context_depth - 1);
}

void set_failure(const char* function, Failure failure) {
  const Lock lock{state().mutex};
  state().failures.insert_or_assign(function, failure);
}

CUresult injected_error(const char* name) {
  const auto failure = state().failures.find(name);
  if (failure == state().failures.end() || failure->second.successes-- > 0) return CUDA_SUCCESS;
  const CUresult result = failure->second.result;
  if (failure->second.is_once) state().failures.erase(failure);
  return result;
}

/// These are the calls that driver 580 refuses while any thread captures in the global mode.
bool ruins_capture(std::string_view name) {
  if (name.starts_with("cuCtxSynchronize")) return true;
  const auto is_it = [&](std::string_view start) { return name.starts_with(start); };
  return capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
         std::ranges::any_of(
             std::array{"cuEventQuery", "cuEventSynchronize", "cuMemAlloc", "cuMemFree",
                        "cuMemHostAlloc", "cuMemHostRegister", "cuMemHostUnregister",
                        "cuModuleUnload", "cuStreamQuery", "cuStreamSynchronize"},
             is_it);
}

template <typename Value>
CUresult answer(const char* name, Value* place, const std::function<Value()>& value) {
  return call(name, Needs::nothing, [&](Lock&) {
    *place = value();
    return CUDA_SUCCESS;
  });
}

}  // namespace

State& state() {
  static auto* const only = new State;
  return *only;
}

long setting(const char* name, long fallback) {
  const char* const text = std::getenv(name);
  return text == nullptr ? fallback : std::strtol(text, nullptr, 10);
}

int current_device() { return context_depth == 0 ? -1 : current_context()->device; }

void misuse(const char* what) {
  std::fprintf(stderr, "fake driver: %s\n", what);
  std::abort();
}

CUresult call(const char* name, Needs needs, const std::function<CUresult(Lock&)>& body) {
  State& all = state();
  if (all.process != ::getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  Lock lock{all.mutex};
  all.changed.wait(lock, [&] { return !all.is_exclusive; });
  ++all.calls[name];
  if (needs == Needs::context && current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (needs == Needs::context && all.has_crashed) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (all.capturing != nullptr && ruins_capture(name)) {
    all.is_capture_ruined = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  if (const CUresult error = injected_error(name)) return error;
  return body(lock);
}

}  // namespace fake

using fake::answer;
using fake::Lock;
using fake::state;

extern "C" __attribute__((visibility("default"))) const fake::Control headrace_fake_control;

const fake::Control headrace_fake_control{
    .reseed =
        [](std::uint64_t seed) {
          const Lock lock{state().mutex};
          state().random.seed(seed);
        },
    .fail = [](const char* function, long successes,
               CUresult result) { fake::set_failure(function, {successes, result, false}); },
    .fail_once = [](const char* function, long successes,
                    CUresult result) { fake::set_failure(function, {successes, result, true}); },
    .crash =
        [] {
          const Lock lock{state().mutex};
          state().has_crashed = true;
          for (const auto& queue : state().busy_queues) queue->operations.clear();
          state().busy_queues.clear();
          state().changed.notify_all();
        },
    .heal =
        [] {
          const Lock lock{state().mutex};
          state().has_crashed = false;
          state().failures.clear();
        },
    .calls =
        [](const char* function) {
          const Lock lock{state().mutex};
          return state().calls[function];
        },
    .resources =
        [] {
          const Lock lock{state().mutex};
          return state().resources;
        }};

CUresult cuDriverGetVersion(int* version) {
  *version = static_cast<int>(fake::setting("HEADRACE_FAKE_VERSION", 12000));
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) {
  const Lock lock{state().mutex};
  if (state().process != 0) {
    return state().process == ::getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
  }
  const long gpus = fake::setting("HEADRACE_FAKE_GPUS", 4);
  if (gpus == 0) return CUDA_ERROR_NO_DEVICE;
  for (int device = 0; device < gpus; ++device) state().contexts.push_back({device});
  state().random.seed(static_cast<std::uint64_t>(fake::setting("HEADRACE_FAKE_SEED", 1)));
  state().process = ::getpid();
  fake::start_executor();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_FAKE";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "from the fake driver";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return answer<int>(__func__, count, [] { return static_cast<int>(state().contexts.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return answer<CUdevice>(__func__, device, [&] { return ordinal; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  std::snprintf(name, static_cast<std::size_t>(size), "Fake GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* address, int size, CUdevice device) {
  std::snprintf(address, static_cast<std::size_t>(size), "FA4E:%02X:00.0", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  std::snprintf(std::data(uuid->bytes), sizeof uuid->bytes, "fake-gpu-%06d", device % 100);
  return CUDA_SUCCESS;
}

// This is the first form's name, which newer headers turn into the second's.
#undef cuDeviceGetUuid
extern "C" __attribute__((visibility("default"))) CUresult cuDeviceGetUuid(CUuuid* uuid,
                                                                           CUdevice device) {
  return cuDeviceGetUuid_v2(uuid, device);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, fake::capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  return answer<int>(__func__, value, [&] {
    switch (attribute) {  // The numbers are an A100's.
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 8;
      case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
      case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1'215'000;
      case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 108;
      case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return fake::shared_bytes_at_most;
      case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
        return fake::threads_per_multiprocessor;
      case CU_DEVICE_ATTRIBUTE_INTEGRATED:
        return static_cast<int>(fake::setting("HEADRACE_FAKE_INTEGRATED", 0));
      default: return 1;
    }
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return answer<CUcontext>(__func__, context, [&] {
    CUctx_st& primary = state().contexts.at(static_cast<std::size_t>(device));
    primary.is_active = true;
    return &primary;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* /*flags*/, int* is_active) {
  return answer<int>(__func__, is_active, [&] {
    return state().contexts.at(static_cast<std::size_t>(device)).is_active ? 1 : 0;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  fake::context_stack.at(fake::context_depth++) = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = fake::context_stack.at(--fake::context_depth);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = fake::current_context();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = fake::current_device();
  return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
  return fake::call(__func__, fake::Needs::context, [&](Lock&) {
    const bool was_enabled = fake::current_context()->peers.erase(peer->device) > 0;
    return was_enabled ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned /*flags*/) {
  return fake::call(__func__, fake::Needs::context, [&](Lock&) {
    CUctx_st& own = *fake::current_context();
    if (peer->device == own.device) return CUDA_ERROR_INVALID_DEVICE;
    if (peer->device / 2 != own.device / 2 && !fake::are_false_peers(peer->device, own.device)) {
      return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    }
    return own.peers.insert(peer->device).second ? CUDA_SUCCESS
                                                 : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  });
}
