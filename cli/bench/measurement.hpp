#pragma once

#include <cstdint>
#include <deque>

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

struct MeasurementOptions {
  double trial_seconds = 0.25;
  Cache cold_cache = Cache::bypass;  ///< What cold transfers do about the page cache.
};

/// Runs the workload on all files at once, with a new engine for each, and checks the bytes.
/// Throws `unsupported` if it cannot run here.
[[nodiscard]] Measurement measure(const Workload& workload, std::deque<MirroredFile>& mirrors,
                                  const MeasurementOptions& options);

}  // namespace headrace::cli::bench
