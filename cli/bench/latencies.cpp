#include "bench/latencies.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace headrace::bench {
namespace {

// Each doubling has 64 buckets, so the middle of one is within 1/128 of all that it holds.
constexpr std::uint64_t per_doubling = 64;
constexpr std::uint64_t longest = (std::uint64_t{1} << 42) - 1;  // Over an hour.

constexpr std::size_t bucket_of(std::uint64_t nanoseconds) {
  const auto shift = static_cast<unsigned>(std::bit_width(nanoseconds / (2 * per_doubling)));
  return (shift * per_doubling) + (nanoseconds >> shift);
}

double middle_of(std::size_t bucket) {
  const std::uint64_t shift = std::max<std::uint64_t>(bucket / per_doubling, 1) - 1;
  const std::uint64_t first = (bucket - (shift * per_doubling)) << shift;
  return static_cast<double>(first) + (static_cast<double>((std::uint64_t{1} << shift) - 1) / 2);
}

}  // namespace

Latencies::Latencies() : buckets_(bucket_of(longest) + 1) {}

void Latencies::add(std::chrono::nanoseconds latency) noexcept {
  const auto nanoseconds = static_cast<std::uint64_t>(latency.count());
  ++buckets_[bucket_of(std::min(nanoseconds, longest))];
  ++count_;
  total_nanoseconds_ += nanoseconds;
}

Latencies& Latencies::operator+=(const Latencies& other) noexcept {
  for (std::size_t i = 0; i < buckets_.size(); ++i) buckets_[i] += other.buckets_[i];
  count_ += other.count_;
  total_nanoseconds_ += other.total_nanoseconds_;
  return *this;
}

double Latencies::mean() const noexcept {
  if (count_ == 0) return 0;
  return static_cast<double>(total_nanoseconds_) / static_cast<double>(count_) / 1e9;
}

double Latencies::percentile(double share) const noexcept {
  const auto rank = static_cast<std::uint64_t>(std::ceil(share * static_cast<double>(count_)));
  std::size_t bucket = 0;
  for (std::uint64_t seen = buckets_[0]; seen < rank;) seen += buckets_[++bucket];
  return middle_of(bucket) / 1e9;
}

}  // namespace headrace::bench
