#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/crc_polynomial.hpp"

// A CRC is linear once its initial and final inversions are set aside. So the *remainder* of a
// message is the XOR of the remainders of its parts, each advanced past the bytes that follow it,
// and the parts can be computed anywhere and in any order.
namespace headrace::base::crc {

/// The remainder of `data`, by the CPU's instruction where it has one.
[[nodiscard]] std::uint32_t remainder(Polynomial modulus, std::span<const std::byte> data) noexcept;

/// CRC-32C's remainder by table alone.
[[nodiscard]] std::uint32_t portable_remainder(std::span<const std::byte> data) noexcept;

/// The remainder of the same message followed by `bytes` zeros.
[[nodiscard]] std::uint32_t advance(Polynomial modulus, std::uint32_t remainder,
                                    std::uint64_t bytes) noexcept;

/// The checksum of a message of `size` bytes with this remainder.
[[nodiscard]] std::uint32_t finish(Polynomial modulus, std::uint32_t remainder,
                                   std::uint64_t size) noexcept;

[[nodiscard]] inline std::uint32_t checksum(Polynomial modulus,
                                            std::span<const std::byte> data) noexcept {
  return finish(modulus, remainder(modulus, data), data.size());
}

}  // namespace headrace::base::crc
