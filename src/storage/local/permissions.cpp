#include "storage/local/permissions.hpp"

#include <endian.h>
#include <linux/limits.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <tuple>
#include <utility>
#include <vector>

#include "base/system_error.hpp"

namespace headrace::storage {
namespace {

using AclEntries = std::vector<posix_acl_xattr_entry>;

constexpr const char* posix_acl_attribute = "system.posix_acl_access";
constexpr const char* nfs4_acl_attribute = "system.nfs4_acl";
constexpr auto unchanged_owner = static_cast<uid_t>(-1);
constexpr std::size_t acl_header_size = sizeof(posix_acl_xattr_header);

/// Empty if the file has no such attribute.
std::string attribute_of(const std::filesystem::path& path, const char* name) {
  ssize_t size = ::getxattr(path.c_str(), name, nullptr, 0);
  std::string value;
  if (size > 0) {
    value.resize(XATTR_SIZE_MAX);  // The attribute may have grown meanwhile.
    size = ::getxattr(path.c_str(), name, value.data(), value.size());
  }
  if (size >= 0) return value.substr(0, static_cast<std::size_t>(size));
  const bool is_unknown_here = errno == ENOTSUP || errno == ENOSYS || errno == EINVAL;
  if (is_unknown_here || errno == ENODATA || errno == ENOENT) return {};
  throw base::system_error(errno, "read the permissions of", path.native());
}

bool set_attribute(const base::Descriptor& file, const char* name, const std::string& value) {
  return ::fsetxattr(file.get(), name, value.data(), value.size(), 0) == 0;
}

AclEntries entries_of(const std::string& acl) {
  if (acl.size() <= acl_header_size) return {};
  AclEntries entries((acl.size() - acl_header_size) / sizeof(posix_acl_xattr_entry));
  std::memcpy(entries.data(), &acl[acl_header_size], entries.size() * sizeof(entries.front()));
  return entries;
}

/// The rights that all but the owner have, as the three lowest bits.
mode_t common_rights(mode_t mode, const std::string& acl) {
  mode_t rights = (mode >> 3U) & mode & S_IRWXO;
  for (const posix_acl_xattr_entry& entry : entries_of(acl)) {
    if (le16toh(entry.e_tag) != ACL_USER_OBJ) rights &= le16toh(entry.e_perm);
  }
  return rights;
}

/// The owner keeps the rights of `mode`, and everyone else gets `rights`.
mode_t narrowed_mode(mode_t mode, mode_t rights) {
  return (mode & S_IRWXU) | (rights << 3U) | rights;
}

/// Named users and groups keep their rights. The file's group and all others get only `rights`.
std::string narrowed_acl(std::string acl, mode_t rights) {
  AclEntries entries = entries_of(acl);
  for (posix_acl_xattr_entry& entry : entries) {
    const unsigned tag = le16toh(entry.e_tag);
    if (tag != ACL_GROUP_OBJ && tag != ACL_OTHER) continue;
    entry.e_perm = htole16(static_cast<std::uint16_t>(rights));
  }
  std::memcpy(&acl[acl_header_size], entries.data(), entries.size() * sizeof(entries.front()));
  return acl;
}

/// Some file systems refuse to set a mode, which is harmless unless theirs allows more.
void set_mode(const base::Descriptor& file, mode_t mode, const std::string& name) {
  if (::fchmod(file.get(), mode) == 0) return;
  const int refusal = errno;
  struct stat status{};
  if (::fstat(file.get(), &status) == 0 && (status.st_mode & ~mode & (S_IRWXG | S_IRWXO)) == 0) {
    return;
  }
  throw base::system_error(refusal, "keep the permissions of", name);
}

bool set_group(const base::Descriptor& file, gid_t group) {
  // Some file systems refuse every change of owner, and others agree and do nothing.
  std::ignore = ::fchown(file.get(), unchanged_owner, group);
  struct stat status{};
  return ::fstat(file.get(), &status) == 0 && status.st_gid == group;
}

}  // namespace

std::optional<Permissions> Permissions::of(const std::filesystem::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  Permissions found;
  found.owner_ = status.st_uid;
  found.group_ = status.st_gid;
  found.mode_ = status.st_mode & ACCESSPERMS;
  found.posix_acl_ = attribute_of(path, posix_acl_attribute);
  found.nfs4_acl_ = attribute_of(path, nfs4_acl_attribute);
  return found;
}

std::optional<Permissions> Permissions::common_to(std::span<const std::filesystem::path> paths) {
  std::optional<Permissions> common;
  for (const std::filesystem::path& path : paths) {
    std::optional<Permissions> each = of(path);
    if (!each) continue;
    if (common) each->narrow_to(*common);
    common = std::move(each);
  }
  return common;
}

void Permissions::narrow_to(const Permissions& other) {
  // Either owner could gain by being given the file, so it stays with its writer.
  if (owner_ != other.owner_) owner_ = unchanged_owner;
  const bool has_same_nfs4_acl = nfs4_acl_ == other.nfs4_acl_;
  if (group_ == other.group_ && posix_acl_ == other.posix_acl_ && has_same_nfs4_acl) {
    mode_ &= other.mode_;
    return;
  }
  // The bits stand for different people in the two. An NFSv4 ACL is not parsed, and may deny
  // anyone.
  const mode_t rights =
      common_rights(mode_, posix_acl_) & common_rights(other.mode_, other.posix_acl_);
  mode_ = narrowed_mode(mode_ & other.mode_, has_same_nfs4_acl && nfs4_acl_.empty() ? rights : 0);
  posix_acl_.clear();
  nfs4_acl_.clear();
}

void Permissions::apply_to(const base::Descriptor& file, const std::string& name) const {
  // In another group, anyone may have moved from the group's rights to the others', or back.
  const bool has_group = set_group(file, group_);
  const mode_t common = common_rights(mode_, posix_acl_);
  const mode_t narrow_mode = narrowed_mode(mode_, common);

  // The folder's default ACL may have given the file entries that these lack.
  ::fremovexattr(file.get(), posix_acl_attribute);
  if (posix_acl_.empty()) {
    set_mode(file, has_group ? mode_ : narrow_mode, name);
  } else if (!set_attribute(file, posix_acl_attribute,
                            has_group ? posix_acl_ : narrowed_acl(posix_acl_, common))) {
    set_mode(file, narrow_mode, name);
  }

  // An NFSv4 server shows an ACL for every file, which as a rule only repeats the mode.
  const bool lacks_nfs4_acl = has_group && !nfs4_acl_.empty() &&
                              nfs4_acl_ != attribute_of(file.proc_path(), nfs4_acl_attribute);
  if (lacks_nfs4_acl && !set_attribute(file, nfs4_acl_attribute, nfs4_acl_)) {
    set_mode(file, narrow_mode, name);
  }

  // Only root may give a file away. That comes last, since only an owner may do the rest.
  std::ignore = ::fchown(file.get(), owner_, static_cast<gid_t>(-1));
}

}  // namespace headrace::storage
