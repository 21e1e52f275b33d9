#include "storage/local/lock_descriptor.hpp"

#include <fcntl.h>
#include <pthread.h>

#include <mutex>
#include <vector>

namespace headrace::storage {
namespace {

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
