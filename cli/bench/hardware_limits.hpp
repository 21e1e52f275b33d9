#pragma once

#include <cstdint>

#include <headrace/device.hpp>

#include "bench/sweep.hpp"
#include "storage/local/open_file.hpp"

// The hardware limits, in bytes per second. They are measured with plain calls and not with the
// engine, since the engine is compared with them.
namespace headrace::cli::bench {

/// DMA of `size` bytes from pinned memory to the GPU.
[[nodiscard]] double link_speed(Device device, std::uint64_t size);

/// Reading the first `size` bytes, which are cached, into buffers that stay in the CPUs' caches.
[[nodiscard]] double page_cache_speed(const storage::OpenFile& file, std::uint64_t size,
                                      unsigned threads);

/// O_DIRECT on the whole blocks of the first `size` bytes. Writing overwrites them, and syncs.
[[nodiscard]] double disk_read_speed(const storage::OpenFile& file, std::uint64_t size);
[[nodiscard]] double disk_write_speed(const storage::OpenFile& file, std::uint64_t size);

/// Random reads of the first `size` bytes, with a workload's threads and request size. Cold ones
/// use O_DIRECT, and make one pass at most.
[[nodiscard]] double random_read_speed(const storage::OpenFile& file, std::uint64_t size,
                                       const Workload& reads, double seconds);

}  // namespace headrace::cli::bench
