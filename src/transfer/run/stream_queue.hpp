#pragma once

#include <condition_variable>
#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include <headrace/stream.hpp>

#include "transfer/job/job.hpp"
#include "transfer/run/event_watcher.hpp"
#include "transfer/run/host_mover.hpp"
#include "transfer/run/slot_pool.hpp"

namespace headrace::transfer {

/// The host's side of one queued transfer. Task i uses slot i modulo their number.
struct Feed {
  std::shared_ptr<Job> job;
  std::unique_ptr<SlotPool::Lease> lease;

  // The rest belongs to the feeders.
  Claim unstarted{};
  std::size_t started = 0;
  std::vector<bool> is_served{};
  bool is_broken = false;
};

/// The threads that queued transfers wait for. They never call the driver: `cudaFree`, or the first
/// launch of a kernel, holds the driver's lock until all streams are idle, and a stream that waited
/// for a thread that waited for that lock would never be.
class Feeders {
 public:
  explicit Feeders(const Budget& budget) : budget_{budget} {}
  Feeders(const Feeders&) = delete;
  Feeders& operator=(const Feeders&) = delete;
  ~Feeders();

  /// Claims all the job's tasks. From now on each is served, whatever becomes of the job.
  /// Gives false if the job had been cancelled already.
  [[nodiscard]] bool add(const std::shared_ptr<Feed>& feed);

  /// For a failed job whose stream will never do its part: serves the rest without touching any
  /// slot, and returns when no feeder is using one.
  void break_off(Feed& feed) noexcept;

 private:
  std::shared_ptr<Feed> await_ready(std::unique_lock<std::mutex>& lock);
  void mark_served(Feed& feed, std::size_t task);
  void work();

  Budget budget_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable feed_ended_;
  std::list<std::shared_ptr<Feed>> feeds_;  // Those with tasks to start.
  bool is_polled_ = false;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

/// Queues transfers on callers' streams. Every wait, copy and signal is handed to the driver before
/// the call returns, so all that the stream still needs from the host is a flag in memory.
class StreamQueue {
 public:
  StreamQueue(const EngineSettings& settings, EventWatcher& watcher)
      : watcher_{&watcher}, pool_{settings}, feeders_{settings.budget} {}

  /// The job must be held. Gives null if the job is taken care of, or else why it cannot be queued.
  [[nodiscard]] const char* enqueue(const std::shared_ptr<Job>& job);

 private:
  EventWatcher* watcher_;
  SlotPool pool_;
  Feeders feeders_;
};

}  // namespace headrace::transfer
