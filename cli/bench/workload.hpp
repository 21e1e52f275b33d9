#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "bench/cursor.hpp"
#include "bench/latencies.hpp"

// Threads that make requests and time them. `bench` and `gdsio` differ in their channels.
namespace headrace::bench {

/// One thread's way between files and memory. A batch has at most one request for each slot.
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
struct Tally {
  std::uint64_t bytes = 0;
  std::uint64_t requests = 0;
  double seconds = 0;             ///< From the common start until the last of them was done.
  Latencies latencies{};          ///< Of batches.
  double submission_seconds = 0;  ///< The part of all those that `submit` took.

  [[nodiscard]] double bytes_per_second() const { return static_cast<double>(bytes) / seconds; }
};

[[nodiscard]] Tally sum(std::span<const Tally> tallies);

struct Trial {
  std::vector<Tally> workers{};
  double cpu_seconds = 0;  ///< Of the whole process, in user code and in the kernel.
};

/// Starts all workers at the same moment. The first error stops them all, and is thrown.
[[nodiscard]] Trial run_trial(std::span<const Worker> workers, Duration duration);

/// The CPU time of this process so far.
[[nodiscard]] double cpu_seconds() noexcept;

}  // namespace headrace::bench
