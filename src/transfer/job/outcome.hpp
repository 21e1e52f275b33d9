#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <headrace/counters.hpp>
#include <headrace/report.hpp>

#include "base/clock.hpp"

namespace headrace::transfer {

/// A transfer's report and first error as its jobs add to them, and the waiting for them. It is
/// thread-safe.
class Outcome {
 public:
  using Callback = std::function<void(const Report&, std::exception_ptr)>;

  explicit Outcome(std::size_t jobs = 1, Callback callback = {})
      : callback_{std::move(callback)}, open_jobs_{jobs} {}

  /// The report's target is the first GPU that is added.
  void add_target(Device device);
  void add_bytes(Route route, std::uint64_t bytes, std::uint64_t cached_bytes);
  void note(std::string text);

  /// Lets `change` add to the report. If it throws, that is a failure.
  void update(const std::function<void(Report&)>& change) noexcept;

  /// Keeps the first error. Nothing may be added or fail once the last job has ended.
  void fail(std::exception_ptr error) noexcept;

  [[nodiscard]] bool has_failed() const noexcept { return has_failed_.load(); }
  [[nodiscard]] std::uint64_t bytes() const noexcept { return bytes_.load(); }

  /// Counts a job as ended. Gives whether it was the last, whose thread must then `publish`.
  [[nodiscard]] bool end_job() noexcept { return --open_jobs_ == 0; }

  [[nodiscard]] bool has_callback() const noexcept { return callback_ != nullptr; }

  /// Calls and destroys the callback, if there is one, and then wakes the waiters.
  void publish() noexcept;

  /// Calls `sequel` once it is published: on the thread that does that, or at once.
  void then(std::function<void(const Outcome&)> sequel) noexcept;

  /// Says that the memory is no longer in use, while the callback still waits for its turn.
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

  /// After the last job: the report, and the error, which this does not count as heard.
  [[nodiscard]] const Report& report() const noexcept { return report_; }
  [[nodiscard]] std::exception_ptr error() const noexcept { return error_; }

 private:
  [[nodiscard]] bool is_visible() const noexcept;

  mutable std::mutex mutex_;
  mutable std::condition_variable published_;
  Report report_;
  std::exception_ptr error_;
  Callback callback_;
  std::atomic<std::size_t> open_jobs_;
  bool is_announced_ = false;
  bool is_published_ = false;
  std::thread::id callback_thread_;
  std::vector<std::function<void(const Outcome&)>> sequels_;
  mutable std::atomic<bool> is_heard_{false};
  std::atomic<bool> has_failed_{false};
  std::atomic<std::uint64_t> bytes_{0};
};

/// Counts one more transfer's bytes, routes and notes into the report of several.
void add_report(Report& total, const Report& part);

}  // namespace headrace::transfer
