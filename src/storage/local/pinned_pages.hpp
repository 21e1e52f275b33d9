#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>

#include <headrace/device.hpp>

#include "base/mapping.hpp"
#include "cuda/context.hpp"
#include "storage/local/open_file.hpp"
#include "storage/source.hpp"

namespace headrace::storage {

/// A range of the page cache, pinned in place so that DMA can read it.
class PinnedWindow {
 public:
  /// Reads what is not cached. Throws if that fails, or if the driver refuses the pages.
  PinnedWindow(const OpenFile& file, Range range, Device device);

  [[nodiscard]] std::byte* data() const noexcept { return mapping_.data(); }
  [[nodiscard]] Range range() const noexcept { return range_; }

 private:
  Range range_;
  base::Mapping mapping_;
  cuda::ReadOnlyRegistration registration_;
};

/// The ranges of one file that stay pinned for as long as it is open. It is thread-safe.
class PinnedPages {
 public:
  /// Pins those parts of `range` that are not pinned for the GPU yet, and gives their size.
  std::uint64_t add(const OpenFile& file, Range range, Device device);

  /// The pinned bytes from `offset` to the end of their window, which one copy must not pass. Empty
  /// if that byte is not pinned for the GPU.
  [[nodiscard]] std::span<std::byte> from(std::uint64_t offset, Device device) const;

  [[nodiscard]] bool covers(Range range, Device device) const;

 private:
  using Windows = std::map<std::uint64_t, PinnedWindow>;  // By their ends. They do not overlap.

  /// The first part of `range` that is not pinned. Its length is 0 if there is none.
  [[nodiscard]] Range first_gap(Range range, Device device) const;

  std::mutex adding_;  // Pinning is slow, so it happens outside the lock that readers take.
  mutable std::mutex mutex_;
  mutable std::map<Device, Windows> windows_;
};

}  // namespace headrace::storage
