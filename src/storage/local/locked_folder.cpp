#include "storage/local/locked_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <utility>

#include "base/system_error.hpp"
#include "storage/local/write.hpp"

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
  if (held_here == this) held_here = outer_;
  if (!locked_) return;
  for (; !made_.empty(); made_.pop_back()) ::rmdir(made_.back().c_str());
  ::flock(locked_.get(), LOCK_UN);  // A child on its way to exec may still have a copy.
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
    if (!held->locked_) continue;  // This is a forked child.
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
  if (!locked_.open(path_, O_RDONLY | O_DIRECTORY)) {
    throw base::system_error(errno, "open the folder", path_.native());
  }
  const bool is_taken = ::flock(locked_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  // A writer that made the folder and then failed may have removed it meanwhile.
  if (is_taken || ::access(path_.c_str(), F_OK) != 0) {
    locked_.close();
    return false;
  }
  outer_ = std::exchange(held_here, this);
  return true;
}

}  // namespace headrace::storage
