#include "storage/local/locked_folder.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <mutex>
#include <utility>
#include <vector>

#include "base/system_error.hpp"
#include "storage/local/io.hpp"

namespace headrace::storage {
namespace {

/// The innermost folder that this thread has locked.
thread_local const LockedFolder* held_here = nullptr;

// A fork waits for this mutex, so no child gets a descriptor that is open and not yet listed.
constinit std::mutex open_locks_mutex;

/// With the mutex held. The list is never destroyed, since saves go on during the exit.
std::vector<base::Descriptor*>& open_locks() {
  static auto* const descriptors = new std::vector<base::Descriptor*>;
  return *descriptors;
}

void close_locks_in_child() {
  for (base::Descriptor* descriptor : open_locks()) *descriptor = {};
  open_locks().clear();
  open_locks_mutex.unlock();
}

void watch_forks() {
  static constinit std::once_flag once;
  std::call_once(once, [] {
    ::pthread_atfork([] { open_locks_mutex.lock(); }, [] { open_locks_mutex.unlock(); },
                     close_locks_in_child);
  });
}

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

bool LockDescriptor::open(const std::filesystem::path& path, int flags) {
  close();
  watch_forks();
  const std::scoped_lock lock{open_locks_mutex};
  open_locks().reserve(open_locks().size() + 1);
  descriptor_ = base::Descriptor{::open(path.c_str(), flags | O_CLOEXEC)};
  if (descriptor_) open_locks().push_back(&descriptor_);
  return static_cast<bool>(descriptor_);
}

void LockDescriptor::close() noexcept {
  if (!descriptor_) return;
  const std::scoped_lock lock{open_locks_mutex};
  std::erase(open_locks(), &descriptor_);
  descriptor_ = {};
}

}  // namespace headrace::storage
