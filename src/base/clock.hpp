#pragma once

#include <algorithm>
#include <chrono>
#include <string>

namespace headrace::base {

using Clock = std::chrono::steady_clock;

[[nodiscard]] inline double seconds_since(Clock::time_point start) noexcept {
  return std::chrono::duration<double>{Clock::now() - start}.count();
}

/// How long to sleep between polls, in a wait that began at `start`. A fixed fraction of the time
/// waited so far bounds both the added latency and the CPU time.
[[nodiscard]] inline Clock::duration polling_pause(Clock::time_point start) noexcept {
  using std::chrono::microseconds;
  return std::clamp<Clock::duration>((Clock::now() - start) / 16, microseconds{10},
                                     microseconds{1000});
}

/// Three digits and a unit: "85.0 us", "3.25 ms", "1.40 s".
[[nodiscard]] std::string format_time(double seconds);

}  // namespace headrace::base
