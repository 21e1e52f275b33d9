#include "bench/reference_checksum.hpp"

#include <atomic>
#include <vector>

#include "base/crc32c.hpp"
#include "bench/parallel.hpp"

namespace headrace::bench {

std::uint32_t reference_checksum(const storage::OpenFile& file, std::uint64_t size,
                                 unsigned threads) {
  constexpr std::size_t step = base::mib;
  std::vector<std::byte> memory(threads * step);
  std::atomic<std::uint32_t> remainder{0};
  time_in_parallel(threads, size, step, [&](unsigned thread, storage::Range range) {
    const auto part = std::span{memory}.subspan(thread * step, range.length);
    file.read_fully({range.offset, part.data(), part.size()});
    remainder ^= base::crc32c::advance(base::crc32c::remainder(part), size - range.end());
  });
  return base::crc32c::finish(remainder.load(), size);
}

}  // namespace headrace::bench
