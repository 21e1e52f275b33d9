#include "bench/random_data.hpp"

#include <algorithm>
#include <cstring>
#include <optional>

#include <headrace/buffer.hpp>

#include "base/size.hpp"
#include "bench/random_words.hpp"

namespace headrace::bench {

void fill_random(std::span<std::byte> memory, std::uint64_t seed) noexcept {
  RandomWords words{seed};
  const auto put = [&](std::size_t length) {
    const std::uint64_t word = words.next();
    std::memcpy(memory.data(), &word, length);
    memory = memory.subspan(length);
  };
  while (memory.size() >= sizeof seed) put(sizeof seed);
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
