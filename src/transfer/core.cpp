#include "transfer/core.hpp"

#include <utility>

#include <fmt/core.h>

#include "cuda/ordering.hpp"
#include "transfer/job/exit_guard.hpp"

namespace headrace::transfer {
namespace {

/// The stream whose earlier work comes first. On the host, that is none.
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

std::shared_ptr<Job> Core::start(Request request, const TransferOptions& options, Caller caller) {
  const StreamView stream = stream_for(request, options);
  if (caller != Caller::waits) request.extents().keep();
  auto job = std::make_shared<Job>(std::move(request), options, caller, services_);
  bool must_wait = false;
  try {
    exit_guard::enroll(job);
    if (!options.enqueue || job->chunks().empty()) {
      dispatch(job, stream, caller);
    } else if (const char* obstacle = queue_.enqueue(job, stream)) {
      job->outcome().note(fmt::format("the call waited instead of queuing: {}", obstacle));
      must_wait = true;
      dispatch(job, stream, Caller::waits);
    }
  } catch (...) {
    job->fail(std::current_exception());
  }
  if (job->chunks().empty()) job->conclude();
  job->release();
  if (must_wait) job->outcome().wait_for_bytes();
  return job;
}

// The wait for the stream happens on the host. Were a worker's own stream to wait, one busy caller
// could hold up the chunks of all.
void Core::dispatch(const std::shared_ptr<Job>& job, StreamView stream, Caller caller) {
  if (job->chunks().empty()) return;
  const bool is_remote = job->request().sources().has_remote();
  Scheduler& scheduler = is_remote ? network_scheduler_ : scheduler_;
  const std::size_t most_busy = caller == Caller::computes && !is_remote
                                    ? services_.settings.budget.threads_beside_caller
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
