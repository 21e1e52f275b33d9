#include "transfer/run/stream_queue.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/thread.hpp"
#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "transfer/plan/plan.hpp"
#include "transfer/routes/copies.hpp"

namespace headrace::transfer {
namespace {

/// A read needs its slot's previous task copied away; a write needs its own copied in.
bool is_ready(const std::shared_ptr<Feed>& feed) {
  const std::size_t slots = feed->lease->slots().size();
  std::size_t copies = feed->started + 1;
  if (feed->job->direction() == Direction::read) copies -= std::min(copies, slots);
  return feed->is_broken || feed->lease->flags().copied.load() >= 1 + copies;
}

void serve(const Feed& feed, std::size_t index, const Claim& claim, HostMover& mover) noexcept {
  Job& job = claim.job();
  const auto& slots = feed.lease->slots();
  if (slots.empty()) {
    if (!job.outcome().has_failed()) mover.move(claim, nullptr);
    return;
  }
  std::byte* const slot = slots[index % slots.size()].memory;
  if (!job.outcome().has_failed()) mover.move_staged(claim, slot);
  // The copy cannot be called off, and must not deliver what another transfer left in the slot.
  if (job.outcome().has_failed() && job.direction() == Direction::read) {
    const Task& task = claim.tasks().front();
    std::memset(packed_start(slot, task.offset), 0, task.bytes);
  }
}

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

Feeders::~Feeders() {
  {
    const std::scoped_lock lock{mutex_};
    is_stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

bool Feeders::add(const std::shared_ptr<Feed>& feed) {
  const std::size_t tasks = feed->job->tasks().size();
  feed->is_served.resize(tasks);
  std::list arrival{feed};
  const std::scoped_lock lock{mutex_};
  base::grow_threads(threads_, std::min<std::size_t>(budget_.threads, tasks + feeds_.size()),
                     "headrace-feeder", [this] { work(); });
  feed->unstarted = feed->job->claim_all();
  if (!feed->unstarted) return false;
  feeds_.splice(feeds_.end(), arrival);
  changed_.notify_all();
  return true;
}

void Feeders::break_off(Feed& feed) noexcept {
  std::unique_lock lock{mutex_};
  feed.is_broken = true;
  changed_.notify_all();
  feed_ended_.wait(lock,
                   [&] { return feed.lease->flags().served.load() == feed.is_served.size(); });
}

/// A stream cannot wake a thread, so one of those that wait looks at the flags for all.
std::shared_ptr<Feed> Feeders::await_ready(std::unique_lock<std::mutex>& lock) {
  auto since = base::Clock::now();
  while (!is_stopping_) {
    if (const auto ready = std::ranges::find_if(feeds_, is_ready); ready != feeds_.end()) {
      feeds_.splice(feeds_.end(), feeds_, ready);  // Feeds take turns.
      changed_.notify_one();                       // More may be ready, or a poller be needed.
      return feeds_.back();
    }
    if (feeds_.empty() || is_polled_) {
      changed_.wait(lock);
      since = base::Clock::now();
    } else {
      is_polled_ = true;
      if (changed_.wait_for(lock, base::polling_pause(since)) == std::cv_status::no_timeout) {
        since = base::Clock::now();
      }
      is_polled_ = false;
    }
  }
  return nullptr;
}

void Feeders::mark_served(Feed& feed, std::size_t task) {
  feed.is_served[task] = true;
  std::atomic<std::uint32_t>& served = feed.lease->flags().served;
  std::uint32_t count = served.load();
  while (count < feed.is_served.size() && feed.is_served[count]) ++count;
  served.store(count);
  if (count == feed.is_served.size()) feed_ended_.notify_all();
}

void Feeders::work() {
  HostMover mover{budget_};
  std::unique_lock lock{mutex_};
  while (const std::shared_ptr<Feed> feed = await_ready(lock)) {
    const std::size_t index = feed->started++;
    const bool is_broken = feed->is_broken;
    Claim claim = feed->unstarted.take_first();
    if (!feed->unstarted) feeds_.pop_back();
    lock.unlock();
    if (!is_broken) serve(*feed, index, claim, mover);
    claim = {};  // The last one syncs a durable write, which the stream must wait for too.
    lock.lock();
    mark_served(*feed, index);
  }
}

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
