#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <headrace/options.hpp>

#include "transfer/job/outcome.hpp"
#include "transfer/plan/plan.hpp"
#include "transfer/request/request.hpp"
#include "transfer/routes/router.hpp"

namespace headrace::transfer {

/// An NVTX range in the domain "headrace". It may end on another thread than it began on, and costs
/// next to nothing without a profiler.
class TraceRange {
 public:
  TraceRange(const char* name, std::uint64_t bytes) noexcept;
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();

 private:
  std::uint64_t id_;
};

class DeviceCounters;
class Job;
class Runtime;

/// The duty to move some consecutive tasks of a job. Letting go of it says that nothing touches
/// their memory any more, whether they were moved or the job failed. The last to go ends the job.
class Claim {
 public:
  Claim() = default;
  Claim(Claim&& other) noexcept = default;
  Claim& operator=(Claim&& other) noexcept;
  ~Claim();

  explicit operator bool() const noexcept { return job_ != nullptr; }
  [[nodiscard]] Job& job() const noexcept { return *job_; }
  [[nodiscard]] std::span<const Task> tasks() const noexcept { return tasks_; }

  /// Splits off the first task.
  [[nodiscard]] Claim take_first() noexcept;

 private:
  friend Job;
  Claim(std::shared_ptr<Job> job, std::span<const Task> tasks) noexcept
      : job_{std::move(job)}, tasks_{tasks} {}

  std::shared_ptr<Job> job_;
  std::span<const Task> tasks_;
};

/// The part of a transfer that serves one device: a plan, whose tasks the threads claim. It is
/// thread-safe.
class Job : public std::enable_shared_from_this<Job> {
 public:
  /// Plans the request and prepares its files. Throws for what must be refused.
  Job(Request request, StreamView stream, const TransferOptions& options, Caller caller,
      Runtime& runtime, std::shared_ptr<Outcome> outcome);

  [[nodiscard]] Direction direction() const noexcept { return direction_; }
  [[nodiscard]] Device target() const noexcept { return target_; }
  [[nodiscard]] std::uint64_t total_bytes() const noexcept { return total_bytes_; }
  [[nodiscard]] std::span<const Task> tasks() const noexcept { return tasks_; }
  [[nodiscard]] StreamView stream() const noexcept { return stream_; }  ///< The caller's.
  [[nodiscard]] bool needs_server() const noexcept { return needs_server_; }
  [[nodiscard]] bool reads_pinned_pages() const noexcept { return reads_pinned_pages_; }
  [[nodiscard]] Outcome& outcome() noexcept { return *outcome_; }

  /// These are valid only while a claim or a hold lasts.
  [[nodiscard]] const Request& request() const noexcept { return *request_; }
  [[nodiscard]] Router& router() noexcept { return *router_; }

  /// The next task, and those that continue it in the file, up to `bytes` in all. Tasks that read
  /// pinned pages may lie apart. Empty if none is left.
  [[nodiscard]] Claim claim(std::uint64_t bytes = 0) noexcept;
  [[nodiscard]] Claim claim_all() noexcept;

  /// A job does not end while it is held. It is made with one hold, for whoever starts it.
  void hold() noexcept { ++holds_; }
  /// The same for a caller with no claim and no hold. Gives false if the job has ended.
  [[nodiscard]] bool try_hold() noexcept;
  void release() noexcept;

  /// Counts bytes that a route has moved, having begun at `start`.
  void count(Route route, std::uint64_t bytes, bool was_cached, base::Clock::time_point start);
  void count_error(Route route) noexcept;

  /// Fails the job, and drops the tasks that nobody has claimed. `route` is the one to blame.
  /// A job that has ended stays as it is.
  void fail(std::exception_ptr error, std::optional<Route> route = {}) noexcept;
  void cancel();

  /// Ends a job that has no tasks, as the last claim would.
  void conclude() noexcept;

 private:
  friend Claim;
  void settle(std::size_t tasks) noexcept;
  void end() noexcept;
  void end_transfer() noexcept;

  Runtime* runtime_;
  std::optional<TraceRange> trace_;
  Direction direction_;
  Device target_;
  DeviceCounters* counters_;
  std::uint64_t total_bytes_;
  base::Clock::time_point start_;
  bool is_durable_;
  StreamView stream_;
  std::shared_ptr<Outcome> outcome_;
  std::vector<Task> tasks_;
  std::unique_ptr<Request> request_;
  std::unique_ptr<Router> router_;
  bool needs_server_;
  bool reads_pinned_pages_;
  bool is_memory_;
  std::atomic<std::size_t> next_task_{0};
  std::atomic<std::size_t> unsettled_tasks_;
  std::atomic<int> holds_{2};  // One is the starter's, and one is for all the tasks.
};

}  // namespace headrace::transfer
