#include "storage/remote/variables.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <utility>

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

}  // namespace

std::string variable(std::initializer_list<const char*> names) {
  for (const char* const name : names) {
    const std::string_view value = base::trim(value_of(name));
    if (!value.empty()) return std::string{value};
  }
  return {};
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

}  // namespace headrace::storage::remote
