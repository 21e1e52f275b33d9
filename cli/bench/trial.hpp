#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "bench/cursor.hpp"
#include "storage/local/blocks.hpp"

// A trial is one timed run of threads that make requests. `bench` and `gdsio` share all of this,
// and differ in their channels.
namespace headrace::cli::bench {

/// A histogram of durations, whose size does not grow with their number.
class Latencies {
 public:
  Latencies();

  void add(std::chrono::nanoseconds latency) noexcept;
  Latencies& operator+=(const Latencies& other) noexcept;

  [[nodiscard]] std::uint64_t count() const noexcept { return count_; }

  /// In seconds, and 0 if there are none.
  [[nodiscard]] double mean() const noexcept;

  /// The least duration that `share` of them do not exceed, in seconds, within 1%.
  [[nodiscard]] double percentile(double share) const noexcept;

 private:
  std::vector<std::uint64_t> buckets_;
  std::uint64_t count_ = 0;
  std::uint64_t total_nanoseconds_ = 0;
};

/// Moves one thread's requests. A batch has at most one request for each of the worker's patterns,
/// which `Io::slot` numbers.
class Channel {
 public:
  Channel() = default;
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  /// Together these move a batch. A channel that cannot queue does it all in `move`. Whatever is
  /// in flight after an error ends with the channel.
  virtual void submit(std::span<const Io> /*batch*/) {}
  virtual void move(std::span<const Io> batch) = 0;

  /// These come before and after them. They count in the throughput, not in the latency.
  virtual void prepare(std::span<const Io> /*batch*/) {}
  virtual void inspect(std::span<const Io> /*batch*/) {}
};

struct Worker {
  /// One for each slot. A batch takes a request from each.
  std::vector<Pattern> patterns{};
  /// Called on the worker's own thread, before the clock starts.
  std::function<std::unique_ptr<Channel>()> open{};
  /// Where it runs. Empty for anywhere.
  std::vector<unsigned> cpus{};
};

struct Duration {
  /// No batch but a worker's first starts later than this.
  std::optional<double> seconds{};
  /// Whether a worker starts again at the end of its pass. That needs `seconds`.
  bool loops = false;
};

/// What some workers did.
struct WorkerTotals {
  std::uint64_t bytes = 0;
  std::uint64_t requests = 0;
  double seconds = 0;             ///< From the common start until the last of them was done.
  Latencies latencies{};          ///< One for each batch.
  double submission_seconds = 0;  ///< The time spent in `Channel::submit`.

  [[nodiscard]] double bytes_per_second() const { return static_cast<double>(bytes) / seconds; }
};

[[nodiscard]] WorkerTotals sum(std::span<const WorkerTotals> workers);

struct Trial {
  std::vector<WorkerTotals> workers{};
  double cpu_seconds = 0;  ///< Of the whole process, in user code and in the kernel.
};

/// Starts all workers at the same moment. The first error stops them all, and is thrown.
[[nodiscard]] Trial run_trial(std::span<const Worker> workers, Duration duration);

/// The CPU time of this process so far.
[[nodiscard]] double cpu_seconds() noexcept;

/// Divides `size` bytes among `threads` threads in ranges of `step`, and returns the seconds from
/// when all have started until the last range is done. Throws the first error of `visit`, which
/// gets the thread's number and a range.
double time_in_parallel(unsigned threads, std::uint64_t size, std::uint64_t step,
                        const std::function<void(unsigned, storage::Range)>& visit);

/// There must be at least one value.
[[nodiscard]] inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// The sample standard deviation of at least two positive values, as a share of their mean.
[[nodiscard]] inline double noise(std::span<const double> values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(squares / (count - 1)) / mean;
}

/// Whether to stop measuring. It takes three trials, and more while they are noisy and time
/// remains.
[[nodiscard]] inline bool are_enough(std::span<const double> speeds, bool is_time_up) {
  constexpr double low_noise = 0.02;
  return speeds.size() >= 3 && (is_time_up || speeds.size() >= 15 || noise(speeds) <= low_noise);
}

}  // namespace headrace::cli::bench
