#include "bench/trial.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <ctime>
#include <future>
#include <vector>

#include "base/clock.hpp"
#include "base/size.hpp"
#include "platform/limits.hpp"

namespace headrace::cli::bench {
namespace {

/// Where a shuffle of `count` places puts `index`, with no table. Each step is one-to-one on the
/// next power of two, and is repeated until it lands below `count` again.
std::uint64_t shuffled(std::uint64_t index, std::uint64_t count, std::uint64_t key) noexcept {
  const std::uint64_t mask = std::bit_ceil(count) - 1;
  const int shift = (std::popcount(mask) / 2) + 1;
  do {
    for (int round = 0; round < 4; ++round) {
      index = ((index * 0x9e3779b97f4a7c15U) + std::rotr(key, 16 * round)) & mask;
      index ^= index >> shift;
    }
  } while (index >= count);
  return index;
}

// Each doubling has 64 buckets, so the middle of one is within 1/128 of all that it holds.
constexpr std::uint64_t per_doubling = 64;
constexpr std::uint64_t longest = (std::uint64_t{1} << 42) - 1;  // Over an hour.

constexpr std::size_t bucket_of(std::uint64_t nanoseconds) {
  const auto shift = static_cast<unsigned>(std::bit_width(nanoseconds / (2 * per_doubling)));
  return (shift * per_doubling) + (nanoseconds >> shift);
}

double middle_of(std::size_t bucket) {
  const std::uint64_t shift = std::max<std::uint64_t>(bucket / per_doubling, 1) - 1;
  const std::uint64_t first = (bucket - (shift * per_doubling)) << shift;
  return static_cast<double>(first) + (static_cast<double>((std::uint64_t{1} << shift) - 1) / 2);
}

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

/// Runs `prepare` on each of `count` threads, then `on_start` here, and then `work` on the threads.
/// Returns the common start, which `work` also gets. Throws the first error.
template <typename Prepare, typename Work, typename OnStart>
Clock::time_point run_together(std::size_t count, const Prepare& prepare, const Work& work,
                               const OnStart& on_start) {
  std::vector<std::promise<void>> prepared(count);
  std::vector<std::future<void>> are_prepared;
  std::vector<std::future<void>> threads;
  threads.reserve(count);
  // Declared after the threads, so that on an early exit the broken promise releases them.
  std::promise<Clock::time_point> start;
  const auto signal = start.get_future().share();
  for (std::size_t i = 0; i < count; ++i) {
    are_prepared.push_back(prepared[i].get_future());
    threads.push_back(std::async(std::launch::async, [&, i, signal] {
      try {
        prepare(i);
      } catch (...) {
        return prepared[i].set_exception(std::current_exception());
      }
      prepared[i].set_value();
      work(i, signal.get());
    }));
  }
  for (auto& each : are_prepared) each.get();
  on_start();
  start.set_value(Clock::now());
  for (auto& thread : threads) thread.get();
  return signal.get();
}

WorkerTotals make_requests(const Worker& worker, Channel& channel, Duration duration,
                           Clock::time_point start, const std::atomic<bool>& has_failed,
                           WorkerTotals totals) {
  std::vector<Cursor> cursors(worker.patterns.begin(), worker.patterns.end());
  std::vector<Io> batch;
  while (!has_failed.load(std::memory_order_relaxed)) {
    take_batch(cursors, duration.loops, batch);
    if (batch.empty()) break;
    channel.prepare(batch);
    const auto asked = Clock::now();
    channel.submit(batch);
    totals.submission_seconds += base::seconds_since(asked);
    channel.move(batch);
    const auto answered = Clock::now();
    channel.inspect(batch);

    totals.latencies.add(answered - asked);
    totals.requests += batch.size();
    for (const Io& io : batch) totals.bytes += io.range.length;
    totals.seconds = std::chrono::duration<double>{answered - start}.count();
    if (duration.seconds && totals.seconds >= *duration.seconds) break;
  }
  return totals;
}

}  // namespace

Cursor::Cursor(const Pattern& pattern) noexcept : pattern_{pattern}, random_{pattern.seed} {
  if (pattern_.alignment == 0 && pattern_.sizes.vary()) pattern_.alignment = storage::block_size;
  rewind();
}

void Cursor::rewind() noexcept {
  order_ = random_.next();
  done_ = 0;
  size_ = pattern_.sizes.least;
}

std::uint64_t Cursor::offset_for(std::uint64_t length) noexcept {
  const storage::Range region = pattern_.region;
  const std::uint64_t alignment = pattern_.alignment;
  if (!pattern_.is_random) return region.offset + done_;
  if (alignment == 0) {
    return region.offset + (shuffled(done_ / length, region.length / length, order_) * length);
  }
  const std::uint64_t first = base::align_up(region.offset, alignment);
  const std::uint64_t last = region.end() - length;
  if (first > last) return region.offset;
  return first + (random_.next() % (((last - first) / alignment) + 1) * alignment);
}

std::optional<Io> Cursor::next() noexcept {
  const std::uint64_t length = std::min(size_, pattern_.region.length - done_);
  if (length == 0) return std::nullopt;
  // Always drawn, so that reads retrace the writes that had the same seed.
  const bool is_read = random_.next() % 100 < pattern_.read_percent;
  const Io io{is_read ? Direction::read : Direction::write, {offset_for(length), length}};
  done_ += length;
  size_ += pattern_.sizes.step;
  if (size_ > pattern_.sizes.most) size_ = pattern_.sizes.least;
  return io;
}

std::vector<storage::Range> share_out(storage::Range whole, std::uint64_t unit, unsigned parts) {
  const std::uint64_t units = whole.length / unit;
  std::vector<storage::Range> shares;
  for (std::uint64_t part = 0, at = whole.offset; part < parts; ++part) {
    shares.push_back({at, ((units / parts) + (part < units % parts ? 1 : 0)) * unit});
    at = shares.back().end();
  }
  return shares;
}

Latencies::Latencies() : buckets_(bucket_of(longest) + 1) {}

void Latencies::add(std::chrono::nanoseconds latency) noexcept {
  const auto nanoseconds = static_cast<std::uint64_t>(latency.count());
  ++buckets_[bucket_of(std::min(nanoseconds, longest))];
  ++count_;
  total_nanoseconds_ += nanoseconds;
}

Latencies& Latencies::operator+=(const Latencies& other) noexcept {
  for (std::size_t i = 0; i < buckets_.size(); ++i) buckets_[i] += other.buckets_[i];
  count_ += other.count_;
  total_nanoseconds_ += other.total_nanoseconds_;
  return *this;
}

double Latencies::mean() const noexcept {
  if (count_ == 0) return 0;
  return static_cast<double>(total_nanoseconds_) / static_cast<double>(count_) / 1e9;
}

double Latencies::percentile(double share) const noexcept {
  const auto rank = static_cast<std::uint64_t>(std::ceil(share * static_cast<double>(count_)));
  std::size_t bucket = 0;
  for (std::uint64_t seen = buckets_[0]; seen < rank;) seen += buckets_[++bucket];
  return middle_of(bucket) / 1e9;
}

WorkerTotals sum(std::span<const WorkerTotals> workers) {
  WorkerTotals all;
  for (const WorkerTotals& totals : workers) {
    all.bytes += totals.bytes;
    all.requests += totals.requests;
    all.seconds = std::max(all.seconds, totals.seconds);
    all.latencies += totals.latencies;
    all.submission_seconds += totals.submission_seconds;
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
  // They are closed only when all workers are done, since freeing GPU memory stalls the others.
  std::vector<std::unique_ptr<Channel>> channels(workers.size());
  Trial trial{.workers = std::vector<WorkerTotals>(workers.size())};
  const auto open = [&](std::size_t i) {
    if (!workers[i].cpus.empty()) platform::run_on(workers[i].cpus);
    channels[i] = workers[i].open();
  };
  const auto work = [&](std::size_t i, Clock::time_point start) {
    try {
      trial.workers[i] = make_requests(workers[i], *channels[i], duration, start, has_failed,
                                       std::move(trial.workers[i]));
    } catch (...) {
      has_failed.store(true);
      throw;
    }
  };
  double cpu_before = 0;
  run_together(workers.size(), open, work, [&] { cpu_before = cpu_seconds(); });
  trial.cpu_seconds = cpu_seconds() - cpu_before;
  return trial;
}

double time_in_parallel(unsigned threads, std::uint64_t size, std::uint64_t step,
                        const std::function<void(unsigned, storage::Range)>& visit) {
  std::atomic<std::uint64_t> next{0};
  std::vector<Clock::time_point> ends(threads);
  const auto work = [&](std::size_t thread, Clock::time_point start) {
    Clock::time_point end = start;
    for (std::uint64_t at = next.fetch_add(step); at < size; at = next.fetch_add(step)) {
      visit(static_cast<unsigned>(thread), {at, std::min(step, size - at)});
      end = Clock::now();
    }
    ends[thread] = end;
  };
  const auto start = run_together(threads, [](std::size_t) {}, work, [] {});
  return std::chrono::duration<double>{std::ranges::max(ends) - start}.count();
}

}  // namespace headrace::cli::bench
