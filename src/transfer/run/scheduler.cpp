#include "transfer/run/scheduler.hpp"

#include <algorithm>
#include <utility>

#include "base/size.hpp"
#include "base/thread.hpp"
#include "cuda/context.hpp"
#include "platform/limits.hpp"

namespace headrace::transfer {
namespace {

// A change of job empties a worker's slots, unless the data is cached. Emptying them after each
// task cost four large reads a fifth of an H200's PCIe bandwidth, and after 5 ms still 3%.
constexpr std::chrono::milliseconds quantum{25};

bool is_small(const Job& job) { return job.total_bytes() <= 64 * base::mib; }

}  // namespace

Scheduler::~Scheduler() {
  {
    const std::scoped_lock lock{mutex_};
    is_stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Scheduler::submit(const std::shared_ptr<Job>& job, std::size_t most_busy) noexcept {
  if (!job->try_hold()) return;
  // The driver pins under a lock that copies need too, so a second thread only waits for it.
  const bool is_serial = job->request().sources().has_sequential() || job->router().pins();
  add_turns(job, is_serial ? 1 : std::min({pool_.threads, job->tasks().size(), most_busy}),
            most_busy);
  job->release();
}

void Scheduler::submit_and_help(const std::shared_ptr<Job>& job) noexcept {
  if (is_small(*job) && job->router().moves_in_place()) {
    move_in_place(job);
  } else if (!try_move_staged(*job)) {
    submit(job);
  }
}

/// The callers divide the engine's threads among them, and each counts as one.
void Scheduler::move_in_place(const std::shared_ptr<Job>& job) noexcept {
  const std::size_t callers = ++callers_in_place_;
  const std::size_t threads =
      std::clamp<std::size_t>(pool_.threads / callers, 1, job->tasks().size());
  add_turns(job, threads - 1, all);
  // One direct call keeps all its blocks in flight, where a call for each task drains the queue.
  const std::uint64_t share = job->router().is_direct() ? job->total_bytes() / threads : 0;
  HostMover mover{settings_->budget};
  while (const Claim claim = job->claim(share)) mover.move(claim, nullptr);
  --callers_in_place_;
}

bool Scheduler::try_move_staged(Job& job) noexcept {
  if (job.tasks().size() != 1) return false;
  const std::unique_lock lock{callers_mutex_, std::try_to_lock};
  if (!lock) return false;
  if (Claim claim = job.claim()) callers_mover_.move(std::move(claim));
  callers_mover_.drain();
  return true;
}

void Scheduler::add_turns(const std::shared_ptr<Job>& job, std::size_t count,
                          std::size_t most_busy) noexcept try {
  if (count == 0) return;
  const std::uint64_t run_size = run_size_of(*job, count);
  const std::scoped_lock lock{mutex_};
  const std::size_t wanted = workers_.size() - idle_workers_ + turns_.size() + count;
  base::grow_threads(workers_, std::min(pool_.threads, wanted), "headrace-worker",
                     [this] { work(); });
  for (std::size_t i = 0; i < count; ++i) {
    queue({.job = job,
           .pins = job->router().pins() && !job->reads_pinned_pages(),
           .is_small = is_small(*job),
           .run_size = run_size,
           .most_busy = most_busy});
  }
  count == 1 ? changed_.notify_one() : changed_.notify_all();
} catch (...) {
  job->fail(std::current_exception());
}

std::uint64_t Scheduler::run_size_of(const Job& job, std::size_t turns) const noexcept {
  const std::uint64_t bytes = job.total_bytes();
  if (pool_.is_in_order) {
    // The runs are of one size, since PCIe would be idle after a short one until the worker wakes.
    return (bytes / base::divide_up(bytes, pool_.run_size)) + settings_->budget.task_size;
  }
  // A conversion on the host has scratch for only one task, so a run must stream through that.
  const bool takes_runs = !job.target().is_host() || !job.request().is_indirect() ||
                          job.request().sources().can_stream();
  if (!takes_runs || pool_.run_size == 0 || bytes == 0) return 0;
  // Each worker gets equally many runs, since a few that were left over would take a whole round.
  const std::uint64_t runs = turns * base::divide_up(bytes, turns * pool_.run_size);
  return base::align_up(bytes / runs, settings_->budget.task_size);
}

void Scheduler::queue(Turn turn) {
  small_turns_ += turns_.emplace_back(std::move(turn)).is_small ? 1U : 0U;
}

/// Later turns do not pass the first, or a job with a limit could starve beside one without.
bool Scheduler::has_open_turn(std::size_t busy_others) const noexcept {
  return !turns_.empty() && busy_others < turns_.front().most_busy;
}

/// Whether a small job that is smaller than this one is waiting. Equal ones go in order: taking
/// turns, they would all end at once, and leave PCIe idle until their callers start the next.
bool Scheduler::has_smaller_turn(const Job& job) const noexcept {
  return small_turns_ > 0 && std::ranges::any_of(turns_, [&](const Turn& turn) {
           return turn.is_small && turn.job->total_bytes() < job.total_bytes();
         });
}

/// Puts a turn back if its job has tasks left, and waits for the next turn. Gives an empty one when
/// the scheduler stops.
Scheduler::Turn Scheduler::exchange(Turn used, Mover& mover) {
  std::unique_lock lock{mutex_};
  if (used.job) {
    if (pool_.is_in_order) return used;
    if (!has_smaller_turn(*used.job) && base::Clock::now() - used.taken_at < quantum) return used;
    queue(std::move(used));
    if (turns_.size() > 1 && idle_workers_ > 0) changed_.notify_one();
  }
  while (mover.job_in_flight() != nullptr && !has_open_turn(workers_.size() - idle_workers_ - 1)) {
    lock.unlock();
    // A lone worker must see a new job while its other slot still keeps PCIe busy.
    pool_.is_in_order ? mover.finish_oldest() : mover.drain();
    lock.lock();
  }
  ++idle_workers_;
  changed_.wait(lock,
                [&] { return is_stopping_ || has_open_turn(workers_.size() - idle_workers_); });
  --idle_workers_;
  if (turns_.empty()) return {};
  Turn turn = std::move(turns_.front());
  turns_.pop_front();
  small_turns_ -= turn.is_small ? 1 : 0;
  turn.taken_at = base::Clock::now();
  return turn;
}

void Scheduler::work() {
  Mover mover{*settings_, shared_streams_};
  bool is_settled = false;
  for (Turn turn = exchange({}, mover); turn.job; turn = exchange(std::move(turn), mover)) {
    Job& job = *turn.job;
    // A small job's end must not wait for even one task of another.
    const Job* const earlier = mover.job_in_flight();
    if (!pool_.is_in_order && earlier != nullptr && earlier != &job &&
        (turn.is_small || is_small(*earlier))) {
      mover.drain();
    }
    Claim claim = job.claim(turn.pins ? Budget::pinned_run_size : turn.run_size);
    if (!claim) {
      turn = {};
      continue;
    }
    if (turn.pins && !job.router().pins()) {
      turn.pins = false;
      add_turns(turn.job, pool_.threads - 1, turn.most_busy);
    }
    if (!job.target().is_host() && !std::exchange(is_settled, true)) settle_near(job.target());
    mover.move(std::move(claim));
  }
  mover.drain();
}

/// Moves the worker to the GPU's NUMA node. This comes before it first touches its staging memory,
/// so that the memory lands on that node too.
void Scheduler::settle_near(Device device) const noexcept try {
  const auto allowed = platform::allowed_cpus();
  const auto near = platform::cpus_near(settings_->system, cuda::pci_address(device), allowed);
  if (near.size() < allowed.size() && near.size() >= settings_->budget.threads)
    platform::run_on(near);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the place is only a preference.
}

}  // namespace headrace::transfer
