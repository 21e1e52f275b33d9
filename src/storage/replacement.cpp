#include "storage/replacement.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <random>

#include <fmt/core.h>

#include "base/system_error.hpp"
#include "storage/local_write.hpp"
#include "storage/open_file.hpp"

namespace headrace::storage {
namespace {

/// Absolute, so that a change of the working folder cannot move the target.
std::filesystem::path checked_target(const std::filesystem::path& path) {
  refuse_irregular(path.native());
  std::error_code error;
  auto target = std::filesystem::absolute(path, error);
  if (error || !target.has_filename()) throw base::system_error(ENOENT, "replace", path.native());
  // What the final rename would refuse is better refused before the file is written.
  struct stat status{};
  if (::lstat(target.c_str(), &status) != 0 && errno != ENOENT) {
    throw base::system_error(errno, "replace", path.native());
  }
  return target;
}

}  // namespace

Replacement::Replacement(const std::filesystem::path& target)
    : target_{checked_target(target)}, creator_{::getpid()} {}

Replacement::~Replacement() {
  if (!temporary_.empty() && creator_ == ::getpid()) ::unlink(temporary_.c_str());
}

std::filesystem::path Replacement::unused_name() const {
  std::random_device random;
  return target_.parent_path() / fmt::format(".headrace-{:08x}{:08x}.tmp", random(), random());
}

base::Descriptor Replacement::create() {
  constexpr int flags = O_RDWR | O_CLOEXEC;
  base::Descriptor file{::open(target_.parent_path().c_str(), flags | O_TMPFILE, 0666)};
  // A file with no name can be given one only through /proc.
  if (file && ::access(file.proc_path().c_str(), F_OK) == 0) return file;

  auto name = unused_name();
  const int number = ::open(name.c_str(), flags | O_CREAT | O_EXCL, 0666);
  if (number < 0) throw base::system_error(errno, "replace", target_.native());
  file = base::Descriptor{number};
  temporary_ = std::move(name);
  copy_permissions(target_, file);  // At once, so that private data is never open to others.
  return file;
}

void copy_permissions(const std::filesystem::path& path, const base::Descriptor& file) {
  struct stat old{};
  if (::stat(path.c_str(), &old) != 0) return;
  // Only root may give a file away, but an owner may hand it to a group of its own.
  for (const uid_t owner : {old.st_uid, static_cast<uid_t>(-1)}) {
    if (::fchown(file.get(), owner, old.st_gid) == 0) break;
  }
  ::fchmod(file.get(), old.st_mode & 0777U);
}

void Replacement::publish(const base::Descriptor& file) {
  const auto check = [&](int result) {
    if (result != 0) throw base::system_error(errno, "replace", target_.native());
  };
  copy_permissions(target_, file);
  check(base::uninterrupted([&] { return ::fsync(file.get()); }));
  if (temporary_.empty()) {
    auto name = unused_name();
    check(::linkat(AT_FDCWD, file.proc_path().c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW));
    temporary_ = std::move(name);
  }
  check(std::rename(temporary_.c_str(), target_.c_str()));
  temporary_.clear();
  sync_folder(target_.parent_path());
}

}  // namespace headrace::storage
