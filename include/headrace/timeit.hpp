#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <headrace/export.hpp>
#include <headrace/stream.hpp>

namespace headrace {

struct TimeitOptions {
  /// Untimed calls after the first one. At least one is made.
  std::size_t warmup = 3;
  /// By default as many as fit in a fifth of a second, from 3 to 200.
  std::optional<std::size_t> repeats{};
  /// The stream that the work runs on. By default the default stream of the first GPU in use.
  std::optional<StreamView> stream{};
  /// Empties the GPU's L2 cache before each call that events time.
  bool flush_cache = true;
};

struct Timings {
  /// The work of one call: the median of `samples`.
  double seconds = 0;
  /// The interquartile range of the samples, as a share of `seconds`.
  double noise = 0;
  /// How long the call takes to return, which may be long before its work ends. A median.
  double launch_seconds = 0;
  /// The first call and its work, with all that it loads or compiles.
  double first_call_seconds = 0;
  /// Whether the samples are the GPU's time between two events, without the launch. Else they are
  /// the host's time for the call and a wait for every GPU.
  bool by_events = false;
  std::vector<double> samples{};
};

/// Times `work`, which it calls many times. It uses the host's clock for work that events would not
/// see whole: that runs on the CPU or on other streams, or that waits for the GPU. It
/// synchronizes whole GPUs, which CUDA forbids while any thread is capturing a graph there.
///
/// If another process shares the GPU, the host's clock may be used, and the samples then include
/// the wait for that process.
[[nodiscard]] HEADRACE_API Timings timeit(const std::function<void()>& work,
                                          const TimeitOptions& options = {});

/// A summary in one line.
[[nodiscard]] HEADRACE_API std::string to_string(const Timings& timings);

}  // namespace headrace
