#pragma once

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <random>

#include "support/gpu.hpp"
#include "support/io_faults.hpp"

// What the tests under random faults share. HEADRACE_SEED=N replays the work, faults and cancels of
// one seed. HEADRACE_SEEDS=N runs that many, and HEADRACE_STRESS=1 25 times the usual number.
namespace support {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_{seed} {}

  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }
  bool one_in(std::uint64_t odds) { return below(odds) == 0; }

  /// From 1 to `largest`, with small values as likely as large ones.
  std::uint64_t size(std::uint64_t largest) {
    return 1 + below(std::max<std::uint64_t>(largest >> below(14), 1));
  }

  template <typename Value>
  Value among(std::initializer_list<Value> values) {
    return std::data(values)[below(values.size())];
  }

 private:
  std::mt19937_64 random_;
};

/// A fault depends only on the seed, the call, its offset and how often that has been tried, so the
/// order of threads does not change it.
class Weather {
 public:
  /// If it is harsh, `errors` of 400 calls fail for good.
  Weather(std::uint64_t seed, bool is_harsh, std::uint64_t errors = 4)
      : seed_{seed}, errors_{is_harsh ? errors : 0} {}

  [[nodiscard]] bool has_failed_a_sync() const { return has_failed_a_sync_; }

 private:
  Fault decide(Call call, std::uint64_t offset) {
    const std::scoped_lock lock{mutex_};
    const std::uint64_t place = (offset << 4) + static_cast<std::uint64_t>(call);
    const std::uint64_t roll =
        ((seed_ + place + (++tries_[place] << 40)) * 0x9e3779b97f4a7c15U >> 32) % 400;
    if (call == Call::ring_setup || call == Call::kernel_copy)
      return {.error = roll < 40 ? EPERM : 0};
    if (roll < errors_) {
      if (call == Call::sync) has_failed_a_sync_ = true;
      return {.error = call == Call::write || call == Call::allocate ? ENOSPC : EIO};
    }
    return {.error = roll >= 360 ? EINTR : 0, .is_short = roll >= 320};
  }

  std::uint64_t seed_;
  std::uint64_t errors_;
  std::atomic<bool> has_failed_a_sync_ = false;
  std::mutex mutex_;
  std::map<std::uint64_t, std::uint64_t> tries_;
  IoFaults faults_{[this](Call call, std::uint64_t offset) { return decide(call, offset); }};
};

/// Random faults of storage, and at times one of the fake driver, for as long as it lives.
class RandomFaults {
 public:
  explicit RandomFaults(Dice& dice);
  RandomFaults(const RandomFaults&) = delete;
  RandomFaults& operator=(const RandomFaults&) = delete;
  ~RandomFaults();

  /// Whether there may be a fault that a retry does not get past.
  [[nodiscard]] bool may_cause_errors() const { return fails_storage_ || fails_driver_; }

 private:
  bool fails_storage_;
  bool fails_driver_;
  Weather weather_;
};

/// How the operations of a test have ended.
struct Tally {
  int successes = 0;
  int failures = 0;

  /// Runs `work`, and says whether it succeeded. It fails the test if `work` throws an error that
  /// has no cause among the faults, and is not for a cancel.
  bool attempt(const RandomFaults& faults, bool is_cancelled, const std::function<void()>& work);
};

/// Runs `trial` for each seed. It fails the test if nothing succeeded, or the faults had no effect.
void for_each_seed(std::uint64_t usual_count,
                   const std::function<void(std::uint64_t, Tally&)>& trial);

inline headrace::Device gpu_or_host() {
  return headrace::gpu_count() > 0 ? gpu : headrace::Device::host();
}

}  // namespace support
