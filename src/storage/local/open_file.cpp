#include "storage/local/open_file.hpp"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <utility>

#include <fmt/core.h>

#include "base/system_error.hpp"

namespace headrace::storage {
namespace {

using base::Descriptor;
using Status = struct stat;

constexpr std::uint64_t room_to_grow = base::gib;  // In a mapping. Address space is cheap.

void require_regular(const Status& status, const std::string& path) {
  if (S_ISREG(status.st_mode)) return;
  const char* kind = "a device";
  const char* hint = "Name a regular file";
  if (S_ISDIR(status.st_mode)) {
    kind = "a directory";
    hint = "Name a file inside it";
  } else if (S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode)) {
    kind = S_ISFIFO(status.st_mode) ? "a pipe" : "a socket";
    hint = "Save its bytes to a file, and name that";
  }
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = "open",
               .path = path,
               .cause = fmt::format("it is {}, not a regular file", kind),
               .hint = hint,
               .system_error = S_ISDIR(status.st_mode) ? EISDIR : 0}};
}

Status status_of(const Descriptor& descriptor, const std::string& path) {
  Status status{};
  if (::fstat(descriptor.get(), &status) != 0) throw base::system_error(errno, "examine", path);
  return status;
}

Identity identity_of(const Status& status) { return {status.st_dev, status.st_ino}; }

/// Unsigned, since a time far from today may wrap.
std::uint64_t nanoseconds_of(const auto& time) {
  return (static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000) +
         static_cast<std::uint64_t>(time.tv_nsec);
}

Version version_of(const Status& status) {
  return {static_cast<std::uint64_t>(status.st_size), nanoseconds_of(status.st_mtim)};
}

}  // namespace

bool leads_to(const std::string& path, Identity identity, Version version) noexcept {
  Status status{};
  return ::stat(path.c_str(), &status) == 0 && identity_of(status) == identity &&
         version_of(status) == version;
}

void refuse_irregular(const std::string& path) {
  if (path.find('\0') != std::string::npos) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "open",
                 .path = path,
                 .cause = "the path holds a null byte"}};
  }
  Status status{};
  if (::stat(path.c_str(), &status) == 0) require_regular(status, path);
}

Descriptor open_regular(const std::string& path, int flags) {
  refuse_irregular(path);
  // Not blocking, since a pipe may have taken the file's place meanwhile.
  Descriptor descriptor{base::uninterrupted(
      [&] { return ::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666); })};
  if (!descriptor) throw base::system_error(errno, "open", path);
  require_regular(status_of(descriptor, path), path);
  ::fcntl(descriptor.get(), F_SETFL, 0);
  return descriptor;
}

OpenFile::OpenFile(Descriptor descriptor, std::string path)
    : descriptor_{std::move(descriptor)},
      path_{std::move(path)},
      identity_{identity_of(status_of(descriptor_, path_))},
      file_system_{file_system_of(descriptor_.get())},
      is_writable_{(::fcntl(descriptor_.get(), F_GETFL) & O_ACCMODE) != O_RDONLY} {}

Version OpenFile::version() const { return version_of(status_of(descriptor_, path_)); }

Birth OpenFile::birth() const noexcept {
  Birth birth;
  if (::ioctl(descriptor_.get(), FS_IOC_GETVERSION, &birth.generation) != 0) birth.generation = 0;
  struct statx status{};
  if (::statx(descriptor_.get(), "", AT_EMPTY_PATH, STATX_BTIME, &status) == 0 &&
      (status.stx_mask & STATX_BTIME) != 0) {
    birth.nanoseconds = nanoseconds_of(status.stx_btime);
  }
  return birth;
}

int OpenFile::reopening_flags() const noexcept {
  return (is_writable_ ? O_RDWR : O_RDONLY) | O_CLOEXEC;
}

Descriptor OpenFile::reopen(int flags) const {
  return Descriptor{::open(descriptor_.proc_path().c_str(), flags | reopening_flags())};
}

Descriptor OpenFile::reopen_as(const std::string& name, int flags) const {
  Status status{};
  if (::stat(name.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  Descriptor again{::open(name.c_str(), flags | reopening_flags())};
  return again && identity_of(status_of(again, path_)) == identity_ ? std::move(again)
                                                                    : Descriptor{};
}

const Descriptor& OpenFile::direct() const {
  return direct_.get([&] { return reopen(O_DIRECT); });
}

const Descriptor& OpenFile::scattered() const {
  const Descriptor& descriptor = scattered_.get([&] {
    Descriptor again = reopen(0);
    if (again) ::posix_fadvise(again.get(), 0, 0, POSIX_FADV_RANDOM);
    return again;
  });
  return descriptor ? descriptor : descriptor_;
}

const base::Mapping& OpenFile::mapping() const {
  return mapping_.get([&] {
    const std::uint64_t size = version().size + room_to_grow;
    auto mapping = base::Mapping::of_file(descriptor_.get(), 0, size, base::Mapping::Access::read);
    if (mapping) mapping.advise(MADV_RANDOM);
    return mapping;
  });
}

base::Mapping OpenFile::map_in_bulk(std::uint64_t offset, std::uint64_t size) const {
  using Access = base::Mapping::Access;
  auto mapping = base::Mapping::of_file(descriptor_.get(), offset, size,
                                        is_writable_ ? Access::write : Access::read);
  // Without the second advice a fault reads ahead, and threads collide.
  return mapping && mapping.advise(MADV_HUGEPAGE) && mapping.advise(MADV_RANDOM)
             ? std::move(mapping)
             : base::Mapping{};
}

const base::Mapping& OpenFile::bulk_mapping() const {
  return bulk_mapping_.get([&] { return map_in_bulk(0, version().size + room_to_grow); });
}

void OpenFile::read_fully(Segment segment) const {
  while (segment.length > 0) {
    const ssize_t moved = base::uninterrupted([&] {
      return ::pread(descriptor_.get(), segment.memory, segment.length,
                     static_cast<off_t>(segment.offset));
    });
    if (moved < 0) throw base::system_error(errno, "read", path_, segment.offset);
    if (moved == 0) {
      throw Error{{.code = ErrorCode::file_changed,
                   .operation = "read",
                   .path = path_,
                   .offset = segment.offset,
                   .cause = "the file shrank while it was being read",
                   .hint = "Try again when nothing is writing to it"}};
    }
    segment = segment.after(static_cast<std::size_t>(moved));
  }
}

void OpenFile::write_fully(Segment segment) const {
  while (segment.length > 0) {
    const ssize_t moved = base::uninterrupted([&] {
      return ::pwrite(descriptor_.get(), segment.memory, segment.length,
                      static_cast<off_t>(segment.offset));
    });
    if (moved <= 0) {
      throw base::system_error(moved == 0 ? ENOSPC : errno, "write", path_, segment.offset);
    }
    segment = segment.after(static_cast<std::size_t>(moved));
  }
}

FileSystem file_system_of(int descriptor) noexcept {
  struct statfs facts{};
  if (::fstatfs(descriptor, &facts) != 0) return FileSystem::other;
  switch (facts.f_type) {
    case TMPFS_MAGIC:
    case RAMFS_MAGIC:
    case HUGETLBFS_MAGIC: return FileSystem::memory;
    case EXT4_SUPER_MAGIC:
    case XFS_SUPER_MAGIC: return FileSystem::disk;
    case BTRFS_SUPER_MAGIC:
    case F2FS_SUPER_MAGIC:
    case OVERLAYFS_SUPER_MAGIC: return FileSystem::layered;
    default: return FileSystem::other;
  }
}

}  // namespace headrace::storage
