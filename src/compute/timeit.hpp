#pragma once

#include <vector>

// What `timeit` makes of its measurements.
namespace headrace::compute {

/// The value below which that share of the samples lies. There must be one.
[[nodiscard]] double quantile(std::vector<double> samples, double share);

/// Three measurements of one call, in seconds.
struct CallTimes {
  double between_events;
  double launch;
  double call_and_wait;  ///< The shortest, by the host's clock.
};

/// Whether the time between the events is that of the whole work. In doubt it says no, since the
/// host's clock can only err on the long side.
[[nodiscard]] bool events_saw_the_work(const CallTimes& times) noexcept;

}  // namespace headrace::compute
