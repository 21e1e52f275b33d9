#pragma once

#include <cstdint>
#include <functional>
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

/// Fills the memory with that range of some message.
using Fetch = std::function<void(storage::Range, std::span<std::byte>)>;

/// The CRC-32C of a message of `size` bytes, which is fetched `step` bytes at a time.
[[nodiscard]] std::uint32_t reference_checksum(const Fetch& fetch, std::uint64_t size,
                                               std::size_t step, unsigned threads);

/// The CRC-32C of the first `size` bytes, by plain reads and the CPU, to check the engine against.
[[nodiscard]] std::uint32_t reference_checksum(const storage::OpenFile& file, std::uint64_t size,
                                               unsigned threads);

}  // namespace headrace::cli::bench
