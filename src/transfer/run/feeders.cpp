#include "transfer/run/feeders.hpp"

#include <algorithm>
#include <cstring>

#include "base/thread.hpp"
#include "transfer/plan/plan.hpp"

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

}  // namespace headrace::transfer
