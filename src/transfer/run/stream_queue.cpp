#include "transfer/run/stream_queue.hpp"

#include <algorithm>
#include <utility>

#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "transfer/plan/plan.hpp"
#include "transfer/routes/copies.hpp"

namespace headrace::transfer {
namespace {

const char* obstacle_to_queuing(Job& job, StreamView stream) {
  if (stream.device().is_host()) return "there is no GPU stream";
  if (!job.target().is_host() && job.target() != stream.device())
    return "the stream is on another GPU";
  if (job.request().is_indirect()) return "the bytes are converted on the way";
  if (job.request().task_step() != nullptr) return "checksums are computed on the way";
  if (job.request().sources().has_sequential()) return "the file is compressed";
  const Route forced = job.router().forced();
  if (forced == Route::pinned || is_cufile(forced)) {
    return "the forced route needs the driver for each task";
  }
  if (job.target().is_host()) return nullptr;
  std::uint64_t copies = 0;
  for (const Task& task : job.tasks()) copies += task.is_dense_in_memory ? 1 : task.rows;
  // Beyond this, queuing the copies would take longer than the transfer.
  return copies > 256 + (16 * job.tasks().size()) ? "its rows lie scattered in GPU memory"
                                                  : nullptr;
}

/// The stream's side of one queued transfer.
class StreamCommands {
 public:
  StreamCommands(const Feed& feed, StreamView stream)
      : job_{feed.job.get()}, lease_{feed.lease.get()}, stream_{stream}, cuda_{stream.device()} {}

  void queue() {
    const std::size_t tasks = job_->tasks().size();
    const std::size_t slots = lease_->slots().size();
    if (slots == 0) {
      signal_copied(tasks);
      await_served(tasks);
      return;
    }
    signal_copied(0);
    // A stream's queue is finite, and a full one holds the host. So tasks go in groups that share
    // one wait, one signal and mostly one copy, while the other groups' slots are being served.
    const std::size_t group = std::max<std::size_t>(slots / 4, 1);
    const bool is_read = job_->direction() == Direction::read;
    for (std::size_t first = 0; first < tasks; first += group) {
      const std::size_t end = std::min(first + group, tasks);
      await_served(is_read ? end : end - std::min(end, slots));
      copy(first, end);
      signal_copied(end);
    }
    if (!is_read) await_served(tasks);
  }

 private:
  void signal_copied(std::size_t tasks) {
    cuda::check(cuda_->stream_write_value(
                    cuda::handle(stream_), cuda::device_pointer(&lease_->flags().copied),
                    static_cast<cuuint32_t>(1 + tasks), CU_STREAM_WRITE_VALUE_DEFAULT),
                "queue a transfer on the stream");
  }

  void await_served(std::size_t tasks) {
    if (tasks == 0) return;
    cuda::check(cuda_->stream_wait_value(cuda::handle(stream_),
                                         cuda::device_pointer(&lease_->flags().served),
                                         static_cast<cuuint32_t>(tasks), CU_STREAM_WAIT_VALUE_GEQ),
                "queue a transfer on the stream");
  }

  void copy(std::size_t first, std::size_t end) {
    StagedCopies copies{job_->direction(), stream_};
    const auto& slots = lease_->slots();
    for (std::size_t index = first; index < end; ++index) {
      const SlotPool::QueueSlot& slot = slots[index % slots.size()];
      if (index > first && slots[(index - 1) % slots.size()].block != slot.block) copies.flush();
      const auto task = job_->tasks().subspan(index, 1);
      pieces_of(job_->request().extents(), task, pieces_);
      copies.add(pieces_, packed_start(slot.memory, task.front().offset));
    }
    copies.flush();
  }

  Job* job_;
  const SlotPool::Lease* lease_;
  StreamView stream_;
  cuda::ContextScope cuda_;
  std::vector<Piece> pieces_;
};

}  // namespace

const char* StreamQueue::enqueue(const std::shared_ptr<Job>& job) {
  const StreamView stream = job->stream();
  if (const char* obstacle = obstacle_to_queuing(*job, stream)) return obstacle;
  auto lease = pool_.lease(stream, job->target().is_host() ? 0 : job->tasks().size());
  if (!lease) return "all the staging for queued transfers was in use";
  watcher_->start();
  Event end{stream.device()};
  const auto feed = std::make_shared<Feed>(Feed{.job = job, .lease = std::move(lease)});

  const std::scoped_lock queuing{feed->lease->queuing()};
  if (!feeders_.add(feed)) return nullptr;
  job->hold();
  try {
    StreamCommands{*feed, stream}.queue();
    end.record(stream);
    watcher_->watch(std::move(end), [this, feed](const std::exception_ptr& error) {
      if (error) {
        feed->job->fail(error, Route::staged);
        feeders_.break_off(*feed);
      }
      feed->job->release();
    });
  } catch (...) {
    job->fail(std::current_exception(), Route::staged);
    feeders_.break_off(*feed);
    cuda::quiesce(stream);
    job->release();
  }
  return nullptr;
}

}  // namespace headrace::transfer
