#include "transfer/counters/layout.hpp"

#include <atomic>
#include <numeric>

namespace headrace::transfer::counter_layout {
namespace {

std::uint64_t load(std::uint64_t& number) noexcept {
  return std::atomic_ref{number}.load(std::memory_order_relaxed);
}

}  // namespace

Tally total_of(Row& row) noexcept {
  Tally total{};
  for (Tally* const part : {&row.in_turn, &row.out_of_turn}) {
    total.bytes += load(part->bytes);
    total.errors += load(part->errors);
    total.nanoseconds += load(part->nanoseconds);
    for (std::size_t i = 0; i < total.size_bytes.size(); ++i) {
      total.size_bytes[i] += load(part->size_bytes[i]);
      total.latency_nanoseconds[i] += load(part->latency_nanoseconds[i]);
    }
  }
  return total;
}

std::vector<Counters> used_rows(Block& block, Device device) {
  std::vector<Counters> used;
  for (std::size_t route = 0; route < route_count; ++route) {
    for (const Direction direction : {Direction::read, Direction::write}) {
      const Tally total = total_of(row_of(block, static_cast<Route>(route), direction));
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
