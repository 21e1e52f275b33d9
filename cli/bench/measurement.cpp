#include "bench/measurement.hpp"

#include <unistd.h>

#include <algorithm>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/clock.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "bench/statistics.hpp"
#include "bench/workload.hpp"
#include "cuda/context.hpp"
#include "platform/limits.hpp"

namespace headrace::bench {
namespace {

void add_to(Report& total, const Report& part) {
  total.bytes += part.bytes;
  total.cached_bytes += part.cached_bytes;
  for (const auto& [route, bytes] : part.routes) total.routes[route] += bytes;
  for (const std::string& note : part.notes) {
    if (std::ranges::count(total.notes, note) == 0) total.notes.push_back(note);
  }
}

/// Makes each request a blocking call of the engine, as a user's thread would.
class EngineChannel final : public Channel {
 public:
  EngineChannel(const File& file, std::span<std::byte> mirror, Report& total)
      : file_{&file}, mirror_{mirror}, total_{&total} {}

  void move(std::span<const Io> batch) override {
    const storage::Range range = batch.front().range;
    const auto memory = mirror_.subspan(range.offset, range.length);
    last_ = batch.front().direction == Direction::read ? file_->read(memory, range.offset)
                                                       : file_->write(memory, range.offset);
  }

  void inspect(std::span<const Io> /*batch*/) override { add_to(*total_, last_); }

 private:
  const File* file_;
  std::span<std::byte> mirror_;
  Report* total_;
  Report last_;
};

/// What this process holds in RAM, but for the page cache's pages that it has mapped.
std::uint64_t private_memory() {
  const std::string status = platform::SystemFiles{}.read("/proc/self/status");
  std::uint64_t kibibytes = 0;
  for (const std::string_view line : base::split(status, '\n')) {
    if (!line.starts_with("RssAnon:")) continue;
    const std::string_view value = line.substr(line.find(':') + 1);
    kibibytes = base::parse_integer<std::uint64_t>(value.substr(0, value.find('k'))).value_or(0);
  }
  return kibibytes * base::kib;
}

std::vector<unsigned> cpus_for(Device device, unsigned threads) {
  if (device.is_host()) return {};
  auto near = platform::cpus_near(platform::SystemFiles{}, cuda::pci_address(device),
                                  platform::allowed_cpus());
  if (near.size() < threads) near.clear();
  return near;
}

Error cannot_run(std::string cause) {
  return Error{{.code = ErrorCode::unsupported, .operation = "measure", .cause = std::move(cause)}};
}

class Trials {
 public:
  Trials(const Workload& workload, std::deque<Rig>& rigs, const MeasurementOptions& options)
      : workload_{workload},
        rigs_{&rigs},
        is_write_{writes(workload.operation)},
        is_cold_{workload.state == State::cold},
        reports_(rigs.size() * workload.threads) {
    const Cache warm_cache = is_write_ ? Cache::keep : Cache::automatic;
    for (Rig& rig : rigs) {
      add_workers(rig, files_.emplace_back(rig.open(
                           Engine{{.threads = workload.threads,
                                   .route = workload.route,
                                   .cache = is_cold_ ? options.cold_cache : warm_cache}})));
    }
  }

  /// Starts threads, pins memory and proves GDS, none of which a later trial should pay for.
  void warm_up(double seconds) {
    for (std::size_t i = 0; is_cold_ && i < files_.size(); ++i) prove_gds(files_[i], (*rigs_)[i]);
    static_cast<void>(run_trial(workers_, {.seconds = seconds, .loops = !is_cold_}));
    std::ranges::fill(reports_, Report{});
  }

  /// Gives its speed.
  double run_one(double seconds) {
    for (Rig& rig : *rigs_) {
      if (is_cold_) static_cast<void>(rig.bring_to(State::cold));
      if (!is_write_) rig.prepare_read();
    }
    for (Worker& worker : workers_) worker.patterns.front().seed += workers_.size();
    // A second pass over cold data would find it in some cache.
    last_ = run_trial(workers_, {.seconds = seconds, .loops = !is_cold_});
    Tally tally = sum(last_.workers);
    cpu_seconds_ += last_.cpu_seconds;
    if (is_write_ && is_cold_) tally.seconds += sync();
    latencies_ += tally.latencies;
    for (std::size_t i = 0; !is_write_ && i < rigs_->size(); ++i) (*rigs_)[i].check_read(moved(i));
    return tally.bytes_per_second();
  }

  /// The different bytes that the last trial moved on a rig.
  [[nodiscard]] std::uint64_t moved(std::size_t rig) const {
    std::uint64_t bytes = 0;
    for (std::size_t i = rig * workload_.threads; i < (rig + 1) * workload_.threads; ++i) {
      bytes += std::min(last_.workers[i].bytes, workers_[i].patterns.front().region.length);
    }
    return bytes;
  }

  [[nodiscard]] Measurement summarise(const std::vector<double>& speeds) const {
    Report total;
    for (const Report& report : reports_) add_to(total, report);
    if (is_cold_ && total.cached_bytes > total.bytes / 100) {
      total.notes.emplace_back("it was partly warm: some requests found their bytes cached");
    }
    if (!is_cold_ && !is_write_ && total.bytes - total.cached_bytes > total.bytes / 100) {
      total.notes.emplace_back("it was partly cold: the kernel dropped some of the file");
    }
    return {.bytes_per_second = median(speeds),
            .noise = noise(speeds),
            .trials = speeds.size(),
            .requests = latencies_.count(),
            .p50_seconds = latencies_.percentile(0.5),
            .p99_seconds = latencies_.percentile(0.99),
            .p999_seconds = latencies_.percentile(0.999),
            .cpu_seconds_per_gb = cpu_seconds_ * 1e9 / static_cast<double>(total.bytes),
            .report = std::move(total)};
  }

 private:
  void add_workers(Rig& rig, const File& file) {
    const auto cpus = cpus_for(rig.pairing().device, workload_.threads);
    for (const storage::Range share :
         share_out({0, rig.memory().size()}, workload_.request_size, workload_.threads)) {
      const Pattern pattern{.region = share,
                            .sizes = {workload_.request_size},
                            .read_percent = is_write_ ? 0U : 100U,
                            .is_random = is_random(workload_.operation),
                            .seed = workers_.size()};
      const auto open = [&file, &rig, &report = reports_[workers_.size()]] {
        return std::make_unique<EngineChannel>(file, rig.memory(), report);
      };
      workers_.push_back({.patterns = {pattern}, .open = open, .cpus = cpus});
    }
  }

  /// Left to itself, an engine tries GDS only when it has met a gigabyte.
  void prove_gds(const File& file, Rig& rig) const try {
    if (workload_.route != Route::automatic || rig.pairing().device.is_host()) return;
    const auto block = rig.memory().first(storage::block_size);
    is_write_ ? file.write(block, 0, {.route = Route::gds})
              : file.read(block, 0, {.route = Route::gds});
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) throw;  // The reports will give the reason.
  }

  /// Gives the seconds until all files are on their disks.
  double sync() {
    const auto start = base::Clock::now();
    const double cpu_before = cpu_seconds();
    for (const Rig& rig : *rigs_) {
      if (::fdatasync(rig.raw().buffered().get()) != 0) {
        throw base::system_error(errno, "sync a scratch file in", rig.pairing().path.native());
      }
    }
    cpu_seconds_ += cpu_seconds() - cpu_before;
    return base::seconds_since(start);
  }

  Workload workload_;
  std::deque<Rig>* rigs_;
  bool is_write_;
  bool is_cold_;
  std::deque<File> files_;
  std::vector<Report> reports_;  // One for each worker.
  std::vector<Worker> workers_;
  Trial last_;
  Latencies latencies_;
  double cpu_seconds_ = 0;
};

void set_up(const Workload& workload, Rig& rig) {
  if (workload.request_size > rig.memory().size() / workload.threads) {
    throw cannot_run(fmt::format("{} bytes are too few for a request by each thread; see --size",
                                 rig.memory().size()));
  }
  if (!rig.bring_to(workload.state)) {
    throw cannot_run(workload.state == State::cold ? "the file lives in memory, or refuses O_DIRECT"
                                                   : "the file does not stay in the page cache");
  }
  if (writes(workload.operation)) rig.prepare_write();
}

}  // namespace

Measurement measure(const Workload& workload, std::deque<Rig>& rigs,
                    const MeasurementOptions& options) {
  for (Rig& rig : rigs) set_up(workload, rig);
  const std::uint64_t memory_before = private_memory();
  std::uint64_t most_memory = memory_before;
  Trials trials{workload, rigs, options};
  trials.warm_up(options.trial_seconds / 4);

  std::vector<double> speeds;
  const auto start = base::Clock::now();
  while (!are_enough(speeds, base::seconds_since(start) >= 6 * options.trial_seconds)) {
    speeds.push_back(trials.run_one(options.trial_seconds));
    most_memory = std::max(most_memory, private_memory());
  }
  // Only once, since reading the file back takes as long as a trial.
  for (std::size_t i = 0; writes(workload.operation) && i < rigs.size(); ++i) {
    rigs[i].check_write(trials.moved(i));
  }
  Measurement result = trials.summarise(speeds);
  result.host_memory_bytes = most_memory - memory_before;
  return result;
}

}  // namespace headrace::bench
