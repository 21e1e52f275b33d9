#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <utility>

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

}  // namespace headrace::platform
