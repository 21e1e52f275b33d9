#include "transfer/job/job.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include <fmt/core.h>
#include <nvtx3/nvToolsExt.h>

#include <headrace/error.hpp>

#include "base/size.hpp"
#include "storage/local/local_file.hpp"
#include "transfer/job/exit_guard.hpp"
#include "transfer/request/steps.hpp"
#include "transfer/runtime.hpp"

namespace headrace::transfer {
namespace {

nvtxDomainHandle_t trace_domain() noexcept {
  static auto* const handle = nvtxDomainCreateA("headrace");
  return handle;
}

nvtxRangeId_t begin_range(const char* name, std::uint64_t bytes) noexcept {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = sizeof attributes;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  attributes.payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64;
  attributes.payload.ullValue = bytes;
  return nvtxDomainRangeStartEx(trace_domain(), &attributes);
}

std::size_t task_size_of(const Request& request, const Budget& budget) {
  // Each task of a URL costs a request, so those are never made smaller to occupy more threads.
  if (request.sources().has_remote()) return budget.task_size;
  // PCIe is idle until the first task has been read, which matters in a short read to a GPU.
  const std::uint64_t bytes = request.extents().bytes();
  const bool starts_early = request.direction() == Direction::read &&
                            !request.placement().target().is_host() && !budget.is_long(bytes);
  const std::size_t largest =
      starts_early ? std::min(budget.task_size, base::mib) : budget.task_size;
  const std::size_t smallest =
      std::bit_ceil(request.extents().largest_granule() + storage::block_size);
  return std::max(smallest, task_size_for(bytes, budget.threads, largest));
}

/// Computes `Report::crc32c` of the memory of a packed extent list.
class ReportedChecksum final : public ChecksumStep {
 public:
  ReportedChecksum(std::span<const std::byte> memory, Direction direction)
      : ChecksumStep{base::crc::Polynomial::castagnoli, {memory}, direction == Direction::read} {}

  void add_to(Report& report) const override { report.crc32c = checksum_of(0); }
};

Request with_checksum(Request request, const TransferOptions& options) {
  if (!options.checksum) return request;
  if (!request.extents().is_packed()) {
    throw request.error(ErrorCode::invalid_argument, "an extent list has no one checksum",
                        "Call crc32c on each extent's memory");
  }
  request.set_step(
      std::make_shared<ReportedChecksum>(request.extents().memory(), request.direction()));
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

/// A file on tmpfs adds its pages under one lock, so the workers should each be writing another.
bool writes_files_in_memory(const Request& request) {
  if (request.direction() != Direction::write || request.sources().size() < 2) return false;
  const storage::LocalFile* const file = request.sources()[0].local();
  return file != nullptr && file->open()->file_system() == storage::FileSystem::memory;
}

}  // namespace

TraceRange::TraceRange(const char* name, std::uint64_t bytes) noexcept
    : id_{begin_range(name, bytes)} {}

TraceRange::~TraceRange() { nvtxDomainRangeEnd(trace_domain(), id_); }

Claim& Claim::operator=(Claim&& other) noexcept {
  const Claim previous{std::exchange(job_, std::move(other.job_)),
                       std::exchange(tasks_, other.tasks_)};
  return *this;
}

Claim::~Claim() {
  if (job_) job_->settle(tasks_.size());
}

Claim Claim::take_first() noexcept {
  if (tasks_.size() == 1) return std::move(*this);
  return {job_, std::exchange(tasks_, tasks_.subspan(1)).first(1)};
}

Job::Job(Request request, StreamView stream, const TransferOptions& options, Caller caller,
         Runtime& runtime, std::shared_ptr<Outcome> outcome)
    : runtime_{&runtime},
      trace_{std::in_place, verb(request.direction()), request.extents().bytes()},
      direction_{request.direction()},
      target_{request.placement().target()},
      counters_{&runtime.counters.of(target_)},
      total_bytes_{request.extents().bytes()},
      start_{request.start()},
      is_durable_{options.durable},
      stream_{stream},
      outcome_{std::move(outcome)},
      tasks_{plan(request.extents(), {.size = task_size_of(request, runtime.settings.budget),
                                      .rows = runtime.settings.budget.task_rows()})},
      request_{std::make_unique<Request>(with_checksum(std::move(request), options))},
      router_{std::make_unique<Router>(*request_, tasks_, options, caller, runtime, *outcome_)},
      needs_server_{request_->sources().has_remote()},
      reads_pinned_pages_{transfer::reads_pinned_pages(router_->facts())},
      is_memory_{!tasks_.empty() && request_->sources()[0].traits().is_memory},
      unsettled_tasks_{tasks_.size()} {
  // A queued write grows its file at once, since a read that is queued behind it checks the size.
  request_->sources().prepare(request_->extents(), tasks_, options.enqueue);
  if (!options.enqueue && writes_files_in_memory(*request_)) interleave_sources(tasks_);
}

Claim Job::claim(std::uint64_t bytes) noexcept {
  if (outcome_->has_failed()) {  // The failure may be that of another job of the transfer.
    const Claim dropped = claim_all();
    return {};
  }
  // A step's kernel arguments have room for only so many rows.
  const std::size_t most_rows = runtime_->settings.budget.task_rows();
  std::size_t first = next_task_.load();
  std::size_t last = 0;
  do {
    if (first == tasks_.size()) return {};
    std::uint64_t total = tasks_[first].bytes;
    std::uint64_t rows = tasks_[first].rows;
    for (last = first + 1; last < tasks_.size(); ++last) {
      total += tasks_[last].bytes;
      rows += tasks_[last].rows;
      const bool continues = reads_pinned_pages_ || tasks_[last - 1].meets_in_file(tasks_[last]);
      if (total > bytes || rows > most_rows || !continues) break;
    }
  } while (!next_task_.compare_exchange_weak(first, last));
  return {shared_from_this(), tasks().subspan(first, last - first)};
}

Claim Job::claim_all() noexcept {
  const std::size_t first = next_task_.exchange(tasks_.size());
  if (first == tasks_.size()) return {};
  return {shared_from_this(), tasks().subspan(first)};
}

void Job::count(Route route, std::uint64_t bytes, bool was_cached, base::Clock::time_point start) {
  if (bytes == 0) return;
  counters_->count(route, direction_, bytes, start);
  // Memory is read as a cached file is, but it is not the page cache.
  const bool is_from_cache = was_cached && !is_memory_;
  outcome_->add_bytes(route, bytes, is_from_cache ? bytes : 0);
}

void Job::count_error(Route route) noexcept { counters_->count_error(route, direction_); }

void Job::fail(std::exception_ptr error, std::optional<Route> route) noexcept {
  if (route) count_error(*route);
  if (!try_hold()) return;
  outcome_->fail(std::move(error));
  {
    const Claim dropped = claim_all();
  }
  release();
}

bool Job::try_hold() noexcept {
  int holds = holds_.load();
  while (holds > 0 && !holds_.compare_exchange_weak(holds, holds + 1)) {
  }
  return holds > 0;
}

void Job::cancel() {
  fail(std::make_exception_ptr(Error{{.code = ErrorCode::cancelled,
                                      .operation = fmt::format("finish the {}", verb(direction_)),
                                      .cause = "it was cancelled"}}));
}

void Job::settle(std::size_t tasks) noexcept {
  if (unsettled_tasks_.fetch_sub(tasks) == tasks) conclude();
}

void Job::conclude() noexcept {
  try {
    if (!outcome_->has_failed()) {
      request_->sources().conclude(is_durable_);
      if (const Step* step = request_->step()) step->verify();
    }
  } catch (...) {
    outcome_->fail(std::current_exception());
  }
  release();
}

void Job::release() noexcept {
  if (--holds_ == 0) end();
}

void Job::end() noexcept {
  const bool has_failed = outcome_->has_failed();
  if (has_failed) request_->sources().mark_damaged();
  outcome_->update([&](Report& report) {
    report.seconds = std::max(report.seconds, base::seconds_since(start_));
    if (request_->step() != nullptr && !has_failed) request_->step()->add_to(report);
  });
  // The files go first, so that a waiter finds them closed and ready for a commit.
  router_.reset();
  request_.reset();
  trace_.reset();
  exit_guard::withdraw(*this);
  if (outcome_->end_job()) end_transfer();
}

void Job::end_transfer() noexcept {
  if (const auto& log = runtime_->settings.options.log) {
    try {
      log(log_line(direction_, outcome_->report(), outcome_->error()));
    } catch (...) {
      outcome_->fail(std::current_exception());
    }
  }
  if (!outcome_->has_callback()) return outcome_->publish();
  outcome_->announce();
  runtime_->notifier.watch(Event{Device::host()},
                           [outcome = outcome_](const auto&) { outcome->publish(); });
}

}  // namespace headrace::transfer
