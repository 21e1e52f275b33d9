#pragma once

#include <memory>
#include <span>
#include <vector>

#include <headrace/options.hpp>

#include "cuda/copier.hpp"
#include "transfer/counters/table.hpp"
#include "transfer/gds/gate.hpp"
#include "transfer/job/job.hpp"
#include "transfer/request/request.hpp"
#include "transfer/run/event_watcher.hpp"
#include "transfer/run/scheduler.hpp"
#include "transfer/run/scratch_pool.hpp"
#include "transfer/run/stream_queue.hpp"
#include "transfer/settings.hpp"

namespace headrace::transfer {

/// An engine's threads and memory in one process, and what its transfers share. It is thread-safe.
class Runtime {
 public:
  explicit Runtime(EngineSettings fixed);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime() { watcher_.stop(); }  // The watcher goes first, since its actions use all the rest.

  /// Starts one transfer, with a job for each request. The jobs run side by side and share one
  /// outcome. If a request is refused, this throws and none has started. Any later failure goes to
  /// the outcome.
  [[nodiscard]] std::vector<std::shared_ptr<Job>> start(std::span<Request> requests,
                                                        const TransferOptions& options,
                                                        Caller caller);

  const EngineSettings settings;
  CounterTable counters;
  WriteLedger ledger;
  GdsGate gds;
  cuda::CopierPool copiers;
  ScratchPool scratch{settings};
  /// Runs callers' callbacks, so that a slow one holds up no task and no stream.
  EventWatcher notifier{"headrace-notify"};

 private:
  void dispatch(const std::shared_ptr<Job>& job, Caller caller);

  EventWatcher watcher_{"headrace-watch"};
  Scheduler scheduler_;
  Scheduler network_scheduler_;  // URLs have workers of their own, so no disk waits for a server.
  Scheduler pinned_scheduler_;   // One worker queues all the copies from pages that stay pinned.
  StreamQueue queue_;
};

}  // namespace headrace::transfer
