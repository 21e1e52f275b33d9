#pragma once

#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

namespace headrace::arrays {

/// Compares runs of digits by their value, so that "part2" precedes "part10".
[[nodiscard]] bool precedes_naturally(std::string_view left, std::string_view right) noexcept;

/// Replaces each pattern with its files, in natural order. URLs and paths that exist are no
/// patterns. Throws `not_found` for a pattern that matches nothing.
[[nodiscard]] std::vector<std::filesystem::path> expand_patterns(
    std::span<const std::filesystem::path> paths);

}  // namespace headrace::arrays
