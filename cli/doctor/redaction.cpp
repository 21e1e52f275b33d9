#include "doctor/redaction.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <array>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "doctor/text.hpp"

namespace headrace::cli::doctor {
namespace {

constexpr std::string_view separators = " \t\r\n\"'(),;=[]{}<>/";

bool is_letter_or_digit(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9');
}

bool is_address(int family, std::string_view word) {
  in6_addr address{};
  return ::inet_pton(family, std::string{word}.c_str(), &address) == 1;
}

/// Removes each long run of hexadecimal digits, with dashes or without.
std::string without_long_numbers(std::string_view word) {
  constexpr std::string_view digits = "0123456789abcdefABCDEF-";
  constexpr std::size_t shortest = 24;
  std::string result;
  while (!word.empty()) {
    const std::size_t run =
        std::max<std::size_t>(1, std::min(word.find_first_not_of(digits), word.size()));
    result += run >= shortest ? removed : word.substr(0, run);
    word.remove_prefix(run);
  }
  return result;
}

/// cuFile also logs "wwid entry: X" and "gid: X", where X may have any shape, spaces included.
std::string without_labelled_value(std::string_view line) {
  const std::string lower = base::lower_case(line);
  std::size_t end = std::string::npos;
  for (const std::string_view label : {"wwid", "fsid", "uuid", "serial", "gid:"}) {
    for (std::size_t at = 0; (at = lower.find(label, at)) < end;) {
      at += label.size();
      const std::size_t value = at + (lower[at] == ':' ? 1 : 0);
      if (lower[value] == ' ' || lower[value] == '=') end = value;
    }
  }
  return end == std::string::npos ? std::string{line}
                                  : fmt::format("{} {}", line.substr(0, end), removed);
}

std::string without_identifier(std::string_view word) {
  const std::string lower = base::lower_case(word);
  for (const std::string_view label :
       {"wwid:", "fsid:", "uuid:", "serial:", "eui.", "naa.", "nqn."}) {
    const std::size_t at = lower.find(label);
    if (at != std::string::npos)
      return fmt::format("{}{}", word.substr(0, at + label.size()), removed);
  }
  if (contains(word, "@") || is_address(AF_INET6, word)) return std::string{removed};
  return transform_tokens(word, ":", [](std::string_view part) {
    const std::string_view before_stop = part.substr(0, part.find_last_not_of('.') + 1);
    return is_address(AF_INET, before_stop) ? "0.0.0.0" : without_long_numbers(part);
  });
}

constexpr std::string_view json_punctuation = " \t\r\n{}[]:,";

/// The length of the string or bare word that `rest` starts with. A string that is not closed ends
/// with its line.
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

/// `key` is empty if a syntax error has hidden it. The value may then be a secret.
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

bool names_a_secret(std::string_view name) {
  constexpr std::array endings{
      "auth",   "authorization", "bearer", "cookie",   "credential", "credentials", "key",
      "key_id", "passphrase",    "passwd", "password", "secret",     "signature",   "token"};
  const std::string lower = base::lower_case(name);
  return std::ranges::any_of(endings, [&](const char* ending) { return lower.ends_with(ending); });
}

std::string without_urls(std::string_view text) {
  return transform_tokens(text, " \t\r\n", [](std::string_view word) {
    // A URL may have lost its scheme or a slash, and still has its query.
    const std::size_t query = word.find('?');
    std::size_t kept = word.find('=', query) != std::string_view::npos ? query + 1 : word.size();
    if (const std::size_t at = word.find("://"); at < kept) kept = at + 3;
    return fmt::format("{}{}", word.substr(0, kept), kept < word.size() ? removed : "");
  });
}

std::string without_credentials(std::string_view line) {
  constexpr const char* after_a_name = " \t:=\"'";
  std::string plain = without_urls(line);
  for (std::size_t start = 0, end = 0;
       (end = plain.find_first_of(after_a_name, start)) != std::string::npos; start = end + 1) {
    if (names_a_secret(std::string_view{plain}.substr(start, end - start))) {
      return fmt::format("{} {}", plain.substr(0, end), removed);
    }
  }
  return plain;
}

std::string without_identifiers(std::string_view text) {
  return transform_tokens(text, separators, without_identifier);
}

void Redaction::add(std::string_view name, const char* kind) {
  const std::string lower = base::lower_case(base::trim(name));
  if (is_one_of(lower, {"", "root", "localhost", "(none)"})) return;
  // A short number, as in /media/1, names nobody, and the rules depend on such numbers.
  if (lower.size() < 5 && base::parse_integer<unsigned>(lower)) return;
  placeholders_.try_emplace(lower, fmt::format("{}{}", kind, placeholders_.size() + 1));
}

void Redaction::add_host(std::string_view name) {
  const bool is_numeric = name.find_first_not_of("0123456789.") == std::string_view::npos;
  if (is_numeric && contains(name, ".")) return;  // An address is removed by its shape.
  add(name, "host");
  add(name.substr(0, name.find('.')), "host");
}

void Redaction::add_secret(std::string_view word) {
  // A shorter value, such as "true", is no secret, and the rules may depend on it elsewhere.
  if (word.size() >= 8) add(word, "secret");
}

void Redaction::learn_from(std::string_view text) {
  for (const std::string_view home : {"/home/", "/media/", "/users/", "/Users/"}) {
    for (std::size_t at = 0; (at = text.find(home, at)) != std::string_view::npos;) {
      at += home.size();
      add_user(text.substr(at, text.find_first_of(separators, at) - at));
    }
  }
  if (text.starts_with("//")) add_host(text.substr(2, text.find('/', 2) - 2));  // An SMB share.
  for (std::size_t at = 0; (at = text.find(":/", at + 1)) != std::string_view::npos;) {
    if (text.substr(at).starts_with("://")) continue;  // A URL's scheme is not a host.
    const std::size_t start = text.find_last_of(separators, at) + 1;
    const auto names = base::split(text.substr(start, at - start), '@');
    if (names.size() == 2) add_user(names.front());
    // Such as "DEVNAME:/dev/nvme0n1" in a log.
    if (!names.empty() && !text.substr(at).starts_with(":/dev/")) add_host(names.back());
  }
}

std::string Redaction::text(std::string_view text) const {
  const std::string plain = without_identifiers(without_urls(text));
  const std::string lower = base::lower_case(plain);
  std::string result;
  for (std::size_t at = 0; at < plain.size();) {
    const std::pair<const std::string, std::string>* longest = nullptr;
    if (at == 0 || !is_letter_or_digit(lower[at - 1])) {
      const std::string_view rest = std::string_view{lower}.substr(at);
      // In this order, a longer name comes after each of its prefixes.
      for (auto name = placeholders_.lower_bound(rest.substr(0, 1));
           name != placeholders_.end() && name->first <= rest; ++name) {
        if (rest.starts_with(name->first) && !is_letter_or_digit(lower[at + name->first.size()])) {
          longest = &*name;
        }
      }
    }
    result += longest != nullptr ? longest->second : plain.substr(at, 1);
    at += longest != nullptr ? longest->first.size() : 1;
  }
  return result;
}

std::string Redaction::log(std::string_view text) const {
  return this->text(transform_tokens(text, "\n", [](std::string_view line) {
    return without_labelled_value(without_credentials(line));
  }));
}

Mount Redaction::mount(Mount mount) const {
  mount.point = text(mount.point);
  const bool is_device = mount.source.starts_with("/dev/") && mount.source.rfind('/') == 4;
  // Any other source may name a server, a pool or a volume group.
  if (!is_device) mount.source = mount.type;
  std::erase_if(mount.options, [](const std::string& option) {
    return contains(option, "=") && !is_one_of(option.substr(0, option.find('=')),
                                               {"data", "proto", "vers", "port", "rsize", "wsize"});
  });
  return mount;
}

std::string redacted_settings(std::string_view text, const Redaction& redaction) {
  std::string result;
  std::string key;
  bool is_in_array = false;
  while (!text.empty()) {
    if (const char sign = text.front(); contains(json_punctuation, {&sign, 1})) {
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
      // The keys of a mount table are paths. The rules depend on the other keys.
      result += contains(key, "/") || contains(key, ".") ? json_string(redaction.text(key)) : token;
    } else {
      key.clear();
      result += removed;
    }
  }
  return result;
}

}  // namespace headrace::cli::doctor
