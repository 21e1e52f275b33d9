#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <headrace/buffer.hpp>
#include <headrace/counters.hpp>
#include <headrace/file.hpp>

#include "storage/local/blocks.hpp"
#include "storage/local/open_file.hpp"

// Makes the data that the commands move, and checks it without the engine.
namespace headrace::cli {

using Bytes = std::vector<std::byte>;

/// SplitMix64. Unlike the standard's distributions, it gives the same numbers everywhere.
class RandomWords {
 public:
  explicit RandomWords(std::uint64_t seed) noexcept : state_{scramble(seed + 1)} {}

  [[nodiscard]] std::uint64_t next() noexcept { return scramble(state_ += 0x9e3779b97f4a7c15U); }

 private:
  static std::uint64_t scramble(std::uint64_t value) noexcept {
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9U;
    value = (value ^ (value >> 27)) * 0x94d049bb133111ebU;
    return value ^ (value >> 31);
  }

  std::uint64_t state_;
};

/// A seed that no other run has had.
[[nodiscard]] std::uint64_t fresh_seed();

/// Fills host memory with bytes that no disk can compress. The same seed gives the same bytes.
void fill_random(std::span<std::byte> memory, std::uint64_t seed) noexcept;
[[nodiscard]] Bytes random_bytes(std::size_t size, std::uint64_t seed = fresh_seed());

/// Writes `size` random bytes durably, bypassing the page cache.
void write_random(const File& file, std::uint64_t size);

/// A range of a file, by plain system calls.
[[nodiscard]] Bytes read_plainly(const storage::OpenFile& file, std::uint64_t offset,
                                 std::size_t size);

/// Moves all of a range by pread or pwrite, with O_DIRECT or through the page cache.
void move_plainly(const storage::OpenFile& file, Direction direction, storage::Range range,
                  std::byte* memory, bool is_direct);

/// Random bytes in host memory that suits O_DIRECT, and is pinned for `device` if that is a GPU.
[[nodiscard]] Buffer direct_io_buffer(std::size_t size, Device device = Device::host());

/// Throws only for a writable file, since a read-only file system may refuse the call.
void sync_file(const storage::OpenFile& file);

/// Syncs a file and drops it from the page cache, as far as the kernel allows.
void make_cold(const storage::OpenFile& file);

/// Fails a check by throwing `otherwise`.
void require(bool holds, std::string_view otherwise);

/// Fails a check at the first byte that differs. `found` is memory of any kind, named by `what`.
void require_bytes(std::string_view what, std::span<const std::byte> found,
                   std::span<const std::byte> expected);

/// Throws `out_of_memory` if the host lacks `size` bytes. Linux would grant the allocation, and
/// kill the process when it is filled.
void require_host_memory(std::uint64_t size);

/// Allocates a buffer that is about to be filled, after `require_host_memory` if it is on the host.
[[nodiscard]] Buffer allocate_within_means(std::uint64_t size, Device device);

}  // namespace headrace::cli
