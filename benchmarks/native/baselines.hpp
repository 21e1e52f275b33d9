#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <headrace/buffer.hpp>
#include <headrace/stream.hpp>

#include "storage/local/open_file.hpp"

// What one would write without a library.
namespace headrace::benchmarks {

/// One thread reads into ordinary memory and copies that to its place, 64 MiB at a time.
void read_plus_copy(const storage::OpenFile& file, std::span<std::byte> memory);

/// For each row of the size of `pinned`: pread(2), one copy by the driver itself, and a wait.
void read_and_copy_each(const storage::OpenFile& file, std::span<const std::uint64_t> offsets,
                        std::span<std::byte> pinned, std::span<std::byte> memory,
                        StreamView stream);

/// Threads fill pinned buffers with a pread per row, and send each full one in one DMA.
class PreadGather {
 public:
  PreadGather(Device device, unsigned threads);
  void run(const storage::OpenFile& file, std::span<const std::uint64_t> offsets,
           std::size_t length, std::span<std::byte> memory);

 private:
  struct Slot {
    Buffer buffer;
    Stream stream;
  };

  unsigned threads_;
  std::vector<Slot> slots_;  // Two for each thread.
};

/// The CRC-32C of the first `size` bytes, by plain reads and the CPU, to check the engine against.
[[nodiscard]] std::uint32_t reference_checksum(const storage::OpenFile& file, std::uint64_t size,
                                               unsigned threads);

/// The CRC-32C of the rows in order, by pread and the CPU.
[[nodiscard]] std::uint32_t checksum_of_rows(const storage::OpenFile& file,
                                             std::span<const std::uint64_t> offsets,
                                             std::size_t length, unsigned threads);

}  // namespace headrace::benchmarks
