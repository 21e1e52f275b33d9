#pragma once

#include <chrono>
#include <functional>
#include <utility>

#include "base/clock.hpp"

namespace headrace::storage::remote {

/// While it lives, its thread calls `check` now and then as it waits for a server outside a
/// transfer. What `check` throws ends the wait. It is thread-local so that it reaches through the
/// public constructors of files and models, which take no such argument.
class Interruption {
 public:
  static constexpr std::chrono::milliseconds period{50};

  explicit Interruption(std::function<void()> check) noexcept
      : check_{std::move(check)}, outer_{std::exchange(current_, this)} {}
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption() { current_ = outer_; }

  /// Calls this thread's check, if it has one and that is due.
  static void poll() {
    if (current_ == nullptr || base::Clock::now() < current_->due_) return;
    current_->check_();
    current_->due_ = base::Clock::now() + period;
  }

 private:
  // NOLINTNEXTLINE(*-avoid-non-const-global-variables, readability-identifier-naming)
  static inline thread_local Interruption* current_ = nullptr;

  std::function<void()> check_;
  base::Clock::time_point due_ = base::Clock::now() + period;
  Interruption* outer_;
};

}  // namespace headrace::storage::remote
