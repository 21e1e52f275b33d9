#include "transfer/gds/gate.hpp"

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/text.hpp"
#include "platform/gds_support.hpp"

namespace headrace::transfer {

Proof GdsGate::prove(const storage::OpenFile& file, Device device, Direction direction,
                     bool is_worth_probing) {
  if (!obstacle_) obstacle_ = platform::gds_obstacle(*system_);
  if (*obstacle_) return {.refusal = **obstacle_};
  if (!file.direct()) return {.refusal = "the file cannot be opened with O_DIRECT"};
  const std::tuple key{file.identity().volume, device, direction};
  if (const auto known = proofs_.find(key); known != proofs_.end()) return known->second;
  if (!is_worth_probing) return {.refusal = "too little has been moved to repay opening cuFile"};
  if (direction == Direction::read && file.version().size < storage::block_size) {
    return {.refusal = "the file is smaller than one block"};
  }
  return proofs_[key] = probe_gds(file, device, direction);
}

GdsGate::Answer GdsGate::open(storage::Source& source, Device device, Direction direction,
                              Route forced, std::uint64_t bytes) {
  const storage::LocalFile* const local = source.local();
  if (source.traits().needs_server) return {.refusal = "the file is not local"};
  if (local == nullptr) return {.refusal = "the bytes are decoded or put together on the host"};

  const std::scoped_lock lock{mutex_};
  CuFilePath path{
      .file = local, .device = device, .route = Route::cufile_compat, .may_batch = true};
  if (forced != Route::cufile_compat) {
    // Probing and opening take a second or two, in which a drive delivers gigabytes.
    bytes_seen_ += bytes;
    const Proof proof =
        prove(*local->open(), device, direction, forced == Route::gds || bytes_seen_ >= base::gib);
    if (!proof.is_direct) return {.refusal = proof.refusal};
    path = {.file = local,
            .device = device,
            .route = Route::gds,
            .may_batch = proof.are_batches_direct};
  }
  try {
    if (!session_) session_ = cuda::CuFileSession::open(device);
    std::ignore = path.handle();
    return {.path = path};
  } catch (const Error& error) {
    if (error.code() == ErrorCode::file_changed) throw;  // No other route could read it either.
    return {.refusal = fmt::format("{} cannot be opened with cuFile: {}",
                                   base::quote(source.name()), error.details().cause)};
  }
}

}  // namespace headrace::transfer
