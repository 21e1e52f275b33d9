#pragma once

#include <optional>
#include <string>
#include <string_view>

// Paths that are URLs. All pure.
namespace headrace::base {

/// An http, https or s3 URL, as written and with no fragment. All that follows an S3 bucket is the
/// path, since a key may hold any character.
struct Url {
  std::string scheme;   ///< In lower case.
  std::string user{};   ///< With its password and its '@'. A secret.
  std::string host{};   ///< With its port.
  std::string path{};   ///< Empty, or from its '/'.
  std::string query{};  ///< Empty, or from its '?'. A secret, since it may be a signature.

  [[nodiscard]] bool is_s3() const noexcept { return scheme == "s3"; }
  [[nodiscard]] bool is_folder() const noexcept { return path.empty() || path.ends_with('/'); }
  [[nodiscard]] std::string text() const { return scheme + "://" + user + host + path + query; }

  /// Whether other parsers, which end the host at the first '/', '?' or '#', would see another.
  [[nodiscard]] bool has_unclear_host() const noexcept {
    return user.find_first_of("/?#") != std::string::npos;
  }

  /// In lower case, and without the scheme's usual port.
  [[nodiscard]] std::string normal_host() const;

  /// Equal for two URLs that may be told the same secrets.
  [[nodiscard]] std::string origin() const;

  /// The file of that name in the folder that this URL names or lies in. It keeps the query, which
  /// may give access to the whole folder.
  [[nodiscard]] Url beside(std::string_view name) const;
};

/// Nothing if `path` is no URL. One slash after the scheme will do, as path libraries leave it.
[[nodiscard]] std::optional<Url> parse_url(std::string_view path);

/// Whether it starts with "hf:/". Such a URL is no `Url`, since it names no server.
[[nodiscard]] bool is_hub_url(std::string_view path);

[[nodiscard]] inline bool is_url(std::string_view path) {
  return is_hub_url(path) || parse_url(path).has_value();
}

/// What may be shown of a path: all of it, or a URL less its user, password and query. That holds
/// too for a URL that is taken for a local path, since its scheme is unknown, misspelt or missing,
/// or since it stands behind a space, a quote or a folder.
[[nodiscard]] std::string without_secrets(std::string_view path);

/// Escapes every byte but RFC 3986's unreserved characters and those in `kept`.
[[nodiscard]] std::string percent_encode(std::string_view text, std::string_view kept);

/// The inverse. A '%' that begins no escape stays.
[[nodiscard]] std::string percent_decode(std::string_view text);

}  // namespace headrace::base
