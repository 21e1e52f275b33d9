#include "bench/benchmark.hpp"

#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <ctime>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/clock.hpp"
#include "base/text.hpp"
#include "bench/hardware_limits.hpp"
#include "bench/trial.hpp"
#include "output.hpp"
#include "platform/gds_support.hpp"
#include "platform/limits.hpp"

namespace headrace::cli::bench {
namespace {

Scratch::Kind scratch_kind_for(const BenchOptions& options) {
  const bool may_use_cufile = !options.pairings.front().device.is_host() &&
                              (std::ranges::count(options.sweep.routes, Route::cufile_compat) > 0 ||
                               !platform::gds_obstacle(platform::SystemFiles{}));
  return may_use_cufile ? Scratch::Kind::file : Scratch::Kind::nameless_file;
}

bool has_hole(const storage::OpenFile& file, std::uint64_t size) {
  make_cold(file);  // Cached zeros would pass for data.
  const off_t hole = ::lseek(file.buffered().get(), 0, SEEK_HOLE);
  return hole >= 0 && static_cast<std::uint64_t>(hole) < size;
}

/// The total throughput of `count` equal transfers that run at once, until the last is done.
template <typename Speed>
double combined_speed(std::size_t count, const Speed& speed_of) {
  std::vector<double> speeds(count);
  time_in_parallel(static_cast<unsigned>(count), count, 1, [&](unsigned, storage::Range one) {
    speeds[one.offset] = speed_of(one.offset);
  });
  return static_cast<double>(count) * std::ranges::min(speeds);
}

class Benchmark {
 public:
  explicit Benchmark(const BenchOptions& options) : options_{&options} {
    const auto kind = scratch_kind_for(options);
    for (const Pairing& pairing : options.pairings) mirrors_.emplace_back(pairing, kind);
  }

  BenchResults run() && {
    describe_machine();
    refuse_writes_to_users_files();
    status_.show("Setting up");
    results_.bytes = choose_size();
    const auto workloads = expand(options_->sweep, {.file_size = results_.bytes,
                                                    .cpus = results_.cpus,
                                                    .may_write = all(&MirroredFile::is_scratch),
                                                    .has_disk = all(&MirroredFile::has_disk)});
    for (MirroredFile& mirror : mirrors_) mirror.reserve(results_.bytes);
    note_what_is_left_out();
    note_holes();
    // Measuring this limit overwrites the files, so it comes before they are filled.
    if (all(&MirroredFile::has_disk) && std::ranges::any_of(workloads, is_cold_write)) disk_write();
    for (MirroredFile& mirror : mirrors_) mirror.fill_file();
    for (MirroredFile& mirror : mirrors_) mirror.checksum_file();
    for (const Workload& workload : workloads) add_result(workload, workloads.size());
    if (auto doubt = noise_warning(results_.workloads)) results_.notes.push_back(std::move(*doubt));

    if (std::ranges::any_of(results_.workloads, is_measured)) return std::move(results_);
    throw Error{{.code = ErrorCode::unsupported,
                 .operation = "measure",
                 .path = mirrors_.front().pairing().path,
                 .cause = results_.workloads.front().refusal}};
  }

 private:
  static bool is_cold_write(const Workload& workload) {
    return writes(workload.operation) && workload.state == CacheState::cold;
  }

  static bool is_measured(const WorkloadResult& result) { return result.measurement.has_value(); }

  template <typename Property>
  [[nodiscard]] bool all(Property property) const {
    return std::ranges::all_of(mirrors_, property);
  }

  void describe_machine() {
    results_.pairings = options_->pairings;
    for (Pairing& pairing : results_.pairings) identify_storage(pairing);
    utsname system{};
    results_.host = ::uname(&system) == 0 ? system.nodename : "unknown";
    const std::time_t now = std::time(nullptr);
    std::array<char, 32> date{};
    results_.date.assign(date.data(),
                         std::strftime(date.data(), date.size(), "%FT%TZ", std::gmtime(&now)));
    results_.cpus = platform::usable_cpus(platform::SystemFiles{});
  }

  void refuse_writes_to_users_files() const {
    if (all(&MirroredFile::is_scratch) || std::ranges::none_of(options_->sweep.operations, writes))
      return;
    throw Error{
        {.code = ErrorCode::invalid_argument,
         .operation = "measure writes to",
         .path = std::ranges::find_if_not(mirrors_, &MirroredFile::is_scratch)->pairing().path,
         .cause = "bench writes only scratch files, never yours",
         .hint = "Give a folder instead of a file"}};
  }

  void note_what_is_left_out() {
    if (options_->sweep.operations.empty() && !all(&MirroredFile::is_scratch)) {
      results_.notes.emplace_back(
          "no writes were measured: give a folder instead of a file for that");
    }
    if (options_->sweep.states.empty() && !all(&MirroredFile::has_disk)) {
      results_.notes.emplace_back(
          "the drive was not measured: the file system is in RAM, or does not support O_DIRECT");
    }
  }

  void note_holes() {
    for (const MirroredFile& mirror : mirrors_) {
      if (mirror.is_scratch() || !mirror.has_disk() || !has_hole(mirror.raw(), results_.bytes))
        continue;
      results_.has_holes = true;
      results_.notes.push_back(
          fmt::format("{} has holes that were never written. Reading those skips the drive, so the "
                      "cold results are too high",
                      base::quote(mirror.pairing().path.native())));
    }
  }

  /// As many bytes as the drives move in half a second, so that slow drives do not take long.
  std::uint64_t default_size(std::uint64_t most) {
    constexpr std::uint64_t sample = 64 * base::mib;
    most = std::min<std::uint64_t>(most, base::gib);
    if (const auto available = platform::available_memory(platform::SystemFiles{})) {
      most = std::min(most, std::bit_floor(*available / 4 / mirrors_.size()));
    }
    if (most <= sample || !all(&MirroredFile::has_disk)) return most;
    const double speed = combined_speed(mirrors_.size(), [&](std::size_t i) {
      return (mirrors_[i].is_scratch() ? disk_write_speed : disk_read_speed)(mirrors_[i].raw(),
                                                                             sample);
    });
    const std::uint64_t each = static_cast<std::uint64_t>(speed / 2) / mirrors_.size();
    return std::clamp(std::bit_floor(each), sample / 2, most);
  }

  std::uint64_t choose_size() {
    std::uint64_t size = options_->size.value_or(base::gib);
    for (const MirroredFile& mirror : mirrors_) {
      if (!mirror.is_scratch()) size = std::min(size, mirror.raw().version().size);
      if (size >= smallest_file_size) continue;
      throw Error{
          {.code = ErrorCode::invalid_argument,
           .operation = "measure",
           .path = mirror.pairing().path,
           .cause = fmt::format("the file has only {} bytes, which is too small to measure", size),
           .hint = "Use at least 1 MiB"}};
    }
    return base::align_down(options_->size ? size : default_size(size), storage::block_size);
  }

  template <typename Speed>
  [[nodiscard]] double on_all_files(const Speed& speed) const {
    return combined_speed(mirrors_.size(),
                          [&](std::size_t i) { return speed(mirrors_[i].raw(), results_.bytes); });
  }

  /// Measures a limit, unless it has been measured already.
  template <typename Speed>
  HardwareLimit measure_limit(const std::string& name, const Speed& speed) {
    const auto known = std::ranges::find(results_.limits, name, &HardwareLimit::name);
    if (known != results_.limits.end()) return *known;
    status_.show(fmt::format("Measuring the hardware limit {}", name));
    std::vector<double> speeds;
    const auto start = base::Clock::now();
    const double seconds = 4 * options_->trial_seconds;
    while (!are_enough(speeds, base::seconds_since(start) >= seconds)) speeds.push_back(speed());
    return results_.limits.emplace_back(HardwareLimit{name, median(speeds), noise(speeds)});
  }

  HardwareLimit disk_write() {
    return measure_limit("disk-write", [&] { return on_all_files(disk_write_speed); });
  }

  HardwareLimit link() {
    std::vector<Device> gpus;
    for (const Pairing& pairing : options_->pairings) {
      if (std::ranges::count(gpus, pairing.device) == 0) gpus.push_back(pairing.device);
    }
    return measure_limit("link", [&] {
      return combined_speed(gpus.size(),
                            [&](std::size_t i) { return link_speed(gpus[i], results_.bytes); });
    });
  }

  /// The limit of random reads depends on their size and threads, so it uses the workload's.
  HardwareLimit random_reads_like(const Workload& workload) {
    const bool is_cold = workload.state == CacheState::cold;
    const auto speed = [&](const storage::OpenFile& file, std::uint64_t size) {
      return random_read_speed(file, size, workload, options_->trial_seconds);
    };
    return measure_limit(fmt::format("{}-randread-{}k-x{}", is_cold ? "disk" : "page-cache",
                                     workload.request_size / base::kib, workload.threads),
                         [&] { return on_all_files(speed); });
  }

  HardwareLimit storage_for(const Workload& workload) {
    if (is_cold_write(workload)) return disk_write();
    if (workload.operation == Operation::random_read) return random_reads_like(workload);
    if (workload.state == CacheState::cold) {
      return measure_limit("disk-read", [&] {
        for (const MirroredFile& mirror : mirrors_) make_cold(mirror.raw());
        return on_all_files(disk_read_speed);
      });
    }
    const unsigned threads =
        std::clamp(results_.cpus / static_cast<unsigned>(mirrors_.size()), 1U, 16U);
    return measure_limit("page-cache", [&] {
      for (MirroredFile& mirror : mirrors_)
        static_cast<void>(mirror.set_cache_state(CacheState::warm));
      return on_all_files([&](const storage::OpenFile& file, std::uint64_t size) {
        return page_cache_speed(file, size, threads);
      });
    });
  }

  void add_result(const Workload& workload, std::size_t total) {
    WorkloadResult& result = results_.workloads.emplace_back(WorkloadResult{.workload = workload});
    status_.show(fmt::format("Measuring {} of {}, {} {}", results_.workloads.size(), total,
                             name_of(workload.state), name_of(workload.operation)));
    try {
      result.measurement = measure(workload, mirrors_, *options_);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unsupported) throw;
      result.refusal = error.details().cause;
      // One file may have been written before another was refused.
      for (std::size_t i = 0; writes(workload.operation) && i < mirrors_.size(); ++i) {
        mirrors_[i].checksum_file();
      }
      return;
    }
    result.limit = storage_for(workload);
    if (options_->pairings.front().device.is_host()) return;
    result.limit = std::ranges::min({result.limit, link()}, {}, &HardwareLimit::bytes_per_second);
  }

  const BenchOptions* options_;
  StatusLine status_;
  std::deque<MirroredFile> mirrors_;
  BenchResults results_;
};

}  // namespace

std::optional<std::string> noise_warning(std::span<const WorkloadResult> results) {
  const auto count = std::ranges::count_if(results, [](const WorkloadResult& result) {
    return result.measurement &&
           (std::max(result.measurement->noise, result.limit.noise) > tolerated_error ||
            result.share_of_limit() > 1 + tolerated_error);
  });
  if (count == 0) return std::nullopt;
  return fmt::format(
      "{} of {} workloads varied by over 20%, or exceeded their hardware limit by over 20%. The "
      "machine may be busy, or --size or --seconds too small",
      count, results.size());
}

BenchResults run_benchmark(const BenchOptions& options) { return Benchmark{options}.run(); }

}  // namespace headrace::cli::bench
