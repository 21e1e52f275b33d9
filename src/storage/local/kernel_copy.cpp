#include "storage/local/kernel_copy.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>

// The mapping is always the call's local side. The kernel pins the remote side page by page, but
// copies the local one as it would for read(2).
namespace headrace::storage {
namespace {

int outcome(ssize_t copied, std::size_t wanted) {
  if (copied < 0) return errno;
  return static_cast<std::size_t>(copied) == wanted ? 0 : EFAULT;
}

iovec as_iovec(const std::byte* memory, std::size_t length) {
  return {.iov_base = const_cast<std::byte*>(memory), .iov_len = length};
}

}  // namespace

int copy_from_mapping(const std::byte* mapping, std::uint64_t offset,
                      std::span<const Segment> segments) {
  const pid_t self = ::getpid();
  std::array<iovec, IOV_MAX> from;
  std::array<iovec, IOV_MAX> to;
  while (!segments.empty()) {
    const std::size_t count = std::min(segments.size(), from.size());
    std::size_t runs = 0;
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < count; ++i) {
      const Segment& segment = segments[i];
      from[i] = as_iovec(mapping + (segment.offset - offset), segment.length);
      if (i > 0 && segments[i - 1].memory + segments[i - 1].length == segment.memory) {
        to[runs - 1].iov_len += segment.length;
      } else {
        to[runs++] = as_iovec(segment.memory, segment.length);
      }
      bytes += segment.length;
    }
    const ssize_t copied = ::process_vm_writev(self, from.data(), count, to.data(), runs, 0);
    if (const int error = outcome(copied, bytes)) return error;
    segments = segments.subspan(count);
  }
  return 0;
}

int copy_to_mapping(std::byte* mapping, std::span<const std::byte> memory) {
  const iovec to = as_iovec(mapping, memory.size());
  const iovec from = as_iovec(memory.data(), memory.size());
  return outcome(::process_vm_readv(::getpid(), &to, 1, &from, 1, 0), memory.size());
}

}  // namespace headrace::storage
