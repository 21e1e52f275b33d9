#include "output.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <headrace/error.hpp>

#include "base/size.hpp"
#include "base/text.hpp"
#include "base/url.hpp"
#include "command.hpp"

namespace headrace::cli {

void print_json(const Json& document) {
  // All but ASCII is escaped, since JSON lets through some characters that a terminal acts on.
  // A path need not be UTF-8, but JSON must.
  fmt::print("{}\n", document.dump(2, ' ', true, Json::error_handler_t::replace));
}

void print_error(const std::exception& error, bool as_json) {
  const std::string message = base::printable(error.what());
  std::fputs(fmt::format("headrace: {}\n", message).c_str(), stderr);
  if (!as_json) return;
  const auto* const known = dynamic_cast<const Error*>(&error);
  print_json({{"error",
               {{"code", known != nullptr ? to_string(known->code()) : "internal"},
                {"message", message}}}});
}

void print_notes(std::span<const std::string> notes) {
  for (const std::string& note : notes) fmt::print("  note    {}\n", base::printable(note));
}

std::string format_count(std::uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string format_time(double seconds) {
  return seconds < 1 ? fmt::format("{:.3g} ms", seconds * 1000) : fmt::format("{:.2f} s", seconds);
}

std::string format_speed(double bytes_per_second) {
  return base::format_size(static_cast<std::uint64_t>(bytes_per_second)) + "/s";
}

std::string format_share(std::uint64_t part, std::uint64_t whole) {
  if (part == 0 || part == whole) return part == 0 ? "0%" : "100%";
  const double percent = 100 * static_cast<double>(part) / static_cast<double>(whole);
  return fmt::format("{}%", std::clamp(std::lround(percent), 1L, 99L));
}

std::string format_routes(const Report& report) {
  if (report.routes.size() == 1) return report.routes.begin()->first;
  std::string text;
  for (const auto& [route, bytes] : report.routes) {
    text +=
        fmt::format("{}{} {}", text.empty() ? "" : ", ", route, format_share(bytes, report.bytes));
  }
  return text;
}

void warn(const std::optional<std::string>& warning) {
  if (warning) fmt::print(stderr, "headrace: warning: {}\n", *warning);
}

Error usage_error(std::string_view cause) {
  std::string shown;  // It may repeat an argument, and that may be a signed URL.
  for (const std::string_view word : base::split(cause, ' ')) {
    shown += (shown.empty() ? "" : " ") + base::without_secrets(word);
  }
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "understand the command line",
                .cause = base::printable(shown),
                .hint = "See `headrace --help`"}};
}

}  // namespace headrace::cli
