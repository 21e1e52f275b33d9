#include "arrays/epoch_order.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "base/size.hpp"

namespace headrace::arrays {
namespace {

/// The finaliser of SplitMix64, in which each bit of the input affects all of the output.
constexpr std::uint64_t mixed(std::uint64_t value) noexcept {
  value = (value ^ (value >> 30U)) * 0xbf58476d1ce4e5b9U;
  value = (value ^ (value >> 27U)) * 0x94d049bb133111ebU;
  return value ^ (value >> 31U);
}

constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15U;

constexpr std::uint64_t derived_key(std::uint64_t key, std::uint64_t number) noexcept {
  return mixed(mixed(key + golden_ratio) + number);
}

/// Which of the ranges that begin at `starts` holds the value.
std::size_t range_holding(std::span<const std::uint64_t> starts, std::uint64_t value) {
  return static_cast<std::size_t>(std::ranges::upper_bound(starts, value) - starts.begin()) - 1;
}

}  // namespace

// A network on very few bits would reach only some of the orders.
Permutation::Permutation(std::uint64_t size, std::uint64_t key) noexcept
    : size_{size},
      key_{key},
      bits_{std::max(6U, 64U - static_cast<unsigned>(std::countl_zero(size)))} {}

// Each round takes all the numbers, so that the processor works on several at once.
void Permutation::run_network(std::span<std::uint64_t> numbers) const noexcept {
  const unsigned low_bits = bits_ / 2;
  const unsigned high_bits = bits_ - low_bits;
  const unsigned double_rounds = bits_ < 16 ? 6 : 2;  // Narrow halves mix more slowly.
  const std::uint64_t low_mask = (std::uint64_t{1} << low_bits) - 1;
  std::uint64_t key = key_;
  for (unsigned round = 0; round < double_rounds; ++round) {
    key += golden_ratio;
    for (std::uint64_t& number : numbers) {
      number ^= mixed((number & low_mask) + key) >> (64 - high_bits) << low_bits;
    }
    key += golden_ratio;
    for (std::uint64_t& number : numbers) {
      number ^= mixed((number >> low_bits) + key) >> (64 - low_bits);
    }
  }
}

std::uint64_t Permutation::operator[](std::uint64_t position) const noexcept {
  do {
    run_network({&position, 1});
  } while (position >= size_);
  return position;
}

void Permutation::apply(std::span<std::uint64_t> positions) const {
  std::vector<std::uint64_t> pending{positions.begin(), positions.end()};
  std::vector<std::size_t> places(positions.size());
  std::iota(places.begin(), places.end(), 0);
  while (!pending.empty()) {
    run_network(pending);
    std::size_t kept = 0;  // Counted without a branch, which would be unpredictable.
    for (std::size_t i = 0; i < pending.size(); ++i) {
      positions[places[i]] = pending[kept] = pending[i];
      places[kept] = places[i];
      kept += pending[i] >= size_ ? 1U : 0U;
    }
    pending.resize(kept);
  }
}

EpochOrder::EpochOrder(std::uint64_t rows, std::uint64_t seed, std::uint64_t epoch,
                       std::optional<ShuffleWindows> windows)
    : key_{derived_key(seed, epoch)}, windows_{std::move(windows)}, outer_{rows, key_} {
  if (!windows_) return;
  const std::vector<std::uint64_t>& starts = windows_->file_starts;
  for (std::size_t file = 0; file + 1 < starts.size(); ++file) {
    const std::uint64_t units =
        base::divide_up(starts[file + 1] - starts[file], windows_->unit_rows);
    file_units_.push_back(file_units_.back() + units);
  }
  outer_ = {file_units_.back(), key_};
  enter_window(0, 0);
}

void EpochOrder::enter_window(std::uint64_t number, std::uint64_t position) {
  const auto& [unit_rows, units, file_starts] = windows_.value();
  window_ = number;
  first_rows_.clear();
  positions_.assign(1, position);
  const std::uint64_t end = std::min((number + 1) * units, file_units_.back());
  for (std::uint64_t place = number * units; place < end; ++place) {
    const std::uint64_t unit = outer_[place];
    const std::size_t file = range_holding(file_units_, unit);
    const std::uint64_t first = file_starts[file] + ((unit - file_units_[file]) * unit_rows);
    first_rows_.push_back(first);
    positions_.push_back(positions_.back() + std::min(unit_rows, file_starts[file + 1] - first));
  }
  inner_ = {positions_.back() - position, derived_key(key_, number)};
}

std::uint64_t EpochOrder::row_in_window(std::uint64_t position) {
  if (position < positions_.front()) enter_window(0, 0);
  while (position >= positions_.back()) enter_window(window_ + 1, positions_.back());
  const std::uint64_t unmixed = positions_.front() + inner_[position - positions_.front()];
  const std::size_t unit = range_holding(positions_, unmixed);
  return first_rows_[unit] + (unmixed - positions_[unit]);
}

void EpochOrder::find_rows(std::span<std::uint64_t> positions) {
  if (!windows_) return outer_.apply(positions);
  for (std::uint64_t& each : positions) each = row_in_window(each);
}

}  // namespace headrace::arrays
