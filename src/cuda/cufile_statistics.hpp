#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include <cuda.h>

namespace headrace::cuda {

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
