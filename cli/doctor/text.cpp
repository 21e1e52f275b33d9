#include "doctor/text.hpp"

#include <algorithm>
#include <charconv>

#include <fmt/core.h>

namespace headrace::cli::doctor {

std::optional<Version> parse_version(std::string_view text) {
  const auto numbers = base::split(text.substr(0, text.find_first_not_of("0123456789.")), '.');
  if (numbers.size() < 2) return std::nullopt;
  Version version{};
  for (std::size_t i = 0; i < std::min(numbers.size(), version.size()); ++i) {
    const auto number = base::parse_integer<unsigned>(numbers[i]);
    if (!number) return std::nullopt;
    version[i] = *number;
  }
  return version;
}

bool is_before(std::string_view version, Version first) {
  return parse_version(version).value_or(first) < first;
}

bool contains(std::string_view text, std::string_view part) noexcept {
  return text.find(part) != std::string_view::npos;
}

bool has(std::span<const std::string> names, std::string_view name) noexcept {
  return std::ranges::find(names, name) != names.end();
}

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) noexcept {
  return std::ranges::find(words, word) != words.end();
}

Names split_names(std::string_view text, char separator) {
  const auto parts = base::split(text, separator);
  return {parts.begin(), parts.end()};
}

std::optional<std::string> field(std::string_view text, std::string_view label) {
  for (const std::string_view line : base::split(text, '\n')) {
    if (line.starts_with(label)) return std::string{base::trim(line.substr(label.size()))};
  }
  return std::nullopt;
}

std::string lines_with(std::string_view text, std::initializer_list<std::string_view> parts) {
  std::string kept;
  for (const std::string_view line : base::split(text, '\n')) {
    if (std::ranges::any_of(parts, [&](std::string_view part) { return contains(line, part); })) {
      kept.append(line).push_back('\n');
    }
  }
  return kept;
}

std::string escape(std::string_view text, std::string_view special) {
  std::string result;
  for (const char letter : text) {
    if (letter == '\\' || contains(special, {&letter, 1})) {
      result += fmt::format("\\{:03o}", static_cast<unsigned char>(letter));
    } else {
      result += letter;
    }
  }
  return result;
}

std::string unescape(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    unsigned char code = 0;
    const bool is_escape = text.size() >= 4 && text.front() == '\\' &&
                           std::from_chars(&text[1], &text[1] + 3, code, 8).ptr == &text[1] + 3;
    result += is_escape ? static_cast<char>(code) : text.front();
    text.remove_prefix(is_escape ? 4 : 1);
  }
  return result;
}

std::string shell_quote(std::string_view text) {
  constexpr std::string_view plain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-:,+";
  if (!text.empty() && text.find_first_not_of(plain) == std::string_view::npos) {
    return std::string{text};
  }
  const bool needs_escapes = base::printable(text) != text;
  std::string inside;
  for (const char letter : text) {
    if (letter == '\'') {
      inside += needs_escapes ? R"(\')" : R"('\'')";
    } else {
      inside.append(letter == '\\' && needs_escapes ? 2 : 1, letter);
    }
  }
  return fmt::format("{}'{}'", needs_escapes ? "$" : "", base::printable(inside));
}

}  // namespace headrace::cli::doctor
