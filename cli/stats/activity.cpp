#include "stats/activity.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

namespace headrace::monitor {

Row gain_since(const Census& earlier, pid_t id, Row row) {
  const auto process = std::ranges::find(earlier.processes, id, &Process::id);
  if (process == earlier.processes.end()) return row;
  const auto before = std::ranges::find_if(process->rows, std::bind_front(&Row::has_key_of, &row));
  if (before == process->rows.end() || before->bytes > row.bytes) return row;

  const auto reduce = [](std::uint64_t& now, std::uint64_t then) { now -= std::min(now, then); };
  reduce(row.operations, before->operations);
  reduce(row.bytes, before->bytes);
  reduce(row.errors, before->errors);
  reduce(row.nanoseconds, before->nanoseconds);
  for (std::size_t i = 0; i < row.size_bytes.size(); ++i) {
    reduce(row.size_bytes[i], before->size_bytes[i]);
    reduce(row.latency_nanoseconds[i], before->latency_nanoseconds[i]);
  }
  return row;
}

std::optional<std::uint64_t> quantile_limit(const Histogram& histogram, double share) {
  const double total = std::accumulate(
      histogram.begin(), histogram.end(), 0.0,
      [](double sum, std::uint64_t count) { return sum + static_cast<double>(count); });
  double reached = 0;
  for (std::size_t bucket = 0; bucket < histogram.size(); ++bucket) {
    reached += static_cast<double>(histogram[bucket]);
    if (reached > 0 && reached >= share * total) return bucket_limit(bucket);
  }
  return std::nullopt;
}

}  // namespace headrace::monitor
