#pragma once

#include <memory>

#include <headrace/options.hpp>

#include "transfer/job/job.hpp"
#include "transfer/request/request.hpp"
#include "transfer/run/event_watcher.hpp"
#include "transfer/run/scheduler.hpp"
#include "transfer/run/stream_queue.hpp"
#include "transfer/services.hpp"

namespace headrace::transfer {

/// An engine's threads and memory in one process. Threads may share one.
class Core {
 public:
  explicit Core(const Settings& settings)
      : services_{settings},
        scheduler_{services_.settings,
                   {.threads = settings.budget.threads, .slot_size = settings.budget.slot_size}},
        network_scheduler_{services_.settings,
                           {.threads = settings.budget.network_threads,
                            .slot_size = settings.budget.chunk_size,
                            .run_size = Budget::request_size}},
        queue_{services_.settings, watcher_} {}
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  ~Core() { watcher_.stop(); }  // First, since its actions use all the rest.

  [[nodiscard]] Services& services() noexcept { return services_; }

  /// Throws for what must be refused. Any later failure goes to the job.
  [[nodiscard]] std::shared_ptr<Job> start(Request request, const TransferOptions& options,
                                           Caller caller);

 private:
  void dispatch(const std::shared_ptr<Job>& job, StreamView stream, Caller caller);

  Services services_;
  EventWatcher watcher_;
  Scheduler scheduler_;
  Scheduler network_scheduler_;  // Apart, so that no disk waits for a slow server.
  StreamQueue queue_;
};

}  // namespace headrace::transfer
