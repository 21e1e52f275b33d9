#include "cuda/cufile.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <utility>

#include <cufile.h>
#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/environment.hpp"
#include "base/per_process.hpp"
#include "base/shared_library.hpp"
#include "base/system_error.hpp"
#include "cuda/context.hpp"

namespace headrace::cuda {
namespace {

std::string describe_code(long long code) {
  if (code <= CUFILEOP_BASE_ERR || code >= CU_FILE_IO_MAX_ERROR) {
    return fmt::format("cuFile error {}", code);
  }
  return fmt::format("cuFile error {} ({})", code,
                     cufileop_status_error(static_cast<CUfileOpError>(code)));
}

/// A call that moved nothing gives 0, -1 with errno, a negated errno, or a negated cuFile code.
Error failure(ssize_t result, CUfileOpcode_t way, const std::string& path, std::uint64_t offset) {
  const int number = result == -1 ? errno : static_cast<int>(-result);
  const char* const operation = way == CUFILE_READ ? "read" : "write";
  if (number > 0 && number < CUFILEOP_BASE_ERR) {
    return base::system_error(number, operation, path, offset);
  }
  return Error{{.code = ErrorCode::device,
                .operation = operation,
                .path = path,
                .offset = offset,
                .cause = result == 0 ? "cuFile moved nothing" : describe_code(number)}};
}

void skip(CuFileRange& range, std::size_t bytes) {
  range.file_offset += bytes;
  range.base_offset += bytes;
  range.size -= bytes;
}

class RequestBatch {
 public:
  using Entries = std::array<CUfileIOParams_t, CuFileHandle::batch_entries>;

  RequestBatch() {
    check(cufile().batch_create(&handle_, CuFileHandle::batch_entries), "set up a batch");
  }
  RequestBatch(const RequestBatch&) = delete;
  RequestBatch& operator=(const RequestBatch&) = delete;
  ~RequestBatch() {
    if (in_flight_ > 0) api_->batch_cancel(handle_);
    api_->batch_destroy(handle_);
  }

  /// Runs the entries, whose cookies point at their ranges, and takes what moved off each range.
  void run(std::span<CUfileIOParams_t> entries) {
    in_flight_ = static_cast<unsigned>(entries.size());
    check(api_->batch_submit(handle_, in_flight_, entries.data(), 0), "submit a batch");
    std::array<CUfileIOEvents_t, CuFileHandle::batch_entries> events{};
    while (in_flight_ > 0) {
      unsigned count = in_flight_;
      check(api_->batch_status(handle_, count, &count, events.data(), nullptr), "finish a batch");
      for (const CUfileIOEvents_t& event : std::span{events}.first(count)) {
        auto& range = *static_cast<CuFileRange*>(event.cookie);
        if (event.status == CUFILE_COMPLETE && event.ret <= range.size) skip(range, event.ret);
      }
      in_flight_ -= count;
    }
  }

 private:
  const CuFileTable* api_ = &cufile();
  CUfileBatchHandle_t handle_ = nullptr;
  unsigned in_flight_ = 0;
};

/// The remedy is part of the cause, which is all that the notes of a report repeat.
Error unusable(std::string_view cause) {
  return Error{{.code = ErrorCode::unsupported,
                .operation = "load cuFile",
                .cause = fmt::format("{}; install it with `pip install nvidia-cufile{}`", cause,
                                     driver_version() >= 13000 ? "" : "-cu12")}};
}

CuFileTable load() try {
  // Once it is loaded, from wherever, the table finds it by its soname.
  static_cast<void>(
      base::find_library({.name = "cuFile", .sonames = {"libcufile.so.0"}, .install = {}}));
  return CuFileTable{};
} catch (const Error& error) {
  throw unusable(error.details().cause);
}

constexpr std::size_t most_gpus = 16;

/// cuFile 1.19 added counters at the end of the totals, which moved all that follows them.
std::size_t offset_of_gpus(int version) { return version < 1190 ? 1032 : 1144; }

template <typename Struct>
Struct struct_at(std::span<const std::byte> bytes, std::size_t offset) {
  Struct value{};
  std::memcpy(&value, bytes.subspan(offset, sizeof value).data(), sizeof value);
  return value;
}

std::optional<CuFileRequests> count_on(const CUfilePerGpuStats_t& gpu,
                                       const CUfileStatsLevel1_t& totals) {
  const CuFileRequests requests{
      .direct = gpu.n_nvfs_reads + gpu.n_p2p_reads + gpu.n_nvfs_writes + gpu.n_p2p_writes,
      .through_host = gpu.n_posix_reads + gpu.n_posix_writes,
      .direct_batches = totals.batch_nvfs_submit_ops.ok + totals.batch_p2p_submit_ops.ok,
      .other_batches = totals.batch_posix_enqueued_ops.ok + totals.batch_mixed_io_submit_ops.ok};
  // A batch may count in one place and not in the other, so the check ends with the first batch.
  const bool adds_up =
      gpu.read_bytes == totals.read_bytes && gpu.writes_bytes == totals.write_bytes &&
      requests.direct + requests.through_host <= gpu.n_total_reads + gpu.n_total_writes;
  if (!adds_up && totals.batch_submit_ops.ok == 0) return std::nullopt;
  return requests;
}

}  // namespace

const CuFileTable& cufile() {
  static const auto* const loaded = new base::Lazy<CuFileTable>;
  // Without a working driver, some versions hang when opened.
  static_cast<void>(driver());
  const CuFileTable& table = loaded->get(load);
  if (table.library.problem().empty()) return table;
  throw unusable(table.library.problem());
}

std::string cufile_path() {
  Dl_info info{};
  return ::dladdr(reinterpret_cast<void*>(cufile().open), &info) != 0 ? info.dli_fname : "";
}

void check(CUfileError_t status, std::string_view operation) {
  if (status.err == CU_FILE_SUCCESS) return;
  throw Error{{.code = ErrorCode::device,
               .operation = std::string{operation},
               .cause = status.err == CU_FILE_CUDA_DRIVER_ERROR ? describe(status.cu_err)
                                                                : describe_code(status.err)}};
}

std::shared_ptr<CuFileSession> CuFileSession::open(Device device) {
  struct Shared {
    std::mutex mutex;
    std::weak_ptr<CuFileSession> session;
  };
  static auto* const shared = new Shared;
  const std::scoped_lock lock{shared->mutex};
  auto session = shared->session.lock();
  if (!session) shared->session = session = std::make_shared<CuFileSession>(device);
  return session;
}

CuFileSession::CuFileSession(Device device) : device_{device} {
  const ContextScope scope{device};
  // Else cuFile drops a log in the working folder, even if its parameter for that path is set.
  const base::DefaultVariable no_log{"CUFILE_LOGFILE_PATH", "/dev/null"};
  const CUfileError_t status = cufile().open();
  is_ours_ = status.err != CU_FILE_DRIVER_ALREADY_OPEN;
  if (is_ours_) check(status, "open cuFile");
}

CuFileSession::~CuFileSession() {
  if (is_ours_) release_on(device_, [](const auto&) { cufile().close(); });
}

CuFileHandle::CuFileHandle(Device device, base::Descriptor descriptor, std::string path)
    : session_{CuFileSession::open(device)},
      device_{device},
      descriptor_{std::move(descriptor)},
      path_{std::move(path)} {
  CUfileDescr_t description{};
  description.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD;
  description.handle.fd = descriptor_.get();
  const ContextScope scope{device};
  check(cufile().handle_register(&handle_, &description), "register the file with cuFile");
}

CuFileHandle::~CuFileHandle() {
  release_on(device_, [&](const auto&) { cufile().handle_deregister(handle_); });
}

void CuFileHandle::move(CUfileOpcode_t way, CuFileRange range) const {
  const CuFileTable& api = cufile();
  while (range.size > 0) {
    const auto file_offset = static_cast<off_t>(range.file_offset);
    const auto base_offset = static_cast<off_t>(range.base_offset);
    const ssize_t moved = base::uninterrupted([&] {
      errno = 0;
      return way == CUFILE_READ
                 ? api.read(handle_, range.base, range.size, file_offset, base_offset)
                 : api.write(handle_, range.base, range.size, file_offset, base_offset);
    });
    if (moved <= 0) throw failure(moved, way, path_, range.file_offset);
    skip(range, static_cast<std::size_t>(moved));
  }
}

void CuFileHandle::move_batched(CUfileOpcode_t way, std::span<const CuFileRange> ranges) const {
  std::array<CuFileRange, batch_entries> left{};
  RequestBatch::Entries entries{};
  RequestBatch batch;
  while (!ranges.empty()) {
    const std::size_t count = std::min(ranges.size(), batch_entries);
    for (std::size_t i = 0; i < count; ++i) {
      left[i] = ranges[i];
      entries[i] = {.mode = CUFILE_BATCH,
                    .u = {.batch = {.devPtr_base = left[i].base,
                                    .file_offset = static_cast<off_t>(left[i].file_offset),
                                    .devPtr_offset = static_cast<off_t>(left[i].base_offset),
                                    .size = left[i].size}},
                    .fh = handle_,
                    .opcode = way,
                    .cookie = &left[i]};
    }
    batch.run(std::span{entries}.first(count));
    // What fell short or failed goes by the blocking call, which finishes it or names the cause.
    for (const CuFileRange& range : std::span{left}.first(count)) move(way, range);
    ranges = ranges.subspan(count);
  }
}

CuFileRegistration::CuFileRegistration(Device device, std::span<std::byte> memory)
    : session_{CuFileSession::open(device)}, device_{device} {
  const ContextScope scope{device};
  if (cufile().buffer_register(memory.data(), memory.size(), 0).err == CU_FILE_SUCCESS) {
    registered_ = memory.data();
  }
}

CuFileRegistration::~CuFileRegistration() {
  if (registered_ == nullptr) return;
  release_on(device_, [&](const auto&) { cufile().buffer_deregister(registered_); });
}

std::optional<CuFileRequests> count_requests(std::span<const std::byte> statistics, int version,
                                             std::span<const CUuuid> uuids) {
  for (std::size_t index = 0; index < most_gpus; ++index) {
    const auto gpu = struct_at<CUfilePerGpuStats_t>(
        statistics, offset_of_gpus(version) + (index * sizeof(CUfilePerGpuStats_t)));
    const auto is_its = [&](const CUuuid& uuid) {
      return std::ranges::equal(uuid.bytes, gpu.uuid);
    };
    if (std::ranges::any_of(uuids, is_its)) {
      return count_on(gpu, struct_at<CUfileStatsLevel1_t>(statistics, 0));
    }
  }
  return std::nullopt;
}

}  // namespace headrace::cuda
