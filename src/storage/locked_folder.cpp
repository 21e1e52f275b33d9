#include "storage/locked_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <utility>

#include "base/system_error.hpp"
#include "storage/local_write.hpp"

namespace headrace::storage {
namespace {

/// The innermost folder that this thread has locked.
thread_local const LockedFolder* held_here = nullptr;

}  // namespace

LockedFolder::LockedFolder(const std::filesystem::path& path) {
  std::error_code error;
  path_ = std::filesystem::absolute(path, error);
  if (error) throw base::system_error(ENOENT, "make the folder", path.native());
  if (!path_.has_filename()) path_ = path_.parent_path();
}

LockedFolder::~LockedFolder() {
  if (!locked_) return;
  held_here = outer_;
  for (; !made_.empty(); made_.pop_back()) ::rmdir(made_.back().c_str());
  ::flock(locked_.get(), LOCK_UN);  // Closing would not do, if a forked child has a copy.
}

void LockedFolder::make(const std::filesystem::path& folder) {
  if (::access(folder.c_str(), F_OK) == 0) return;
  if (errno == ENOENT) make(folder.parent_path());
  if (::mkdir(folder.c_str(), 0777) == 0) {
    made_.push_back(folder);
    sync_folder(folder.parent_path());
  } else if (errno != EEXIST) {
    throw base::system_error(errno, "make the folder", folder.native());
  }
}

void LockedFolder::refuse_if_held_here(const std::filesystem::path& path) {
  for (const LockedFolder* held = held_here; held != nullptr; held = held->outer_) {
    if (std::error_code ignored; !std::filesystem::equivalent(held->path_, path, ignored)) continue;
    throw Error{
        {.code = ErrorCode::invalid_argument,
         .operation = "lock the folder",
         .path = path,
         .cause = "this call has interrupted another that holds it, as a signal handler can",
         .hint = "Save once that call has returned"}};
  }
}

bool LockedFolder::try_lock() {
  refuse_if_held_here(path_);
  make(path_);
  base::Descriptor folder{::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  if (!folder) throw base::system_error(errno, "open the folder", path_.native());
  if (::flock(folder.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  // A writer that made the folder and then failed may have removed it meanwhile.
  if (::access(path_.c_str(), F_OK) != 0) return false;
  locked_ = std::move(folder);
  outer_ = std::exchange(held_here, this);
  return true;
}

}  // namespace headrace::storage
