#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

// CRC-32C and CRC-32 from their definition, sharing nothing with the library's.
namespace support {

inline constexpr std::uint32_t zip_polynomial = 0xedb88320U;

template <std::uint32_t Polynomial = 0x82f63b78U>
__attribute__((no_sanitize("address", "thread", "undefined"))) inline std::uint32_t crc_update(
    std::uint32_t state, std::span<const std::byte> data) {
  static constexpr auto table = [] {
    std::array<std::uint32_t, 256> entries{};
    for (std::uint32_t byte = 0; byte < entries.size(); ++byte) {
      std::uint32_t value = byte;
      for (int bit = 0; bit < 8; ++bit)
        value = (value & 1U) != 0 ? (value >> 1) ^ Polynomial : value >> 1;
      entries[byte] = value;
    }
    return entries;
  }();
  const std::uint32_t* const entries = table.data();
  const auto* next = reinterpret_cast<const unsigned char*>(data.data());
  for (const auto* const end = next + data.size(); next != end; ++next) {
    state = entries[(state ^ *next) & 0xffU] ^ (state >> 8);
  }
  return state;
}

inline std::uint32_t reference_crc(std::span<const std::byte> data) {
  return ~crc_update(~0U, data);
}

}  // namespace support
