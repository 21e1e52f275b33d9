#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

#include <headrace/counters.hpp>

#include "cuda/cufile.hpp"
#include "platform/system_files.hpp"
#include "storage/local/local_file.hpp"
#include "transfer/gds/probe.hpp"

namespace headrace::transfer {

/// Permission to use cuFile for one file.
struct CuFilePath {
  const storage::LocalFile* file;
  Device device;
  Route route;  ///< What to call it: `gds` or `cufile_compat`.
  bool may_batch;

  [[nodiscard]] std::shared_ptr<const cuda::CuFileHandle> handle() const {
    return file->cufile(device);
  }
};

/// Decides whether a file may use cuFile. cuFile hides its fall-back through host memory, so `gds`
/// is granted only after a probe, made once per mount, GPU and direction. It is thread-safe.
class GdsGate {
 public:
  struct Answer {
    std::optional<CuFilePath> path{};
    std::string refusal{};
  };

  explicit GdsGate(const platform::SystemFiles& system) : system_{&system} {}

  /// `forced` is `gds`, `cufile_compat` or `automatic`. With the last, `bytes` are about to be
  /// moved.
  [[nodiscard]] Answer open(storage::Source& source, Device device, Direction direction,
                            Route forced, std::uint64_t bytes);

 private:
  [[nodiscard]] Proof prove(const storage::OpenFile& file, Device device, Direction direction,
                            bool is_worth_probing);

  const platform::SystemFiles* system_;
  std::mutex mutex_;
  std::optional<std::optional<std::string>> obstacle_;  // Once the machine has been looked at.
  std::map<std::tuple<std::uint64_t, Device, Direction>, Proof> proofs_;
  std::uint64_t bytes_seen_ = 0;
  std::shared_ptr<cuda::CuFileSession> session_;  // Keeps cuFile open from file to file.
};

}  // namespace headrace::transfer
