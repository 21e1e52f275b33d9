#include "base/per_process.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "base/mapping.hpp"

namespace headrace::base {
namespace {

/// A number that is 0 again in a child, however that was forked. Null if the kernel has none.
pid_t* map_wiped_on_fork() noexcept {
  void* const page =
      ::mmap(nullptr, page_size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) return nullptr;
  // Some emulators agree to any advice, and heed none.
  if (::madvise(page, page_size(), -1) != 0 && ::madvise(page, page_size(), MADV_WIPEONFORK) == 0) {
    return static_cast<pid_t*>(page);
  }
  ::munmap(page, page_size());
  return nullptr;
}

}  // namespace

pid_t process_id() noexcept {
  // Nobody waits for the page, since a fork could leave the child waiting for ever.
  static constinit std::atomic<bool> has_tried{false};
  static constinit std::atomic<pid_t*> page{nullptr};
  pid_t* const place = page.load();
  if (place == nullptr) {
    if (!has_tried.exchange(true)) page.store(map_wiped_on_fork());
    return ::getpid();
  }
  const std::atomic_ref known{*place};
  if (known.load(std::memory_order_relaxed) == 0) known.store(::getpid());
  return known.load(std::memory_order_relaxed);
}

}  // namespace headrace::base
