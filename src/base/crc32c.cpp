#include "base/crc32c.hpp"

#include <array>
#include <cstring>

#include "base/crc32c_instruction.hpp"
#include "base/crc32c_polynomial.hpp"

namespace headrace::base::crc32c {
namespace {

constexpr auto byte_table = [] {
  std::array<std::uint32_t, 256> table{};
  for (unsigned value = 0; value < table.size(); ++value) {
    table[value] = multiply(value, factor_for(1));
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
  constexpr std::uint32_t past_stripe = factor_for(stripe);
  std::uint32_t state = 0;
  for (; data.size() >= 3 * stripe; data = data.subspan(3 * stripe)) {
    std::uint32_t second = 0;
    std::uint32_t third = 0;
    for (std::size_t i = 0; i < stripe; i += word) {
      state = step(state, word_at(&data[i]));
      second = step(second, word_at(&data[stripe + i]));
      third = step(third, word_at(&data[(2 * stripe) + i]));
    }
    state = multiply(multiply(state, past_stripe) ^ second, past_stripe) ^ third;
  }
  for (; data.size() >= word; data = data.subspan(word)) state = step(state, word_at(data.data()));
  return by_table(state, data);
}

}  // namespace

std::uint32_t remainder(std::span<const std::byte> data) noexcept {
  return has_instruction() ? by_instruction(data) : portable_remainder(data);
}

std::uint32_t portable_remainder(std::span<const std::byte> data) noexcept {
  return by_table(0, data);
}

std::uint32_t advance(std::uint32_t remainder, std::uint64_t bytes) noexcept {
  return multiply(remainder, factor_for(bytes));
}

std::uint32_t finish(std::uint32_t remainder, std::uint64_t size) noexcept {
  return ~(remainder ^ advance(~0U, size));
}

}  // namespace headrace::base::crc32c
