#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include "transfer/core.hpp"

namespace headrace::transfer {

/// Jobs that run side by side as one transfer, since a job serves one device. They have one report
/// and one callback, and the first failure cancels the rest.
class Joint : public std::enable_shared_from_this<Joint> {
 public:
  explicit Joint(Core& core) noexcept : core_{&core} {}

  /// If a request is refused, the jobs of the earlier ones have ended when it throws.
  void start(std::vector<Request> requests, const TransferOptions& options);

  [[nodiscard]] const std::vector<std::shared_ptr<Job>>& jobs() const noexcept { return jobs_; }

  /// It is published after those of all the jobs.
  [[nodiscard]] Outcome& outcome() noexcept { return outcome_; }

 private:
  void settle(const Outcome& part) noexcept;
  void sum_up(Report& report) const;
  void end() noexcept;

  Core* core_;
  std::vector<std::shared_ptr<Job>> jobs_;
  std::atomic<std::size_t> unsettled_{0};
  Outcome outcome_;
  Outcome::Callback callback_;
};

}  // namespace headrace::transfer
