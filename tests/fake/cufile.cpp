// A stand-in for libcufile.so.0, on top of whichever driver is loaded. It gives the answers that
// only GDS hardware would, and errors on demand. A word in HEADRACE_FAKE_CUFILE shapes it, in the
// probe's child process too:
//
//   compat, compat-batches   statistics show the fall-back, for all calls or for batches
//   forced-compat            the same, by a setting that wins over CUFILE_ALLOW_COMPAT_MODE
//   silent                   statistics show no way for the calls
//   moved, miscounted        statistics have an unknown layout, or totals that disagree
//   crash, hang              opening aborts the process, or never returns
//   refuse-file, no-bar      handles, or buffers, cannot be registered
//   short                    calls move half of what they are asked to
//   fail-code, fail-errno    calls past the first MiB of a file fail, with 5030 or with EIO
//   flip                     one bit of byte 20000 of a file is changed on the way
//   lose                     calls report success and move nothing
//   wrap                     file offsets lose all but their lower 32 bits
//   abort                    calls abort the process
//
// HEADRACE_FAKE_CUFILE_VERSION picks the layout of the statistics, as 1170 or 1200 does. A second
// build, with HEADRACE_WITHOUT_STATISTICS, stands for the cuFile of CUDA 12.

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <cufile.h>

namespace {

constexpr std::size_t block = 4096;
constexpr CUfileError_t success{CU_FILE_SUCCESS, CUDA_SUCCESS};

struct Library {
  std::atomic<long> opens;
  std::atomic<long> handles;
  std::atomic<long> batches;
  std::atomic<std::uint64_t> calls;
  std::atomic<std::uint64_t> bytes;
  std::atomic<std::uint64_t> batch_submits;
  std::mutex mutex;
  std::map<const void*, std::size_t> buffers;
};

Library& library() {
  static auto* const only = new Library{};
  return *only;
}

bool is_set(const std::string& word) {
  const char* const words = std::getenv("HEADRACE_FAKE_CUFILE");
  return words != nullptr && word == words;
}

bool is_in_compat_mode() { return is_set("compat") || is_set("forced-compat"); }

bool allows_compat_mode() {
  const char* const allowed = std::getenv("CUFILE_ALLOW_COMPAT_MODE");
  return is_set("forced-compat") || allowed == nullptr || std::string{allowed} != "false";
}

template <typename Function>
Function driver_function(const char* name) {
  static void* const driver = ::dlopen("libcuda.so.1", RTLD_LAZY);
  return reinterpret_cast<Function>(::dlsym(driver, name));
}

/// On a stream of its own: like the real calls, it is ordered with nothing.
bool copy(const void* to, const void* from, std::size_t size) {
  static const auto create = driver_function<decltype(&cuStreamCreate)>("cuStreamCreate");
  static const auto start = driver_function<decltype(&cuMemcpyAsync)>("cuMemcpyAsync");
  static const auto wait = driver_function<decltype(&cuStreamSynchronize)>("cuStreamSynchronize");
  static const auto destroy = driver_function<decltype(&cuStreamDestroy)>("cuStreamDestroy_v2");
  CUstream stream = nullptr;
  if (create(&stream, CU_STREAM_NON_BLOCKING) != CUDA_SUCCESS) return false;
  const bool is_copied = start(reinterpret_cast<CUdeviceptr>(to),
                               reinterpret_cast<CUdeviceptr>(from), size, stream) == CUDA_SUCCESS &&
                         wait(stream) == CUDA_SUCCESS;
  destroy(stream);
  return is_copied;
}

bool leaves_registration(const void* base, std::size_t end) {
  const std::scoped_lock lock{library().mutex};
  const auto buffer = library().buffers.find(base);
  return buffer != library().buffers.end() && end > buffer->second;
}

void flip_if_asked(void* bytes, std::size_t size, off_t file_offset) {
  const auto at = static_cast<std::size_t>(20000 - file_offset);
  if (at < size && is_set("flip")) static_cast<std::byte*>(bytes)[at] ^= std::byte{0x10};
}

ssize_t move(CUfileOpcode_t way, CUfileHandle_t handle, const void* base, std::size_t size,
             off_t file_offset, off_t base_offset) {
  // Real hardware would take these through host memory, whatever the probe had found.
  if (size % block != 0 || static_cast<std::size_t>(file_offset) % block != 0) std::abort();
  if (leaves_registration(base, static_cast<std::size_t>(base_offset) + size)) {
    return -CU_FILE_INVALID_MAPPING_RANGE;
  }
  if (file_offset >= 1 << 20 && is_set("fail-code")) return -CU_FILE_INTERNAL_ERROR;
  if (file_offset >= 1 << 20 && is_set("fail-errno")) {
    errno = EIO;
    return -1;
  }
  if (is_set("abort")) std::abort();
  if (is_set("wrap")) file_offset &= 0xffff'ffff;
  if (is_set("short")) size = std::max(block, size / 2 / block * block);
  ++library().calls;
  library().bytes += size;
  if (is_set("lose")) return static_cast<ssize_t>(size);

  const int descriptor = *static_cast<int*>(handle);
  const char* const memory = static_cast<const char*>(base) + base_offset;
  const std::unique_ptr<void, decltype(&std::free)> bounce{std::aligned_alloc(block, size),
                                                           std::free};
  if (way == CUFILE_WRITE) {
    if (!copy(bounce.get(), memory, size)) return -CU_FILE_CUDA_DRIVER_ERROR;
    flip_if_asked(bounce.get(), size, file_offset);
    return ::pwrite(descriptor, bounce.get(), size, file_offset);
  }
  const ssize_t count = ::pread(descriptor, bounce.get(), size, file_offset);
  if (count <= 0) return count;
  flip_if_asked(bounce.get(), size, file_offset);
  return copy(memory, bounce.get(), static_cast<std::size_t>(count)) ? count
                                                                     : -CU_FILE_CUDA_DRIVER_ERROR;
}

using Batch = std::vector<CUfileIOParams_t>;

}  // namespace

/// How many opens, handles, buffers and batches have not been given back.
extern "C" __attribute__((visibility("default"))) long headrace_fake_cufile_resources() {
  const std::scoped_lock lock{library().mutex};
  return library().opens + library().handles + library().batches + std::ssize(library().buffers);
}

CUfileError_t cuFileDriverOpen() {
  if (is_set("crash")) std::abort();
  while (is_set("hang")) ::pause();
  if (is_in_compat_mode() && !allows_compat_mode()) {
    return {CU_FILE_DRIVER_NOT_INITIALIZED, CUDA_SUCCESS};
  }
  ++library().opens;
  return success;
}

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t* properties) {
  properties->nvfs.dcontrolflags = allows_compat_mode() ? 1U << CU_FILE_ALLOW_COMPAT_MODE : 0U;
  return success;
}

CUfileError_t cuFileDriverClose() {
  --library().opens;
  return success;
}

CUfileError_t cuFileHandleRegister(CUfileHandle_t* handle, CUfileDescr_t* description) {
  if (is_set("refuse-file")) return {CU_FILE_HANDLE_NOT_REGISTERED, CUDA_SUCCESS};
  // The real library opens the file again, by the name that /proc shows for the descriptor.
  std::error_code error;
  const auto name = std::filesystem::read_symlink(
      "/proc/self/fd/" + std::to_string(description->handle.fd), error);
  if (::access(name.c_str(), F_OK) != 0) return {CU_FILE_HANDLE_NOT_REGISTERED, CUDA_SUCCESS};
  *handle = new int{description->handle.fd};
  ++library().handles;
  return success;
}

void cuFileHandleDeregister(CUfileHandle_t handle) {
  delete static_cast<int*>(handle);
  --library().handles;
}

CUfileError_t cuFileBufRegister(const void* base, std::size_t size, int /*flags*/) {
  if (is_set("no-bar")) return {CU_FILE_GPU_MEMORY_PINNING_FAILED, CUDA_SUCCESS};
  const std::scoped_lock lock{library().mutex};
  library().buffers.emplace(base, size);
  return success;
}

CUfileError_t cuFileBufDeregister(const void* base) {
  const std::scoped_lock lock{library().mutex};
  if (library().buffers.erase(base) == 0) std::abort();
  return success;
}

ssize_t cuFileRead(CUfileHandle_t handle, void* base, std::size_t size, off_t file_offset,
                   off_t base_offset) {
  return move(CUFILE_READ, handle, base, size, file_offset, base_offset);
}

ssize_t cuFileWrite(CUfileHandle_t handle, const void* base, std::size_t size, off_t file_offset,
                    off_t base_offset) {
  return move(CUFILE_WRITE, handle, base, size, file_offset, base_offset);
}

CUfileError_t cuFileBatchIOSetUp(CUfileBatchHandle_t* batch, unsigned /*entries*/) {
  *batch = new Batch;
  ++library().batches;
  return success;
}

CUfileError_t cuFileBatchIOSubmit(CUfileBatchHandle_t batch, unsigned count,
                                  CUfileIOParams_t* entries, unsigned /*flags*/) {
  static_cast<Batch*>(batch)->assign(entries, entries + count);
  ++library().batch_submits;
  return success;
}

// Entries run only now, last first, and a few at a time.
CUfileError_t cuFileBatchIOGetStatus(CUfileBatchHandle_t batch, unsigned /*least*/, unsigned* count,
                                     CUfileIOEvents_t* events, timespec* /*timeout*/) {
  Batch& entries = *static_cast<Batch*>(batch);
  *count = std::min({*count, 5U, static_cast<unsigned>(entries.size())});
  for (unsigned i = 0; i < *count; ++i, entries.pop_back()) {
    const auto& [base, file_offset, base_offset, size] = entries.back().u.batch;
    const ssize_t result =
        move(entries.back().opcode, entries.back().fh, base, size, file_offset, base_offset);
    events[i] = {entries.back().cookie, result < 0 ? CUFILE_FAILED : CUFILE_COMPLETE,
                 static_cast<std::size_t>(result)};
  }
  return success;
}

CUfileError_t cuFileBatchIOCancel(CUfileBatchHandle_t batch) {
  static_cast<Batch*>(batch)->clear();
  return success;
}

void cuFileBatchIODestroy(CUfileBatchHandle_t batch) {
  delete static_cast<Batch*>(batch);
  --library().batches;
}

CUfileError_t cuFileStreamRegister(CUstream /*stream*/, unsigned /*flags*/) { return success; }
CUfileError_t cuFileStreamDeregister(CUstream /*stream*/) { return success; }

// These two run at once, which is one of the orders that an idle stream allows.
CUfileError_t cuFileReadAsync(CUfileHandle_t handle, void* base, std::size_t* size,
                              off_t* file_offset, off_t* base_offset, ssize_t* result,
                              CUstream /*stream*/) {
  *result = move(CUFILE_READ, handle, base, *size, *file_offset, *base_offset);
  return success;
}

CUfileError_t cuFileWriteAsync(CUfileHandle_t handle, void* base, std::size_t* size,
                               off_t* file_offset, off_t* base_offset, ssize_t* result,
                               CUstream /*stream*/) {
  *result = move(CUFILE_WRITE, handle, base, *size, *file_offset, *base_offset);
  return success;
}

#ifdef HEADRACE_WITHOUT_STATISTICS

CUfileError_t cuFileGetVersion(int* version) {
  *version = 1140;
  return success;
}

#else

CUfileError_t cuFileGetVersion(int* version) {
  const char* const chosen = std::getenv("HEADRACE_FAKE_CUFILE_VERSION");
  *version = chosen == nullptr ? 1170 : std::stoi(chosen);
  return success;
}

CUfileError_t cuFileSetStatsLevel(int /*level*/) { return success; }
CUfileError_t cuFileStatsStart() { return success; }

// Every call counts as a read on the current GPU, whose entry lies where the real libraries put it.
CUfileError_t cuFileGetStatsL3(CUfileStatsLevel3_t* statistics) {
  CUfileStatsLevel1_t& all = statistics->detailed.basic;
  all.read_bytes = library().bytes + (is_set("miscounted") ? block : 0);
  all.batch_submit_ops.ok = library().batch_submits;
  (is_set("compat-batches") ? all.batch_posix_enqueued_ops : all.batch_nvfs_submit_ops).ok =
      library().batch_submits;

  CUfilePerGpuStats_t gpu{};
  CUdevice device = 0;
  driver_function<CUresult (*)(CUdevice*)>("cuCtxGetDevice")(&device);
  driver_function<CUresult (*)(char*, CUdevice)>("cuDeviceGetUuid")(std::data(gpu.uuid), device);
  gpu.read_bytes = library().bytes;
  gpu.n_total_reads = library().calls;
  if (!is_set("silent"))
    (is_in_compat_mode() ? gpu.n_posix_reads : gpu.n_nvfs_reads) = library().calls;
  int version = 0;
  cuFileGetVersion(&version);
  const std::size_t offset = (version < 1190 ? 1032U : 1144U) + (is_set("moved") ? 112U : 0U);
  std::memcpy(reinterpret_cast<std::byte*>(statistics) + offset, &gpu, sizeof gpu);
  return success;
}

#endif
