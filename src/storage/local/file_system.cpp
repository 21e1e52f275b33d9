#include "storage/local/file_system.hpp"

#include <linux/magic.h>
#include <sys/vfs.h>

namespace headrace::storage {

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
