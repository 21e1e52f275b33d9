#pragma once

#include <filesystem>
#include <vector>

#include "storage/local/lock_descriptor.hpp"

namespace headrace::storage {

/// A folder that one writer at a time may change. The lock is flock(2) on the folder itself, so
/// it leaves no file behind and ends with its process. A forked child does not hold it.
class LockedFolder {
 public:
  explicit LockedFolder(const std::filesystem::path& path);
  LockedFolder(const LockedFolder&) = delete;
  LockedFolder& operator=(const LockedFolder&) = delete;

  /// Removes what was made, if that is still empty.
  ~LockedFolder();

  /// Makes the folder and its parents, durably, where they are missing. Gives false while another
  /// writer has the lock. A file system with no locks always gives true.
  [[nodiscard]] bool try_lock();

  /// Throws if this thread has the lock, and so would wait for itself.
  static void refuse_if_held_here(const std::filesystem::path& path);

  /// Absolute, so that a change of the working folder cannot move it.
  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }

 private:
  void make(const std::filesystem::path& folder);

  std::filesystem::path path_;
  std::vector<std::filesystem::path> made_;  // From the outside in.
  LockDescriptor locked_;
  const LockedFolder* outer_ = nullptr;
};

}  // namespace headrace::storage
