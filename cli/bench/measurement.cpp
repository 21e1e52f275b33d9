#include <algorithm>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/clock.hpp"
#include "bench/benchmark.hpp"
#include "bench/trial.hpp"
#include "cuda/context.hpp"
#include "doctor/text.hpp"
#include "output.hpp"
#include "platform/limits.hpp"

namespace headrace::cli::bench {
namespace {

void add_to(Report& total, const Report& part) {
  total.bytes += part.bytes;
  total.stored_bytes += part.stored_bytes;
  total.cached_bytes += part.cached_bytes;
  for (const auto& [route, bytes] : part.routes) total.routes[route] += bytes;
  add_new_notes(total.notes, part.notes);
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

/// The RAM that this process uses, without mapped pages of the page cache.
std::uint64_t private_memory() {
  const std::string status = platform::SystemFiles{}.read("/proc/self/status");
  const std::string size = doctor::field(status, "RssAnon:").value_or("");
  return base::parse_integer<std::uint64_t>(size.substr(0, size.find('k'))).value_or(0) * base::kib;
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
  Trials(const Workload& workload, std::deque<MirroredFile>& mirrors, const BenchOptions& options)
      : workload_{workload},
        mirrors_{&mirrors},
        is_write_{writes(workload.operation)},
        is_cold_{workload.state == CacheState::cold},
        reports_(mirrors.size() * workload.threads) {
    const Cache warm_cache = is_write_ ? Cache::keep : Cache::automatic;
    for (MirroredFile& mirror : mirrors) {
      add_workers(mirror, files_.emplace_back(mirror.open(
                              Engine{{.threads = workload.threads,
                                      .route = workload.route,
                                      .cache = is_cold_ ? options.cold_cache : warm_cache}})));
    }
  }

  /// Starts threads, pins memory and proves GDS, none of which a later trial should pay for.
  void warm_up(double seconds) {
    for (std::size_t i = 0; is_cold_ && i < files_.size(); ++i)
      prove_gds(files_[i], (*mirrors_)[i]);
    static_cast<void>(run_trial(workers_, {.seconds = seconds, .loops = !is_cold_}));
    std::ranges::fill(reports_, Report{});
  }

  /// Runs one trial, and returns its throughput.
  double run_one(double seconds) {
    for (MirroredFile& mirror : *mirrors_) {
      if (is_cold_) static_cast<void>(mirror.set_cache_state(CacheState::cold));
      if (!is_write_) mirror.prepare_read();
    }
    for (Worker& worker : workers_) worker.patterns.front().seed += workers_.size();
    // A second pass over cold data would find it in some cache.
    last_ = run_trial(workers_, {.seconds = seconds, .loops = !is_cold_});
    WorkerTotals totals = sum(last_.workers);
    cpu_seconds_ += last_.cpu_seconds;
    if (is_write_ && is_cold_) totals.seconds += sync();
    latencies_ += totals.latencies;
    for (std::size_t i = 0; !is_write_ && i < mirrors_->size(); ++i)
      (*mirrors_)[i].check_read(moved(i));
    return totals.bytes_per_second();
  }

  /// The bytes of one file that the last trial moved, not counting repeats.
  [[nodiscard]] std::uint64_t moved(std::size_t mirror) const {
    std::uint64_t bytes = 0;
    for (std::size_t i = mirror * workload_.threads; i < (mirror + 1) * workload_.threads; ++i) {
      bytes += std::min(last_.workers[i].bytes, workers_[i].patterns.front().region.length);
    }
    return bytes;
  }

  [[nodiscard]] Measurement summarise(const std::vector<double>& speeds) const {
    Report total;
    for (const Report& report : reports_) add_to(total, report);
    if (is_cold_ && total.cached_bytes > total.bytes / 100) {
      total.notes.emplace_back("some of the data was already in the page cache");
    }
    if (!is_cold_ && !is_write_ && total.bytes - total.cached_bytes > total.bytes / 100) {
      total.notes.emplace_back("the kernel dropped part of the file from the page cache");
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
  void add_workers(MirroredFile& mirror, const File& file) {
    const auto cpus = cpus_for(mirror.pairing().device, workload_.threads);
    for (const storage::Range share :
         share_out({0, mirror.memory().size()}, workload_.request_size, workload_.threads)) {
      const Pattern pattern{.region = share,
                            .sizes = {workload_.request_size},
                            .read_percent = is_write_ ? 0U : 100U,
                            .is_random = is_random(workload_.operation),
                            .seed = workers_.size()};
      const auto open = [&file, &mirror, &report = reports_[workers_.size()]] {
        return std::make_unique<EngineChannel>(file, mirror.memory(), report);
      };
      workers_.push_back({.patterns = {pattern}, .open = open, .cpus = cpus});
    }
  }

  /// Unless GDS is forced once, an engine tries it only after a gigabyte of transfers.
  void prove_gds(const File& file, MirroredFile& mirror) const try {
    if (workload_.route != Route::automatic || mirror.pairing().device.is_host()) return;
    const auto block = mirror.memory().first(storage::block_size);
    is_write_ ? file.write(block, 0, {.route = Route::gds})
              : file.read(block, 0, {.route = Route::gds});
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unsupported) throw;  // The reports will give the reason.
  }

  /// Returns the seconds until all files are on their disks.
  double sync() {
    const auto start = base::Clock::now();
    const double cpu_before = cpu_seconds();
    for (const MirroredFile& mirror : *mirrors_) sync_file(mirror.raw());
    cpu_seconds_ += cpu_seconds() - cpu_before;
    return base::seconds_since(start);
  }

  Workload workload_;
  std::deque<MirroredFile>* mirrors_;
  bool is_write_;
  bool is_cold_;
  std::deque<File> files_;
  std::vector<Report> reports_;  // One for each worker.
  std::vector<Worker> workers_;
  Trial last_;
  Latencies latencies_;
  double cpu_seconds_ = 0;
};

void set_up(const Workload& workload, MirroredFile& mirror) {
  if (workload.request_size > mirror.memory().size() / workload.threads) {
    throw cannot_run(fmt::format("{} bytes are not enough for one request per thread; raise --size",
                                 mirror.memory().size()));
  }
  if (!mirror.set_cache_state(workload.state)) {
    throw cannot_run(workload.state == CacheState::cold
                         ? "the file system is in RAM, or does not support O_DIRECT"
                         : "the file does not stay in the page cache");
  }
  if (writes(workload.operation)) mirror.prepare_write();
}

}  // namespace

Measurement measure(const Workload& workload, std::deque<MirroredFile>& mirrors,
                    const BenchOptions& options) {
  for (MirroredFile& mirror : mirrors) set_up(workload, mirror);
  const std::uint64_t memory_before = private_memory();
  std::uint64_t most_memory = memory_before;
  Trials trials{workload, mirrors, options};
  trials.warm_up(options.trial_seconds / 4);

  std::vector<double> speeds;
  const auto start = base::Clock::now();
  while (!are_enough(speeds, base::seconds_since(start) >= 6 * options.trial_seconds)) {
    speeds.push_back(trials.run_one(options.trial_seconds));
    most_memory = std::max(most_memory, private_memory());
  }
  // Writes are checked only once, since reading the file back takes as long as a trial.
  for (std::size_t i = 0; writes(workload.operation) && i < mirrors.size(); ++i) {
    mirrors[i].check_write(trials.moved(i));
  }
  Measurement result = trials.summarise(speeds);
  result.host_memory_bytes = most_memory - memory_before;
  return result;
}

}  // namespace headrace::cli::bench
