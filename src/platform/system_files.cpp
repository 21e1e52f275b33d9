#include "platform/system_files.hpp"

#include <algorithm>
#include <charconv>

#include "base/text.hpp"

namespace headrace::platform {
namespace {

/// The hexadecimal number that `text` starts with.
std::uint64_t leading_hex(std::string_view text) noexcept {
  std::uint64_t value = 0;
  std::from_chars(text.begin(), text.end(), value, 16);
  return value;
}

}  // namespace

std::vector<MappedRange> mapped_ranges(std::string_view maps, std::uint64_t start,
                                       std::uint64_t end) {
  std::vector<MappedRange> ranges;
  // A line is "start-end permissions offset device inode path".
  for (const std::string_view line : base::split(maps, '\n')) {
    const std::uint64_t origin = leading_hex(line);
    const std::uint64_t first = std::max(start, origin);
    const std::uint64_t stop = std::min(end, leading_hex(line.substr(line.find('-') + 1)));
    if (first >= stop) continue;
    const std::vector<std::string_view> fields = base::split(line, ' ');
    if (fields.size() < 6 || !fields[5].starts_with('/')) continue;
    ranges.push_back({.path = std::string{line.substr(line.find('/'))},
                      .offset = leading_hex(fields[2]) + (first - origin),
                      .length = stop - first});
  }
  return ranges;
}

}  // namespace headrace::platform
