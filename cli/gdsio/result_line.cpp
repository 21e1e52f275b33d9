#include "gdsio/result_line.hpp"

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "base/size.hpp"

namespace headrace::bench::gdsio {
namespace {

// In the order of the enumerators.
constexpr std::array operation_labels{"READ", "WRITE", "RANDREAD", "RANDWRITE"};
constexpr std::array way_labels{"GPUD",           "CPUONLY", "CPU_GPU",   "CPU_ASYNC_GPU",
                                "CPU_CACHED_GPU", "ASYNC",   "GPU_BATCH", "GPU_BATCH_STREAM"};

double gib_per_second(const Tally& tally) { return tally.bytes_per_second() / base::gib; }
double microseconds(const Tally& tally) { return tally.latencies.mean() * 1e6; }

std::string format_sizes(const RequestSizes& sizes) {
  const auto kib = [](std::uint64_t bytes) { return static_cast<double>(bytes) / base::kib; };
  if (!sizes.vary()) return fmt::format("{}", kib(sizes.least));
  return fmt::format("{}-{}-{}", kib(sizes.least), kib(sizes.most), kib(sizes.step));
}

std::string format_job(std::size_t id, const std::vector<Tally>& threads, bool is_batch) {
  const Tally all = sum(threads);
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

}  // namespace

std::string format_result(const Settings& settings, Proof proof, const Outcome& outcome) {
  std::vector<Tally> jobs;
  std::size_t threads = 0;
  for (const auto& job : outcome.jobs) {
    jobs.push_back(sum(job));
    threads += job.size();
  }
  const Tally all = sum(jobs);
  const bool is_batch = is_batched(settings.way);
  std::string text = fmt::format(
      "IoType: {} XferType: {}{} Threads: {}{} DataSetSize: {}/{}(KiB) IOSize: {}(KiB) "
      "Throughput: {:f} GiB/sec, Avg_Latency: {:f} usecs ops: {} total_time {:f} secs\n",
      operation_labels.at(static_cast<std::size_t>(settings.operation)),
      way_labels.at(static_cast<std::size_t>(settings.way)),
      uses_cufile(settings.way) && proof == Proof::waived ? "_COMPAT" : "", threads,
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

}  // namespace headrace::bench::gdsio
