#include "cuda/cufile_statistics.hpp"

#include <algorithm>
#include <cstring>

#include <cufile.h>

namespace headrace::cuda {
namespace {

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
