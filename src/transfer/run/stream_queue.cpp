#include "transfer/run/stream_queue.hpp"

#include <algorithm>
#include <utility>

#include "cuda/context.hpp"
#include "cuda/ordering.hpp"
#include "transfer/plan/segments.hpp"
#include "transfer/routes/staged.hpp"

namespace headrace::transfer {
namespace {

const char* obstacle_to_queuing(Job& job, StreamView stream) {
  if (stream.device().is_host()) return "there is no GPU stream";
  if (!job.target().is_host() && job.target() != stream.device())
    return "the stream is on another GPU";
  if (job.request().is_indirect()) return "the bytes are converted on the way";
  if (job.request().chunk_step() != nullptr) return "checksums are computed on the way";
  if (job.is_sequential()) return "the file is compressed";
  const Route forced = job.forced_route();
  if (forced == Route::pinned || forced == Route::gds || forced == Route::cufile_compat) {
    return "the forced route needs the driver for each chunk";
  }
  if (job.target().is_host()) return nullptr;
  std::uint64_t copies = 0;
  for (const Chunk& chunk : job.chunks()) copies += chunk.is_dense_in_memory ? 1 : chunk.rows;
  // Beyond this, queuing the copies would take longer than the transfer.
  return copies > 256 + (16 * job.chunks().size()) ? "its rows lie scattered in GPU memory"
                                                   : nullptr;
}

/// The stream's side of one queued transfer.
class Script {
 public:
  Script(const Feed& feed, StreamView stream)
      : job_{feed.job.get()}, lease_{feed.lease.get()}, stream_{stream}, cuda_{stream.device()} {}

  void queue() {
    const std::size_t chunks = job_->chunks().size();
    const std::size_t slots = lease_->slots().size();
    if (slots == 0) {
      signal_copied(chunks);
      await_served(chunks);
      return;
    }
    signal_copied(0);
    // A stream's queue is finite, and a full one holds the host. So chunks go in groups that share
    // one wait, one signal and mostly one copy, while the other groups' slots are being served.
    const std::size_t group = std::max<std::size_t>(slots / 4, 1);
    const bool is_read = job_->direction() == Direction::read;
    for (std::size_t first = 0; first < chunks; first += group) {
      const std::size_t end = std::min(first + group, chunks);
      await_served(is_read ? end : end - std::min(end, slots));
      copy(first, end);
      signal_copied(end);
    }
    if (!is_read) await_served(chunks);
  }

 private:
  void signal_copied(std::size_t chunks) {
    cuda::check(cuda_->stream_write_value(
                    cuda::handle(stream_), cuda::device_pointer(&lease_->flags().copied),
                    static_cast<cuuint32_t>(1 + chunks), CU_STREAM_WRITE_VALUE_DEFAULT),
                "queue a transfer on the stream");
  }

  void await_served(std::size_t chunks) {
    if (chunks == 0) return;
    cuda::check(cuda_->stream_wait_value(cuda::handle(stream_),
                                         cuda::device_pointer(&lease_->flags().served),
                                         static_cast<cuuint32_t>(chunks), CU_STREAM_WAIT_VALUE_GEQ),
                "queue a transfer on the stream");
  }

  void copy(std::size_t first, std::size_t end) {
    StagedCopies copies{job_->direction(), stream_};
    const auto& slots = lease_->slots();
    for (std::size_t index = first; index < end; ++index) {
      const SlotPool::Slot& slot = slots[index % slots.size()];
      if (index > first && slots[(index - 1) % slots.size()].block != slot.block) copies.flush();
      const auto chunk = job_->chunks().subspan(index, 1);
      pieces_of(job_->request().extents(), chunk, pieces_);
      copies.add(pieces_, packed_start(slot.memory, chunk.front().offset));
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

const char* StreamQueue::enqueue(const std::shared_ptr<Job>& job, StreamView stream) {
  if (const char* obstacle = obstacle_to_queuing(*job, stream)) return obstacle;
  auto lease = pool_.lease(stream, job->target().is_host() ? 0 : job->chunks().size());
  if (!lease) return "all the staging for queued transfers was in use";
  watcher_->start();
  Event end{stream.device()};
  const auto feed = std::make_shared<Feed>(Feed{.job = job, .lease = std::move(lease)});

  const std::scoped_lock queuing{feed->lease->queuing()};
  if (!feeders_.add(feed)) return nullptr;
  job->hold();
  try {
    Script{*feed, stream}.queue();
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
