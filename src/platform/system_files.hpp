#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace headrace::platform {

/// A machine as its /proc, /sys, /dev and /etc show it: this one, or one saved under a folder.
class SystemFiles {
 public:
  explicit SystemFiles(std::filesystem::path root = "/") : root_{std::move(root)} {}

  /// The text at an absolute path of that machine. Empty if it cannot be read.
  [[nodiscard]] std::string read(const std::filesystem::path& path) const {
    std::ostringstream text;
    text << std::ifstream{root_ / path.relative_path()}.rdbuf();
    return std::move(text).str();
  }

  [[nodiscard]] bool exists(const std::filesystem::path& path) const {
    std::error_code ignored;
    return std::filesystem::exists(root_ / path.relative_path(), ignored);
  }

 private:
  std::filesystem::path root_;
};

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
