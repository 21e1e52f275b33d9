#include "storage/local/page_cache.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <optional>
#include <utility>

#include <fmt/core.h>

#include "base/clock.hpp"
#include "base/text.hpp"
#include "platform/limits.hpp"

namespace headrace::storage::page_cache {
namespace {

// Newer than the oldest headers that Headrace builds with. The same on x86-64 and aarch64.
constexpr long cachestat_call = 451;
constexpr int populate_read = 22;

std::uint64_t pages_in(Range range) {
  return base::divide_up(range.end(), base::page_size()) - (range.offset / base::page_size());
}

std::optional<bool> by_cachestat(const OpenFile& file, Range range) {
  // On overlayfs and the like, cachestat describes a proxy of the file that holds the pages.
  if (file.file_system() != FileSystem::disk) return std::nullopt;
  const std::array<std::uint64_t, 2> question{range.offset, range.length};
  std::array<std::uint64_t, 5> answer{};
  if (::syscall(cachestat_call, file.buffered().get(), question.data(), answer.data(), 0) != 0) {
    return std::nullopt;
  }
  return answer[0] >= pages_in(range);
}

std::optional<bool> by_mincore(const OpenFile& file, Range range) {
  const std::span<std::byte> pages = file.mapping().pages();
  const std::size_t page = base::page_size();
  if (range.end() + page > pages.size()) return std::nullopt;
  // For a file that the caller may not write, mincore reports every page as cached, even one past
  // the end.
  std::array<unsigned char, 1024> present{};
  if (::mincore(pages.last(page).data(), page, present.data()) != 0 || (present[0] & 1U) != 0) {
    return std::nullopt;
  }
  std::byte* next = &pages[base::align_down(range.offset, page)];
  for (std::uint64_t left = pages_in(range); left > 0;) {
    const std::size_t count = std::min<std::uint64_t>(left, present.size());
    if (::mincore(next, count * page, present.data()) != 0) return std::nullopt;
    const auto is_absent = [](unsigned char flags) { return (flags & 1U) == 0; };
    if (std::ranges::any_of(std::span{present}.first(count), is_absent)) return false;
    next += count * page;
    left -= count;
  }
  return true;
}

rusage thread_usage() noexcept {
  rusage usage{};
  ::getrusage(RUSAGE_THREAD, &usage);
  return usage;
}

bool by_sample(const OpenFile& file, Range range) {
  // A miss may bring its page in, so the next sample of this range must fall elsewhere.
  const auto noise = static_cast<std::uint64_t>(base::Clock::now().time_since_epoch().count());
  const std::uint64_t offset = range.offset + (noise * 0x9e3779b1U % range.length);
  std::byte byte{};
  const iovec into{.iov_base = &byte, .iov_len = 1};
  // A miss starts a read, which a fast disk can finish before the call looks again.
  const long blocks_read = thread_usage().ru_inblock;
  return ::preadv2(file.scattered().get(), &into, 1, static_cast<off_t>(offset), RWF_NOWAIT) == 1 &&
         thread_usage().ru_inblock == blocks_read;
}

int outcome(ssize_t copied, std::size_t wanted) {
  if (copied < 0) return errno;
  return static_cast<std::size_t>(copied) == wanted ? 0 : EFAULT;
}

iovec as_iovec(const std::byte* memory, std::size_t length) {
  return {.iov_base = const_cast<std::byte*>(memory), .iov_len = length};
}

/// So much stays in a core's own cache until the kernel copies it.
constexpr std::size_t prefetched_bytes = 256 * base::kib;

/// The kernel's copy would wait for RAM at the start of each row, where prefetches of many rows
/// overlap. They never fault.
void prefetch_start(const iovec& row, std::size_t most_bytes) {
  constexpr std::size_t cache_line = 64;
  const std::size_t bytes = std::min({row.iov_len, most_bytes, 4 * base::kib});
  for (std::size_t at = 0; at < bytes; at += cache_line) {
    __builtin_prefetch(static_cast<const std::byte*>(row.iov_base) + at, 0, 2);
  }
}

/// Has the kernel copy each segment from the address that `source_of` gives for its number.
int fill(std::span<const Segment> segments, const auto& source_of) {
  const pid_t self = ::getpid();
  std::array<iovec, IOV_MAX> from;
  std::array<iovec, IOV_MAX> to;
  for (std::size_t first = 0; first < segments.size(); first += from.size()) {
    const std::span some = segments.subspan(first, std::min(segments.size() - first, from.size()));
    std::size_t runs = 0;
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < some.size(); ++i) {
      const Segment& segment = some[i];
      from[i] = as_iovec(source_of(first + i), segment.length);
      prefetch_start(from[i], prefetched_bytes / some.size());
      if (i > 0 && some[i - 1].memory + some[i - 1].length == segment.memory) {
        to[runs - 1].iov_len += segment.length;
      } else {
        to[runs++] = as_iovec(segment.memory, segment.length);
      }
      bytes += segment.length;
    }
    const ssize_t copied = ::process_vm_writev(self, from.data(), some.size(), to.data(), runs, 0);
    if (const int error = outcome(copied, bytes)) return error;
  }
  return 0;
}

}  // namespace

bool holds(const OpenFile& file, Range range) {
  if (file.file_system() == FileSystem::memory || range.length == 0) return true;
  if (const auto answer = by_cachestat(file, range)) return *answer;
  if (const auto answer = by_mincore(file, range)) return *answer;
  return by_sample(file, range);
}

bool kernel_reads_huge_pages(const platform::SystemFiles& system) {
  const std::string release = system.read("/proc/sys/kernel/osrelease");
  const auto parts = base::split(release, '.');
  if (parts.size() < 2) return false;
  const std::pair version{base::parse_integer<int>(parts[0]).value_or(0),
                          base::parse_integer<int>(parts[1]).value_or(0)};
  const std::string size = system.read("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
  return version >= std::pair{5, 18} &&
         base::parse_integer<std::size_t>(base::trim(size)) == base::huge_page_size;
}

bool fills_in_bulk(const OpenFile& file) {
  static const bool kernel_can = kernel_reads_huge_pages(platform::SystemFiles{});
  return kernel_can && file.file_system() != FileSystem::other;
}

BulkView::BulkView(const OpenFile& file, Range range) {
  const std::span<std::byte> whole = file.bulk_mapping().pages();
  if (range.end() <= whole.size()) {
    const std::uint64_t first = base::align_down(range.offset, base::page_size());
    borrowed_ = whole.subspan(first, range.end() - first);
    data_ = &whole[range.offset];
  } else {
    own_ = file.map_in_bulk(range.offset, range.length);
    data_ = own_.data();
  }
}

BulkView::~BulkView() {
  if (!borrowed_.empty()) ::madvise(borrowed_.data(), borrowed_.size(), MADV_DONTNEED);
}

base::Mapping map_present(const OpenFile& file, Range range) {
  auto mapping = base::Mapping::of_file(file.buffered().get(), range.offset, range.length,
                                        base::Mapping::Access::read);
  if (!mapping) return mapping;
  // Together these make each fault read exactly one huge page, so that threads do not collide.
  if (fills_in_bulk(file) && mapping.advise(MADV_HUGEPAGE)) mapping.advise(MADV_RANDOM);
  // A kernel that lacks the advice leaves the faults to whoever uses the pages.
  if (!mapping.advise(populate_read) && errno != EINVAL) return {};
  return mapping;
}

bool is_on_huge_pages(const OpenFile& file, std::uint64_t offset) {
  const Range range{base::align_down(offset, base::huge_page_size), base::huge_page_size};
  if (!fills_in_bulk(file)) return false;
  const FaultCounter faults;
  return map_present(file, range) && faults.saw_huge_pages(range.length);
}

std::optional<std::string> note_if_too_large(const platform::SystemFiles& system,
                                             std::uint64_t bytes, bool is_to_host) {
  const auto available = platform::available_memory(system);
  if (!available || bytes <= *available / (is_to_host ? 2 : 1)) return std::nullopt;
  return fmt::format("the page cache was bypassed: {} would not fit, with {} of memory available",
                     base::format_size(bytes), base::format_size(*available));
}

void prefetch(const OpenFile& file, Range range) noexcept {
  ::posix_fadvise(file.buffered().get(), static_cast<off_t>(range.offset),
                  static_cast<off_t>(range.length), POSIX_FADV_WILLNEED);
}

void drop(const OpenFile& file, Range range) noexcept {
  ::posix_fadvise(file.buffered().get(), static_cast<off_t>(range.offset),
                  static_cast<off_t>(range.length), POSIX_FADV_DONTNEED);
}

bool FaultCounter::saw_huge_pages(std::size_t bytes) const noexcept {
  // Small pages take 32 faults per huge page at the least; the rest is room for unrelated ones.
  return std::cmp_less_equal(now() - start_, 8 * base::divide_up(bytes, base::huge_page_size));
}

long FaultCounter::now() noexcept {
  const rusage usage = thread_usage();
  return usage.ru_minflt + usage.ru_majflt;
}

// In both copies the mapping is the call's local side. The kernel pins the remote side page by
// page, but copies the local one as it would for read(2).
int copy_from_mapping(const std::byte* mapping, std::uint64_t offset,
                      std::span<const Segment> segments) {
  return fill(segments, [&](std::size_t i) { return mapping + (segments[i].offset - offset); });
}

int copy_from_mappings(std::span<const std::byte* const> mappings,
                       std::span<const Segment> segments) {
  return fill(segments, [&](std::size_t i) { return mappings[i] + segments[i].offset; });
}

int copy_to_mapping(std::byte* mapping, std::span<const std::byte> memory) {
  const iovec to = as_iovec(mapping, memory.size());
  const iovec from = as_iovec(memory.data(), memory.size());
  return outcome(::process_vm_readv(::getpid(), &to, 1, &from, 1, 0), memory.size());
}

}  // namespace headrace::storage::page_cache
