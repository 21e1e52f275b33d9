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

#include <headrace/counters.hpp>

#include "storage/local/blocks.hpp"
#include "test_data.hpp"

// A trial is one timed run of threads that make requests. `bench` and `gdsio` share all of this,
// and differ in their channels.
namespace headrace::cli::bench {

/// Requests grow from `least` to `most` by `step`, and start again.
struct RequestSizes {
  std::uint64_t least = 0;
  std::uint64_t most = least;
  std::uint64_t step = least;

  [[nodiscard]] bool vary() const noexcept { return least != most; }
};

struct Pattern {
  /// Its length is a multiple of `sizes.most`.
  storage::Range region{};
  RequestSizes sizes{};
  unsigned read_percent = 100;
  bool is_random = false;
  /// Random offsets are drawn freely from the multiples of this. With 0, requests of one size cover
  /// the region exactly once in a pass.
  std::uint64_t alignment = 0;
  std::uint64_t seed = 0;
};

struct Io {
  Direction direction{};
  storage::Range range{};
  std::size_t slot = 0;  ///< Which of its worker's cursors gave it.
};

/// Iterates over the requests of a pattern. A pass asks for as many bytes as the region has.
class Cursor {
 public:
  explicit Cursor(const Pattern& pattern) noexcept;

  /// Nothing at the end of a pass.
  [[nodiscard]] std::optional<Io> next() noexcept;

  /// Starts another pass, in another order if that is random.
  void rewind() noexcept;

 private:
  [[nodiscard]] std::uint64_t offset_for(std::uint64_t length) noexcept;

  Pattern pattern_;
  RandomWords random_;
  std::uint64_t order_ = 0;
  std::uint64_t done_ = 0;
  std::uint64_t size_ = 0;
};

/// Cuts `whole` into `parts` adjacent ranges of whole units, as evenly as possible. A last partial
/// unit is left out.
[[nodiscard]] std::vector<storage::Range> share_out(storage::Range whole, std::uint64_t unit,
                                                    unsigned parts);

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
