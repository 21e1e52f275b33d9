#include "transfer/runtime.hpp"

#include <utility>

#include <fmt/core.h>

#include "cuda/ordering.hpp"
#include "transfer/job/exit_guard.hpp"

namespace headrace::transfer {
namespace {

/// The stream whose earlier work the transfer waits for. Pageable host memory has none.
StreamView stream_for(const Request& request, const TransferOptions& options) {
  if (!options.stream || options.stream->device().is_host()) {
    return cuda::default_stream(request.placement().user());
  }
  if (cuda::is_capturing(*options.stream)) {
    throw request.error(ErrorCode::invalid_argument, "the stream is capturing a graph",
                        "Make the transfer before or after the capture");
  }
  return *options.stream;
}

}  // namespace

Runtime::Runtime(EngineSettings fixed)
    : settings{std::move(fixed)},
      gds{settings.system},
      copiers{settings.budget.task_size, settings.options.allocator},
      scheduler_{settings, {.threads = settings.budget.threads}},
      network_scheduler_{
          settings, {.threads = settings.budget.network_threads, .run_size = Budget::request_size}},
      pinned_scheduler_{settings,
                        {.threads = 1, .run_size = Budget::pinned_run_size, .is_in_order = true}},
      queue_{settings, watcher_} {}

std::vector<std::shared_ptr<Job>> Runtime::start(std::span<Request> requests,
                                                 const TransferOptions& options, Caller caller) {
  const auto outcome = std::make_shared<Outcome>(requests.size(), options.on_done);
  if (options.on_done) notifier.start();
  // One caller cannot wait for the stream of each job and help with it at the same time.
  if (requests.size() > 1 && caller == Caller::waits) caller = Caller::goes_on;
  std::vector<std::shared_ptr<Job>> jobs;
  for (Request& request : requests) {
    const StreamView stream = stream_for(request, options);
    if (caller != Caller::waits) request.extents().keep();
    jobs.push_back(
        std::make_shared<Job>(std::move(request), stream, options, caller, *this, outcome));
    outcome->add_target(jobs.back()->target());
  }

  bool must_wait = false;
  for (const auto& job : jobs) {
    try {
      exit_guard::enroll(job);
      if (!options.enqueue || job->tasks().empty()) {
        dispatch(job, caller);
      } else if (const char* obstacle =
                     jobs.size() > 1 ? "it fills several places" : queue_.enqueue(job)) {
        must_wait = true;
        outcome->note(fmt::format("the call waited instead of queuing: {}", obstacle));
        dispatch(job, jobs.size() > 1 ? caller : Caller::waits);
      }
    } catch (...) {
      job->fail(std::current_exception());
    }
    if (job->tasks().empty()) job->conclude();
    job->release();
  }
  if (must_wait) outcome->wait_for_bytes();
  return jobs;
}

// The wait for the stream happens on the host. If a worker's own stream waited, one busy caller
// could hold up the tasks of all.
void Runtime::dispatch(const std::shared_ptr<Job>& job, Caller caller) {
  if (job->tasks().empty()) return;
  const StreamView stream = job->stream();
  const bool is_remote = job->needs_server();
  Scheduler& local_scheduler = job->reads_pinned_pages() ? pinned_scheduler_ : scheduler_;
  Scheduler& scheduler = is_remote ? network_scheduler_ : local_scheduler;
  const std::size_t most_busy = caller == Caller::computes && !is_remote
                                    ? settings.budget.threads_beside_caller
                                    : Scheduler::all;
  if (caller == Caller::waits) {
    stream.synchronize();
    scheduler.submit_and_help(job);
  } else if (stream.done()) {
    scheduler.submit(job, most_busy);
  } else {
    Event earlier_work{stream.device()};
    earlier_work.record(stream);
    watcher_.start();
    watcher_.watch(std::move(earlier_work),
                   [&scheduler, job, most_busy](const std::exception_ptr& error) {
                     error ? job->fail(error) : scheduler.submit(job, most_busy);
                   });
  }
}

}  // namespace headrace::transfer
