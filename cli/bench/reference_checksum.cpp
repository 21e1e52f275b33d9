#include "bench/reference_checksum.hpp"

#include <atomic>
#include <vector>

#include "base/crc.hpp"
#include "bench/parallel.hpp"

namespace headrace::bench {

std::uint32_t reference_checksum(const Fetch& fetch, std::uint64_t size, std::size_t step,
                                 unsigned threads) {
  namespace crc = base::crc;
  constexpr auto polynomial = crc::Polynomial::castagnoli;
  std::vector<std::byte> memory(threads * step);
  std::atomic<std::uint32_t> remainder{0};
  time_in_parallel(threads, size, step, [&](unsigned thread, storage::Range range) {
    const auto part = std::span{memory}.subspan(thread * step, range.length);
    fetch(range, part);
    remainder ^= crc::advance(polynomial, crc::remainder(polynomial, part), size - range.end());
  });
  return crc::finish(polynomial, remainder.load(), size);
}

std::uint32_t reference_checksum(const storage::OpenFile& file, std::uint64_t size,
                                 unsigned threads) {
  const auto fetch = [&](storage::Range range, std::span<std::byte> part) {
    file.read_fully({range.offset, part.data(), part.size()});
  };
  return reference_checksum(fetch, size, base::mib, threads);
}

}  // namespace headrace::bench
