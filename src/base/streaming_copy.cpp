#include "base/streaming_copy.hpp"

#include <algorithm>
#include <cstring>

#include "base/size.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace headrace::base {

void streaming_copy(std::byte* destination, std::span<const std::byte> source) noexcept {
  std::size_t done = 0;
#if defined(__x86_64__)
  constexpr std::size_t line = 64;
  done = std::min(source.size(), -address_of(destination) % line);
  std::memcpy(destination, source.data(), done);
  for (; done + line <= source.size(); done += line) {
    const auto* const from = reinterpret_cast<const __m128i*>(&source[done]);
    auto* const to = reinterpret_cast<__m128i*>(destination + done);
    for (std::size_t i = 0; i < line / sizeof *to; ++i)
      _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
  }
  _mm_sfence();
#endif
  std::memcpy(destination + done, source.data() + done, source.size() - done);
}

}  // namespace headrace::base
