#include "test_data.hpp"

#include <algorithm>
#include <cstring>
#include <optional>
#include <random>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>

#include "base/mapping.hpp"
#include "base/size.hpp"
#include "base/system_error.hpp"
#include "platform/limits.hpp"
#include "storage/local/page_cache.hpp"

namespace headrace::cli {

std::uint64_t fresh_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>{}(entropy);
}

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

Bytes random_bytes(std::size_t size, std::uint64_t seed) {
  Bytes bytes(size);
  fill_random(bytes, seed);
  return bytes;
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

Bytes read_plainly(const storage::OpenFile& file, std::uint64_t offset, std::size_t size) {
  Bytes bytes(size);
  file.read_fully({offset, bytes.data(), bytes.size()});
  return bytes;
}

void move_plainly(const storage::OpenFile& file, Direction direction, storage::Range range,
                  std::byte* memory, bool is_direct) {
  const int descriptor = (is_direct ? file.direct() : file.buffered()).get();
  const bool is_read = direction == Direction::read;
  for (storage::Segment rest{range.offset, memory, range.length}; rest.length > 0;) {
    const auto offset = static_cast<off_t>(rest.offset);
    const ssize_t moved = base::uninterrupted([&] {
      return is_read ? ::pread(descriptor, rest.memory, rest.length, offset)
                     : ::pwrite(descriptor, rest.memory, rest.length, offset);
    });
    if (moved <= 0) {
      throw base::system_error(moved < 0 ? errno : ENODATA, is_read ? "read" : "write", file.path(),
                               rest.offset);
    }
    rest = rest.after(static_cast<std::size_t>(moved));
  }
}

Buffer direct_io_buffer(std::size_t size, Device device) {
  // A huge page is one piece to the kernel and the disk, where small ones are hundreds. Below
  // 128 KiB, a buffer would come from the heap, unaligned.
  constexpr std::size_t least = 128 * base::kib;
  size = size < least ? least : base::align_up(size, base::huge_page_size);
  Buffer buffer{
      size, device, {.kind = device.is_host() ? MemoryKind::pageable : MemoryKind::pinned}};
  fill_random(buffer, size);
  return buffer;
}

void sync_file(const storage::OpenFile& file) {
  if (::fdatasync(file.buffered().get()) != 0 && file.is_writable()) {
    throw base::system_error(errno, "write", file.path());
  }
}

void make_cold(const storage::OpenFile& file) {
  sync_file(file);  // Dirty pages cannot be dropped.
  storage::page_cache::drop(file, {});
}

void require(bool holds, std::string_view otherwise) {
  if (!holds) throw std::runtime_error{std::string{otherwise}};
}

void require_bytes(std::string_view what, std::span<const std::byte> found,
                   std::span<const std::byte> expected) {
  require(found.size() == expected.size(),
          fmt::format("{} has {} bytes, not {}", what, found.size(), expected.size()));
  Bytes on_host(found.size());
  copy(on_host, found);
  const auto [wrong, right] = std::ranges::mismatch(on_host, expected);
  if (wrong == on_host.end()) return;
  throw std::runtime_error{fmt::format("byte {} of {} is 0x{:02x}, not 0x{:02x}",
                                       wrong - on_host.begin(), what, std::to_integer<int>(*wrong),
                                       std::to_integer<int>(*right))};
}

void require_host_memory(std::uint64_t size) {
  const auto available = platform::available_memory(platform::SystemFiles{});
  if (!available || size <= *available) return;
  throw Error{{.code = ErrorCode::out_of_memory,
               .operation = fmt::format("allocate {} on host", base::format_size(size)),
               .cause = fmt::format("only {} are available", base::format_size(*available)),
               .hint = "Free some memory, or give a smaller --size"}};
}

Buffer allocate_within_means(std::uint64_t size, Device device) {
  if (device.is_host()) require_host_memory(size);
  return {size, device};
}

}  // namespace headrace::cli
