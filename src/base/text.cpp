#include "base/text.hpp"

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "base/url.hpp"

namespace headrace::base {
namespace {

struct Character {
  char32_t code = 0;
  std::size_t length = 0;  ///< In bytes. 0 for broken UTF-8.
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return {lead, 1};
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return {};
  char32_t code = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    const auto byte = static_cast<unsigned char>(next);
    if (std::countl_one(byte) != 1) return {};
    code = code << 6 | (byte & 0x3fU);
  }
  // Below these lie overlong forms.
  const char32_t smallest = length == 2 ? 0x80 : length == 3 ? 0x800 : 0x10000;
  const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < smallest || code > 0x10ffff || is_surrogate) return {};
  return {code, length};
}

/// Whether a terminal or a browser acts on the character, where it would show any other.
bool is_control(char32_t code) {
  const auto is_within = [&](char32_t first, char32_t last) {
    return code >= first && code <= last;
  };
  const bool ends_a_line = is_within(0x2028, 0x2029);
  const bool sets_direction = code == 0x61c || is_within(0x200e, 0x200f) ||
                              is_within(0x202a, 0x202e) || is_within(0x2066, 0x2069);
  return code < 0x20 || is_within(0x7f, 0x9f) || ends_a_line || sets_direction;
}

}  // namespace

bool is_utf8(std::string_view text) noexcept {
  while (!text.empty()) {
    const std::size_t length = first_character(text).length;
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    auto [code, length] = first_character(text);
    if (length == 0 || is_control(code)) {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
      length = 1;
    } else {
      result += text.substr(0, length);
    }
    text.remove_prefix(length);
  }
  return result;
}

std::string quote(std::string_view text) {
  return fmt::format("'{}'", printable(without_secrets(text)));
}

std::string_view trim(std::string_view text) noexcept {
  constexpr std::string_view space = " \t\r\n";
  const std::size_t first = text.find_first_not_of(space);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(space) - first + 1);
}

std::string lower_case(std::string_view text) {
  std::string result{text};
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find(separator), text.size());
    if (end > 0) parts.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

}  // namespace headrace::base
