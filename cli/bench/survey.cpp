#include "bench/survey.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/clock.hpp"
#include "base/text.hpp"
#include "bench/ceilings.hpp"
#include "bench/parallel.hpp"
#include "bench/statistics.hpp"
#include "platform/gds_support.hpp"
#include "platform/limits.hpp"

namespace headrace::bench {
namespace {

ScratchFile::Naming naming_for(const SurveyOptions& options) {
  const bool may_use_cufile = !options.pairings.front().device.is_host() &&
                              (std::ranges::count(options.sweep.routes, Route::cufile_compat) > 0 ||
                               !platform::gds_obstacle(platform::SystemFiles{}));
  return may_use_cufile ? ScratchFile::Naming::named : ScratchFile::Naming::nameless;
}

bool has_hole(const storage::OpenFile& file, std::uint64_t size) {
  make_cold(file);  // Cached zeros would pass for data.
  const off_t hole = ::lseek(file.buffered().get(), 0, SEEK_HOLE);
  return hole >= 0 && static_cast<std::uint64_t>(hole) < size;
}

/// The speed of `count` things that move the same number of bytes at once, until the last is done.
template <typename Speed>
double together(std::size_t count, const Speed& speed_of) {
  std::vector<double> speeds(count);
  time_in_parallel(static_cast<unsigned>(count), count, 1, [&](unsigned, storage::Range one) {
    speeds[one.offset] = speed_of(one.offset);
  });
  return static_cast<double>(count) * std::ranges::min(speeds);
}

class Surveyor {
 public:
  explicit Surveyor(const SurveyOptions& options) : options_{&options} {
    const auto naming = naming_for(options);
    for (const Pairing& pairing : options.pairings) rigs_.emplace_back(pairing, naming);
  }

  Survey run() && {
    refuse_writes_to_users_files();
    options_->on_stage("setting up");
    result_.bytes = choose_size();
    const auto workloads = expand(options_->sweep, {.file_size = result_.bytes,
                                                    .cpus = cpus_,
                                                    .may_write = all(&Rig::is_scratch),
                                                    .has_disk = all(&Rig::has_disk)});
    for (Rig& rig : rigs_) rig.reserve(result_.bytes);
    note_what_is_left_out();
    note_holes();
    // This ceiling spoils the files, so it cannot wait until it is needed.
    if (all(&Rig::has_disk) && std::ranges::any_of(workloads, is_cold_write)) disk_write();
    for (Rig& rig : rigs_) rig.fill_file();
    for (Rig& rig : rigs_) rig.learn_file();
    for (const Workload& workload : workloads) add_result(workload, workloads.size());
    if (auto doubt = doubt_about(result_.results)) result_.notes.push_back(std::move(*doubt));

    if (std::ranges::any_of(result_.results, is_measured)) return std::move(result_);
    throw Error{{.code = ErrorCode::unsupported,
                 .operation = "measure",
                 .path = rigs_.front().pairing().path,
                 .cause = result_.results.front().refusal}};
  }

 private:
  static bool is_cold_write(const Workload& workload) {
    return writes(workload.operation) && workload.state == State::cold;
  }

  static bool is_measured(const Result& result) { return result.measurement.has_value(); }

  template <typename Property>
  [[nodiscard]] bool all(Property property) const {
    return std::ranges::all_of(rigs_, property);
  }

  void refuse_writes_to_users_files() const {
    if (all(&Rig::is_scratch) || std::ranges::none_of(options_->sweep.operations, writes)) return;
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "measure writes to",
                 .path = std::ranges::find_if_not(rigs_, &Rig::is_scratch)->pairing().path,
                 .cause = "only scratch files are ever written",
                 .hint = "Name a folder"}};
  }

  void note_what_is_left_out() {
    if (options_->sweep.operations.empty() && !all(&Rig::is_scratch)) {
      result_.notes.emplace_back("no writes were measured: they need a folder for a scratch file");
    }
    if (options_->sweep.states.empty() && !all(&Rig::has_disk)) {
      result_.notes.emplace_back(
          "no disk was measured: the file lives in memory, or refuses O_DIRECT");
    }
  }

  void note_holes() {
    for (const Rig& rig : rigs_) {
      if (rig.is_scratch() || !rig.has_disk() || !has_hole(rig.raw(), result_.bytes)) continue;
      result_.notes.push_back(fmt::format(
          "{} has parts that were never written, which no disk reads, so cold figures are too high",
          base::quote(rig.pairing().path.native())));
    }
  }

  /// What the disks move in half a second, so that slow ones do not make the survey long.
  std::uint64_t default_size(std::uint64_t most) {
    constexpr std::uint64_t sample = 64 * base::mib;
    most = std::min<std::uint64_t>(most, base::gib);
    if (const auto available = platform::available_memory(platform::SystemFiles{})) {
      most = std::min(most, std::bit_floor(*available / 4 / rigs_.size()));
    }
    if (most <= sample || !all(&Rig::has_disk)) return most;
    const double speed = together(rigs_.size(), [&](std::size_t i) {
      return (rigs_[i].is_scratch() ? disk_write_speed : disk_read_speed)(rigs_[i].raw(), sample);
    });
    const std::uint64_t each = static_cast<std::uint64_t>(speed / 2) / rigs_.size();
    return std::clamp(std::bit_floor(each), sample / 2, most);
  }

  std::uint64_t choose_size() {
    std::uint64_t size = options_->size.value_or(base::gib);
    for (const Rig& rig : rigs_) {
      if (!rig.is_scratch()) size = std::min(size, rig.raw().version().size);
      if (size >= smallest_survey) continue;
      throw Error{{.code = ErrorCode::invalid_argument,
                   .operation = "measure",
                   .path = rig.pairing().path,
                   .cause = fmt::format("{} bytes are too few to time", size),
                   .hint = "Use at least 1 MiB"}};
    }
    return base::align_down(options_->size ? size : default_size(size), storage::block_size);
  }

  template <typename Speed>
  [[nodiscard]] double on_all_files(const Speed& speed) const {
    return together(rigs_.size(),
                    [&](std::size_t i) { return speed(rigs_[i].raw(), result_.bytes); });
  }

  /// Measures it only the first time.
  template <typename Speed>
  Ceiling add_ceiling(const std::string& name, const Speed& speed) {
    const auto known = std::ranges::find(result_.ceilings, name, &Ceiling::name);
    if (known != result_.ceilings.end()) return *known;
    options_->on_stage(fmt::format("the ceiling {}", name));
    std::vector<double> speeds;
    const auto start = base::Clock::now();
    const double seconds = 4 * options_->measurement.trial_seconds;
    while (!are_enough(speeds, base::seconds_since(start) >= seconds)) speeds.push_back(speed());
    return result_.ceilings.emplace_back(Ceiling{name, median(speeds), noise(speeds)});
  }

  Ceiling disk_write() {
    return add_ceiling("disk-write", [&] { return on_all_files(disk_write_speed); });
  }

  Ceiling link() {
    std::vector<Device> gpus;
    for (const Pairing& pairing : options_->pairings) {
      if (std::ranges::count(gpus, pairing.device) == 0) gpus.push_back(pairing.device);
    }
    return add_ceiling("link", [&] {
      return together(gpus.size(),
                      [&](std::size_t i) { return link_speed(gpus[i], result_.bytes); });
    });
  }

  /// What storage gives at random depends on the requests, so it is asked the workload's own.
  Ceiling random_reads_like(const Workload& workload) {
    const bool is_cold = workload.state == State::cold;
    const RandomReads reads{workload.request_size, workload.threads,
                            options_->measurement.trial_seconds, is_cold};
    const auto speed = [&](const storage::OpenFile& file, std::uint64_t size) {
      return random_read_speed(file, size, reads);
    };
    return add_ceiling(fmt::format("{}-randread-{}k-x{}", is_cold ? "disk" : "page-cache",
                                   reads.request_size / base::kib, reads.threads),
                       [&] { return on_all_files(speed); });
  }

  Ceiling storage_for(const Workload& workload) {
    if (is_cold_write(workload)) return disk_write();
    if (workload.operation == Operation::random_read) return random_reads_like(workload);
    if (workload.state == State::cold) {
      return add_ceiling("disk-read", [&] {
        for (const Rig& rig : rigs_) make_cold(rig.raw());
        return on_all_files(disk_read_speed);
      });
    }
    const unsigned threads = std::clamp(cpus_ / static_cast<unsigned>(rigs_.size()), 1U, 16U);
    return add_ceiling("page-cache", [&] {
      for (Rig& rig : rigs_) static_cast<void>(rig.bring_to(State::warm));
      return on_all_files([&](const storage::OpenFile& file, std::uint64_t size) {
        return page_cache_speed(file, size, threads);
      });
    });
  }

  void add_result(const Workload& workload, std::size_t total) {
    Result& result = result_.results.emplace_back(Result{.workload = workload});
    options_->on_stage(fmt::format("{} of {}, {} {}", result_.results.size(), total,
                                   name_of(workload.state), name_of(workload.operation)));
    try {
      result.measurement = measure(workload, rigs_, options_->measurement);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unsupported) throw;
      result.refusal = error.details().cause;
      // One file may have been written before another was refused.
      for (std::size_t i = 0; writes(workload.operation) && i < rigs_.size(); ++i) {
        rigs_[i].learn_file();
      }
      return;
    }
    result.limit = storage_for(workload);
    if (options_->pairings.front().device.is_host()) return;
    result.limit = std::ranges::min({result.limit, link()}, {}, &Ceiling::bytes_per_second);
  }

  const SurveyOptions* options_;
  unsigned cpus_ = platform::usable_cpus(platform::SystemFiles{});
  std::deque<Rig> rigs_;
  Survey result_;
};

}  // namespace

std::optional<std::string> doubt_about(std::span<const Result> results) {
  const auto count = std::ranges::count_if(results, [](const Result& result) {
    return result.measurement && (std::max(result.measurement->noise, result.limit.noise) > 0.2 ||
                                  result.share_of_limit() > 1.2);
  });
  if (count == 0) return std::nullopt;
  return fmt::format(
      "{} of {} workloads had over 20% of noise, or beat their ceiling by as much: the machine may "
      "be busy, or --size or --seconds too small",
      count, results.size());
}

Survey survey(const SurveyOptions& options) { return Surveyor{options}.run(); }

}  // namespace headrace::bench
