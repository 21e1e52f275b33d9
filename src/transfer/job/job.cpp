#include "transfer/job/job.hpp"

#include <utility>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/size.hpp"
#include "transfer/job/exit_guard.hpp"
#include "transfer/request/checksum_step.hpp"

namespace headrace::transfer {
namespace {

/// A chunk of a URL costs a request, so it is never made smaller for the threads' sake.
std::vector<Chunk> plan_within(const Request& request, const Budget& budget) {
  const ExtentList& extents = request.extents();
  const std::size_t size = request.sources().has_remote()
                               ? budget.chunk_size
                               : chunk_size_for(extents.bytes(), budget.threads, budget.chunk_size);
  return plan(extents, {.size = size, .rows = budget.chunk_rows()});
}

Request with_checksum(Request request, const TransferOptions& options) {
  if (!options.checksum) return request;
  if (!request.extents().is_packed()) {
    throw request.error(ErrorCode::invalid_argument, "an extent list has no one checksum",
                        "Call crc32c on each extent's memory");
  }
  request.set_step(checksum_step(request.extents().memory(), request.direction()));
  return request;
}

std::string log_line(Direction direction, const Report& report, const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const std::exception& cause) {
    return cause.what();
  }
  std::string line =
      fmt::format("{} of {} with {} in {:.6f} s", verb(direction), base::format_size(report.bytes),
                  to_string(report.target), report.seconds);
  for (const auto& [route, bytes] : report.routes) {
    line += fmt::format(", {} {}", route, base::format_size(bytes));
  }
  for (const std::string& note : report.notes) line += "; " + note;
  return line;
}

}  // namespace

Claim& Claim::operator=(Claim&& other) noexcept {
  const Claim previous{std::exchange(job_, std::move(other.job_)),
                       std::exchange(chunks_, other.chunks_)};
  return *this;
}

Claim::~Claim() {
  if (job_) job_->settle(chunks_.size());
}

Claim Claim::take_first() noexcept {
  if (chunks_.size() == 1) return std::move(*this);
  return {job_, std::exchange(chunks_, chunks_.subspan(1)).first(1)};
}

Job::Job(Request request, const TransferOptions& options, Caller caller, Services& services)
    : services_{&services},
      trace_{std::in_place, verb(request.direction()), request.extents().bytes()},
      direction_{request.direction()},
      target_{request.placement().target()},
      counters_{&services.counters.of(target_)},
      total_bytes_{request.extents().bytes()},
      start_{request.start()},
      is_durable_{options.durable},
      most_rows_{services.settings.budget.chunk_rows()},
      callback_{options.on_done},
      chunks_{plan_within(request, services.settings.budget)},
      request_{std::make_unique<Request>(with_checksum(std::move(request), options))},
      router_{std::make_unique<Router>(*request_, chunks_, options, caller, services, outcome_)},
      starts_pinned_{router_->pins()},
      forced_route_{router_->forced()},
      is_sequential_{request_->sources().has_sequential()},
      is_indirect_{request_->is_indirect()},
      needs_server_{request_->sources().has_remote()},
      unsettled_chunks_{chunks_.size()} {
  if (callback_) services.notifier.start();
  // A read queued behind this write measures the file when it is asked for.
  request_->sources().prepare(request_->extents(), chunks_, options.enqueue);
}

bool Job::suits_conveyor() const noexcept {
  const Budget& budget = services_->settings.budget;
  return direction_ == Direction::read && !target_.is_host() && !is_indirect_ &&
         total_bytes_ > 2 * budget.chunk_size * budget.threads;
}

Claim Job::claim(std::uint64_t bytes, Continuing how) noexcept {
  const auto continues = [how](const Chunk& chunk, const Chunk& next) {
    return how == Continuing::in_file ? chunk.meets_in_file(next) : chunk.source == next.source;
  };
  std::size_t first = next_chunk_.load();
  std::size_t last = 0;
  do {
    if (first == chunks_.size()) return {};
    std::uint64_t total = chunks_[first].bytes;
    std::uint64_t rows = chunks_[first].rows;
    for (last = first + 1; last < chunks_.size(); ++last) {
      total += chunks_[last].bytes;
      rows += chunks_[last].rows;
      if (total > bytes || rows > most_rows_ || !continues(chunks_[last - 1], chunks_[last])) {
        break;
      }
    }
  } while (!next_chunk_.compare_exchange_weak(first, last));
  return {shared_from_this(), chunks().subspan(first, last - first)};
}

Claim Job::claim_all() noexcept {
  const std::size_t first = next_chunk_.exchange(chunks_.size());
  if (first == chunks_.size()) return {};
  return {shared_from_this(), chunks().subspan(first)};
}

void Job::count(Route route, std::uint64_t bytes, bool was_cached, base::Clock::time_point start) {
  if (bytes == 0) return;
  counters_->count(route, direction_, bytes, start);
  outcome_.add_bytes(route, bytes, was_cached ? bytes : 0);
}

void Job::count_error(Route route) noexcept { counters_->count_error(route, direction_); }

void Job::fail(std::exception_ptr error, std::optional<Route> route) noexcept {
  if (route) count_error(*route);
  outcome_.fail(std::move(error));
  const Claim dropped = claim_all();
}

void Job::cancel() {
  fail(std::make_exception_ptr(Error{{.code = ErrorCode::cancelled,
                                      .operation = fmt::format("finish the {}", verb(direction_)),
                                      .cause = "it was cancelled"}}));
}

void Job::settle(std::size_t chunks) noexcept {
  if (unsettled_chunks_.fetch_sub(chunks) == chunks) conclude();
}

void Job::conclude() noexcept {
  try {
    if (!outcome_.has_failed()) {
      request_->sources().conclude(is_durable_);
      if (const Step* step = request_->step()) step->verify();
    }
  } catch (...) {
    outcome_.fail(std::current_exception());
  }
  release();
}

void Job::release() noexcept {
  if (--holds_ == 0) end();
}

void Job::complete_report(Report& report, const std::exception_ptr& error) const {
  report.seconds = base::seconds_since(start_);
  report.target = target_;
  if (request_->step() != nullptr && !error) request_->step()->add_to(report);
  if (const auto& log = services_->settings.options.log) log(log_line(direction_, report, error));
}

void Job::end() noexcept {
  outcome_.seal([&](Report& report, const std::exception_ptr& error) {
    if (error) request_->sources().mark_damaged();
    complete_report(report, error);
  });
  // The files go first, so that a waiter finds them closed and ready for a commit.
  router_.reset();
  request_.reset();
  trace_.reset();
  exit_guard::withdraw(*this);
  if (callback_) {
    outcome_.announce();
    services_->notifier.post([self = shared_from_this()] {
      self->outcome_.publish(std::exchange(self->callback_, {}));
    });
  } else {
    outcome_.publish({});
  }
}

}  // namespace headrace::transfer
