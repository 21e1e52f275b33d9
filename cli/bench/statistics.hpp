#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

namespace headrace::bench {

/// Of at least one value.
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

/// Whether these trials will do: three at least, and then more while they are noisy and there is
/// time for them.
[[nodiscard]] inline bool are_enough(std::span<const double> speeds, bool is_time_up) {
  constexpr double low_noise = 0.02;
  return speeds.size() >= 3 && (is_time_up || speeds.size() >= 15 || noise(speeds) <= low_noise);
}

}  // namespace headrace::bench
