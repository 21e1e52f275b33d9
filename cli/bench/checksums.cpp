#include "bench/checksums.hpp"

#include <unistd.h>

#include <fmt/core.h>

#include <headrace/buffer.hpp>

#include "base/crc.hpp"
#include "bench/trial.hpp"
#include "cuda/allocation.hpp"

namespace headrace::cli::bench {
namespace {

using storage::block_size;

constexpr std::size_t piece_size = base::mib;

/// `view` gives the bytes of a range in host memory, and may use the buffer that it gets.
template <typename View>
BlockSums sum_blocks(std::uint64_t size, unsigned threads, const View& view) {
  BlockSums sums(size / block_size);
  Buffer buffer{threads * piece_size, Device::host()};
  time_in_parallel(threads, size, piece_size, [&](unsigned thread, storage::Range range) {
    const std::span<const std::byte> bytes =
        view(range, buffer.span().subspan(thread * piece_size, range.length));
    for (std::size_t at = 0; at < bytes.size(); at += block_size) {
      sums[(range.offset + at) / block_size] =
          base::crc::remainder(base::crc::Polynomial::castagnoli, bytes.subspan(at, block_size));
    }
  });
  return sums;
}

}  // namespace

BlockSums sums_of(std::span<const std::byte> memory, unsigned threads) {
  const bool is_on_host = cuda::device_of(memory).is_host();
  return sum_blocks(memory.size(), threads, [&](storage::Range range, std::span<std::byte> buffer) {
    const auto part = memory.subspan(range.offset, range.length);
    if (is_on_host) return part;
    copy(buffer, part);
    return std::span<const std::byte>{buffer};
  });
}

BlockSums sums_of(const storage::OpenFile& file, std::uint64_t size, unsigned threads) {
  const int direct = file.direct().get();
  return sum_blocks(size, threads, [&](storage::Range range, std::span<std::byte> buffer) {
    if (::pread(direct, buffer.data(), buffer.size(), static_cast<off_t>(range.offset)) !=
        std::ssize(buffer)) {
      file.read_fully({range.offset, buffer.data(), buffer.size()});
    }
    return buffer;
  });
}

std::optional<std::string> find_fault(const BlockSums& source, const BlockSums& before,
                                      const BlockSums& after, std::uint64_t moved) {
  std::uint64_t arrived = 0;
  for (std::size_t block = 0; block < after.size(); ++block) {
    if (after[block] == source[block]) {
      arrived += block_size;
    } else if (after[block] != before[block]) {
      return fmt::format("the block at byte {} is wrong", block * block_size);
    }
  }
  if (arrived >= moved) return std::nullopt;
  return fmt::format("only {} of {} bytes arrived", arrived, moved);
}

}  // namespace headrace::cli::bench
