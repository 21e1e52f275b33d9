#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "base/descriptor.hpp"
#include "base/lazy.hpp"
#include "base/mapping.hpp"
#include "storage/local/file_system.hpp"
#include "storage/source.hpp"

namespace headrace::storage {

/// Throws `invalid_argument` if `path` exists and is not a regular file, saying what it is.
void refuse_irregular(const std::string& path);

/// What tells apart the files that have had one inode number. Each is 0 where it is unknown.
struct Birth {
  std::uint64_t generation = 0;
  std::uint64_t nanoseconds = 0;  ///< Only as fine as the kernel's tick.
};

/// A regular file's descriptors and mapping, and plain system calls on them. Threads may share one.
class OpenFile {
 public:
  /// Opens `path` with the flags of open(2). It never blocks on a pipe.
  OpenFile(const std::string& path, int flags);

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

  /// Another descriptor of this very file, with `flags` added. Empty if there is none to be had.
  [[nodiscard]] base::Descriptor reopen(int flags) const;

  /// The same, but through `name`, if that leads to this file.
  [[nodiscard]] base::Descriptor reopen_as(const std::string& name, int flags) const;

  /// A mapping of its own for a range, like `bulk_mapping`. Empty on failure.
  [[nodiscard]] base::Mapping map_in_bulk(std::uint64_t offset, std::uint64_t size) const;

  /// A read-only mapping from the first byte to beyond the end that the file had when this was
  /// first asked for. Empty where mapping fails.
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
