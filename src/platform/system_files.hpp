#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

namespace headrace::platform {

/// A machine as its /proc, /sys, /dev and /etc show it: this one, or one saved under a folder.
class SystemFiles {
 public:
  explicit SystemFiles(std::filesystem::path root = "/") : root_{std::move(root)} {}

  /// The text at an absolute path of that machine. Empty if it cannot be read.
  [[nodiscard]] std::string read(std::string_view path) const;
  [[nodiscard]] bool exists(std::string_view path) const;

 private:
  std::filesystem::path root_;
};

}  // namespace headrace::platform
