#include "transfer/scheduler.hpp"

#include <algorithm>
#include <utility>

#include "base/size.hpp"
#include "base/thread.hpp"
#include "cuda/context.hpp"
#include "platform/topology.hpp"

namespace headrace::transfer {
namespace {

// A change of job empties a worker's slots. Changing after each chunk cost four large reads a fifth
// of an H200's link, and after 5 ms still 3%.
constexpr std::chrono::milliseconds quantum{25};
constexpr std::uint64_t small_job_size = 64 * base::mib;

}  // namespace

Scheduler::~Scheduler() {
  {
    const std::scoped_lock lock{mutex_};
    is_stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Scheduler::submit(const std::shared_ptr<Job>& job) noexcept try {
  const std::size_t threads = settings_->budget.threads;
  // The driver pins under a lock that copies need too. A second thread hides the page faults; more,
  // even staging ones, slow it down.
  const std::size_t useful = job->is_sequential() ? 1 : job->starts_pinned() ? 2 : threads;
  const std::size_t count = std::min({threads, job->chunks().size(), useful});

  const std::scoped_lock lock{mutex_};
  const std::size_t busy = workers_.size() - idle_workers_;
  base::grow_threads(workers_, std::min(threads, busy + turns_.size() + count), "headrace-worker",
                     [this] { work(); });
  const bool is_small = job->total_bytes() <= small_job_size;
  for (std::size_t i = 0; i < count; ++i) {
    queue({.job = job, .pins = job->starts_pinned(), .is_small = is_small});
  }
  count == 1 ? changed_.notify_one() : changed_.notify_all();
} catch (...) {
  job->fail(std::current_exception());
}

bool Scheduler::try_run_here(Job& job) noexcept {
  if (job.chunks().size() != 1) return false;
  const std::unique_lock lock{callers_mutex_, std::try_to_lock};
  if (!lock) return false;
  if (Claim claim = job.claim()) callers_mover_.move(std::move(claim));
  callers_mover_.drain();
  return true;
}

void Scheduler::queue(Turn turn) {
  small_turns_ += turns_.emplace_back(std::move(turn)).is_small ? 1U : 0U;
}

/// Puts a turn back, if it is of further use, and waits for the next. That is empty at the stop.
Scheduler::Turn Scheduler::exchange(Turn used, Mover& mover) {
  std::unique_lock lock{mutex_};
  if (used.job) {
    if (small_turns_ == 0 && base::Clock::now() - used.taken_at < quantum) return used;
    queue(std::move(used));
    if (turns_.size() > 1 && idle_workers_ > 0) changed_.notify_one();
  }
  if (turns_.empty()) {
    lock.unlock();
    mover.drain();
    lock.lock();
  }
  ++idle_workers_;
  changed_.wait(lock, [&] { return is_stopping_ || !turns_.empty(); });
  --idle_workers_;
  if (turns_.empty()) return {};
  Turn turn = std::move(turns_.front());
  turns_.pop_front();
  small_turns_ -= turn.is_small ? 1 : 0;
  turn.taken_at = base::Clock::now();
  return turn;
}

void Scheduler::work() {
  Mover mover{*settings_};
  bool is_settled = false;
  for (Turn turn = exchange({}, mover); turn.job; turn = exchange(std::move(turn), mover)) {
    Job& job = *turn.job;
    // Else a job's last chunk could sit finished but unreported behind another job's slow read.
    if (mover.job_in_flight() != &job) mover.drain();
    Claim claim = job.claim(turn.pins ? PinnedWindow::best_size : 0);
    if (!claim) {
      turn = {};
      continue;
    }
    turn.pins = turn.pins && job.router().pins();
    if (!job.target().is_host() && !std::exchange(is_settled, true)) settle_near(job.target());
    mover.move(std::move(claim));
  }
  mover.drain();
}

/// Before the worker first touches its staging memory, so that this lands on the GPU's node too.
void Scheduler::settle_near(Device device) const noexcept try {
  const auto allowed = platform::allowed_cpus();
  const auto near = platform::cpus_near(settings_->system, cuda::pci_address(device), allowed);
  if (near.size() < allowed.size() && near.size() >= settings_->budget.threads)
    platform::run_on(near);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the place is only a preference.
}

}  // namespace headrace::transfer
