#include "stats/view.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "output.hpp"
#include "stats/activity.hpp"
#include "transfer/request/request.hpp"

namespace headrace::cli {
namespace {

using Cells = std::array<std::string, 10>;
constexpr std::size_t text_columns = 5;  // The others hold numbers.

std::string format_latency(const Histogram& nanoseconds, double share) {
  const auto limit = monitor::quantile_limit(nanoseconds, share);
  if (!limit) return "-";
  const auto rounded_up = [&](std::uint64_t unit) { return base::divide_up(*limit, unit); };
  if (*limit < 1'000'000) return fmt::format("<{}us", rounded_up(1000));
  if (*limit < 1'000'000'000) return fmt::format("<{}ms", rounded_up(1'000'000));
  return fmt::format("<{}s", rounded_up(1'000'000'000));
}

std::string format_rate(std::uint64_t bytes, const Sample& now, const Sample& earlier) {
  constexpr double most = 1e18;  // Whatever a broken process claims must still fit an integer.
  const double seconds = std::chrono::duration<double>{now.time - earlier.time}.count();
  return format_speed(std::min(static_cast<double>(bytes) / seconds, most));
}

/// Processes that see one GPU each all call it cuda:0, so the address tells them apart.
std::string format_device(const monitor::Row& row) {
  std::string_view address = row.pci_address;
  if (address.empty()) return to_string(row.device);
  if (address.starts_with("0000:")) address.remove_prefix(address.find(':') + 1);
  if (address.ends_with(":00.0")) address.remove_suffix(address.size() - address.rfind(':'));
  return fmt::format("{}@{}", to_string(row.device), address);
}

Cells cells_of(const monitor::Process& process, const monitor::Row& row, const Sample& now,
               const std::optional<Sample>& earlier) {
  const monitor::Row gain = earlier ? monitor::gain_since(earlier->census, process.id, row) : row;
  return {std::to_string(process.id),
          base::printable(process.name),
          format_device(row),
          std::string{to_string(row.route)},
          transfer::verb(row.direction),
          earlier ? format_rate(gain.bytes, now, *earlier) : "-",
          base::format_size(row.bytes),
          std::to_string(row.errors),
          format_latency(gain.latency_nanoseconds, 0.5),
          format_latency(gain.latency_nanoseconds, 0.99)};
}

std::vector<std::string> align(std::span<const Cells> table) {
  std::vector<std::string> lines(table.size());
  for (std::size_t column = 0; column < Cells{}.size(); ++column) {
    std::size_t width = 0;
    for (const Cells& cells : table) width = std::max(width, cells[column].size());
    for (std::size_t line = 0; line < table.size(); ++line) {
      const std::string& cell = table[line][column];
      lines[line] += column < text_columns ? fmt::format("{:<{}} ", cell, width)
                                           : fmt::format(" {:>{}}", cell, width);
    }
  }
  return lines;
}

/// The main ones. JSON and Prometheus have them all.
void add_module_lines(const monitor::NvidiaFs& nvidia_fs, std::vector<std::string>& lines) {
  const auto number = [](const monitor::NvidiaFs::Numbers& numbers, const std::string& name) {
    const auto found = numbers.find(name);
    return found == numbers.end() ? "unknown" : std::to_string(found->second);
  };
  lines.emplace_back("nvidia-fs, for all processes:");
  for (const char* const way : {"read", "write"}) {
    lines.push_back(fmt::format("  {:<5}  operations {}, MiB {}, errors {}", way,
                                number(nvidia_fs.counters, fmt::format("{}s_n", way)),
                                number(nvidia_fs.counters, fmt::format("{0}s_{0}mib", way)),
                                number(nvidia_fs.counters, fmt::format("{}s_err", way))));
  }
  for (const auto& [address, numbers] : nvidia_fs.gpus) {
    lines.push_back(fmt::format("  GPU {}  MiB registered {}, in its cache {}", address,
                                number(numbers, "registered_mib"), number(numbers, "cache_mib")));
  }
}

/// A frame taller than the terminal could not be drawn over, nor could a line that wraps.
std::string redrawn(std::span<const std::string> lines, std::size_t& lines_shown) {
  winsize size{};
  const bool has_size = ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 2;
  const std::size_t room = has_size ? size.ws_row - 1U : 23;
  const std::size_t fitting = lines.size() <= room ? lines.size() : room - 1;

  std::string text = lines_shown > 0 ? fmt::format("\r\033[{}A", lines_shown) : "";
  text += "\033[?7l";  // No wrapping.
  for (const std::string& line : lines.first(fitting)) text += "\033[K" + line + '\n';
  if (fitting < lines.size()) text += fmt::format("\033[Kand {} more\n", lines.size() - fitting);
  lines_shown = std::min(lines.size(), room);
  return text + "\033[?7h\033[J";
}

}  // namespace

std::vector<std::string> Sample::notes() const {
  std::vector<std::string> all = census.notes;
  if (nvidia_fs) all.insert(all.end(), nvidia_fs->notes.begin(), nvidia_fs->notes.end());
  return all;
}

std::vector<std::string> stats_table(const Sample& now, const std::optional<Sample>& earlier) {
  std::vector<Cells> table{
      {"PID", "PROCESS", "DEVICE", "ROUTE", "WAY", "SPEED", "TOTAL", "ERRORS", "P50", "P99"}};
  for (const monitor::Process& process : now.census.processes) {
    if (process.rows.empty()) {
      table.push_back({std::to_string(process.id), base::printable(process.name), "-", "-", "-",
                       "-", base::format_size(0), "0", "-", "-"});
    }
    for (const monitor::Row& row : process.rows) {
      table.push_back(cells_of(process, row, now, earlier));
    }
  }
  std::vector<std::string> lines = align(table);
  if (now.census.processes.empty()) lines = {"No process in sight is using Headrace"};
  if (now.nvidia_fs) add_module_lines(*now.nvidia_fs, lines);
  for (const std::string& note : now.notes()) lines.push_back("note: " + base::printable(note));
  return lines;
}

void Screen::show(std::span<const std::string> lines) {
  std::string text;
  if (redraws_) {
    text = redrawn(lines, lines_shown_);
  } else {
    if (lines_shown_ > 0) text += '\n';
    for (const std::string& line : lines) text += line + '\n';
    lines_shown_ += lines.size();
  }
  // In one write, so that Ctrl-C cannot leave the terminal without wrapping.
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t written =
        base::uninterrupted([&] { return ::write(STDOUT_FILENO, rest.data(), rest.size()); });
    if (written < 0) throw base::system_error(errno, "write to standard output");
    rest.remove_prefix(static_cast<std::size_t>(written));
  }
}

}  // namespace headrace::cli
