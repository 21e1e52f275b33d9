#pragma once

#include <sys/types.h>

#include <filesystem>

#include "base/descriptor.hpp"

namespace headrace::storage {

/// Gives `file` the owner and mode of what is at `path`, as far as that exists and is allowed.
void copy_permissions(const std::filesystem::path& path, const base::Descriptor& file);

/// A new file that is to take a path's place in one step. Where the file system allows, it has no
/// name until then, so that not even a crash leaves it behind.
class Replacement {
 public:
  explicit Replacement(const std::filesystem::path& target);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  /// Creates the file. Once only.
  [[nodiscard]] base::Descriptor create();

  /// Puts that file in place, durably.
  void publish(const base::Descriptor& file);

 private:
  [[nodiscard]] std::filesystem::path unused_name() const;

  std::filesystem::path target_;
  std::filesystem::path temporary_;  // The file's name while it has one that is not the target.
  pid_t creator_;
};

}  // namespace headrace::storage
