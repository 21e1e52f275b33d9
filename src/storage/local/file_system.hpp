#pragma once

namespace headrace::storage {

/// The kinds of file system that call for different handling.
enum class FileSystem {
  memory,   ///< tmpfs and its kin: always cached.
  disk,     ///< ext4 and XFS.
  layered,  ///< Local, but overlaid, compressed or copied on write, so its statistics mislead.
  other,    ///< Network and FUSE file systems, where page faults are slow.
};

[[nodiscard]] FileSystem file_system_of(int descriptor) noexcept;

}  // namespace headrace::storage
