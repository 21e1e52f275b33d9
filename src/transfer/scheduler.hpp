#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "transfer/job.hpp"
#include "transfer/mover.hpp"

namespace headrace::transfer {

/// The workers, and whose chunk each moves next.
///
/// A job gets one *turn* for each worker that it can use. A worker takes the first turn in the
/// queue, moves chunks for a short while and puts the turn at the back. It does so after each chunk
/// while a small job has a turn waiting, which therefore never waits for a large one.
class Scheduler {
 public:
  explicit Scheduler(const Settings& settings) : settings_{&settings}, callers_mover_{settings} {}
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  /// If no worker can be started, the job fails.
  void submit(const std::shared_ptr<Job>& job) noexcept;

  /// Moves a job of one chunk on the calling thread, which saves waking a worker and being woken.
  /// Gives false for a larger job, or if another caller is doing the same.
  [[nodiscard]] bool try_run_here(Job& job) noexcept;

 private:
  struct Turn {
    std::shared_ptr<Job> job;
    bool pins = false;
    bool is_small = false;
    base::Clock::time_point taken_at{};
  };

  void queue(Turn turn);
  Turn exchange(Turn used, Mover& mover);
  void work();
  void settle_near(Device device) const noexcept;

  const Settings* settings_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Turn> turns_;
  std::size_t small_turns_ = 0;  // Of those in the queue.
  std::size_t idle_workers_ = 0;
  bool is_stopping_ = false;
  std::vector<std::thread> workers_;

  std::mutex callers_mutex_;
  Mover callers_mover_;
};

}  // namespace headrace::transfer
