#include "gdsio/payload.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace headrace::bench::gdsio {

static_assert(std::endian::native == std::endian::little);

void fill_pattern(std::span<std::byte> memory, std::uint64_t file_offset) noexcept {
  constexpr auto magic = std::bit_cast<std::uint64_t>(std::to_array("GDSCHK0"));
  constexpr std::size_t record_size = 16;
  const auto put = [&](std::size_t skipped, std::size_t length) {
    const std::array<std::uint64_t, 2> record{magic, file_offset - skipped + sizeof magic};
    std::memcpy(memory.data(), std::as_bytes(std::span{record}).data() + skipped, length);
    memory = memory.subspan(length);
    file_offset += length;
  };
  const std::size_t phase = file_offset % record_size;
  if (!memory.empty()) put(phase, std::min(memory.size(), record_size - phase));
  while (memory.size() >= record_size) put(0, record_size);
  if (!memory.empty()) put(0, memory.size());
}

std::optional<std::uint64_t> find_mismatch(std::span<const std::byte> memory,
                                           std::uint64_t file_offset) noexcept {
  std::array<std::byte, 4096> room{};
  for (std::size_t at = 0; at < memory.size(); at += room.size()) {
    const auto expected = std::span{room}.first(std::min(room.size(), memory.size() - at));
    fill_pattern(expected, file_offset + at);
    if (std::memcmp(expected.data(), &memory[at], expected.size()) == 0) continue;
    const auto wrong = std::ranges::mismatch(expected, memory.subspan(at)).in1;
    return file_offset + at + static_cast<std::uint64_t>(wrong - expected.begin());
  }
  return std::nullopt;
}

}  // namespace headrace::bench::gdsio
