#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "doctor/words.hpp"

namespace headrace::diagnose {

inline constexpr const char* mount_table = "/proc/self/mountinfo";

struct Mount {
  std::string id{};
  std::string device{};  ///< "259:1".
  std::string point{};
  std::string type{};
  std::string source{};
  Names options{};  ///< The file system's own.

  /// The value of `name=value`, or empty.
  [[nodiscard]] std::string option(std::string_view name) const;
};

/// Skips lines that it cannot read.
[[nodiscard]] std::vector<Mount> parse_mounts(std::string_view table);

/// The line of the table that `parse_mounts` would make `mount` of.
[[nodiscard]] std::string format_mount(const Mount& mount);

/// The mount with this `id`, or else the innermost and latest that holds `path`.
[[nodiscard]] std::optional<Mount> mount_of(std::span<const Mount> mounts, std::string_view path,
                                            std::string_view id);

}  // namespace headrace::diagnose
