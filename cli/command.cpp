#include "command.hpp"

#include <charconv>

#include <fmt/core.h>

#include "base/text.hpp"
#include "base/url.hpp"

namespace headrace::cli {

void Flags::name(const char* command_name, const char* command_summary,
                 const char* command_examples) {
  command = command_name;
  summary = command_summary;
  examples = command_examples;
}

void Flags::toggle(const char* name, bool& is_given, const char* help) {
  all.push_back({Flag::Kind::toggle, name, "", help, [&is_given](auto&) { is_given = true; }});
}

void Flags::option(const char* name, const char* value, const char* help, Flag::Take take) {
  all.push_back({Flag::Kind::optional, name, value, help, std::move(take)});
}

void Flags::required(const char* name, std::string& value, const char* help) {
  all.push_back({Flag::Kind::required, name, "", help, [&value](auto& text) { value = text; }});
}

void Flags::repeated(const char* name, const char* value, const char* help, Flag::Take take) {
  all.push_back({Flag::Kind::repeated, name, value, help, std::move(take)});
}

void Flags::number(const char* name, unsigned& value, unsigned least, unsigned most,
                   const char* help) {
  option(name, "N", help,
         [=, &value](auto& text) { value = parse_number(name, text, least, most); });
}

Error usage_error(std::string_view cause, std::string hint) {
  std::string shown;  // It may repeat an argument, and that may be a signed URL.
  for (const std::string_view word : base::split(cause, ' ')) {
    shown += (shown.empty() ? "" : " ") + base::without_secrets(word);
  }
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "understand the command line",
                .cause = base::printable(shown),
                .hint = std::move(hint)}};
}

unsigned parse_number(const char* flag, std::string_view text, unsigned least, unsigned most) {
  const auto number = base::parse_integer<unsigned>(text);
  if (number && *number >= least && *number <= most) return *number;
  throw usage_error(fmt::format("{} takes {} to {}, not {}", flag, least, most, base::quote(text)));
}

double parse_seconds(const char* flag, std::string_view text, double least) {
  double seconds = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), seconds);
  const bool is_in_range = seconds > 0 && seconds >= least && seconds <= 3600;
  if (error == std::errc{} && stop == text.end() && is_in_range) return seconds;
  throw usage_error(fmt::format("{} takes a positive time from {} to 3600 seconds, not {}", flag,
                                least, base::quote(text)));
}

}  // namespace headrace::cli
