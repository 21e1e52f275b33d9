#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

namespace headrace::bench {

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

}  // namespace headrace::bench
