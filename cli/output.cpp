#include "output.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <headrace/error.hpp>

#include "base/size.hpp"
#include "base/text.hpp"

namespace headrace::cli {
namespace {

/// One less than the terminal's width, since a line that wraps cannot be redrawn.
std::size_t usable_columns() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col - 1U : 79;
}

}  // namespace

std::vector<std::string> TextTable::lines(std::size_t gap) const {
  std::vector<std::string> text(rows.size());
  for (std::size_t column = 0; column < alignments.size(); ++column) {
    std::size_t width = 0;
    for (const auto& row : rows) width = std::max(width, row[column].size());
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const std::string& cell = rows[i][column];
      const std::string padding(width - cell.size(), ' ');
      text[i].append(column == 0 ? 0 : gap, ' ');
      text[i] += alignments[column] == '>' ? padding + cell : cell + padding;
    }
  }
  for (std::string& line : text) line.erase(line.find_last_not_of(' ') + 1);
  return text;
}

std::string join(std::span<const std::string> parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) {
    if (&part != parts.data()) text += separator;
    text += part;
  }
  return text;
}

void add_new_notes(std::vector<std::string>& notes, std::span<const std::string> more) {
  for (const std::string& note : more) {
    if (std::ranges::count(notes, note) == 0) notes.push_back(note);
  }
}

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

std::string format_speed(double bytes_per_second) {
  return base::format_size(static_cast<std::uint64_t>(bytes_per_second)) + "/s";
}

std::string format_share(std::uint64_t part, std::uint64_t whole) {
  if (part == 0 || part == whole) return part == 0 ? "0%" : "100%";
  const double percent = 100 * static_cast<double>(part) / static_cast<double>(whole);
  return fmt::format("{}%", std::clamp(std::lround(percent), 1L, 99L));
}

double compression_ratio(std::uint64_t stored_bytes, std::uint64_t plain_bytes) {
  return stored_bytes == 0 ? 1
                           : static_cast<double>(plain_bytes) / static_cast<double>(stored_bytes);
}

std::string format_compressed(std::uint64_t stored_bytes, std::uint64_t plain_bytes) {
  return fmt::format("{}, a ratio of {:.2f}", base::format_size(stored_bytes),
                     compression_ratio(stored_bytes, plain_bytes));
}

std::string format_routes(const Report& report) {
  if (report.routes.size() == 1) return report.routes.begin()->first;
  std::vector<std::string> shares;
  for (const auto& [route, bytes] : report.routes) {
    shares.push_back(route + " " + format_share(bytes, report.stored_bytes));
  }
  return join(shares, ", ");
}

void warn(const std::optional<std::string>& warning) {
  if (warning) fmt::print(stderr, "headrace: warning: {}\n", *warning);
}

StatusLine::StatusLine() : is_terminal_{::isatty(STDERR_FILENO) != 0} {}

StatusLine::~StatusLine() {
  if (is_shown_) std::fputs("\r\033[K", stderr);
}

void StatusLine::show(std::string_view text) {
  if (!is_terminal_) return;
  std::fputs(fmt::format("\r{}\033[K", text.substr(0, usable_columns())).c_str(), stderr);
  is_shown_ = true;
}

void StatusLine::show(Progress progress, double seconds) {
  constexpr std::size_t width = 30;
  const std::size_t filled =
      width * progress.bytes / std::max<std::uint64_t>(progress.total_bytes, 1);
  show(fmt::format("[{:#<{}}{:<{}}] {:>4}  {} of {}  {}", "", filled, "", width - filled,
                   format_share(progress.bytes, progress.total_bytes),
                   base::format_size(progress.bytes), base::format_size(progress.total_bytes),
                   format_speed(static_cast<double>(progress.bytes) / seconds)));
}

}  // namespace headrace::cli
