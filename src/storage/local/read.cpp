#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "storage/local/blocks.hpp"
#include "storage/local/io.hpp"
#include "storage/local/page_cache.hpp"

namespace headrace::storage {
namespace {

using Segments = std::span<const Segment>;

/// Up to here, a system call for each segment costs less than faults on a mapping.
constexpr std::size_t few_segments = 32;
/// Closer than this, reading the gaps too costs less than skipping them.
constexpr std::size_t close_spacing = 256;
/// A page fault also maps the cached pages in this much of the file around it.
constexpr std::size_t sweep_spacing = 16 * block_size;
/// From here on, reading whole huge pages wastes little.
constexpr std::size_t bulk_size = base::mib;

std::string reason(int error) { return std::generic_category().message(error); }

void read_each(const OpenFile& file, Segments segments) {
  for (const Segment& segment : segments) file.read_fully(segment);
}

/// Reads what is still missing of the first `needed` bytes of a request. Gives whether any was.
bool complete(const OpenFile& file, const ReadRequest& request, std::size_t needed) {
  const auto done = static_cast<std::size_t>(std::max<std::ptrdiff_t>(request.result, 0));
  if (done >= needed) return false;
  file.read_fully({request.segment.offset + done, request.segment.memory + done, needed - done});
  return true;
}

bool run_queued(int descriptor, std::span<ReadRequest> requests, IoContext& io) {
  if (requests.size() < 2) return false;
  if (io.queue().run(descriptor, requests)) return true;
  io.note(fmt::format("io_uring is unavailable ({}), so threads made the small reads",
                      reason(io.queue().refusal())));
  return false;
}

/// Collects reads of whole blocks, straight into place or through the bounce buffer.
class BlockReads {
 public:
  BlockReads(const OpenFile& file, ReadMode mode, IoContext& io)
      : file_{&file}, is_direct_{mode == ReadMode::direct}, io_{&io} {}

  void add_in_place(const Segment& segment) {
    requests_.push_back({.segment = segment});
    served_.emplace_back();
  }

  /// The segments must outlive `flush`. Each must fit the bounce buffer, with its blocks.
  void add_bounced(Segments segments) {
    while (!segments.empty()) {
      const Window window = window_over(segments, io_->bounce_size() - bounce_used_);
      if (window.count == 0) {
        flush();
        continue;
      }
      std::byte* const memory = &io_->bounce()[bounce_used_];
      requests_.push_back({.segment = {window.range.offset, memory, window.range.length}});
      served_.push_back(segments.first(window.count));
      bounce_used_ += window.range.length;
      segments = segments.subspan(window.count);
    }
  }

  void flush() {
    if (is_direct_) try_direct();
    for (std::size_t i = 0; i < requests_.size(); ++i) deliver(requests_[i], served_[i]);
    requests_.clear();
    served_.clear();
    bounce_used_ = 0;
  }

 private:
  void try_direct() {
    const int descriptor = file_->direct().get();
    if (descriptor < 0 || run_queued(descriptor, requests_, *io_)) return;
    for (auto& [segment, result] : requests_) {
      if (result != 0) continue;
      result = base::uninterrupted([&, at = segment] {
        return ::pread(descriptor, at.memory, at.length, static_cast<off_t>(at.offset));
      });
    }
  }

  void deliver(const ReadRequest& request, Segments served) {
    const Segment& blocks = request.segment;
    // A window's last block may reach past the end of the file.
    const std::uint64_t end =
        served.empty() ? blocks.end() : std::ranges::max(served, {}, &Segment::end).end();
    if (complete(*file_, request, end - blocks.offset) && is_direct_) {
      page_cache::drop(*file_, {blocks.offset, blocks.length});
      io_->note("O_DIRECT was refused or fell short, so bytes passed through the page cache");
    }
    if (!served.empty() && !std::exchange(has_tried_memory_, true))
      require_writable(served.front());
    for (const Segment& segment : served) {
      std::memcpy(segment.memory, blocks.memory + (segment.offset - blocks.offset), segment.length);
    }
  }

  /// A read-only destination would crash memcpy, where a system call reports an error.
  void require_writable(const Segment& segment) const {
    const std::byte any{};
    if (page_cache::copy_to_mapping(segment.memory, {&any, 1}) != EFAULT) return;
    throw base::system_error(EFAULT, "read", file_->path(), segment.offset);
  }

  const OpenFile* file_;
  bool is_direct_;
  bool has_tried_memory_ = false;
  IoContext* io_;
  std::vector<ReadRequest> requests_;
  std::vector<Segments> served_;  // For each request, what is copied out of it.
  std::size_t bounce_used_ = 0;
};

/// Appends `segment` in parts that each fit the bounce buffer with their blocks.
void append_for_bounce(std::vector<Segment>& parts, Segment segment, const IoContext& io) {
  while (segment.length > 0) {
    const std::size_t length =
        std::min(segment.length, io.bounce_size() - (segment.offset % block_size));
    parts.push_back({segment.offset, segment.memory, length});
    segment = segment.after(length);
  }
}

void read_by_blocks(const OpenFile& file, Segments segments, ReadMode mode, IoContext& io) {
  BlockReads reads{file, mode, io};
  std::vector<Segment> bounced;
  for (const Segment& segment : segments) {
    const auto [head, body, tail] = cut_at(block_size, segment);
    // Cutting a small segment in three would cost more requests than it saves copying.
    const bool is_worth_it = body.length == segment.length || body.length >= 64 * base::kib;
    if (is_worth_it && base::address_of(body.memory) % block_size == 0) {
      reads.add_in_place(body);
      append_for_bounce(bounced, head, io);
      append_for_bounce(bounced, tail, io);
    } else {
      append_for_bounce(bounced, segment, io);
    }
  }
  reads.add_bounced(bounced);
  reads.flush();
}

bool read_from_mapping(const OpenFile& file, Segments segments, IoContext& io) {
  const std::span<std::byte> pages = file.mapping().pages();
  if (std::ranges::max(segments, {}, &Segment::end).end() > pages.size()) return false;
  const int error = page_cache::copy_from_mapping(pages.data(), 0, segments);
  if (error == EPERM || error == ENOSYS) {
    io.note(fmt::format("process_vm_writev is unavailable ({}), so each row took a system call",
                        reason(error)));
  }
  // A random gather may reuse these pages, but a sequential one would only keep them mapped.
  if (const auto swept = dense_span(segments, sweep_spacing)) {
    const std::uint64_t first = base::align_down(swept->offset, base::page_size());
    ::madvise(&pages[first], swept->end() - first, MADV_DONTNEED);
  }
  return error == 0;
}

/// Evenly spaced rows that are long or far apart, such as a matrix's tile. They are read once, so
/// on a mapping each would take a fault of its own, which costs more than a system call.
bool is_coarse_sweep(Segments segments) {
  // A task may start and end within a row.
  const Segments whole = segments.subspan(1, segments.size() - 2);
  const std::uint64_t stride = whole[1].offset - whole[0].offset;
  const auto is_uneven = [&](const Segment& row, const Segment& next) {
    return next.offset - row.offset != stride;
  };
  return std::ranges::adjacent_find(whole, is_uneven) == whole.end() &&
         (whole[0].length >= sweep_spacing / 4 || !dense_span(segments, sweep_spacing));
}

void read_cached(const OpenFile& file, Segments segments, IoContext& io) {
  const std::uint64_t mean_length = total_length(segments) / segments.size();
  const bool is_many_and_small = segments.size() > few_segments && mean_length < 64 * base::kib;
  if (is_many_and_small && !is_coarse_sweep(segments)) {
    if (mean_length < close_spacing && dense_span(segments, close_spacing)) {
      return read_by_blocks(file, segments, ReadMode::cached, io);
    }
    if (file.file_system() != FileSystem::other && read_from_mapping(file, segments, io)) return;
  }
  read_each(file, segments);
}

void read_scattered_cold(const OpenFile& file, Segments segments, IoContext& io) {
  const int descriptor = file.scattered().get();
  std::vector<ReadRequest> requests;
  requests.reserve(segments.size());
  for (const Segment& segment : segments) requests.push_back({.segment = segment});
  if (!run_queued(descriptor, requests, io)) {
    // Announcing the reads keeps the disk's queue deep while they are made one by one.
    for (const Segment& segment : segments) {
      ::posix_fadvise(descriptor, static_cast<off_t>(segment.offset),
                      static_cast<off_t>(segment.length), POSIX_FADV_WILLNEED);
    }
  }
  for (const ReadRequest& request : requests) complete(file, request, request.segment.length);
}

void read_filling_cache(const OpenFile& file, Segments segments, IoContext& io) {
  const auto span = dense_span(segments, block_size);
  if (span && span->length >= bulk_size && page_cache::fills_in_bulk(file)) {
    // A buffered read of these pages would set off the kernel's read-ahead, in small ones.
    const page_cache::BulkView pages{file, *span};
    if (!pages || page_cache::copy_from_mapping(pages.data(), span->offset, segments) != 0) {
      read_cached(file, segments, io);
    }
  } else if (segments.size() == 1) {
    read_each(file, segments);
  } else if (span) {
    read_by_blocks(file, segments, ReadMode::cached, io);
  } else {
    read_scattered_cold(file, segments, io);
  }
}

}  // namespace

bool is_cached(const OpenFile& file, Segments segments) {
  if (const auto span = dense_span(segments, block_size)) return page_cache::holds(file, *span);
  constexpr std::size_t samples = 8;
  for (std::size_t i = 0; i < segments.size(); i += base::divide_up(segments.size(), samples)) {
    if (!page_cache::holds(file, {segments[i].offset, segments[i].length})) return false;
  }
  return true;
}

void read(const OpenFile& file, Segments segments, ReadMode mode, IoContext& io) {
  if (segments.empty()) return;
  if (mode == ReadMode::direct && file.file_system() == FileSystem::memory) {
    io.note("the file lives in memory, so there is no cache to bypass");
    mode = ReadMode::cached;
  }
  switch (mode) {
    case ReadMode::cached: read_cached(file, segments, io); break;
    case ReadMode::fill_cache: read_filling_cache(file, segments, io); break;
    case ReadMode::direct: read_by_blocks(file, segments, mode, io); break;
  }
}

}  // namespace headrace::storage
