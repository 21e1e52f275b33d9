#include <fcntl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include <fmt/core.h>

#include "storage/local/io.hpp"
#include "storage/local/page_cache.hpp"

namespace headrace::storage {
namespace {

void require_room(const OpenFile& file, std::uint64_t bytes) {
  const FileSystem kind = file.file_system();
  struct statvfs volume{};
  if ((kind != FileSystem::disk && kind != FileSystem::memory) ||
      ::fstatvfs(file.buffered().get(), &volume) != 0 || volume.f_blocks == 0) {
    return;
  }
  const std::uint64_t free =
      volume.f_frsize * (::geteuid() == 0 ? volume.f_bfree : volume.f_bavail);
  if (bytes <= free) return;
  ErrorDetails details = base::system_error(ENOSPC, "write", file.path()).details();
  details.cause = fmt::format("it needs {} more, and the disk has {} free",
                              base::format_size(bytes), base::format_size(free));
  throw Error{std::move(details)};
}

bool allocate(const OpenFile& file, Range range) {
  const int result = base::uninterrupted([&] {
    return ::fallocate(file.buffered().get(), 0, static_cast<off_t>(range.offset),
                       static_cast<off_t>(range.length));
  });
  // Any other failure means only that the writes must find their blocks themselves.
  if (result != 0 && (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    throw base::system_error(errno, "write", file.path(), range.offset);
  }
  return result == 0;
}

void write_direct(const OpenFile& file, const Segment& segment, IoContext& io) {
  auto [head, body, tail] = cut_at(block_size, segment);
  const int descriptor = file.direct().get();
  while (descriptor >= 0 && body.length > 0) {
    Segment part = body;
    if (base::address_of(body.memory) % block_size != 0) {
      part = {body.offset, io.bounce().data(), std::min(body.length, io.bounce_size())};
      const int error = page_cache::copy_from_mapping(body.memory, part.offset, {&part, 1});
      if (error == EFAULT) break;
      if (error != 0) std::memcpy(part.memory, body.memory, part.length);
    }
    const ssize_t moved = base::uninterrupted([&] {
      return ::pwrite(descriptor, part.memory, part.length, static_cast<off_t>(part.offset));
    });
    // A buffered write would accept the bytes, and hide a failing disk from the caller.
    if (moved < 0 && errno != EINVAL && errno != EFAULT) {
      throw base::system_error(errno, "write", file.path(), part.offset);
    }
    if (moved <= 0) break;
    body = body.after(static_cast<std::size_t>(moved));
  }
  if (body.length > 0)
    io.note("O_DIRECT was refused, so bytes were written through the page cache");
  for (const Segment& rest : {head, body, tail}) file.write_fully(rest);
}

// Buffered writes to one file take turns on its lock; writes to a mapping do not. On a disk that
// pays only with huge pages: on small ones the faults cost three times what the lock does.
bool write_mapped(const OpenFile& file, const Segment& segment,
                  std::atomic<int>& small_page_writes) {
  if (file.version().size < segment.end()) return false;
  const page_cache::BulkView mapping{file, {segment.offset, segment.length}};
  if (!mapping) return false;
  const std::span<const std::byte> memory{segment.memory, segment.length};
  if (file.file_system() == FileSystem::memory) {
    return page_cache::copy_to_mapping(mapping.data(), memory) == 0;
  }
  // Only a first small part is counted, since the rest may fault on the caller's memory too.
  constexpr std::size_t sample = 256 * base::kib;
  const page_cache::FaultCounter faults;
  if (page_cache::copy_to_mapping(mapping.data(), memory.first(sample)) != 0) return false;
  if (!faults.saw_huge_pages(sample)) {
    ++small_page_writes;
    return false;
  }
  small_page_writes.store(0);
  return page_cache::copy_to_mapping(mapping.data() + sample, memory.subspan(sample)) == 0;
}

void write_cached(const OpenFile& file, const Segment& segment, std::uint64_t fresh_from,
                  std::atomic<int>& small_page_writes) {
  const auto [head, body, tail] = cut_at(base::huge_page_size, segment);
  // A page fault would read the bytes that are about to be overwritten, unless new or cached.
  const bool is_mappable =
      body.length > 0 && small_page_writes.load() < 4 && page_cache::fills_in_bulk(file) &&
      (body.offset >= fresh_from || page_cache::holds(file, {body.offset, body.length}));
  if (is_mappable && write_mapped(file, body, small_page_writes)) {
    file.write_fully(head);
    file.write_fully(tail);
  } else {
    file.write_fully(segment);
  }
}

}  // namespace

void require_within_size_limit(const std::string& path, std::uint64_t end) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && end > limit.rlim_cur) {
    throw base::system_error(EFBIG, "write", path, limit.rlim_cur);
  }
}

void reserve(const OpenFile& file, std::span<const Range> ranges, std::uint64_t end) {
  const std::uint64_t size = file.version().size;
  if (end <= size) return;
  std::uint64_t new_bytes = 0;
  for (const Range& range : ranges) {
    new_bytes += std::max(range.end(), size) - std::max(range.offset, size);
  }
  require_room(file, new_bytes);
  // On tmpfs, allocating is most of the cost of a write, so it is left to the workers.
  if (file.file_system() != FileSystem::memory) {
    for (const Range& range : ranges) {
      if (range.end() > size) allocate(file, range);
    }
  }
  // Unlike ftruncate, neither call can cut off what another process has appended meanwhile.
  std::byte last{};
  if (!allocate(file, {end - 1, 1})) file.write_fully({end - 1, &last, 1});
}

void write(const OpenFile& file, std::span<const Segment> segments, WriteMode mode, IoContext& io,
           std::atomic<int>& small_page_writes) {
  for (const Segment& segment : segments) {
    // A direct write waits for the disk, which small ones cannot afford one by one.
    const bool is_large = segment.length >= 64 * base::kib;
    const bool is_direct = mode.is_direct && file.file_system() != FileSystem::memory;
    if (is_direct && is_large) {
      write_direct(file, segment, io);
      continue;
    }
    if (is_direct && segment.length >= block_size && segments.size() > 1) {
      io.note("ranges under 64 KiB were written through the page cache");
    }
    write_cached(file, segment, mode.fresh_from, small_page_writes);
  }
}

void sync_folder(const std::filesystem::path& folder) {
  const base::Descriptor entries{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  const bool is_synced =
      entries && base::uninterrupted([&] { return ::fsync(entries.get()); }) == 0;
  if (!is_synced && errno != EACCES && errno != EINVAL && errno != ENOENT) {
    throw base::system_error(errno, "sync", folder.native());
  }
}

}  // namespace headrace::storage
