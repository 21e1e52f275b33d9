#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include "base/mapping.hpp"
#include "platform/system_files.hpp"
#include "storage/local/blocks.hpp"
#include "storage/local/open_file.hpp"
#include "storage/source.hpp"

// What the kernel's page cache holds of a file, and how to change that.
namespace headrace::storage::page_cache {

/// Whether all of `range` is cached. Where the kernel will not tell, one byte is sampled.
[[nodiscard]] bool holds(const OpenFile& file, Range range);

/// Whether a fault can read a huge page of 2 MiB, as from Linux 5.18. With pages of 64 KiB, a huge
/// one has 512 MiB, and faults would read a small page at a time.
[[nodiscard]] bool kernel_reads_huge_pages(const platform::SystemFiles& system);

/// Whether faults can bring the file in by huge pages. That is faster than buffered reads, and
/// makes later warm reads faster too.
[[nodiscard]] bool fills_in_bulk(const OpenFile& file);

/// A range of a file that `fills_in_bulk`, for the kernel to copy from or to. Its pages are
/// unmapped at the end. Empty on failure.
///
/// It is a part of the file's one mapping where it can be: making a mapping must wait for the
/// faults of all other threads, and holds up their next ones.
class BulkView {
 public:
  BulkView(const OpenFile& file, Range range);
  BulkView(const BulkView&) = delete;
  BulkView& operator=(const BulkView&) = delete;
  ~BulkView();

  explicit operator bool() const noexcept { return data_ != nullptr; }
  [[nodiscard]] std::byte* data() const noexcept { return data_; }

 private:
  base::Mapping own_;
  std::span<std::byte> borrowed_;
  std::byte* data_ = nullptr;
};

/// A read-only mapping of `range` with every page present, read if need be. Empty on failure.
[[nodiscard]] base::Mapping map_present(const OpenFile& file, Range range);

/// Whether the cache holds the file on huge pages around `offset`.
[[nodiscard]] bool is_on_huge_pages(const OpenFile& file, std::uint64_t offset);

/// Nothing if a cold read of `bytes` fits in the cache, and else the report's note on bypassing it.
/// A destination in host memory needs as much memory again.
[[nodiscard]] std::optional<std::string> note_if_too_large(const platform::SystemFiles& system,
                                                           std::uint64_t bytes, bool is_to_host);

/// Starts to read `range` into the cache, and does not wait for it.
void prefetch(const OpenFile& file, Range range) noexcept;

/// Drops the clean pages of `range`. A length of 0 reaches to the end of the file.
void drop(const OpenFile& file, Range range) noexcept;

/// Counts the calling thread's page faults, which is how to learn what size of page it was given.
class FaultCounter {
 public:
  FaultCounter() noexcept : start_{now()} {}

  /// Whether the faults since construction were few enough for `bytes` of huge pages.
  [[nodiscard]] bool saw_huge_pages(std::size_t bytes) const noexcept;

 private:
  static long now() noexcept;

  long start_;
};

// The next three copy between file mappings and memory through the kernel. They cost little more
// than memcpy, but where that would raise SIGBUS or SIGSEGV they fail. A sandbox may forbid them
// altogether. Each gives 0 or an errno.

/// Fills the segments from a mapping that starts at `offset` in the file.
[[nodiscard]] int copy_from_mapping(const std::byte* mapping, std::uint64_t offset,
                                    std::span<const Segment> segments);

/// The same, but each segment has its own mapping of a whole file.
[[nodiscard]] int copy_from_mappings(std::span<const std::byte* const> mappings,
                                     std::span<const Segment> segments);

[[nodiscard]] int copy_to_mapping(std::byte* mapping, std::span<const std::byte> memory);

}  // namespace headrace::storage::page_cache
