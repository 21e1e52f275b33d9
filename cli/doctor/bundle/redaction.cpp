#include "doctor/bundle/redaction.hpp"

#include <arpa/inet.h>

#include <algorithm>

#include <fmt/core.h>

#include "base/text.hpp"
#include "doctor/secrets.hpp"

namespace headrace::diagnose {
namespace {

constexpr std::string_view separators = " \t\r\n\"'(),;=[]{}<>/";

bool is_letter_or_digit(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9');
}

bool is_address(int family, std::string_view word) {
  in6_addr address{};
  return ::inet_pton(family, std::string{word}.c_str(), &address) == 1;
}

/// A long run of hexadecimal digits, with dashes or without.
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
  if (holds(word, "@") || is_address(AF_INET6, word)) return std::string{removed};
  return change_words(word, ":", [](std::string_view part) {
    const std::string_view before_stop = part.substr(0, part.find_last_not_of('.') + 1);
    return is_address(AF_INET, before_stop) ? "0.0.0.0" : without_long_numbers(part);
  });
}

}  // namespace

std::string without_identifiers(std::string_view text) {
  return change_words(text, separators, without_identifier);
}

void Redaction::add(std::string_view name, const char* kind) {
  const std::string lower = base::lower_case(base::trim(name));
  if (is_one_of(lower, {"", "root", "localhost", "(none)"})) return;
  // Such as in /media/1. It names nobody, and the rules go by small numbers.
  if (lower.size() < 5 && base::parse_integer<unsigned>(lower)) return;
  stand_ins_.try_emplace(lower, fmt::format("{}{}", kind, stand_ins_.size() + 1));
}

void Redaction::add_host(std::string_view name) {
  if (name.find_first_not_of("0123456789.") == std::string_view::npos) return;
  add(name, "host");
  add(name.substr(0, name.find('.')), "host");
}

void Redaction::add_secret(std::string_view word) {
  // A shorter value, such as "true", is no secret, and the rules may go by it elsewhere.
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
      for (auto name = stand_ins_.lower_bound(rest.substr(0, 1));
           name != stand_ins_.end() && name->first <= rest; ++name) {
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
  return this->text(change_words(text, "\n", [](std::string_view line) {
    return without_labelled_value(without_credentials(line));
  }));
}

Mount Redaction::mount(Mount mount) const {
  mount.point = text(mount.point);
  const bool is_device = mount.source.starts_with("/dev/") && mount.source.rfind('/') == 4;
  // Any other source may name a server, a pool or a volume group.
  if (!is_device) mount.source = mount.type;
  std::erase_if(mount.options, [](const std::string& option) {
    return holds(option, "=") && !is_one_of(option.substr(0, option.find('=')),
                                            {"data", "proto", "vers", "port", "rsize", "wsize"});
  });
  return mount;
}

}  // namespace headrace::diagnose
