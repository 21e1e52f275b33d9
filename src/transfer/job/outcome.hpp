#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include <headrace/counters.hpp>
#include <headrace/report.hpp>

#include "base/clock.hpp"

namespace headrace::transfer {

/// A transfer's report and first error as they accumulate, and the waiting for them.
/// Threads may share one.
class Outcome {
 public:
  using Callback = std::function<void(const Report&, std::exception_ptr)>;

  void add_bytes(Route route, std::uint64_t bytes, std::uint64_t cached_bytes);
  void note(std::string text);

  /// Keeps the first error, unless the outcome has been sealed.
  void fail(std::exception_ptr error) noexcept;

  [[nodiscard]] bool has_failed() const noexcept { return has_failed_.load(); }
  [[nodiscard]] std::uint64_t bytes() const noexcept { return bytes_.load(); }

  /// Ends the accumulating, and lets `finish` complete the report.
  void seal(const std::function<void(Report&, std::exception_ptr)>& finish) noexcept;

  /// After `seal`: calls and destroys `callback`, if there is one, then wakes the waiters.
  void publish(Callback callback) noexcept;

  /// Calls `sequel` once it is published: on the thread that does that, or at once.
  void then(std::function<void(const Outcome&)> sequel) noexcept;

  /// For an outcome whose callback has to wait its turn: says that the memory is no longer in use.
  void announce() noexcept;

  /// Waits until it is announced or published, and so never for a callback.
  void wait_for_bytes() const;

  /// Inside the callback, these see the outcome as published.
  void wait() const;
  [[nodiscard]] bool wait_for(base::Clock::duration timeout) const;

  /// After a wait: the report, or the error thrown.
  [[nodiscard]] Report get() const;

  /// After a wait: the error, unless it is a cancellation, or `get` or the callback has given it.
  [[nodiscard]] std::exception_ptr unheard_error() const noexcept;

  /// The same with no wait, so null until it is published. The error then counts as heard.
  [[nodiscard]] std::exception_ptr take_unheard_error() const;

  /// The report and the error, which this does not count as heard.
  [[nodiscard]] const Report& report() const noexcept { return report_; }
  [[nodiscard]] std::exception_ptr error() const noexcept { return error_; }

 private:
  [[nodiscard]] bool is_visible() const noexcept;

  mutable std::mutex mutex_;
  mutable std::condition_variable published_;
  Report report_;
  std::exception_ptr error_;
  bool is_sealed_ = false;
  bool is_announced_ = false;
  bool is_published_ = false;
  std::thread::id callback_thread_;
  std::vector<std::function<void(const Outcome&)>> sequels_;
  mutable std::atomic<bool> is_heard_{false};
  std::atomic<bool> has_failed_{false};
  std::atomic<std::uint64_t> bytes_{0};
};

}  // namespace headrace::transfer
