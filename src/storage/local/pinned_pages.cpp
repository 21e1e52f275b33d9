#include "storage/local/pinned_pages.hpp"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/system_error.hpp"
#include "storage/local/page_cache.hpp"

namespace headrace::storage {

PinnedWindow::PinnedWindow(const OpenFile& file, Range range, Device device)
    : range_{range}, mapping_{page_cache::map_present(file, range)} {
  if (mapping_) {
    registration_ = {mapping_.pages(), device};
    return;
  }
  // All that a fault tells is EFAULT. A plain read finds the cause, if it is a shrunken file.
  const int error = errno;
  std::byte last{};
  file.read_fully({range.end() - 1, &last, 1});
  throw base::system_error(error == EFAULT ? EIO : error, "map", file.path(), range.offset);
}

std::uint64_t PinnedPages::add(const OpenFile& file, Range range, Device device) {
  const std::scoped_lock adding{adding_};
  std::uint64_t added = 0;
  for (Range gap = first_gap(range, device); gap.length > 0; gap = first_gap(range, device)) {
    PinnedWindow window{file, gap, device};
    const std::scoped_lock lock{mutex_};
    windows_[device].emplace(gap.end(), std::move(window));
    added += gap.length;
  }
  return added;
}

std::span<std::byte> PinnedPages::from(std::uint64_t offset, Device device) const {
  const std::scoped_lock lock{mutex_};
  const Windows& windows = windows_[device];
  const auto found = windows.upper_bound(offset);
  if (found == windows.end() || found->second.range().offset > offset) return {};
  const auto& [end, window] = *found;
  return {window.data() + (offset - window.range().offset), end - offset};
}

bool PinnedPages::covers(Range range, Device device) const {
  return first_gap(range, device).length == 0;
}

Range PinnedPages::first_gap(Range range, Device device) const {
  const std::scoped_lock lock{mutex_};
  const Windows& windows = windows_[device];
  std::uint64_t start = range.offset;
  auto next = windows.upper_bound(start);
  for (; start < range.end() && next != windows.end(); start = (next++)->first) {
    const std::uint64_t window_start = next->second.range().offset;
    if (window_start > start) return {start, std::min(window_start, range.end()) - start};
  }
  return {start, range.end() - std::min(start, range.end())};
}

}  // namespace headrace::storage
