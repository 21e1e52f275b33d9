#include "baselines.hpp"

#include <algorithm>
#include <atomic>
#include <functional>

#include "base/crc.hpp"
#include "bench/trial.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"

namespace headrace::benchmarks {
namespace {

constexpr std::size_t slot_size = 2 * base::mib;

/// Reads the rows that make up `range` of the packed whole.
std::span<std::byte> read_rows(const storage::OpenFile& file,
                               std::span<const std::uint64_t> offsets, std::size_t length,
                               storage::Range range, std::span<std::byte> buffer) {
  for (std::size_t at = 0; at < range.length; at += length) {
    file.read_fully({offsets[(range.offset + at) / length], &buffer[at], length});
  }
  return buffer.first(range.length);
}

/// Fills the memory with that range of some message.
using Fetch = std::function<void(storage::Range, std::span<std::byte>)>;

/// The CRC-32C of a message of `size` bytes, which is fetched `step` bytes at a time.
std::uint32_t reference_checksum(const Fetch& fetch, std::uint64_t size, std::size_t step,
                                 unsigned threads) {
  namespace crc = base::crc;
  constexpr auto polynomial = crc::Polynomial::castagnoli;
  std::vector<std::byte> memory(threads * step);
  std::atomic<std::uint32_t> remainder{0};
  cli::bench::time_in_parallel(threads, size, step, [&](unsigned thread, storage::Range range) {
    const auto part = std::span{memory}.subspan(thread * step, range.length);
    fetch(range, part);
    remainder ^= crc::advance(polynomial, crc::remainder(polynomial, part), size - range.end());
  });
  return crc::finish(polynomial, remainder.load(), size);
}

}  // namespace

void read_plus_copy(const storage::OpenFile& file, std::span<std::byte> memory) {
  static std::vector<std::byte> buffer(64 * base::mib);
  for (std::size_t at = 0; at < memory.size(); at += buffer.size()) {
    const auto part = std::span{buffer}.first(std::min(buffer.size(), memory.size() - at));
    file.read_fully({at, part.data(), part.size()});
    copy(memory.subspan(at), part);
  }
}

void read_and_copy_each(const storage::OpenFile& file, std::span<const std::uint64_t> offsets,
                        std::span<std::byte> pinned, std::span<std::byte> memory,
                        StreamView stream) {
  const cuda::ContextScope cuda{stream.device()};
  CUdeviceptr to = cuda::device_pointer(memory.data());
  for (const std::uint64_t offset : offsets) {
    file.read_fully({offset, pinned.data(), pinned.size()});
    cuda::check(cuda->copy_async(to, cuda::device_pointer(pinned.data()), pinned.size(),
                                 cuda::handle(stream)),
                "copy a row");
    cuda::check(cuda->stream_synchronize(cuda::handle(stream)), "wait for a row");
    to += pinned.size();
  }
}

PreadGather::PreadGather(Device device, unsigned threads) : threads_{threads} {
  const MemoryKind kind = device.is_host() ? MemoryKind::pageable : MemoryKind::pinned;
  while (slots_.size() < std::size_t{2} * threads) {
    slots_.push_back({Buffer{slot_size, device, {.kind = kind}}, Stream{device}});
  }
}

void PreadGather::run(const storage::OpenFile& file, std::span<const std::uint64_t> offsets,
                      std::size_t length, std::span<std::byte> memory) {
  std::vector<std::size_t> turns(threads_);
  cli::bench::time_in_parallel(
      threads_, memory.size(), slot_size, [&](unsigned thread, storage::Range range) {
        Slot& slot = slots_[(std::size_t{2} * thread) + (turns[thread]++ % 2)];
        slot.stream.synchronize();
        headrace::copy(memory.subspan(range.offset),
                       read_rows(file, offsets, length, range, slot.buffer), slot.stream);
      });
  for (const Slot& slot : slots_) slot.stream.synchronize();
}

std::uint32_t checksum_of_rows(const storage::OpenFile& file,
                               std::span<const std::uint64_t> offsets, std::size_t length,
                               unsigned threads) {
  const auto fetch = [&](storage::Range range, std::span<std::byte> buffer) {
    read_rows(file, offsets, length, range, buffer);
  };
  return reference_checksum(fetch, offsets.size() * length, slot_size, threads);
}

std::uint32_t reference_checksum(const storage::OpenFile& file, std::uint64_t size,
                                 unsigned threads) {
  const auto fetch = [&](storage::Range range, std::span<std::byte> part) {
    file.read_fully({range.offset, part.data(), part.size()});
  };
  return reference_checksum(fetch, size, base::mib, threads);
}

}  // namespace headrace::benchmarks
