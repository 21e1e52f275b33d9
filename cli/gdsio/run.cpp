#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <deque>
#include <filesystem>
#include <set>
#include <tuple>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/system_error.hpp"
#include "cuda/context.hpp"
#include "cuda/cufile.hpp"
#include "gdsio/channel.hpp"
#include "gdsio/settings.hpp"
#include "platform/gds_support.hpp"
#include "platform/limits.hpp"
#include "transfer/gds/probe.hpp"

namespace headrace::cli::gdsio {
namespace {

using bench::WorkerTotals;

struct Outcome {
  std::vector<std::vector<WorkerTotals>> jobs;  ///< For each job, the totals of each thread.
  std::uint64_t requested_bytes = 0;
};

// In the order of the enumerators.
constexpr std::array operation_labels{"READ", "WRITE", "RANDREAD", "RANDWRITE"};
constexpr std::array type_labels{"GPUD",           "CPUONLY", "CPU_GPU",   "CPU_ASYNC_GPU",
                                 "CPU_CACHED_GPU", "ASYNC",   "GPU_BATCH", "GPU_BATCH_STREAM"};

double gib_per_second(const WorkerTotals& totals) { return totals.bytes_per_second() / base::gib; }
double microseconds(const WorkerTotals& totals) { return totals.latencies.mean() * 1e6; }

std::string format_sizes(const RequestSizes& sizes) {
  const auto kib = [](std::uint64_t bytes) { return static_cast<double>(bytes) / base::kib; };
  if (!sizes.vary()) return fmt::format("{}", kib(sizes.least));
  return fmt::format("{}-{}-{}", kib(sizes.least), kib(sizes.most), kib(sizes.step));
}

std::string format_job(std::size_t id, const std::vector<WorkerTotals>& threads, bool is_batch) {
  const WorkerTotals all = sum(threads);
  const auto speeds = std::ranges::minmax_element(threads, {}, gib_per_second);
  const auto latencies = std::ranges::minmax_element(threads, {}, microseconds);
  const double submitting =
      all.submission_seconds * 1e6 / static_cast<double>(all.latencies.count());
  return fmt::format(
      "- Job ID: {} Threads: {} DataSetSize :{} (KiB) Throughput: {:f} GiB/sec, Avg_Latency: {:f}\n"
      "-- Per Thread Throughput(Min/Max): {:f}/{:f} GiB/sec, "
      "Per Thread Latency(Min/Max): {:f}/{:f}\n"
      "-- Per Thread Submission Latency (Batch mode only): {:f} "
      "Per Thread Completion Latency (Batch mode only): {:f}\n",
      id, threads.size(), all.bytes / base::kib, gib_per_second(all), microseconds(all),
      gib_per_second(*speeds.min), gib_per_second(*speeds.max), microseconds(*latencies.min),
      microseconds(*latencies.max), is_batch ? submitting : 0,
      is_batch ? microseconds(all) - submitting : 0);
}

/// Scripts pick the fields of this line by position, so every space counts.
std::string format_result(const RunSettings& settings, const Outcome& outcome) {
  std::vector<WorkerTotals> jobs;
  std::size_t threads = 0;
  for (const auto& job : outcome.jobs) {
    jobs.push_back(sum(job));
    threads += job.size();
  }
  const WorkerTotals all = sum(jobs);
  const bool is_batch = is_batched(settings.type);
  std::string text = fmt::format(
      "IoType: {} XferType: {}{} Threads: {}{} DataSetSize: {}/{}(KiB) IOSize: {}(KiB) "
      "Throughput: {:f} GiB/sec, Avg_Latency: {:f} usecs ops: {} total_time {:f} secs\n",
      operation_labels.at(static_cast<std::size_t>(settings.operation)),
      type_labels.at(static_cast<std::size_t>(settings.type)),
      uses_cufile(settings.type) && settings.allows_compat ? "_COMPAT" : "", threads,
      is_batch ? fmt::format(" IoDepth: {}", settings.threads_of(settings.jobs.front())) : "",
      all.bytes / base::kib, outcome.requested_bytes / base::kib,
      format_sizes(settings.request_sizes), gib_per_second(all), microseconds(all), all.requests,
      all.seconds);
  if (!settings.prints_jobs) return text;
  text += "Per Job Statistics:\n";
  for (std::size_t id = 0; id < outcome.jobs.size(); ++id) {
    text += format_job(id, outcome.jobs[id], is_batch);
  }
  return text;
}

Error unproved(const std::string& path, std::string_view reason) {
  return Error{{.code = ErrorCode::unsupported,
                .operation = "use GPUDirect Storage for",
                .path = path,
                .cause = std::string{reason},
                .hint = "See `headrace doctor`. Use -x 2, or set HEADRACE_ROUTE=cufile-compat to "
                        "measure cuFile's compat mode"}};
}

std::vector<unsigned> cpus_of(std::optional<unsigned> node) {
  const platform::SystemFiles system;
  // A kernel built without NUMA has no such folder, and one node.
  if (!node || (*node == 0 && !system.exists("/sys/devices/system/node"))) return {};
  const std::string folder = fmt::format("/sys/devices/system/node/node{}", *node);
  std::vector<unsigned> cpus = platform::allowed_cpus();
  std::erase_if(cpus,
                [&](unsigned cpu) { return !system.exists(fmt::format("{}/cpu{}", folder, cpu)); });
  if (!cpus.empty()) return cpus;
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = fmt::format("run on NUMA node {}", *node),
               .cause = system.exists(folder) ? "this process may use none of its CPUs"
                                              : "there is no such node"}};
}

void grow(const storage::OpenFile& file, std::uint64_t size) {
  const int descriptor = file.buffered().get();
  if (file.version().size >= size || ::fallocate(descriptor, 0, 0, static_cast<off_t>(size)) == 0 ||
      (errno == EOPNOTSUPP && ::ftruncate(descriptor, static_cast<off_t>(size)) == 0)) {
    return;
  }
  throw base::system_error(errno, "make room in", file.path());
}

/// Opens the jobs' files, and turns the jobs into workers.
class JobRunner {
 public:
  explicit JobRunner(const RunSettings& settings)
      : settings_{&settings},
        needs_proof_{uses_cufile(settings.type) && !settings.allows_compat},
        read_percent_{settings.read_percent.value_or(writes(settings.operation) ? 0 : 100)} {
    // All that can be refused without a file comes first, so that it leaves none behind.
    for (const Job& job : settings.jobs) check_job(job);
    for (const Job& job : settings.jobs) add_job(job);
  }

  [[nodiscard]] Outcome run() const {
    const RunSettings& settings = *settings_;
    if (settings.enables_peers && settings.type != TransferType::host_only) enable_peer_access();
    const auto session = uses_cufile(settings.type)
                             ? cuda::CuFileSession::open(device_of(settings.jobs.front()))
                             : nullptr;
    bench::Trial trial = bench::run_trial(
        workers_, settings.seconds == 0
                      ? bench::Duration{}
                      : bench::Duration{.seconds = settings.seconds, .loops = true});
    Outcome outcome{.jobs = {}, .requested_bytes = requested_bytes_};
    auto next = trial.workers.begin();
    for (const Job& job : settings.jobs) {
      const auto first =
          std::exchange(next, next + (is_batched(settings.type) ? 1 : threads_of(job)));
      outcome.jobs.emplace_back(first, next);
    }
    return outcome;
  }

 private:
  [[nodiscard]] unsigned threads_of(const Job& job) const { return settings_->threads_of(job); }
  [[nodiscard]] unsigned sharers_of(const Job& job) const {
    return job.is_folder ? 1 : threads_of(job);
  }

  [[nodiscard]] Device device_of(const Job& job) const {
    return settings_->type == TransferType::host_only ? Device::host() : Device::cuda(*job.gpu);
  }

  [[nodiscard]] std::uint64_t end_of(const Job& job) const {
    constexpr std::uint64_t farthest = std::uint64_t{1} << 62;
    const std::uint64_t offset = std::min(job.offset.value_or(settings_->offset), farthest);
    if (!job.length) return settings_->size.value_or(offset + settings_->request_sizes.most);
    const unsigned times = is_batched(settings_->type) ? sharers_of(job) : 1;
    return offset + (std::min(*job.length, (farthest - 1) / times) * times);
  }

  /// Other reads stop at the end of the file, but one that verifies must not skip any data.
  [[nodiscard]] std::uint64_t end_in(const storage::OpenFile& file, const Job& job) const {
    const std::uint64_t stored = file.version().size;
    const std::uint64_t end = end_of(job);
    if (!settings_->verifies || writes(settings_->operation)) return std::min(end, stored);
    if (!settings_->size && !job.length) return stored;
    if (end <= stored) return end;
    throw Error{
        {.code = ErrorCode::out_of_range,
         .operation = "verify",
         .path = file.path(),
         .cause = fmt::format("the data should end at {}, but the file ends at {}", end, stored),
         .hint = "Unless the file was cut short, give the size (-s) that it was written with"}};
  }

  /// What lies between the job's offset and `end`, which must be a request for each thread.
  [[nodiscard]] storage::Range range_of(const Job& job, std::uint64_t end) const {
    const std::uint64_t offset = job.offset.value_or(settings_->offset);
    const std::uint64_t needed = settings_->request_sizes.most * sharers_of(job);
    if (end > offset && end - offset >= needed) return {offset, end - offset};
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "run the job on",
                 .path = job.path,
                 .cause = fmt::format("one request by each thread takes {} bytes from offset {}, "
                                      "but the data ends at {}",
                                      needed, offset, end),
                 .hint = "Use a larger size (-s) or file, or smaller requests (-i)"}};
  }

  /// Threads move only whole requests, so a shorter tail would pass unchecked.
  void require_no_tail(const Job& job, storage::Range range) const {
    const std::uint64_t request = settings_->request_sizes.most;
    const std::uint64_t tail = range.length % request;
    if (!settings_->verifies || tail == 0) return;
    throw Error{
        {.code = ErrorCode::invalid_argument,
         .operation = "verify",
         .path = job.path,
         .cause = fmt::format("requests of {} bytes would leave out the last {} of {} bytes",
                              request, tail, range.length),
         .hint = "Use a request size (-i) that divides the data, or another size (-s)"}};
  }

  void check_job(const Job& job) const {
    require_no_tail(job, range_of(job, end_of(job)));
    static_cast<void>(cpus_of(job.numa_node));
    if (settings_->type != TransferType::host_only)
      const cuda::ContextScope is_usable{device_of(job)};
    if (!needs_proof_) return;
    if (settings_->memory >= Memory::pinned) throw unproved(job.path, "-m names host memory");
    if (settings_->is_buffered) throw unproved(job.path, "-O 1 turns O_DIRECT off");
    if (const auto obstacle = platform::gds_obstacle(platform::SystemFiles{})) {
      throw unproved(job.path, *obstacle);
    }
  }

  const storage::OpenFile& open(const std::string& path) try {
    const int creating = writes(settings_->operation) ? O_CREAT : 0;
    const auto& file = files_.emplace_back(path, creating | (read_percent_ < 100 ? O_RDWR : 0));
    if (!settings_->uses_o_direct() || file.direct()) return file;
    throw Error{{.code = ErrorCode::unsupported,
                 .operation = "open",
                 .path = path,
                 .cause = "O_DIRECT is refused there, or too many files are open",
                 .hint = "Use -O 1 or -x 4 to go through the page cache"}};
  } catch (const Error& error) {
    throw BadSizeOrFile{error.details()};
  }

  void prove(const storage::OpenFile& file, Device device, Direction direction) {
    if (!proved_.emplace(file.identity().volume, device, direction).second) return;
    const transfer::Proof proof = transfer::probe_gds(file, device, direction);
    if (!proof.is_direct) throw unproved(file.path(), proof.refusal);
    if (settings_->type == TransferType::batch && !proof.are_batches_direct) {
      throw unproved(file.path(), "cuFile's batches go through host memory here");
    }
  }

  /// Opens one of the job's files, and returns each of its sharers' regions.
  std::vector<storage::Range> add_file(const Job& job, const std::string& path) {
    const storage::OpenFile& file = open(path);
    if (needs_proof_ && read_percent_ < 100) prove(file, device_of(job), Direction::write);
    if (writes(settings_->operation)) grow(file, end_of(job));
    const std::uint64_t end = end_in(file, job);
    const storage::Range range = range_of(job, end);
    require_no_tail(job, range);
    if (needs_proof_ && read_percent_ > 0) prove(file, device_of(job), Direction::read);
    requested_bytes_ += job.length ? range.length : end;
    return bench::share_out(range, settings_->request_sizes.most, sharers_of(job));
  }

  void add_job(const Job& job) {
    const auto cpus = cpus_of(job.numa_node);
    ChannelSetup setup{.settings = settings_, .device = device_of(job), .files = {}, .seed = 0};
    std::vector<bench::Pattern> patterns;
    std::vector<storage::Range> shares;
    for (unsigned i = 0; i < threads_of(job); ++i) {
      if (job.is_folder) {
        shares = add_file(job, std::filesystem::path{job.path} / fmt::format("gdsio.{}", i));
      } else if (i == 0) {
        shares = add_file(job, job.path);
      }
      setup.files.push_back(&files_.back());
      setup.seed = (settings_->seed * RunSettings::max_threads) + slots_++;
      patterns.push_back({.region = shares[job.is_folder ? 0 : i],
                          .sizes = settings_->request_sizes,
                          .read_percent = read_percent_,
                          .is_random = is_random(settings_->operation),
                          .alignment = settings_->is_unaligned ? 1 : settings_->alignment,
                          .seed = setup.seed});
      if (is_batched(settings_->type) && i + 1 < threads_of(job)) continue;
      const auto open = uses_cufile(settings_->type) ? open_cufile_channel : open_posix_channel;
      workers_.push_back({.patterns = std::exchange(patterns, {}),
                          .open = [=] { return open(setup); },
                          .cpus = cpus});
      setup.files.clear();
    }
  }

  const RunSettings* settings_;
  bool needs_proof_;
  unsigned read_percent_;
  std::deque<storage::OpenFile> files_;
  std::set<std::tuple<std::uint64_t, Device, Direction>> proved_;
  std::vector<bench::Worker> workers_;
  std::uint64_t requested_bytes_ = 0;
  std::uint64_t slots_ = 0;
};

}  // namespace

std::string run(const RunSettings& settings) {
  return format_result(settings, JobRunner{settings}.run());
}

}  // namespace headrace::cli::gdsio
