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

struct JobRegistry {
  std::mutex mutex;
  std::unordered_map<const Job*, std::shared_ptr<Job>> jobs;
};

JobRegistry& registry() {
  static auto* const registries = new base::PerProcess<JobRegistry>;
  return registries->get();
}

std::atomic<void (*)()> first_to_finish{nullptr};

void stop_all() noexcept {
  if (auto* const finish = first_to_finish.load()) finish();
  std::unique_lock lock{registry().mutex};
  const auto jobs = registry().jobs;
  lock.unlock();
  for (const auto& [key, job] : jobs) {
    if (job->direction() == Direction::read) job->cancel();
  }
  // The wait lasts only while bytes move, since a transfer may be behind a stream that is stuck.
  constexpr std::chrono::seconds longest_stall{10};
  auto deadline = base::Clock::now() + longest_stall;
  for (const auto& [key, job] : jobs) {
    const Outcome& outcome = job->outcome();
    std::uint64_t bytes = outcome.bytes();
    while (!outcome.wait_for(deadline - base::Clock::now()) && outcome.bytes() != bytes) {
      bytes = outcome.bytes();
      deadline = base::Clock::now() + longest_stall;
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
  JobRegistry& ours = registry();
  const std::scoped_lock lock{ours.mutex};
  ours.jobs.emplace(job.get(), job);
}

void withdraw(const Job& job) noexcept {
  JobRegistry& ours = registry();
  const std::scoped_lock lock{ours.mutex};
  ours.jobs.erase(&job);
}

}  // namespace headrace::transfer::exit_guard
