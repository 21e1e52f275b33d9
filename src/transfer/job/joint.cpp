#include "transfer/job/joint.hpp"

#include <algorithm>
#include <utility>

#include "transfer/job/report_sum.hpp"

namespace headrace::transfer {

void Joint::start(std::vector<Request> requests, const TransferOptions& options) {
  TransferOptions for_each = options;
  for_each.enqueue = false;
  callback_ = std::exchange(for_each.on_done, {});
  if (callback_) core_->services().notifier.start();
  if (options.enqueue) outcome_.note("the call waited instead of queuing: it fills several places");

  // Made first: once a job runs, nothing may throw unless it is waited for.
  std::vector<std::function<void(const Outcome&)>> sequels(
      requests.size(), [self = shared_from_this()](const Outcome& part) { self->settle(part); });
  jobs_.reserve(requests.size());
  try {
    for (Request& request : requests) {
      jobs_.push_back(core_->start(std::move(request), for_each, Caller::goes_on));
    }
  } catch (...) {
    for (const auto& job : jobs_) job->fail(std::current_exception());
    for (const auto& job : jobs_) job->outcome().wait();
    throw;
  }
  unsettled_ = jobs_.size();
  for (std::size_t i = 0; i < jobs_.size(); ++i) jobs_[i]->outcome().then(std::move(sequels[i]));
  if (options.enqueue) outcome_.wait_for_bytes();
}

void Joint::settle(const Outcome& part) noexcept {
  if (const std::exception_ptr error = part.error()) {
    outcome_.fail(error);
    for (const auto& job : jobs_) job->fail(error);
  }
  if (--unsettled_ == 0) end();
}

void Joint::sum_up(Report& report) const {
  for (const auto& job : jobs_) {
    const Report& part = job->outcome().report();
    add_report(report, part);
    report.seconds = std::max(report.seconds, part.seconds);
    report.cached_bytes += part.cached_bytes;
    report.verified_bytes += part.verified_bytes;
  }
}

void Joint::end() noexcept {
  outcome_.seal([&](Report& report, const std::exception_ptr& /*error*/) { sum_up(report); });
  if (!callback_) return outcome_.publish({});
  outcome_.announce();
  core_->services().notifier.post(
      [self = shared_from_this()] { self->outcome_.publish(std::exchange(self->callback_, {})); });
}

}  // namespace headrace::transfer
