#include "arrays/file_pattern.hpp"

#include <glob.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <string>
#include <utility>

#include <headrace/error.hpp>

#include "base/system_error.hpp"
#include "base/url.hpp"
#include "storage/local/path.hpp"

namespace headrace::arrays {
namespace {

constexpr std::string_view digits = "0123456789";

bool starts_with_digit(std::string_view text) { return digits.find(text.front()) != digits.npos; }

/// Removes the number at the start, and gives a key that sorts by its value.
std::pair<std::size_t, std::string_view> take_number(std::string_view& text) {
  std::string_view number = text.substr(0, text.find_first_not_of(digits));
  text.remove_prefix(number.size());
  number.remove_prefix(std::min(number.find_first_not_of('0'), number.size()));
  return {number.size(), number};
}

bool is_pattern(const std::filesystem::path& path) {
  std::error_code ignored;
  return path.native().find_first_of("*?[") != std::string::npos && !base::is_url(path.native()) &&
         !std::filesystem::exists(path, ignored);
}

std::vector<std::string> matches_of(const std::filesystem::path& pattern) {
  // A folder that cannot be listed is an error, since its rows would be missing unnoticed.
  const auto is_fatal = [](const char* /*folder*/, int error) {
    return error == ENOENT || error == ENOTDIR ? 0 : 1;
  };
  glob_t found{};
  const int result = ::glob(pattern.c_str(), GLOB_NOSORT, is_fatal, &found);
  const int error = errno;
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner{&found, ::globfree};
  if (result == 0) return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
  if (result != GLOB_NOMATCH) {
    throw base::system_error(error, "list the files of", pattern.native());
  }
  throw Error{{.code = ErrorCode::not_found,
               .operation = "open",
               .path = pattern,
               .cause = "no file matches the pattern",
               .hint = "Check it, and the working folder",
               .system_error = ENOENT}};
}

}  // namespace

bool precedes_naturally(std::string_view left, std::string_view right) noexcept {
  const bool precedes_by_bytes = left < right;
  while (!left.empty() && !right.empty()) {
    if (starts_with_digit(left) && starts_with_digit(right)) {
      const auto order = take_number(left) <=> take_number(right);
      if (std::is_neq(order)) return std::is_lt(order);
    } else if (left.front() != right.front()) {
      return left < right;
    } else {
      left.remove_prefix(1);
      right.remove_prefix(1);
    }
  }
  return left.empty() && (!right.empty() || precedes_by_bytes);
}

std::vector<std::filesystem::path> expand_patterns(std::span<const std::filesystem::path> paths) {
  std::vector<std::filesystem::path> files;
  for (const std::filesystem::path& given : paths) {
    std::filesystem::path path = storage::without_file_scheme(given);
    if (!is_pattern(path)) {
      files.push_back(std::move(path));
      continue;
    }
    std::vector<std::string> matches = matches_of(path);
    std::ranges::sort(matches, precedes_naturally);
    files.insert(files.end(), matches.begin(), matches.end());
  }
  return files;
}

}  // namespace headrace::arrays
