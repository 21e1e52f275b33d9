#include "storage/local/path.hpp"

#include <fcntl.h>

#include <string>
#include <string_view>
#include <utility>

#include <headrace/error.hpp>

#include "base/text.hpp"
#include "storage/local/local_file.hpp"
#include "storage/remote/hub.hpp"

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

std::shared_ptr<Source> open_local(const std::filesystem::path& path) try {
  return std::make_shared<LocalFile>(path, O_RDONLY);
} catch (const Error& error) {
  if (error.code() != ErrorCode::not_found || !remote::may_name_repository(path)) throw;
  ErrorDetails details = error.details();
  details.hint += ". For a model on the Hugging Face Hub, write hf://" + path.native();
  throw Error{std::move(details)};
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
  return base::percent_decode(rest);
}

std::shared_ptr<Source> open_for_reading(const std::filesystem::path& path) {
  if (const auto url = base::parse_url(path.native())) return remote::open_url(*url);
  if (!base::is_hub_url(path.native())) return open_local(path);
  std::vector<remote::HubPath> meanings = remote::parse_hub_url(path.native());
  if (meanings.size() > 1 && meanings.front().path.empty()) meanings.erase(meanings.begin());
  return remote::open_first_meaning(meanings, [](const remote::HubPath& file) {
    return open_for_reading(remote::locate_hub_file(file));
  });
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
