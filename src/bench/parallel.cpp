#include "bench/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "base/clock.hpp"

namespace headrace::bench {

double time_in_parallel(unsigned threads, std::uint64_t size, std::uint64_t step,
                        const std::function<void(unsigned, storage::Range)>& visit) {
  std::atomic<std::uint64_t> next{0};
  const auto work = [&](unsigned thread) {
    for (std::uint64_t at = next.fetch_add(step); at < size; at = next.fetch_add(step)) {
      visit(thread, {at, std::min(step, size - at)});
    }
  };
  const auto start = base::Clock::now();
  std::vector<std::future<void>> workers;
  workers.reserve(threads);
  for (unsigned thread = 0; thread < threads; ++thread) {
    workers.push_back(std::async(std::launch::async, work, thread));
  }
  for (auto& worker : workers) worker.get();
  return base::seconds_since(start);
}

}  // namespace headrace::bench
