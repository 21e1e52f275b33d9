#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "storage/local/blocks.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::bench {

/// Fills the memory with that range of some message.
using Fetch = std::function<void(storage::Range, std::span<std::byte>)>;

/// The CRC-32C of a message of `size` bytes, which is fetched `step` bytes at a time.
[[nodiscard]] std::uint32_t reference_checksum(const Fetch& fetch, std::uint64_t size,
                                               std::size_t step, unsigned threads);

/// The CRC-32C of the first `size` bytes, by plain reads and the CPU, to check the engine against.
[[nodiscard]] std::uint32_t reference_checksum(const storage::OpenFile& file, std::uint64_t size,
                                               unsigned threads);

}  // namespace headrace::bench
