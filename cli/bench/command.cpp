#include "command.hpp"

#include <algorithm>
#include <vector>

#include <fmt/core.h>

#include "base/text.hpp"
#include "bench/print.hpp"
#include "output.hpp"
#include "storage/local/blocks.hpp"

namespace headrace::cli::bench {
namespace {

constexpr std::size_t max_pairings = 64;

/// Declares an option that may repeat, and whose values may be lists with commas.
void declare_list(Flags& flags, const char* name, const char* value, const char* help,
                  std::function<void(std::string_view)> take) {
  flags.repeated(name, value, help, [name, take = std::move(take)](const std::string& text) {
    const auto items = base::split(text, ',');
    if (items.empty()) throw usage_error(fmt::format("{} needs a value", name));
    for (const std::string_view item : items) take(base::trim(item));
  });
}

/// The enumerator whose name, among `names`, is `text`.
template <typename Enum>
Enum parse_name(const char* flag, std::string_view text, std::span<const char* const> names) {
  const std::vector<std::string> choices{names.begin(), names.end()};
  const auto found = std::ranges::find(choices, base::lower_case(text));
  if (found != choices.end()) return static_cast<Enum>(found - choices.begin());
  throw usage_error(
      fmt::format("{} takes {}, not {}", flag, join(choices, " or "), base::quote(text)));
}

std::uint64_t parse_request_size(std::string_view text) {
  const std::uint64_t size = base::parse_size(text);
  if (size > 0 && size % storage::block_size == 0) return size;
  throw usage_error(fmt::format("--request takes multiples of 4KiB, not {}", base::quote(text)));
}

class Bench final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name(
        "bench", "Measure the drive, the page cache and PCIe, and how close Headrace gets",
        "  headrace bench /mnt/data\n"
        "  headrace bench /mnt/data --request 64k,1M,16M --threads 1,4,16 --html > out.html\n"
        "  headrace bench /mnt/nvme0 /mnt/nvme1 --device cuda:0,cuda:1 --compare");
    flags.details =
        "Request sizes are multiples of 4 KiB. The first path goes with the first GPU,\n"
        "and the shorter list repeats. A run has at most 64 files and 2,000 workloads.\n"
        "Writes under 64 KiB go through the page cache even when cold. If no workload can\n"
        "run, the exit status is 1.\n";
    flags.repeated("PATH", "",
                   "Files to read, or folders for a temporary file, measured together (default: .)",
                   [this](const std::string& path) { paths_.push_back(path); });
    declare_list(flags, "--device", "LIST",
                 "auto, host, all (every GPU), or one cuda:N for each path",
                 [this](std::string_view text) { add_device(text); });
    declare_sweep(flags);
    flags.toggle("--compare", is_comparison_,
                 "Compare cold transfers with and without GPUDirect Storage");
    flags.size("--size", options_.size,
               "The bytes to use of each file (default: 1GiB, less on a slow drive)");
    flags.option(
        "--seconds", "N", "The length of each timed trial (default: 0.25)",
        [this](const auto& text) { options_.trial_seconds = parse_seconds("--seconds", text, 0); });
    flags.option("--cache", "auto|keep|bypass",
                 "Whether cold transfers use the page cache (default: bypass)",
                 [this](const auto& text) { options_.cold_cache = parse_cache(text); });
    flags.json(as_json_);
    flags.toggle("--csv", as_csv_, "Print the result as CSV, with a row for each workload");
    flags.toggle("--html", as_html_, "Print the result as an HTML page with plots");
  }

  void check() override {
    Sweep& sweep = options_.sweep;
    if (options_.size.value_or(smallest_file_size) < smallest_file_size) {
      throw usage_error("--size must be at least 1MiB");
    }
    if (int{as_json_} + int{as_csv_} + int{as_html_} > 1) {
      throw usage_error("give only one of --json, --csv and --html");
    }
    if (std::max(paths_.size(), devices_.size()) > max_pairings) {
      throw usage_error(
          fmt::format("at most {} paths or devices can be measured at once", max_pairings));
    }
    const bool has_host = std::ranges::count(devices_, Device::host()) > 0;
    if (has_host && (devices_.size() > 1 || wants_all_gpus_)) {
      throw usage_error("--device takes either the host alone or a list of GPUs");
    }
    if (paths_.empty()) paths_.emplace_back(".");
    if (!is_comparison_) return;
    if (has_host || wants_all_routes_ || !sweep.routes.empty() || !sweep.states.empty()) {
      throw usage_error("--compare needs a GPU, and cannot be combined with --route or --state");
    }
    sweep.routes = {Route::gds, Route::staged};
    sweep.states = {CacheState::cold};
  }

  [[nodiscard]] int run() const override {
    const BenchResults results = measure();
    if (as_json_) {
      print_as_json(results);
    } else if (as_csv_) {
      print_as_csv(results);
    } else if (as_html_) {
      print_as_html(results);
    } else {
      print_tables(results);
    }
    return done;
  }

 private:
  void declare_sweep(Flags& flags) {
    Sweep& sweep = options_.sweep;
    declare_list(flags, "--io", "LIST",
                 "Any of read, write, randread and randwrite (default: the first three)",
                 [&](auto text) {
                   sweep.operations.push_back(parse_name<Operation>("--io", text, operation_names));
                 });
    declare_list(flags, "--state", "LIST",
                 "cold (data on the drive), warm (in the page cache), or both (the default)",
                 [&](auto text) {
                   sweep.states.push_back(parse_name<CacheState>("--state", text, state_names));
                 });
    declare_list(flags, "--request", "SIZES",
                 "The sizes of a request (default: 16MiB, or 4KiB for random I/O)",
                 [&](auto text) { sweep.request_sizes.push_back(parse_request_size(text)); });
    declare_list(
        flags, "--threads", "LIST",
        "Threads for each file (default: 16 if cold, else one per CPU, up to 16)", [&](auto text) {
          sweep.threads.push_back(parse_number("--threads", text, 1, EngineOptions::max_threads));
        });
    declare_list(flags, "--route", "LIST", "The routes to force, or all (default: auto)",
                 [&](auto text) {
                   if (base::lower_case(text) == "all") {
                     wants_all_routes_ = true;
                   } else {
                     sweep.routes.push_back(parse_route(text));
                   }
                 });
  }

  void add_device(std::string_view text) {
    const std::string name = base::lower_case(text);
    if (name == "all") {
      wants_all_gpus_ = true;
    } else if (name != "auto") {
      devices_.push_back(Device::parse(text));
    }
  }

  [[nodiscard]] std::vector<Target> choose_targets() const {
    std::vector<Target> targets;
    for (const Device device : devices_) targets.push_back(choose_target(device));
    // With no GPU at all, asking for the first one gives the reason.
    for (int gpu = 0; wants_all_gpus_ && gpu < std::max(gpu_count(), 1); ++gpu) {
      targets.push_back(choose_target(Device::cuda(gpu)));
    }
    if (!targets.empty()) return targets;
    return {choose_target(is_comparison_ ? std::optional{Device::cuda(0)} : std::nullopt)};
  }

  [[nodiscard]] BenchResults measure() const {
    const std::vector<Target> targets = choose_targets();
    BenchOptions options = options_;
    for (std::size_t i = 0; i < std::max(paths_.size(), targets.size()); ++i) {
      const Target& target = targets[i % targets.size()];
      options.pairings.push_back({paths_[i % paths_.size()], target.device, target.description});
    }
    if (wants_all_routes_) {
      const auto all = targets.front().device.is_host()
                           ? std::vector{Route::host}
                           : std::vector{Route::staged, Route::packed, Route::pinned, Route::gds,
                                         Route::cufile_compat};
      options.sweep.routes.insert(options.sweep.routes.end(), all.begin(), all.end());
    }
    BenchResults results = run_benchmark(options);
    results.is_comparison = is_comparison_;
    const auto& notes = targets.front().notes;
    results.notes.insert(results.notes.begin(), notes.begin(), notes.end());
    return results;
  }

  std::vector<std::string> paths_;
  std::vector<Device> devices_;
  BenchOptions options_;
  bool wants_all_gpus_ = false;
  bool wants_all_routes_ = false;
  bool is_comparison_ = false;
  bool as_json_ = false;
  bool as_csv_ = false;
  bool as_html_ = false;
};

}  // namespace

}  // namespace headrace::cli::bench

std::unique_ptr<headrace::cli::Command> headrace::cli::bench_command() {
  return std::make_unique<bench::Bench>();
}
