#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "storage/local/blocks.hpp"
#include "storage/local/open_file.hpp"

// Checksums by the CPU, against which the engine's transfers are checked after they were timed.
namespace headrace::cli::bench {

/// A CRC-32C for each block of `storage::block_size`.
using BlockSums = std::vector<std::uint32_t>;

/// The checksums of memory of any kind, whose size is a multiple of the block size.
[[nodiscard]] BlockSums sums_of(std::span<const std::byte> memory, unsigned threads);

/// The checksums of a file's first `size` bytes, by plain reads that bypass the page cache where
/// they can.
[[nodiscard]] BlockSums sums_of(const storage::OpenFile& file, std::uint64_t size,
                                unsigned threads);

/// A copy of `moved` bytes from `source` has turned a destination from `before` into `after`.
/// Says what is wrong with that, if anything.
[[nodiscard]] std::optional<std::string> find_fault(const BlockSums& source,
                                                    const BlockSums& before, const BlockSums& after,
                                                    std::uint64_t moved);

}  // namespace headrace::cli::bench
