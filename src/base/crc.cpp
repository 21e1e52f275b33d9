#include "base/crc.hpp"

#include <zlib.h>

#include <array>
#include <bit>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#else
#error "Headrace runs on x86-64 and aarch64"
#endif

namespace headrace::base::crc {
namespace {

using enum Polynomial;

// `step` is the CPU's instruction for CRC-32C over eight bytes. Only functions that are marked
// HEADRACE_CRC_TARGET may call it.
#if defined(__x86_64__)
#define HEADRACE_CRC_TARGET __attribute__((target("sse4.2")))
bool has_instruction() noexcept { return __builtin_cpu_supports("sse4.2"); }
HEADRACE_CRC_TARGET std::uint32_t step(std::uint32_t state, std::uint64_t word) noexcept {
  return static_cast<std::uint32_t>(_mm_crc32_u64(state, word));
}
#else
#define HEADRACE_CRC_TARGET
bool has_instruction() noexcept { return (::getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }
std::uint32_t step(std::uint32_t state, std::uint64_t word) noexcept {
  // It is in assembly, since compilers disagree on how one function may enable the intrinsic.
  asm(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(state) : "r"(word));
  return state;
}
#endif

/// Entry i advances a remainder past 2^i zeros.
template <Polynomial Modulus>
constexpr auto doubling_factors = [] {
  std::array<std::uint32_t, 64> factors{factor_for(Modulus, 1)};
  for (std::size_t i = 1; i < factors.size(); ++i) {
    factors[i] = multiply(Modulus, factors[i - 1], factors[i - 1]);
  }
  return factors;
}();

constexpr auto byte_table = [] {
  std::array<std::uint32_t, 256> table{};
  for (unsigned value = 0; value < table.size(); ++value) {
    table[value] = multiply(castagnoli, value, factor_for(castagnoli, 1));
  }
  return table;
}();

std::uint32_t by_table(std::uint32_t state, std::span<const std::byte> data) noexcept {
  for (const std::byte byte : data) {
    state = (state >> 8) ^ byte_table[(state ^ std::to_integer<std::uint32_t>(byte)) & 0xffU];
  }
  return state;
}

std::uint64_t word_at(const std::byte* data) noexcept {
  std::uint64_t word = 0;
  std::memcpy(&word, data, sizeof word);
  return word;
}

HEADRACE_CRC_TARGET std::uint32_t by_instruction(std::span<const std::byte> data) noexcept {
  // The instruction takes three cycles and can start in each, so three stripes run side by side.
  constexpr std::size_t stripe = 8192;
  constexpr std::size_t word = sizeof(std::uint64_t);
  constexpr std::uint32_t past_stripe = factor_for(castagnoli, stripe);
  std::uint32_t state = 0;
  for (; data.size() >= 3 * stripe; data = data.subspan(3 * stripe)) {
    std::uint32_t second = 0;
    std::uint32_t third = 0;
    for (std::size_t i = 0; i < stripe; i += word) {
      state = step(state, word_at(&data[i]));
      second = step(second, word_at(&data[stripe + i]));
      third = step(third, word_at(&data[(2 * stripe) + i]));
    }
    state = multiply(castagnoli, state, past_stripe) ^ second;
    state = multiply(castagnoli, state, past_stripe) ^ third;
  }
  for (; data.size() >= word; data = data.subspan(word)) state = step(state, word_at(data.data()));
  return by_table(state, data);
}

}  // namespace

std::uint32_t remainder(Polynomial modulus, std::span<const std::byte> data) noexcept {
  if (modulus == castagnoli) return has_instruction() ? by_instruction(data) : by_table(0, data);
  if (data.empty()) return 0;
  // zlib inverts before and after.
  const auto* const bytes = reinterpret_cast<const Bytef*>(data.data());
  return ~static_cast<std::uint32_t>(::crc32_z(~0U, bytes, data.size()));
}

std::uint32_t portable_remainder(std::span<const std::byte> data) noexcept {
  return by_table(0, data);
}

std::uint32_t advance(Polynomial modulus, std::uint32_t remainder, std::uint64_t bytes) noexcept {
  const auto& factors = modulus == zip ? doubling_factors<zip> : doubling_factors<castagnoli>;
  for (; bytes != 0; bytes &= bytes - 1) {
    const auto lowest_bit = static_cast<std::size_t>(std::countr_zero(bytes));
    remainder = multiply(modulus, remainder, factors[lowest_bit]);
  }
  return remainder;
}

std::uint32_t finish(Polynomial modulus, std::uint32_t remainder, std::uint64_t size) noexcept {
  return ~(remainder ^ advance(modulus, ~0U, size));
}

}  // namespace headrace::base::crc
