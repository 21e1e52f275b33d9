#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <headrace/options.hpp>

#include "transfer/job/outcome.hpp"
#include "transfer/job/trace.hpp"
#include "transfer/plan/plan.hpp"
#include "transfer/request/request.hpp"
#include "transfer/routes/router.hpp"
#include "transfer/services.hpp"

namespace headrace::transfer {

class Job;

/// The duty to move some consecutive chunks of a job. Letting go of it says that nothing touches
/// their memory any more, whether they were moved or the job failed. The last to go ends the job.
class Claim {
 public:
  Claim() = default;
  Claim(Claim&& other) noexcept = default;
  Claim& operator=(Claim&& other) noexcept;
  ~Claim();

  explicit operator bool() const noexcept { return job_ != nullptr; }
  [[nodiscard]] Job& job() const noexcept { return *job_; }
  [[nodiscard]] std::span<const Chunk> chunks() const noexcept { return chunks_; }

  /// Splits off the first chunk.
  [[nodiscard]] Claim take_first() noexcept;

 private:
  friend Job;
  Claim(std::shared_ptr<Job> job, std::span<const Chunk> chunks) noexcept
      : job_{std::move(job)}, chunks_{chunks} {}

  std::shared_ptr<Job> job_;
  std::span<const Chunk> chunks_;
};

/// What the chunks of one claim have in common, besides their source.
enum class Continuing { in_file, anywhere };

/// A transfer as the engine sees it: a plan whose chunks threads claim, and an outcome.
/// Threads may share one.
class Job : public std::enable_shared_from_this<Job> {
 public:
  /// Plans the request and prepares its files. Throws for what must be refused.
  Job(Request request, const TransferOptions& options, Caller caller, Services& services);

  [[nodiscard]] Direction direction() const noexcept { return direction_; }
  [[nodiscard]] Device target() const noexcept { return target_; }
  [[nodiscard]] std::uint64_t total_bytes() const noexcept { return total_bytes_; }
  [[nodiscard]] std::span<const Chunk> chunks() const noexcept { return chunks_; }
  [[nodiscard]] bool starts_pinned() const noexcept { return starts_pinned_; }
  [[nodiscard]] Route forced_route() const noexcept { return forced_route_; }
  [[nodiscard]] bool is_sequential() const noexcept { return is_sequential_; }
  [[nodiscard]] bool is_indirect() const noexcept { return is_indirect_; }
  [[nodiscard]] bool needs_server() const noexcept { return needs_server_; }
  [[nodiscard]] Outcome& outcome() noexcept { return outcome_; }

  /// These last only while a claim or a hold does.
  [[nodiscard]] const Request& request() const noexcept { return *request_; }
  [[nodiscard]] Router& router() noexcept { return *router_; }

  /// Whether it is a plain read to a GPU, of more than two whole chunks for each worker.
  [[nodiscard]] bool suits_conveyor() const noexcept;

  /// The next chunk, and those that continue it up to `bytes` in all. Empty if none is left.
  [[nodiscard]] Claim claim(std::uint64_t bytes = 0, Continuing how = Continuing::in_file) noexcept;
  [[nodiscard]] Claim claim_all() noexcept;

  /// A job does not end while it is held. It is made with one hold, for whoever starts it.
  void hold() noexcept { ++holds_; }
  void release() noexcept;

  /// Counts bytes that a route has moved, having begun at `start`.
  void count(Route route, std::uint64_t bytes, bool was_cached, base::Clock::time_point start);
  void count_error(Route route) noexcept;

  /// Fails the job, and drops the chunks that nobody has claimed. `route` is the one to blame.
  void fail(std::exception_ptr error, std::optional<Route> route = {}) noexcept;
  void cancel();

  /// Ends a job that has no chunks, as the last claim would.
  void conclude() noexcept;

 private:
  friend Claim;
  void settle(std::size_t chunks) noexcept;
  void complete_report(Report& report, const std::exception_ptr& error) const;
  void end() noexcept;

  Services* services_;
  std::optional<TraceRange> trace_;
  Direction direction_;
  Device target_;
  DeviceCounters* counters_;
  std::uint64_t total_bytes_;
  base::Clock::time_point start_;
  bool is_durable_;
  std::size_t most_rows_;  // In one claim: what a step's mailbox has room for.
  Outcome outcome_;
  Outcome::Callback callback_;
  std::vector<Chunk> chunks_;
  std::unique_ptr<Request> request_;
  std::unique_ptr<Router> router_;
  bool starts_pinned_;
  Route forced_route_;
  bool is_sequential_;
  bool is_indirect_;
  bool needs_server_;
  std::atomic<std::size_t> next_chunk_{0};
  std::atomic<std::size_t> unsettled_chunks_;
  std::atomic<int> holds_{2};  // The starter's, and one for all the chunks.
};

}  // namespace headrace::transfer
