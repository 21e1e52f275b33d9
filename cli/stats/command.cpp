#include "command.hpp"

#include <unistd.h>

#include <charconv>
#include <limits>
#include <thread>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "output.hpp"
#include "stats/prometheus.hpp"
#include "stats/view.hpp"
#include "transfer/request/request.hpp"

namespace headrace::cli {
namespace {

using Seconds = std::chrono::duration<double>;

pid_t parse_process(const std::string& text) {
  const auto id = base::parse_integer<pid_t>(text);
  if (!id || *id <= 0) throw usage_error(fmt::format("{} is not a process id", base::quote(text)));
  return *id;
}

Seconds parse_interval(std::string_view text) {
  double seconds = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), seconds);
  if (error == std::errc{} && stop == text.end() && seconds >= 0.01 && seconds <= 3600) {
    return Seconds{seconds};
  }
  throw usage_error(
      fmt::format("--interval takes seconds from 0.01 to 3600, not {}", base::quote(text)));
}

Json json_of(const monitor::Row& row) {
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
  for (const monitor::Process& process : sample.census.processes) {
    Json rows = Json::array();
    for (const monitor::Row& row : process.rows) rows.push_back(json_of(row));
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
    flags.name("stats", "Show live counters of the processes that use Headrace",
               "  headrace stats\n  headrace stats 4242 --json\n"
               "  headrace stats --prometheus > headrace.prom");
    flags.option("PID", "", "One process. By default all that may be read",
                 [this](const std::string& text) { process_ = parse_process(text); });
    flags.option("--interval", "SECONDS", "The time between two tables; by default 1",
                 [this](const std::string& text) { interval_ = parse_interval(text); });
    flags.number(
        "--count", count_, 1, endless,
        "Stop after so many tables. By default 1, but never on a terminal or with --interval");
    flags.toggle("--prometheus", prometheus_, "Print Prometheus's text format");
    flags.json(json_);
  }

  void check() override {
    if (json_ && prometheus_) throw usage_error("--json and --prometheus exclude each other");
    if ((json_ || prometheus_) && (interval_ || count_ > 0)) {
      throw usage_error("--json and --prometheus print once, so take no --interval or --count");
    }
  }

  [[nodiscard]] int run() const override {
    const Sample first = sample();
    if (json_) {
      print_json(json_of(first));
    } else if (prometheus_) {
      fmt::print("{}", monitor::prometheus_text(first.census.processes, first.nvidia_fs));
    } else {
      watch(first);
    }
    return done;
  }

 private:
  static constexpr unsigned endless = std::numeric_limits<unsigned>::max();

  [[nodiscard]] Sample sample() const {
    return {.time = base::Clock::now(),
            .census = process_ ? monitor::Census{.processes = {monitor::read_process(*process_)}}
                               : monitor::take_census(),
            .nvidia_fs = monitor::read_nvidia_fs(platform::SystemFiles{})};
  }

  void watch(Sample now) const {
    const bool is_terminal = ::isatty(STDOUT_FILENO) != 0;
    const unsigned count = count_ > 0 ? count_ : is_terminal || interval_ ? endless : 1;
    Screen screen{is_terminal && count > 1};
    screen.show(stats_table(now, std::nullopt));
    for (unsigned shown = 1; shown < count; ++shown) {
      std::this_thread::sleep_for(interval_.value_or(Seconds{1}));
      const std::optional earlier = std::move(now);
      try {
        now = sample();
      } catch (const Error& error) {
        if (!process_ || error.code() != ErrorCode::not_found) throw;
        return fmt::print("Process {} has ended\n", *process_);
      }
      screen.show(stats_table(now, earlier));
    }
  }

  std::optional<pid_t> process_;
  std::optional<Seconds> interval_;
  unsigned count_ = 0;  // Not given.
  bool prometheus_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> stats_command() { return std::make_unique<Stats>(); }

}  // namespace headrace::cli
