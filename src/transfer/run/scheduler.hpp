#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <limits>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "transfer/job/job.hpp"
#include "transfer/run/mover.hpp"

namespace headrace::transfer {

/// The workers, and whose task each moves next.
///
/// A job gets one *turn* for each worker that it can use. A worker takes the first turn in the
/// queue, moves tasks for a short while and puts the turn at the back. It does so after each task
/// while a smaller job of up to 64 MiB is waiting, which therefore never waits for a larger one.
class Scheduler {
 public:
  static constexpr std::size_t all = std::numeric_limits<std::size_t>::max();

  struct Pool {
    std::size_t threads = 0;
    /// The most that one reads with one request. With 0 it reads one task at a time.
    std::uint64_t run_size = 0;
    /// Jobs take no turns: each is started wholly before the next, and none waits for the end of
    /// the one before. So a reader that is several jobs ahead gets them in the order of its need.
    bool is_in_order = false;
  };

  Scheduler(const EngineSettings& settings, Pool pool)
      : settings_{&settings}, pool_{pool}, callers_mover_{settings, shared_streams_} {}
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  /// A worker takes a turn of this job only while fewer than `most_busy` others are at work, on
  /// any job. If no worker can be started, the job fails. It may have ended already, by a cancel.
  void submit(const std::shared_ptr<Job>& job, std::size_t most_busy = all) noexcept;

  /// The same for a caller that would only wait. It moves a small job itself where it can, which
  /// saves waking a worker and being woken. The job may not have ended when this returns.
  void submit_and_help(const std::shared_ptr<Job>& job) noexcept;

 private:
  struct Turn {
    std::shared_ptr<Job> job;
    bool pins = false;
    bool is_small = false;
    std::uint64_t run_size = 0;
    std::size_t most_busy = all;
    base::Clock::time_point taken_at{};
  };

  void move_in_place(const std::shared_ptr<Job>& job) noexcept;
  [[nodiscard]] bool try_move_staged(Job& job) noexcept;
  /// The job must be held or claimed.
  void add_turns(const std::shared_ptr<Job>& job, std::size_t count,
                 std::size_t most_busy) noexcept;
  [[nodiscard]] std::uint64_t run_size_of(const Job& job, std::size_t turns) const noexcept;
  void queue(Turn turn);
  [[nodiscard]] bool has_open_turn(std::size_t busy_others) const noexcept;
  [[nodiscard]] bool has_smaller_turn(const Job& job) const noexcept;
  Turn exchange(Turn used, Mover& mover);
  void work();
  void settle_near(Device device) const noexcept;

  const EngineSettings* settings_;
  Pool pool_;
  SharedStreams shared_streams_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Turn> turns_;
  std::size_t small_turns_ = 0;  // Of those in the queue.
  std::size_t idle_workers_ = 0;
  bool is_stopping_ = false;
  std::vector<std::thread> workers_;

  // Any number of callers can move jobs in place. The budget has staging for only one.
  std::atomic<std::size_t> callers_in_place_{0};
  std::mutex callers_mutex_;
  Mover callers_mover_;
};

}  // namespace headrace::transfer
