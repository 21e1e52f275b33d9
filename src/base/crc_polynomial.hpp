#pragma once

// Arithmetic modulo a CRC's polynomial. Bit 31 is the coefficient of x^0. NVRTC compiles this file
// too, so it includes nothing.
namespace headrace::base::crc {

enum class Polynomial : unsigned {
  castagnoli = 0x82f63b78U,  ///< CRC-32C, Headrace's own checksum.
  zip = 0xedb88320U,         ///< The CRC-32 of archives.
};

inline constexpr unsigned one = 0x80000000U;

constexpr unsigned times_x(Polynomial modulus, unsigned value) {
  return (value >> 1) ^ ((value & 1U) * static_cast<unsigned>(modulus));
}

constexpr unsigned multiply(Polynomial modulus, unsigned left, unsigned right) {
  unsigned product = 0;
  for (int bit = 31; bit >= 0; --bit, right = times_x(modulus, right)) {
    product ^= ((left >> bit) & 1U) * right;
  }
  return product;
}

/// The factor that advances a remainder past `bytes` zeros.
constexpr unsigned factor_for(Polynomial modulus, unsigned long long bytes) {
  unsigned factor = one;
  for (unsigned square = one >> 8; bytes != 0; bytes >>= 1) {
    if ((bytes & 1U) != 0) factor = multiply(modulus, factor, square);
    square = multiply(modulus, square, square);
  }
  return factor;
}

}  // namespace headrace::base::crc
