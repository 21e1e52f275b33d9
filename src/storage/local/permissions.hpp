#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "base/descriptor.hpp"

namespace headrace::storage {

/// Who may use a regular file: its owner, group, mode and access control list (ACL).
class Permissions {
 public:
  /// Nothing unless `path` leads to a regular file.
  [[nodiscard]] static std::optional<Permissions> of(const std::filesystem::path& path);

  /// Those that let in nobody whom one of the files keeps out. Nothing if none of them exists.
  [[nodiscard]] static std::optional<Permissions> common_to(
      std::span<const std::filesystem::path> paths);

  /// Gives them to a file of this user's that nobody else may open yet. Where the group or the ACL
  /// cannot be given, the file gets fewer rights, so that it lets in nobody whom these keep out.
  /// Throws if it would still be more open than these. `name` is for messages.
  void apply_to(const base::Descriptor& file, const std::string& name) const;

 private:
  Permissions() = default;

  void narrow_to(const Permissions& other);

  uid_t owner_ = 0;
  gid_t group_ = 0;
  mode_t mode_ = 0;
  std::string posix_acl_;  // As its extended attribute has it. Empty if the mode says it all.
  std::string nfs4_acl_;
};

}  // namespace headrace::storage
