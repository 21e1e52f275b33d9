#include "transfer/counters/layout.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>

namespace headrace::transfer::counter_layout {
namespace {

std::uint64_t load(std::uint64_t& number) noexcept {
  return std::atomic_ref{number}.load(std::memory_order_relaxed);
}

}  // namespace

Row total_of(Row& row) noexcept {
  Row total{};
  total.bytes = load(row.bytes);
  total.errors = load(row.errors);
  total.nanoseconds = load(row.nanoseconds);
  std::ranges::transform(row.size_bytes, total.size_bytes.begin(), load);
  std::ranges::transform(row.latency_nanoseconds, total.latency_nanoseconds.begin(), load);
  return total;
}

std::vector<Counters> used_rows(Block& block, Device device) {
  std::vector<Counters> used;
  for (std::size_t route = 0; route < route_count; ++route) {
    for (const Direction direction : {Direction::read, Direction::write}) {
      const Row total = total_of(row_of(block, static_cast<Route>(route), direction));
      if (total.bytes == 0 && total.errors == 0) continue;
      used.push_back({.route = static_cast<Route>(route),
                      .device = device,
                      .direction = direction,
                      .operations = std::reduce(total.size_bytes.begin(), total.size_bytes.end()),
                      .bytes = total.bytes,
                      .errors = total.errors,
                      .size_bytes = total.size_bytes,
                      .latency_nanoseconds = total.latency_nanoseconds});
    }
  }
  return used;
}

}  // namespace headrace::transfer::counter_layout
