#include "support/io_faults.hpp"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <thread>

#include <liburing.h>

namespace support {
namespace {

std::atomic<const IoFaults::Decide*> active{nullptr};
std::atomic<int> deciding{0};

Fault fault_for(Call call, std::uint64_t offset = 0) {
  if (active.load() == nullptr) return {};
  ++deciding;
  const IoFaults::Decide* const decide = active.load();
  const Fault fault = decide == nullptr ? Fault{} : (*decide)(call, offset);
  --deciding;
  return fault;
}

/// Makes the call with the size that the fault leaves, unless the fault is an error.
template <typename Real>
auto attempt(Call call, off_t offset, std::size_t size, const Real& real) -> decltype(real(size)) {
  const Fault fault = fault_for(call, static_cast<std::uint64_t>(offset));
  if (fault.error == 0) return real(fault.is_short ? (size + 1) / 2 : size);
  errno = fault.error;
  return -1;
}

}  // namespace

IoFaults::IoFaults(Decide decide) : decide_{std::move(decide)} { active.store(&decide_); }

IoFaults::IoFaults(Call call, int error)
    : IoFaults{[=](Call made, std::uint64_t) { return Fault{.error = made == call ? error : 0}; }} {
}

// A read ahead may still be under way, and be asking for its fault.
IoFaults::~IoFaults() {
  active.store(nullptr);
  while (deciding.load() > 0) std::this_thread::yield();
}

}  // namespace support

using support::attempt;
using support::Call;

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names.
extern "C" {

decltype(pread) __real_pread;
decltype(pwrite) __real_pwrite;
decltype(fallocate) __real_fallocate;
decltype(fdatasync) __real_fdatasync;
decltype(fsync) __real_fsync;
decltype(process_vm_readv) __real_process_vm_readv;
decltype(process_vm_writev) __real_process_vm_writev;
decltype(io_uring_queue_init) __real_io_uring_queue_init;
decltype(io_uring_submit_and_wait) __real_io_uring_submit_and_wait;

ssize_t __wrap_pread(int file, void* memory, size_t size, off_t offset) {
  return attempt(Call::read, offset, size,
                 [&](size_t part) { return __real_pread(file, memory, part, offset); });
}

ssize_t __wrap_pwrite(int file, const void* memory, size_t size, off_t offset) {
  return attempt(Call::write, offset, size,
                 [&](size_t part) { return __real_pwrite(file, memory, part, offset); });
}

int __wrap_fallocate(int file, int mode, off_t offset, off_t size) {
  return attempt(Call::allocate, offset, 0,
                 [&](size_t) { return __real_fallocate(file, mode, offset, size); });
}

int __wrap_fdatasync(int file) {
  return attempt(Call::sync, 0, 0, [&](size_t) { return __real_fdatasync(file); });
}

int __wrap_fsync(int file) {
  return attempt(Call::sync, 0, 0, [&](size_t) { return __real_fsync(file); });
}

ssize_t __wrap_process_vm_readv(pid_t process, const iovec* local, size_t locals,
                                const iovec* remote, size_t remotes, size_t flags) {
  return attempt(Call::kernel_copy, 0, locals, [&](size_t part) {
    return __real_process_vm_readv(process, local, part, remote, remotes, flags);
  });
}

ssize_t __wrap_process_vm_writev(pid_t process, const iovec* local, size_t locals,
                                 const iovec* remote, size_t remotes, size_t flags) {
  return attempt(Call::kernel_copy, 0, locals, [&](size_t part) {
    return __real_process_vm_writev(process, local, part, remote, remotes, flags);
  });
}

int __wrap_io_uring_queue_init(unsigned depth, io_uring* ring, unsigned flags) {
  const int error = support::fault_for(Call::ring_setup).error;
  return error != 0 ? -error : __real_io_uring_queue_init(depth, ring, flags);
}

int __wrap_io_uring_submit_and_wait(io_uring* ring, unsigned awaited) {
  if (const int error = support::fault_for(Call::ring_submit).error) return -error;
  for (unsigned next = ring->sq.sqe_head; next != ring->sq.sqe_tail; ++next) {
    io_uring_sqe& entry = ring->sq.sqes[next & *ring->sq.kring_mask];
    const support::Fault fault = support::fault_for(Call::queued_read, entry.off);
    if (fault.error != 0) entry.opcode = 0xff;
    if (fault.is_short) entry.len = (entry.len + 1) / 2;
  }
  return __real_io_uring_submit_and_wait(ring, awaited);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
