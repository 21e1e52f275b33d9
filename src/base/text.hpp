#pragma once

#include <charconv>
#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::base {

/// `text` with broken UTF-8 and control characters escaped byte by byte, so that it stays text on a
/// terminal. Unicode's line separators and its controls of the writing direction count as such.
[[nodiscard]] std::string printable(std::string_view text);

/// `printable(text)` in single quotes.
[[nodiscard]] std::string quote(std::string_view text);

[[nodiscard]] bool is_utf8(std::string_view text) noexcept;

[[nodiscard]] std::string_view trim(std::string_view text) noexcept;

/// Changes ASCII letters only, whatever the locale.
[[nodiscard]] std::string lower_case(std::string_view text);

/// The non-empty parts of `text` between separators.
[[nodiscard]] std::vector<std::string_view> split(std::string_view text, char separator);

/// The decimal number that is the whole of `text`, white space aside.
template <std::integral Integer>
[[nodiscard]] std::optional<Integer> parse_integer(std::string_view text) noexcept {
  text = trim(text);
  Integer value{};
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || stop != text.end()) return std::nullopt;
  return value;
}

}  // namespace headrace::base
