#include "bench/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <latch>
#include <vector>

#include "base/clock.hpp"

namespace headrace::bench {

double time_in_parallel(unsigned threads, std::uint64_t size, std::uint64_t step,
                        const std::function<void(unsigned, storage::Range)>& visit) {
  using base::Clock;
  std::atomic<std::uint64_t> next{0};
  std::latch started{threads};
  const auto work = [&](unsigned thread, const std::shared_future<void>& signal) {
    started.count_down();
    signal.get();
    Clock::time_point end{};
    for (std::uint64_t at = next.fetch_add(step); at < size; at = next.fetch_add(step)) {
      visit(thread, {at, std::min(step, size - at)});
      end = Clock::now();
    }
    return end;
  };
  std::vector<std::future<Clock::time_point>> workers;
  workers.reserve(threads);
  // After the workers: if one cannot be started, the broken promise ends the others.
  std::promise<void> go;
  const auto signal = go.get_future().share();
  for (unsigned thread = 0; thread < threads; ++thread) {
    workers.push_back(std::async(std::launch::async, work, thread, signal));
  }
  started.wait();
  const auto start = Clock::now();
  go.set_value();
  auto end = start;
  for (auto& worker : workers) end = std::max(end, worker.get());
  return std::chrono::duration<double>{end - start}.count();
}

}  // namespace headrace::bench
