#include "bench/random_data.hpp"

#include <algorithm>
#include <cstring>
#include <optional>

#include <headrace/buffer.hpp>

#include "base/size.hpp"

namespace headrace::bench {
namespace {

/// SplitMix64's output function.
std::uint64_t scramble(std::uint64_t value) noexcept {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9U;
  value = (value ^ (value >> 27)) * 0x94d049bb133111ebU;
  return value ^ (value >> 31);
}

}  // namespace

void fill_random(std::span<std::byte> memory, std::uint64_t seed) noexcept {
  std::uint64_t state = scramble(seed + 1);
  const auto put = [&](std::size_t length) {
    const std::uint64_t word = scramble(state += 0x9e3779b97f4a7c15U);
    std::memcpy(memory.data(), &word, length);
    memory = memory.subspan(length);
  };
  while (memory.size() >= sizeof state) put(sizeof state);
  if (!memory.empty()) put(memory.size());
}

void write_random(const File& file, std::uint64_t size) {
  constexpr std::size_t part_size = 64 * base::mib;
  Buffer parts{2 * part_size, Device::host()};
  std::optional<Transfer> writing;
  for (std::uint64_t at = 0; at < size; at += part_size) {
    const auto part = parts.span().subspan(at % parts.size(), std::min(part_size, size - at));
    fill_random(part, at);
    if (writing) writing->wait();
    writing = file.write_async(
        part, at,
        {.route = Route::host, .cache = Cache::bypass, .durable = at + part_size >= size});
  }
  if (writing) writing->wait();
}

}  // namespace headrace::bench
