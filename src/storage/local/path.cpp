#include "storage/local/path.hpp"

#include <fcntl.h>

#include <charconv>
#include <string>
#include <string_view>

#include <headrace/error.hpp>

#include "base/text.hpp"
#include "storage/local/local_file.hpp"

namespace headrace::storage {
namespace {

/// In lower case, and empty for a plain path. Path libraries leave only one slash after it, and
/// fsspec chains several, as in "simplecache::s3://".
std::string url_scheme_of(std::string_view path) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyz0123456789+-._:";
  const std::size_t length = path.find(":/");
  if (length == std::string_view::npos) return {};
  std::string scheme = base::lower_case(path.substr(0, length));
  return scheme.find_first_not_of(allowed) == std::string::npos ? scheme : std::string{};
}

std::string unescape_url(std::string_view text) {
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

}  // namespace

std::filesystem::path without_file_scheme(const std::filesystem::path& path) {
  if (url_scheme_of(path.native()) != "file") return path;
  std::string_view rest = std::string_view{path.native()}.substr(std::string_view{"file:"}.size());
  if (rest.starts_with("//")) {
    const std::string_view host = rest.substr(2, rest.find('/', 2) - 2);
    if (!host.empty() && base::lower_case(host) != "localhost") {
      throw Error{{.code = ErrorCode::unsupported,
                   .operation = "open",
                   .path = "file://...",
                   .cause = "it names a host",
                   .hint = "Give a plain path, or file:/// and an absolute one"}};
    }
    rest.remove_prefix(2 + host.size());
  }
  return unescape_url(rest);
}

std::shared_ptr<Source> open_for_reading(const std::filesystem::path& path) {
  if (const auto url = base::parse_url(path.native())) return remote::open_url(*url);
  return std::make_shared<LocalFile>(path, O_RDONLY);
}

std::filesystem::path local_path(const std::filesystem::path& path, const char* operation) {
  const std::string scheme = url_scheme_of(path.native());
  if (scheme == "file") return without_file_scheme(path);
  // A save makes missing folders, and would put a misspelt URL's password into their names.
  std::error_code ignored;
  const bool is_misspelt = base::without_secrets(path.native()) != path.native() &&
                           path.has_parent_path() &&
                           !std::filesystem::is_directory(path.parent_path(), ignored);
  if (scheme.empty() && !is_misspelt) return path;
  // The rest of an unknown kind of URL is not shown, since it may hold a secret in any form.
  const bool is_unknown = !scheme.empty() && !base::is_url(path.native());
  throw Error{{.code = ErrorCode::unsupported,
               .operation = operation,
               .path = is_unknown ? scheme + "://..." : path.native(),
               .cause = "it looks like a URL, and a URL can only be read, by a load or a `File`",
               .hint = "Give a local path. If this is one, make its folder and start it with ./"}};
}

}  // namespace headrace::storage
