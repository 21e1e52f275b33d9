#pragma once

// Arithmetic modulo CRC-32C's polynomial. Bit 31 is the coefficient of x^0. NVRTC compiles this
// file too, so it includes nothing.
namespace headrace::base::crc32c {

inline constexpr unsigned polynomial = 0x82f63b78U;
inline constexpr unsigned one = 0x80000000U;

constexpr unsigned times_x(unsigned value) { return (value >> 1) ^ ((value & 1U) * polynomial); }

constexpr unsigned multiply(unsigned left, unsigned right) {
  unsigned product = 0;
  for (int bit = 31; bit >= 0; --bit, right = times_x(right)) {
    product ^= ((left >> bit) & 1U) * right;
  }
  return product;
}

/// The factor that advances a remainder past `bytes` zeros.
constexpr unsigned factor_for(unsigned long long bytes) {
  unsigned factor = one;
  for (unsigned square = one >> 8; bytes != 0; bytes >>= 1, square = multiply(square, square)) {
    if ((bytes & 1U) != 0) factor = multiply(factor, square);
  }
  return factor;
}

}  // namespace headrace::base::crc32c
