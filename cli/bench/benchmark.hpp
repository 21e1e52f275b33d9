#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <headrace/options.hpp>
#include <headrace/report.hpp>

#include "bench/mirrored_file.hpp"
#include "bench/sweep.hpp"

namespace headrace::cli::bench {

/// How the engine did on one workload, over all its trials and files.
struct Measurement {
  double bytes_per_second = 0;  ///< The median of the trials.
  double noise = 0;             ///< Their standard deviation, as a share of their mean.
  std::size_t trials = 0;
  std::uint64_t requests = 0;
  double p50_seconds = 0;
  double p99_seconds = 0;
  double p999_seconds = 0;
  double cpu_seconds_per_gb = 0;
  /// How much the process grew beyond the test's buffers. The page cache is not counted.
  std::uint64_t host_memory_bytes = 0;
  /// The sum of the requests' reports: bytes, routes, cached bytes, and each note once.
  Report report{};
};

struct HardwareLimit {
  std::string name{};  ///< "link", "page-cache", "disk-read", "disk-randread-4k-x16" and so on.
  double bytes_per_second = 0;
  double noise = 0;
};

struct WorkloadResult {
  Workload workload{};
  std::optional<Measurement> measurement{};
  HardwareLimit limit{};  ///< With a measurement: the lowest limit that applies.
  std::string refusal{};  ///< Without one: why not.

  [[nodiscard]] double share_of_limit() const {
    return measurement->bytes_per_second / limit.bytes_per_second;
  }
};

/// A machine's hardware limits and the engine's results. Throughputs are sums over all pairings.
struct BenchResults {
  std::uint64_t bytes = 0;  ///< Of each file.
  std::vector<HardwareLimit> limits{};
  std::vector<WorkloadResult> workloads{};
  std::vector<std::string> notes{};
  std::vector<Pairing> pairings{};
  std::string host{};
  std::string date{};          ///< In UTC, as ISO 8601.
  unsigned cpus = 1;           ///< Those that this process may use.
  bool has_holes = false;      ///< If so, cold reads of a file partly skipped the drive.
  bool is_comparison = false;  ///< The workloads come in pairs: GDS on, then off.
};

struct BenchOptions {
  /// All run at once. Their devices are all GPUs, or all the host.
  std::vector<Pairing> pairings{};
  /// The size of a scratch file, or the most to read of a given one. The default suits the drive.
  std::optional<std::uint64_t> size{};
  Sweep sweep{};
  double trial_seconds = 0.25;
  Cache cold_cache = Cache::bypass;  ///< What cold transfers do about the page cache.
};

/// Runs the workload on all files at once, with a new engine for each, and checks the bytes.
/// Throws `unsupported` if it cannot run here.
[[nodiscard]] Measurement measure(const Workload& workload, std::deque<MirroredFile>& mirrors,
                                  const BenchOptions& options);

/// Results with more noise than this, or this far above their limit, cannot be relied on.
inline constexpr double tolerated_error = 0.2;

/// A warning, if some of the figures cannot be relied on.
[[nodiscard]] std::optional<std::string> noise_warning(std::span<const WorkloadResult> results);

/// One sentence that says what limits this machine's throughput, and what was not measured. At
/// least one workload must have a measurement.
[[nodiscard]] std::string describe_bottleneck(const BenchResults& results);

/// Fills in the file system and drive of a pairing, on the machine whose files are under `root`.
/// What cannot be found out is "unknown".
void identify_storage(Pairing& pairing, const std::string& root = "");

inline constexpr std::uint64_t smallest_file_size = std::uint64_t{1} << 20;

/// A workload that cannot run here gets a refusal. If none can, that is an `unsupported` error.
[[nodiscard]] BenchResults run_benchmark(const BenchOptions& options);

}  // namespace headrace::cli::bench
