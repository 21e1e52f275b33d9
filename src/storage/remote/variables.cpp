#include "storage/remote/variables.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/text.hpp"

namespace headrace::storage::remote {
namespace {

thread_local const Overrides::Values* overrides = nullptr;

std::string_view value_of(const char* name) {
  if (overrides != nullptr) {
    if (const auto found = overrides->find(name); found != overrides->end()) return found->second;
  }
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string with_variables_expanded(std::string text) {
  constexpr std::string_view letters =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
  for (std::size_t at = text.find('$'); at != std::string::npos; at = text.find('$', at)) {
    const std::size_t braces = text[at + 1] == '{' ? 1 : 0;
    const std::size_t start = at + 1 + braces;
    const std::size_t end = std::min(text.find_first_not_of(letters, start), text.size());
    const std::string_view value = value_of(text.substr(start, end - start).c_str());
    if (!value.empty()) text.replace(at, end + braces - at, value);
    at += std::max<std::size_t>(value.size(), 1);
  }
  return text;
}

/// The one that huggingface_hub sends when its caller gives none.
std::string hub_token() {
  if (is_true({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (!token.empty()) return token;
  return std::string{
      base::trim(read_settings(file_named_by("HF_TOKEN_PATH", hub_home() / "token")))};
}

/// A path is refused and not dropped, since the token would go to more than was asked for.
bool is_origin(const base::Url& url) {
  return !url.is_s3() && url.user.empty() && !url.host.empty() &&
         url.host.find('*') == std::string::npos && url.path.size() <= 1 && url.query.empty();
}

Origins bearer_origins(const std::string& name) {
  constexpr const char* hint =
      "List the servers that may see the token in HEADRACE_BEARER_ORIGINS, such as "
      "https://data.example.com,https://example.org:8443";
  std::string list = variable({"HEADRACE_BEARER_ORIGINS"});
  std::ranges::replace(list, ' ', ',');
  Origins origins;
  for (const std::string_view entry : base::split(list, ',')) {
    const auto url = base::parse_url(entry);
    if (!url || !is_origin(*url)) {
      // The entry is not shown, since it may be the token in the wrong variable.
      throw unusable(name,
                     fmt::format("entry {} of HEADRACE_BEARER_ORIGINS is not just a scheme, a host "
                                 "and an optional port",
                                 origins.size() + 1),
                     hint);
    }
    origins.push_back(url->origin());
  }
  if (origins.empty()) {
    throw unusable(name, "HEADRACE_BEARER_TOKEN is set without HEADRACE_BEARER_ORIGINS", hint);
  }
  return origins;
}

}  // namespace

std::string variable(std::initializer_list<const char*> names) {
  for (const char* const name : names) {
    const std::string_view value = base::trim(value_of(name));
    if (!value.empty()) return std::string{value};
  }
  return {};
}

bool is_true(std::initializer_list<const char*> names) {
  const std::string value = base::lower_case(variable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::filesystem::path file_named_by(const char* name, const std::string& usual) {
  std::string path = with_variables_expanded(variable({name}));
  if (path.empty()) path = usual;
  return path.starts_with("~/") ? variable({"HOME"}) + path.substr(1) : path;
}

std::string read_settings(const std::filesystem::path& path) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  constexpr std::size_t largest = base::mib;
  std::ifstream file{path, std::ios::binary};
  if (!file) return {};
  std::string text(largest, '\0');
  text.resize(static_cast<std::size_t>(file.read(text.data(), largest).gcount()));
  return text.starts_with(byte_order_mark) ? text.substr(byte_order_mark.size()) : text;
}

Error unusable(const std::string& name, std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "open",
                .path = name,
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

Overrides::Overrides(const Values& values) noexcept : outer_{std::exchange(overrides, &values)} {}

Overrides::~Overrides() { overrides = outer_; }

bool includes(const Origins& origins, const base::Url& url) {
  return std::ranges::find(origins, url.origin()) != origins.end();
}

std::filesystem::path hub_home() {
  return file_named_by("HF_HOME", file_named_by("XDG_CACHE_HOME", "~/.cache") / "huggingface");
}

Origins hub_origins() {
  Origins origins{"https://huggingface.co", "https://hf.co"};
  if (const auto mirror = base::parse_url(variable({"HF_ENDPOINT"}))) {
    origins.push_back(mirror->origin());
  }
  return origins;
}

BearerToken bearer_token_for(const base::Url& url, const std::string& name) {
  if (Origins hub = hub_origins(); includes(hub, url)) {
    if (std::string token = hub_token(); !token.empty()) return {std::move(token), std::move(hub)};
  }
  std::string token = variable({"HEADRACE_BEARER_TOKEN"});
  if (token.empty()) return {};
  Origins origins = bearer_origins(name);
  if (!includes(origins, url)) return {};
  return {std::move(token), std::move(origins)};
}

}  // namespace headrace::storage::remote
