#include "storage/local/write.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include <fmt/core.h>

#include "storage/local/kernel_copy.hpp"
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

}  // namespace

void FileWriter::require_allowed(std::uint64_t end) const {
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && end > limit.rlim_cur) {
    throw base::system_error(EFBIG, "write", file_->path(), limit.rlim_cur);
  }
}

void FileWriter::reserve(std::span<const Range> ranges, std::uint64_t end) const {
  const std::uint64_t size = file_->version().size;
  if (end <= size) return;
  std::uint64_t new_bytes = 0;
  for (const Range& range : ranges) {
    new_bytes += std::max(range.end(), size) - std::max(range.offset, size);
  }
  require_room(*file_, new_bytes);
  // In memory, allocating is the greater part of writing, and one thread would do it all.
  if (file_->file_system() != FileSystem::memory) {
    for (const Range& range : ranges) {
      if (range.end() > size) allocate(*file_, range);
    }
  }
  // Unlike ftruncate, neither can cut off what another process has appended meanwhile.
  std::byte last{};
  if (!allocate(*file_, {end - 1, 1})) file_->write_fully({end - 1, &last, 1});
}

void FileWriter::write(std::span<const Segment> segments, WriteMode mode, IoContext& io) {
  for (const Segment& segment : segments) {
    // A direct write waits for the disk, which small ones cannot afford one by one.
    const bool is_large = segment.length >= 64 * base::kib;
    const bool is_direct = mode.is_direct && file_->file_system() != FileSystem::memory;
    if (is_direct && is_large) {
      write_direct(segment, io);
      continue;
    }
    if (is_direct && segment.length >= block_size && segments.size() > 1) {
      io.note("ranges under 64 KiB were written through the page cache");
    }
    write_cached(segment, mode.fresh_from);
  }
}

void FileWriter::write_direct(const Segment& segment, IoContext& io) const {
  auto [head, body, tail] = cut_at(block_size, segment);
  const int descriptor = file_->direct().get();
  while (descriptor >= 0 && body.length > 0) {
    Segment part = body;
    if (base::address_of(body.memory) % block_size != 0) {
      part = {body.offset, io.bounce().data(), std::min(body.length, io.bounce_size())};
      const int error = copy_from_mapping(body.memory, part.offset, {&part, 1});
      if (error == EFAULT) break;
      if (error != 0) std::memcpy(part.memory, body.memory, part.length);
    }
    const ssize_t moved = base::uninterrupted([&] {
      return ::pwrite(descriptor, part.memory, part.length, static_cast<off_t>(part.offset));
    });
    // A buffered write would accept the bytes, and hide a failing disk from the caller.
    if (moved < 0 && errno != EINVAL && errno != EFAULT) {
      throw base::system_error(errno, "write", file_->path(), part.offset);
    }
    if (moved <= 0) break;
    body = body.after(static_cast<std::size_t>(moved));
  }
  if (body.length > 0)
    io.note("O_DIRECT was refused, so bytes were written through the page cache");
  for (const Segment& rest : {head, body, tail}) file_->write_fully(rest);
}

void FileWriter::write_cached(const Segment& segment, std::uint64_t fresh_from) {
  const auto [head, body, tail] = cut_at(base::huge_page_size, segment);
  // A fault would first fetch the bytes that it is about to lose, unless they are new or at hand.
  const bool is_mappable =
      body.length > 0 && small_page_writes_.load() < 4 &&
      file_->file_system() != FileSystem::memory && page_cache::fills_in_bulk(*file_) &&
      (body.offset >= fresh_from || page_cache::holds(*file_, {body.offset, body.length}));
  if (is_mappable && write_mapped(body)) {
    file_->write_fully(head);
    file_->write_fully(tail);
  } else {
    file_->write_fully(segment);
  }
}

// Buffered writes to one file take turns on its lock; writes to a mapping do not. That pays only
// on huge pages: on small ones the faults cost three times what the lock does.
bool FileWriter::write_mapped(const Segment& segment) {
  if (file_->version().size < segment.end()) return false;
  const page_cache::BulkView mapping{*file_, {segment.offset, segment.length}};
  if (!mapping) return false;
  // Only a first small part is counted, since the rest may fault on the caller's memory too.
  constexpr std::size_t sample = 256 * base::kib;
  const std::span<const std::byte> memory{segment.memory, segment.length};
  const page_cache::FaultCounter faults;
  if (copy_to_mapping(mapping.data(), memory.first(sample)) != 0) return false;
  if (!faults.saw_huge_pages(sample)) {
    ++small_page_writes_;
    return false;
  }
  small_page_writes_.store(0);
  return copy_to_mapping(mapping.data() + sample, memory.subspan(sample)) == 0;
}

void FileWriter::sync() {
  if (base::uninterrupted([&] { return ::fdatasync(file_->buffered().get()); }) != 0) {
    sync_error_.store(errno);
  }
  if (const int error = sync_error_.load()) throw base::system_error(error, "sync", file_->path());
  if (folder_.empty() || is_folder_synced_.load()) return;
  sync_folder(folder_);
  is_folder_synced_.store(true);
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
