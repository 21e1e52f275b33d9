#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <headrace/file.hpp>

namespace headrace::bench {

/// Fills host memory with bytes that no disk can compress. The same seed gives the same bytes.
void fill_random(std::span<std::byte> memory, std::uint64_t seed) noexcept;

/// Writes `size` such bytes durably, past the page cache.
void write_random(const File& file, std::uint64_t size);

}  // namespace headrace::bench
