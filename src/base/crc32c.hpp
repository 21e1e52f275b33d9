#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// CRC-32C is linear once its initial and final inversions are set aside. So the *remainder* of a
// message is the XOR of the remainders of its parts, each advanced past the bytes that follow it,
// and the parts can be computed anywhere and in any order.
namespace headrace::base::crc32c {

/// The remainder of `data`, by the CPU's instruction where it has one.
[[nodiscard]] std::uint32_t remainder(std::span<const std::byte> data) noexcept;

/// The same by table alone.
[[nodiscard]] std::uint32_t portable_remainder(std::span<const std::byte> data) noexcept;

/// The remainder of the same message followed by `bytes` zeros.
[[nodiscard]] std::uint32_t advance(std::uint32_t remainder, std::uint64_t bytes) noexcept;

/// The checksum of a message of `size` bytes with this remainder.
[[nodiscard]] std::uint32_t finish(std::uint32_t remainder, std::uint64_t size) noexcept;

}  // namespace headrace::base::crc32c
