#include "storage/io_context.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include <liburing.h>

namespace headrace::storage {
namespace {

constexpr unsigned depth = 64;  // Per thread, so sixteen threads fill the queues of several drives.

bool is_transient(int error) { return error == EINTR || error == EAGAIN || error == EBUSY; }

}  // namespace

bool ReadQueue::open() {
  if (ring_ || refusal_ != 0) return refusal_ == 0;
  auto ring = std::make_unique<io_uring>();
  refusal_ = -::io_uring_queue_init(depth, ring.get(), 0);
  if (refusal_ == 0) ring_.reset(ring.release());
  return refusal_ == 0;
}

void ReadQueue::Close::operator()(io_uring* ring) const noexcept {
  ::io_uring_queue_exit(ring);
  delete ring;
}

unsigned ReadQueue::reap(std::span<ReadRequest> requests) noexcept {
  unsigned count = 0;
  for (io_uring_cqe* done = nullptr; ::io_uring_peek_cqe(ring_.get(), &done) == 0; ++count) {
    requests[done->user_data].result = done->res;
    ::io_uring_cqe_seen(ring_.get(), done);
  }
  return count;
}

bool ReadQueue::run(int descriptor, std::span<ReadRequest> requests) {
  if (!open()) return false;
  std::size_t prepared = 0;
  std::size_t completed = 0;
  while (completed < requests.size() && refusal_ == 0) {
    for (; prepared < requests.size() && prepared - completed < depth; ++prepared) {
      const Segment& segment = requests[prepared].segment;
      io_uring_sqe* const entry = ::io_uring_get_sqe(ring_.get());
      ::io_uring_prep_read(entry, descriptor, segment.memory, static_cast<unsigned>(segment.length),
                           segment.offset);
      entry->user_data = prepared;
    }
    // Waking for a quarter of the queue saves system calls, and leaves the disk enough to do.
    const auto awaited =
        static_cast<unsigned>(std::min<std::size_t>(prepared - completed, depth / 4));
    const int result = ::io_uring_submit_and_wait(ring_.get(), awaited);
    if (result < 0 && !is_transient(-result)) refusal_ = -result;
    completed += reap(requests);
  }
  if (refusal_ == 0) return true;

  const std::size_t submitted = prepared - ::io_uring_sq_ready(ring_.get());
  while (completed < submitted) {
    ::usleep(100);  // The kernel posts completions whether or not it can be entered.
    completed += reap(requests);
  }
  ring_.reset();
  return false;
}

}  // namespace headrace::storage
