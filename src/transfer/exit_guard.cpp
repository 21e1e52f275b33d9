#include "transfer/exit_guard.hpp"

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <unordered_map>

#include "base/per_process.hpp"
#include "cuda/driver.hpp"
#include "transfer/job.hpp"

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

void stop_all() noexcept {
  // Bounded, since a transfer may be queued on a stream that will never move again.
  const auto deadline = base::Clock::now() + std::chrono::seconds{5};
  std::unique_lock lock{roll().mutex};
  const auto jobs = roll().jobs;
  lock.unlock();
  for (const auto& [key, job] : jobs) job->cancel();
  for (const auto& [key, job] : jobs) {
    static_cast<void>(job->outcome().wait_for(deadline - base::Clock::now()));
  }
  cuda::retire_driver();
}

}  // namespace

void enroll(const std::shared_ptr<Job>& job) {
  // Handlers run in reverse order, so ours must be registered again once the driver has its own.
  static std::atomic<bool> is_registered{false};
  static std::atomic<bool> is_registered_after_driver{false};
  auto& flag =
      job->request().placement().user().is_host() ? is_registered : is_registered_after_driver;
  if (!flag.exchange(true)) std::atexit(stop_all);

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
