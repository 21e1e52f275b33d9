#include "transfer/job/exit_guard.hpp"

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <unordered_map>

#include "base/per_process.hpp"
#include "cuda/driver.hpp"
#include "transfer/job/job.hpp"

namespace headrace::transfer::exit_guard {
namespace {

struct Roll {
  std::mutex mutex;
  std::unordered_map<const Job*, std::shared_ptr<Job>> jobs;
};

Roll& roll() {
  static auto* const rolls = new base::PerProcess<Roll>;
  return rolls->get();
}

std::atomic<void (*)()> first_to_finish{nullptr};

void stop_all() noexcept {
  if (auto* const finish = first_to_finish.load()) finish();
  std::unique_lock lock{roll().mutex};
  const auto jobs = roll().jobs;
  lock.unlock();
  for (const auto& [key, job] : jobs) {
    if (job->direction() == Direction::read) job->cancel();
  }
  // Only while bytes still move, since a transfer may be behind a stream that never will.
  constexpr std::chrono::seconds patience{10};
  auto deadline = base::Clock::now() + patience;
  for (const auto& [key, job] : jobs) {
    const Outcome& outcome = job->outcome();
    std::uint64_t bytes = outcome.bytes();
    while (!outcome.wait_for(deadline - base::Clock::now()) && outcome.bytes() != bytes) {
      bytes = outcome.bytes();
      deadline = base::Clock::now() + patience;
    }
  }
  cuda::retire_driver();
}

/// Handlers run in reverse order, so ours must be registered again once the driver has its own.
void arm(Device device) {
  static std::atomic<bool> is_registered{false};
  static std::atomic<bool> is_registered_after_driver{false};
  auto& flag = device.is_host() ? is_registered : is_registered_after_driver;
  if (!flag.exchange(true)) std::atexit(stop_all);
}

}  // namespace

void finish_first(void (*finish)(), Device device) {
  first_to_finish.store(finish);
  arm(device);
}

void enroll(const std::shared_ptr<Job>& job) {
  arm(job->request().placement().user());
  Roll& ours = roll();
  const std::scoped_lock lock{ours.mutex};
  ours.jobs.emplace(job.get(), job);
}

void withdraw(const Job& job) noexcept {
  Roll& ours = roll();
  const std::scoped_lock lock{ours.mutex};
  ours.jobs.erase(&job);
}

}  // namespace headrace::transfer::exit_guard
