#pragma once

#include <filesystem>
#include <vector>

#include "base/descriptor.hpp"

namespace headrace::storage {

/// A descriptor to take a lock with. A lock lasts until every copy of its descriptor is closed, so
/// a forked child would keep it after the parent had been killed. A child closes this one at once.
class LockDescriptor {
 public:
  LockDescriptor() = default;
  LockDescriptor(const LockDescriptor&) = delete;
  LockDescriptor& operator=(const LockDescriptor&) = delete;
  ~LockDescriptor() { close(); }

  /// As open(2): gives false, with errno set, if that fails. It closes what was open before.
  [[nodiscard]] bool open(const std::filesystem::path& path, int flags);
  void close() noexcept;

  [[nodiscard]] int get() const noexcept { return descriptor_.get(); }
  explicit operator bool() const noexcept { return static_cast<bool>(descriptor_); }

 private:
  base::Descriptor descriptor_;
};

/// A folder that one writer at a time may change. The lock is flock(2) on the folder itself, so
/// it leaves no file behind and ends with its process. A forked child does not hold it.
class LockedFolder {
 public:
  explicit LockedFolder(const std::filesystem::path& path);
  LockedFolder(const LockedFolder&) = delete;
  LockedFolder& operator=(const LockedFolder&) = delete;

  /// Removes the folders that `try_lock` made, if they are still empty.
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
  std::vector<std::filesystem::path> made_;  // The outermost comes first.
  LockDescriptor locked_;
  const LockedFolder* outer_ = nullptr;
};

}  // namespace headrace::storage
