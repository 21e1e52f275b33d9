#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::platform {

/// A range of a file that is mapped into memory.
struct MappedRange {
  std::string path;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;

  friend bool operator==(const MappedRange&, const MappedRange&) = default;
};

/// The files mapped at the addresses from `start` up to `end`, by the text of /proc/PID/maps. Pure.
[[nodiscard]] std::vector<MappedRange> mapped_ranges(std::string_view maps, std::uint64_t start,
                                                     std::uint64_t end);

}  // namespace headrace::platform
