#include "doctor/bundle/redacted_settings.hpp"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "doctor/secrets.hpp"
#include "doctor/words.hpp"

namespace headrace::diagnose {
namespace {

constexpr std::string_view json_punctuation = " \t\r\n{}[]:,";

/// Of the string or bare word that `rest` starts with. A string that is not closed ends with its
/// line.
std::size_t token_length(std::string_view rest) {
  if (rest.front() != '"') {
    return std::min({rest.find_first_of(json_punctuation), rest.find('"'), rest.size()});
  }
  std::size_t end = 1;
  while (end < rest.size() && rest[end] != '"' && rest[end] != '\n') {
    end += rest[end] == '\\' ? 2U : 1U;
  }
  return end < rest.size() && rest[end] == '"' ? end + 1 : std::min(end, rest.size());
}

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

bool takes_text(std::string_view key) {
  return key.starts_with("rdma_") || key.ends_with("_filepath") ||
         is_one_of(key, {"dir", "level", "drivers", "devices", "mounts", "filesystems",
                         "io_priority", "gpu_bounce_buffer_mode"});
}

/// `key` is empty if the value has lost its own, and may then be any secret.
std::string redacted_value(std::string_view key, std::string_view token,
                           const Redaction& redaction) {
  const auto value = nlohmann::json::parse(token, nullptr, false);
  if (value.is_discarded()) return std::string{removed};
  const bool is_secret = key.empty() || names_a_secret(key);
  if (!value.is_string()) return is_secret && value.is_number() ? "0" : std::string{token};
  if (is_secret) return json_string(removed);
  const auto& text = value.get_ref<const std::string&>();
  if (is_one_of(text, {"true", "false"}) || base::parse_integer<unsigned>(text)) {
    return std::string{token};
  }
  return json_string(takes_text(key) ? redaction.text(text) : removed);
}

}  // namespace

std::string redacted_settings(std::string_view text, const Redaction& redaction) {
  std::string result;
  std::string key;
  bool is_in_array = false;
  while (!text.empty()) {
    if (const char sign = text.front(); holds(json_punctuation, {&sign, 1})) {
      if (sign == '[' || sign == ']') is_in_array = sign == '[';
      if (sign == ']' || sign == '{') key.clear();
      result += sign;
      text.remove_prefix(1);
      continue;
    }
    const std::string_view token = text.substr(0, token_length(text));
    text.remove_prefix(token.size());
    const std::size_t next = text.find_first_not_of(" \t\r\n");
    if (next == std::string_view::npos || text[next] != ':') {
      result += redacted_value(key, token, redaction);
      if (!is_in_array) key.clear();
    } else if (const auto name = nlohmann::json::parse(token, nullptr, false); name.is_string()) {
      key = name.get<std::string>();
      is_in_array = false;
      // The keys of a mount table are paths. Others are words that the rules go by.
      result += holds(key, "/") || holds(key, ".") ? json_string(redaction.text(key)) : token;
    } else {
      key.clear();
      result += removed;
    }
  }
  return result;
}

}  // namespace headrace::diagnose
