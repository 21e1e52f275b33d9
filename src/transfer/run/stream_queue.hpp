#pragma once

#include <memory>

#include <headrace/stream.hpp>

#include "transfer/job/job.hpp"
#include "transfer/run/event_watcher.hpp"
#include "transfer/run/feeders.hpp"
#include "transfer/run/slot_pool.hpp"

namespace headrace::transfer {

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
