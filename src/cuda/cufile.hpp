#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include <cuda.h>
#include <cufile.h>

#include <headrace/device.hpp>

#include "base/descriptor.hpp"
#include "base/shared_library.hpp"

// Owners for NVIDIA's cuFile. Failures are `device` errors, or carry the errno that cuFile gave.
// Calls that move data need the memory's context current, and are ordered with no stream.
namespace headrace::cuda {

/// The functions of libcufile.
struct CuFileTable {
  base::SharedLibrary library{"libcufile.so.0"};

  template <auto Function>
  using As = decltype(Function);

  As<cuFileDriverOpen> open = library.required("cuFileDriverOpen");
  As<cuFileDriverClose> close = library.required("cuFileDriverClose_v2");
  As<cuFileDriverGetProperties> properties = library.required("cuFileDriverGetProperties");
  As<cuFileHandleRegister> handle_register = library.required("cuFileHandleRegister");
  As<cuFileHandleDeregister> handle_deregister = library.required("cuFileHandleDeregister");
  As<cuFileBufRegister> buffer_register = library.required("cuFileBufRegister");
  As<cuFileBufDeregister> buffer_deregister = library.required("cuFileBufDeregister");
  As<cuFileRead> read = library.required("cuFileRead");
  As<cuFileWrite> write = library.required("cuFileWrite");
  As<cuFileBatchIOSetUp> batch_create = library.required("cuFileBatchIOSetUp");
  As<cuFileBatchIOSubmit> batch_submit = library.required("cuFileBatchIOSubmit");
  As<cuFileBatchIOGetStatus> batch_status = library.required("cuFileBatchIOGetStatus");
  As<cuFileBatchIOCancel> batch_cancel = library.required("cuFileBatchIOCancel");
  As<cuFileBatchIODestroy> batch_destroy = library.required("cuFileBatchIODestroy");

  // Null in old versions: the stream calls came with 1.7.
  As<cuFileGetVersion> version = library.optional("cuFileGetVersion");
  As<cuFileReadAsync> read_async = library.optional("cuFileReadAsync");
  As<cuFileWriteAsync> write_async = library.optional("cuFileWriteAsync");
  As<cuFileStreamRegister> stream_register = library.optional("cuFileStreamRegister");
  As<cuFileStreamDeregister> stream_deregister = library.optional("cuFileStreamDeregister");

  // From cuFile 1.15.
  As<cuFileSetStatsLevel> statistics_level = library.optional("cuFileSetStatsLevel");
  As<cuFileStatsStart> statistics_start = library.optional("cuFileStatsStart");
  As<cuFileGetStatsL3> statistics = library.optional("cuFileGetStatsL3");
};

/// Loads the library, without opening it. Throws `unsupported` if it is missing or unfit.
[[nodiscard]] const CuFileTable& cufile();

/// The file that `cufile()` was loaded from.
[[nodiscard]] std::string cufile_path();

/// Throws unless `status` is success.
void check(CUfileError_t status, std::string_view operation);

/// Keeps cuFile open. Opening takes up to seconds, so all users in the process share one.
class CuFileSession {
 public:
  [[nodiscard]] static std::shared_ptr<CuFileSession> open(Device device);

  explicit CuFileSession(Device device);
  CuFileSession(const CuFileSession&) = delete;
  CuFileSession& operator=(const CuFileSession&) = delete;
  ~CuFileSession();

 private:
  Device device_;
  bool is_ours_;
};

/// One range of a file and of GPU memory. For registered memory, `base` is what was registered.
struct CuFileRange {
  std::uint64_t file_offset;
  std::byte* base;
  std::size_t base_offset;
  std::size_t size;
};

/// A file that cuFile has accepted.
class CuFileHandle {
 public:
  /// cuFile's default limit on a batch is 128, and compat mode can hang at 64.
  static constexpr std::size_t batch_entries = 32;
  /// Versions before 1.18 refuse larger entries.
  static constexpr std::size_t max_batch_entry_size = std::size_t{1} << 20;

  /// `path` is for messages.
  CuFileHandle(Device device, base::Descriptor descriptor, std::string path);
  CuFileHandle(const CuFileHandle&) = delete;
  CuFileHandle& operator=(const CuFileHandle&) = delete;
  ~CuFileHandle();

  [[nodiscard]] CUfileHandle_t native() const noexcept { return handle_; }

  /// Moves all of `range` by blocking calls.
  void move(CUfileOpcode_t way, CuFileRange range) const;

  /// Moves all of `ranges` in batches. When it returns or throws, none is in flight.
  void move_batched(CUfileOpcode_t way, std::span<const CuFileRange> ranges) const;

 private:
  std::shared_ptr<CuFileSession> session_;
  Device device_;
  base::Descriptor descriptor_;
  std::string path_;
  CUfileHandle_t handle_ = nullptr;
};

/// Keeps GPU memory registered, which pays when it is used again and again. If cuFile has no room
/// for it, the memory stays unregistered and works all the same.
class CuFileRegistration {
 public:
  CuFileRegistration(Device device, std::span<std::byte> memory);
  CuFileRegistration(const CuFileRegistration&) = delete;
  CuFileRegistration& operator=(const CuFileRegistration&) = delete;
  ~CuFileRegistration();

 private:
  std::shared_ptr<CuFileSession> session_;
  Device device_;
  std::byte* registered_ = nullptr;
};

/// More than any known version of `cuFileGetStatsL3` fills.
inline constexpr std::size_t cufile_statistics_size = std::size_t{64} << 10;

/// How the requests of this process went, by cuFile's own count.
struct CuFileRequests {
  std::uint64_t direct = 0;
  std::uint64_t through_host = 0;
  std::uint64_t direct_batches = 0;
  std::uint64_t other_batches = 0;
};

/// Reads what `cuFileGetStatsL3` wrote, in a process that has used one GPU. That struct's layout
/// changes between versions under one symbol, so `version` picks it, and the bytes must bear it
/// out: the GPU's entry has one of `uuids`, and its counts add up to the totals. If not, this gives
/// nothing.
[[nodiscard]] std::optional<CuFileRequests> count_requests(std::span<const std::byte> statistics,
                                                           int version,
                                                           std::span<const CUuuid> uuids);

}  // namespace headrace::cuda
