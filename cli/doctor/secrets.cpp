#include "doctor/secrets.hpp"

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "base/text.hpp"
#include "doctor/words.hpp"

namespace headrace::diagnose {

bool names_a_secret(std::string_view name) {
  constexpr std::array endings{
      "auth",   "authorization", "bearer", "cookie",   "credential", "credentials", "key",
      "key_id", "passphrase",    "passwd", "password", "secret",     "signature",   "token"};
  const std::string lower = base::lower_case(name);
  return std::ranges::any_of(endings, [&](const char* ending) { return lower.ends_with(ending); });
}

std::string without_urls(std::string_view text) {
  return change_words(text, " \t\r\n", [](std::string_view word) {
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

}  // namespace headrace::diagnose
