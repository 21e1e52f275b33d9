#include "command.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "output.hpp"
#include "stats/counters.hpp"
#include "transfer/request/request.hpp"

namespace headrace::cli::stats {
namespace {

/// All counters at one moment.
struct Sample {
  base::Clock::time_point time;
  ProcessList visible;
  std::optional<NvidiaFs> nvidia_fs;

  [[nodiscard]] std::vector<std::string> notes() const {
    std::vector<std::string> all = visible.notes;
    if (nvidia_fs) add_new_notes(all, nvidia_fs->notes);
    return all;
  }
};

using Cells = std::vector<std::string>;

std::string format_latency(const Histogram& nanoseconds, double share) {
  const auto limit = quantile_limit(nanoseconds, share);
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

/// Every process that sees only one GPU calls it cuda:0, so the PCI address is shown too.
std::string format_device(const CounterRow& row) {
  std::string_view address = row.pci_address;
  if (address.empty()) return to_string(row.device);
  if (address.starts_with("0000:")) address.remove_prefix(address.find(':') + 1);
  if (address.ends_with(":00.0")) address.remove_suffix(address.size() - address.rfind(':'));
  return fmt::format("{}@{}", to_string(row.device), address);
}

Cells cells_of(const Process& process, const CounterRow& row, const Sample& now,
               const std::optional<Sample>& earlier) {
  const CounterRow gain = earlier ? gain_since(earlier->visible, process.id, row) : row;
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

/// Adds the main counters of nvidia-fs. JSON and Prometheus have them all.
void add_module_lines(const NvidiaFs& nvidia_fs, std::vector<std::string>& lines) {
  const auto number = [](const NvidiaFs::Numbers& numbers, const std::string& name) {
    const auto found = numbers.find(name);
    return found == numbers.end() ? "unknown" : std::to_string(found->second);
  };
  lines.emplace_back("nvidia-fs, for all processes:");
  for (const char* const direction : {"read", "write"}) {
    lines.push_back(fmt::format("  {:<5}  operations {}, MiB {}, errors {}", direction,
                                number(nvidia_fs.counters, fmt::format("{}s_n", direction)),
                                number(nvidia_fs.counters, fmt::format("{0}s_{0}mib", direction)),
                                number(nvidia_fs.counters, fmt::format("{}s_err", direction))));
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

/// The lines of the table. With an `earlier` sample, speeds and latencies are of the time between.
std::vector<std::string> stats_table(const Sample& now, const std::optional<Sample>& earlier) {
  TextTable table{"<<<<<>>>>>",
                  {{"PID", "PROCESS", "DEVICE", "ROUTE", "I/O", "THROUGHPUT", "TOTAL", "ERRORS",
                    "P50", "P99"}}};
  for (const Process& process : now.visible.processes) {
    if (process.rows.empty()) {
      table.rows.push_back({std::to_string(process.id), base::printable(process.name), "-", "-",
                            "-", "-", base::format_size(0), "0", "-", "-"});
    }
    for (const CounterRow& row : process.rows) {
      table.rows.push_back(cells_of(process, row, now, earlier));
    }
  }
  std::vector<std::string> lines = table.lines(1);
  if (now.visible.processes.empty()) lines = {"No process that you may read is using Headrace"};
  if (now.nvidia_fs) add_module_lines(*now.nvidia_fs, lines);
  for (const std::string& note : now.notes()) lines.push_back("note: " + base::printable(note));
  return lines;
}

/// With `redraws`, the lines replace the `lines_shown` before them.
void show_frame(std::span<const std::string> lines, bool redraws, std::size_t& lines_shown) {
  const std::string text = redraws ? redrawn(lines, lines_shown)
                                   : (lines_shown > 0 ? "\n" : "") + join(lines, "\n") + "\n";
  if (!redraws) lines_shown += lines.size();
  if (std::fputs(text.c_str(), stdout) == EOF) {
    throw base::system_error(errno, "write to standard output");
  }
}

using Seconds = std::chrono::duration<double>;

pid_t parse_process(const std::string& text) {
  const auto id = base::parse_integer<pid_t>(text);
  if (!id || *id <= 0) throw usage_error(fmt::format("{} is not a process id", base::quote(text)));
  return *id;
}

Json json_of(const CounterRow& row) {
  return {{"device", to_string(row.device)},
          {"pci_address", row.pci_address.empty() ? Json{} : Json(row.pci_address)},
          {"route", to_string(row.route)},
          {"direction", transfer::verb(row.direction)},
          {"operations", row.operations},
          {"bytes", row.bytes},
          {"errors", row.errors},
          {"seconds", static_cast<double>(row.nanoseconds) / 1e9},
          {"size_bytes", row.size_bytes},
          {"latency_nanoseconds", row.latency_nanoseconds}};
}

Json json_of(const Sample& sample) {
  Json processes = Json::array();
  for (const Process& process : sample.visible.processes) {
    Json rows = Json::array();
    for (const CounterRow& row : process.rows) rows.push_back(json_of(row));
    processes.push_back({{"pid", process.id}, {"name", process.name}, {"counters", rows}});
  }
  Json nvidia_fs;
  if (sample.nvidia_fs) {
    nvidia_fs = {{"counters", sample.nvidia_fs->counters}, {"gpus", sample.nvidia_fs->gpus}};
  }
  return {{"processes", processes}, {"nvidia_fs", nvidia_fs}, {"notes", sample.notes()}};
}

class Stats final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("stats", "Show live throughput and latency of processes that use Headrace",
               "  headrace stats\n  headrace stats 4242 --json\n"
               "  headrace stats --prometheus > headrace.prom");
    flags.details =
        "The first table has no throughput, and its latencies are since the process\n"
        "started. A latency is the upper end of its power-of-two bucket. Given a PID, the\n"
        "command fails if that process publishes nothing, and exits with 0 when it ends.\n"
        "A process is not seen if it cannot call memfd_create. The counters of nvidia-fs\n"
        "cover all processes and miss P2PDMA.\n";
    flags.option("PID", "", "The process to watch (default: all that you may read)",
                 [this](const std::string& text) { process_ = parse_process(text); });
    flags.option("--interval", "SECONDS", "The time between updates (default: 1)",
                 [this](const std::string& text) {
                   interval_ = Seconds{parse_seconds("--interval", text, 0.01)};
                 });
    flags.number("--count", count_, 1, endless,
                 "Stop after N tables (default: never on a terminal or with --interval, else 1)");
    flags.toggle("--prometheus", prometheus_, "Print the counters in Prometheus's text format");
    flags.json(json_);
  }

  void check() override {
    if (json_ && prometheus_) throw usage_error("--json and --prometheus exclude each other");
    if ((json_ || prometheus_) && (interval_ || count_ > 0)) {
      throw usage_error(
          "--json and --prometheus print once, so they take no --interval or --count");
    }
  }

  [[nodiscard]] int run() const override {
    const Sample first = sample();
    if (json_) {
      print_json(json_of(first));
    } else if (prometheus_) {
      fmt::print("{}", prometheus_text(first.visible.processes, first.nvidia_fs));
    } else {
      watch(first);
    }
    return done;
  }

 private:
  static constexpr unsigned endless = std::numeric_limits<unsigned>::max();

  [[nodiscard]] Sample sample() const {
    return {.time = base::Clock::now(),
            .visible = process_ ? ProcessList{.processes = {read_process(*process_)}}
                                : read_all_processes(),
            .nvidia_fs = read_nvidia_fs(platform::SystemFiles{})};
  }

  void watch(Sample now) const {
    const bool is_terminal = ::isatty(STDOUT_FILENO) != 0;
    const unsigned count = count_ > 0 ? count_ : is_terminal || interval_ ? endless : 1;
    const bool redraws = is_terminal && count > 1;
    std::size_t lines_shown = 0;
    // Each frame is one write, so that Ctrl-C cannot leave the terminal without wrapping.
    std::setvbuf(stdout, nullptr, _IONBF, 0);
    show_frame(stats_table(now, std::nullopt), redraws, lines_shown);
    for (unsigned shown = 1; shown < count; ++shown) {
      std::this_thread::sleep_for(interval_.value_or(Seconds{1}));
      const std::optional earlier = std::move(now);
      try {
        now = sample();
      } catch (const Error& error) {
        if (!process_ || error.code() != ErrorCode::not_found) throw;
        return fmt::print("Process {} has ended\n", *process_);
      }
      show_frame(stats_table(now, earlier), redraws, lines_shown);
    }
  }

  std::optional<pid_t> process_;
  std::optional<Seconds> interval_;
  unsigned count_ = 0;  // Not given.
  bool prometheus_ = false;
  bool json_ = false;
};

}  // namespace

}  // namespace headrace::cli::stats

std::unique_ptr<headrace::cli::Command> headrace::cli::stats_command() {
  return std::make_unique<stats::Stats>();
}
