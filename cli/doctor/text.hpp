#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.hpp"
#include "output.hpp"

// Helpers for the text of system files and shell commands.
namespace headrace::cli::doctor {

using Names = std::vector<std::string>;

/// Major, minor and patch. Versions compare as arrays do.
using Version = std::array<unsigned, 3>;

/// The version that `text` starts with: "6.8.0-45-generic", "2.25". It needs at least two numbers.
[[nodiscard]] std::optional<Version> parse_version(std::string_view text);

/// False if `version` cannot be parsed.
[[nodiscard]] bool is_before(std::string_view version, Version first);

[[nodiscard]] bool contains(std::string_view text, std::string_view part) noexcept;
[[nodiscard]] bool has(std::span<const std::string> names, std::string_view name) noexcept;
[[nodiscard]] bool is_one_of(std::string_view word,
                             std::initializer_list<std::string_view> words) noexcept;

[[nodiscard]] Names split_names(std::string_view text, char separator);

/// What follows `label` on the first line that starts with it, trimmed.
[[nodiscard]] std::optional<std::string> field(std::string_view text, std::string_view label);

/// The lines of `text` that hold one of `parts`.
[[nodiscard]] std::string lines_with(std::string_view text,
                                     std::initializer_list<std::string_view> parts);

/// Applies `change` to each run of text between `cuts`.
template <typename Change>
[[nodiscard]] std::string transform_tokens(std::string_view text, std::string_view cuts,
                                           const Change& change) {
  std::string result;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find_first_of(cuts), text.size());
    if (end > 0) result += change(text.substr(0, end));
    result += text.substr(end, 1);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return result;
}

/// To and from the octal escapes of the mount table, where a space is "\040".
[[nodiscard]] std::string escape(std::string_view text, std::string_view special = " \t\n");
[[nodiscard]] std::string unescape(std::string_view text);

/// `text` as one word of a Bash command, whatever it holds.
[[nodiscard]] std::string shell_quote(std::string_view text);

}  // namespace headrace::cli::doctor
