#pragma once

#include <filesystem>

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

}  // namespace headrace::storage
