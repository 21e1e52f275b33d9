#include "status_line.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include <fmt/core.h>

#include "base/size.hpp"
#include "output.hpp"

namespace headrace::cli {
namespace {

/// One short of the terminal's width: a line that wrapped could not be redrawn.
std::size_t usable_columns() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col - 1U : 79;
}

}  // namespace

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
