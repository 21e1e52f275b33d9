#include "bench/workload.hpp"

#include <algorithm>
#include <atomic>
#include <ctime>
#include <future>

#include "base/clock.hpp"
#include "platform/limits.hpp"

namespace headrace::bench {
namespace {

using base::Clock;

void take_batch(std::vector<Cursor>& cursors, bool loops, std::vector<Io>& batch) {
  batch.clear();
  for (std::size_t slot = 0; slot < cursors.size(); ++slot) {
    auto io = cursors[slot].next();
    if (!io && loops) {
      cursors[slot].rewind();
      io = cursors[slot].next();
    }
    if (io) batch.push_back({io->direction, io->range, slot});
  }
}

/// One worker's thread. Its channel is closed only when all are done, since freeing GPU memory
/// would hold up the others.
class Runner {
 public:
  void start(const Worker& worker, Duration duration, std::shared_future<Clock::time_point> signal,
             std::atomic<bool>& has_failed) {
    done_ = std::async(std::launch::async, [=, this, &worker, &has_failed] {
      if (!open(worker)) return;
      try {
        work(worker, duration, signal.get(), has_failed);
      } catch (...) {
        has_failed.store(true);
        throw;
      }
    });
  }

  void wait_until_ready() { is_ready_.get(); }

  Tally finish() {
    done_.get();
    return std::move(tally_);
  }

 private:
  bool open(const Worker& worker) try {
    if (!worker.cpus.empty()) platform::run_on(worker.cpus);
    channel_ = worker.open();
    ready_.set_value();
    return true;
  } catch (...) {
    ready_.set_exception(std::current_exception());
    return false;
  }

  void work(const Worker& worker, Duration duration, Clock::time_point start,
            const std::atomic<bool>& has_failed) {
    std::vector<Cursor> cursors(worker.patterns.begin(), worker.patterns.end());
    std::vector<Io> batch;
    while (!has_failed.load(std::memory_order_relaxed)) {
      take_batch(cursors, duration.loops, batch);
      if (batch.empty()) return;
      channel_->prepare(batch);
      const auto asked = Clock::now();
      channel_->submit(batch);
      tally_.submission_seconds += base::seconds_since(asked);
      channel_->move(batch);
      const auto answered = Clock::now();
      channel_->inspect(batch);

      tally_.latencies.add(answered - asked);
      tally_.requests += batch.size();
      for (const Io& io : batch) tally_.bytes += io.range.length;
      tally_.seconds = std::chrono::duration<double>{answered - start}.count();
      if (duration.seconds && tally_.seconds >= *duration.seconds) return;
    }
  }

  std::unique_ptr<Channel> channel_;
  Tally tally_;
  std::promise<void> ready_;
  std::future<void> is_ready_ = ready_.get_future();
  std::future<void> done_;  // Last, so that it waits for the thread before the rest is gone.
};

}  // namespace

Tally sum(std::span<const Tally> tallies) {
  Tally all;
  for (const Tally& tally : tallies) {
    all.bytes += tally.bytes;
    all.requests += tally.requests;
    all.seconds = std::max(all.seconds, tally.seconds);
    all.latencies += tally.latencies;
    all.submission_seconds += tally.submission_seconds;
  }
  return all;
}

double cpu_seconds() noexcept {
  timespec time{};
  ::clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) / 1e9);
}

Trial run_trial(std::span<const Worker> workers, Duration duration) {
  std::atomic<bool> has_failed{false};
  std::vector<Runner> runners(workers.size());
  // After the runners: if this is left early, the broken promise ends those that wait for it.
  std::promise<Clock::time_point> start;
  const auto signal = start.get_future().share();
  for (std::size_t i = 0; i < workers.size(); ++i) {
    runners[i].start(workers[i], duration, signal, has_failed);
  }
  for (Runner& runner : runners) runner.wait_until_ready();

  Trial trial;
  const double cpu_before = cpu_seconds();
  start.set_value(Clock::now());
  for (Runner& runner : runners) trial.workers.push_back(runner.finish());
  trial.cpu_seconds = cpu_seconds() - cpu_before;
  return trial;
}

}  // namespace headrace::bench
