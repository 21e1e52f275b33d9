#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "base/descriptor.hpp"
#include "base/mapping.hpp"
#include "base/per_process.hpp"
#include "storage/source.hpp"

namespace headrace::storage {

/// The kinds of file system that call for different handling.
enum class FileSystem {
  memory,   ///< tmpfs, ramfs and hugetlbfs, which are always cached.
  disk,     ///< ext4 and XFS.
  layered,  ///< Local, but overlaid, compressed or copied on write, so its statistics mislead.
  other,    ///< Network and FUSE file systems, where page faults are slow.
};

[[nodiscard]] FileSystem file_system_of(int descriptor) noexcept;

/// Throws `invalid_argument` if `path` exists and is not a regular file, saying what it is.
void refuse_irregular(const std::string& path);

/// Opens a regular file with the flags of open(2). It never blocks on a pipe.
[[nodiscard]] base::Descriptor open_regular(const std::string& path, int flags);

/// Whether `path` names this version of this file.
[[nodiscard]] bool leads_to(const std::string& path, Identity identity, Version version) noexcept;

/// What tells apart the files that have had one inode number. Each is 0 where it is unknown.
struct Birth {
  std::uint64_t generation = 0;
  std::uint64_t nanoseconds = 0;  ///< Only as fine as the kernel's tick.

  friend bool operator==(const Birth&, const Birth&) = default;
};

/// A regular file's descriptors and mapping, and plain system calls on them. Threads may share one.
class OpenFile {
 public:
  OpenFile(const std::string& path, int flags) : OpenFile{open_regular(path, flags), path} {}

  /// Adopts a file that need have no name. `path` is for messages.
  OpenFile(base::Descriptor descriptor, std::string path);

  [[nodiscard]] const std::string& path() const noexcept { return path_; }
  [[nodiscard]] Identity identity() const noexcept { return identity_; }
  [[nodiscard]] FileSystem file_system() const noexcept { return file_system_; }
  [[nodiscard]] bool is_writable() const noexcept { return is_writable_; }
  [[nodiscard]] Version version() const;
  [[nodiscard]] Birth birth() const noexcept;

  [[nodiscard]] const base::Descriptor& buffered() const noexcept { return descriptor_; }

  /// With O_DIRECT. Empty where that is refused.
  [[nodiscard]] const base::Descriptor& direct() const;

  /// Buffered, with no read-ahead.
  [[nodiscard]] const base::Descriptor& scattered() const;

  /// Another descriptor of this very file, with `flags` added. Empty on failure.
  [[nodiscard]] base::Descriptor reopen(int flags) const;

  /// The same, but through `name`, if that leads to this file.
  [[nodiscard]] base::Descriptor reopen_as(const std::string& name, int flags) const;

  /// A separate mapping of a range, with the properties of `bulk_mapping`. Empty on failure.
  [[nodiscard]] base::Mapping map_in_bulk(std::uint64_t offset, std::uint64_t size) const;

  /// A read-only mapping of the whole file, made on first use with room to grow. Empty on failure.
  [[nodiscard]] const base::Mapping& mapping() const;

  /// The same, but writable if the file is, and such that each fault brings in one huge page.
  [[nodiscard]] const base::Mapping& bulk_mapping() const;

  /// Buffered calls that go on until all is moved. A read that meets the end is `file_changed`.
  void read_fully(Segment segment) const;
  void write_fully(Segment segment) const;

 private:
  [[nodiscard]] int reopening_flags() const noexcept;

  base::Descriptor descriptor_;
  std::string path_;
  Identity identity_;
  FileSystem file_system_;
  bool is_writable_;
  base::Lazy<base::Descriptor> direct_;
  base::Lazy<base::Descriptor> scattered_;
  base::Lazy<base::Mapping> mapping_;
  base::Lazy<base::Mapping> bulk_mapping_;
};

}  // namespace headrace::storage
