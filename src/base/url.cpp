#include "base/url.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include <fmt/core.h>

#include "base/text.hpp"

namespace headrace::base {
namespace {

constexpr std::size_t npos = std::string_view::npos;

/// Removes the first `count` characters of `text`, and gives them.
std::string take(std::string_view& text, std::size_t count) {
  const std::string_view taken = text.substr(0, count);
  text.remove_prefix(taken.size());
  return std::string{taken};
}

/// With the '@'. People paste passwords with a bare '/', which then look like a port gone wrong.
std::size_t user_length(std::string_view rest) {
  const std::string_view authority = rest.substr(0, rest.find_first_of("/?#"));
  if (const std::size_t at = authority.rfind('@'); at != npos) return at + 1;
  const std::size_t colon = authority.find(':');
  const bool has_bad_port = colon != npos && !authority.starts_with('[') &&
                            !parse_integer<unsigned>(authority.substr(colon + 1));
  const std::size_t at = rest.find('@');
  return has_bad_port && at != npos ? at + 1 : 0;
}

/// Whether it has a field such as "X-Amz-Signature=" or "token=". Other queries may well be part of
/// a local file's name, as wget leaves "?download=true" there.
bool names_a_secret(std::string_view query) {
  constexpr std::array words{"sig", "token", "key", "secret", "pass", "auth", "credential"};
  const std::string fields = lower_case(query.substr(0, query.rfind('=') + 1));
  return std::ranges::any_of(words, [&](const char* word) { return fields.find(word) != npos; });
}

bool holds_password(std::string_view part) {
  const std::size_t at = part.rfind('@');
  return at != npos && part.find(':') < at;
}

bool is_like_scheme(std::string_view part) {
  const std::string name = lower_case(trim(part));
  return name.starts_with("ht") || name.starts_with("s3");
}

/// For what parses as no URL. It goes part by part up to what looks like a host.
std::string without_likely_secrets(std::string_view rest) {
  const bool has_secret_query = names_a_secret(rest.substr(std::min(rest.find('?'), rest.size())));
  std::string shown;
  while (!rest.empty()) {
    const std::string_view part = rest.substr(0, rest.find_first_of("/\\?"));
    if (holds_password(part)) {
      // It may also be a local name such as "model:v1@2", so the message shows that there was more.
      shown += fmt::format("{}:***@", part.substr(0, part.find(':')));
      break;
    }
    shown += take(rest, part.size());
    if (rest.starts_with('?')) {
      if (has_secret_query) return shown;
      shown += take(rest, 1);
      continue;
    }
    const std::string slashes = take(rest, rest.find_first_not_of("/\\"));
    shown += slashes;
    // A scheme that has lost its colon shows by the two slashes.
    if (part.ends_with(':') || (slashes.size() > 1 && is_like_scheme(part))) break;
  }
  // With no known scheme, nothing tells a port from a password such as "123/abc".
  const std::size_t last_at = rest.substr(0, rest.find('?')).rfind('@');
  rest.remove_prefix(std::max(user_length(rest), last_at == npos ? 0 : last_at + 1));
  return shown + take(rest, rest.find_first_of("?#"));
}

}  // namespace

std::string Url::normal_host() const {
  std::string_view name = host;
  const std::string_view usual_port = scheme == "https" ? ":443" : ":80";
  if (name.ends_with(usual_port)) name.remove_suffix(usual_port.size());
  return lower_case(name);
}

std::string Url::origin() const { return fmt::format("{}://{}", scheme, normal_host()); }

Url Url::beside(std::string_view name) const {
  Url other = *this;
  other.path = path.empty() ? "/" : path.substr(0, path.rfind('/') + 1);
  other.path += is_s3() ? std::string{name} : percent_encode(name, "/");
  return other;
}

std::optional<Url> parse_url(std::string_view path) {
  const std::size_t colon = path.substr(0, sizeof("https:")).find(":/");
  if (colon == npos) return std::nullopt;
  Url url{.scheme = lower_case(path.substr(0, colon))};
  if (url.scheme != "http" && url.scheme != "https" && !url.is_s3()) return std::nullopt;
  std::string_view rest = path.substr(colon + 2);
  if (rest.starts_with('/')) rest.remove_prefix(1);
  url.user = take(rest, user_length(rest));
  url.host = take(rest, rest.find_first_of("/?#"));
  url.path = take(rest, url.is_s3() && rest.starts_with('/') ? npos : rest.find_first_of("?#"));
  url.query = take(rest, rest.find('#'));
  return url;
}

bool is_hub_url(std::string_view path) { return lower_case(path.substr(0, 4)) == "hf:/"; }

std::string without_secrets(std::string_view path) {
  // In an hf URL an '@' stands before the revision.
  if (is_hub_url(path) && path.find_first_of(":?", 3) == npos) return std::string{path};
  // An S3 key may hold a '?', so a URL that parses is not left to guesses.
  const auto url = parse_url(path);
  if (!url || url->host.empty()) return without_likely_secrets(path);
  return fmt::format("{}://{}{}", url->scheme, url->host, url->path);
}

std::string percent_encode(std::string_view text, std::string_view kept) {
  constexpr std::string_view unreserved =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~";
  std::string encoded;
  for (const char letter : text) {
    if (unreserved.find(letter) != npos || kept.find(letter) != npos) {
      encoded += letter;
    } else {
      encoded += fmt::format("%{:02X}", static_cast<unsigned char>(letter));
    }
  }
  return encoded;
}

std::string percent_decode(std::string_view text) {
  std::string plain;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const std::string_view digits = text.substr(at + 1, 2);
    unsigned char byte = 0;
    const bool is_escape =
        text[at] == '%' && digits.size() == 2 &&
        std::from_chars(digits.begin(), digits.end(), byte, 16).ptr == digits.end();
    plain += is_escape ? static_cast<char>(byte) : text[at];
    if (is_escape) at += digits.size();
  }
  return plain;
}

}  // namespace headrace::base
