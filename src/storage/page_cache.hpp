#pragma once

#include <cstddef>

#include "base/mapping.hpp"
#include "storage/blocks.hpp"
#include "storage/open_file.hpp"

// What the kernel's page cache holds of a file, and how to change that.
namespace headrace::storage::page_cache {

/// Whether all of `range` is cached. Where the kernel will not tell, one byte is sampled.
[[nodiscard]] bool holds(const OpenFile& file, Range range);

/// Maps `range` with every page present, reading what is missing. It reads into huge pages where it
/// can, which is faster than buffered reads, and makes later warm reads faster too.
/// The mapping is empty on failure.
[[nodiscard]] base::Mapping map_present(const OpenFile& file, Range range);

/// Whether `map_present` reads in large requests, and not page by page.
[[nodiscard]] bool fills_in_bulk(const OpenFile& file);

/// Whether the cache holds the file on huge pages around `offset`.
[[nodiscard]] bool is_on_huge_pages(const OpenFile& file, std::uint64_t offset);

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

}  // namespace headrace::storage::page_cache
