#include <tuple>
#include <utility>

#include <headrace/error.hpp>
#include <headrace/transfer.hpp>

#include "base/per_process.hpp"
#include "transfer/access.hpp"

namespace headrace {

Transfer detail::Access::start(const Engine& engine, std::span<transfer::Request> requests,
                               const TransferOptions& options, transfer::Caller caller) {
  // Once a job runs, nothing may throw until a handle can wait for it. So the state comes first.
  auto state = std::make_unique<Transfer::State>(Transfer::State{.engine = engine});
  for (const transfer::Request& request : requests) {
    if (request.direction() == Direction::read || caller == transfer::Caller::waits) continue;
    for (std::size_t i = 0; i < request.sources().size(); ++i) {
      const storage::LocalFile* const file = request.sources()[i].local();
      if (file != nullptr) state->files_written.push_back(file->dropped_writes());
    }
  }
  state->jobs = runtime(engine).start(requests, options, caller);
  return Transfer{std::move(state)};
}

const Transfer::State& Transfer::State::own() const {
  if (process == base::process_id()) return *this;
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = "use the transfer",
               .cause = "it belongs to the process that this one was forked from",
               .hint = "Start it again here"}};
}

std::exception_ptr Transfer::State::drop() noexcept {
  if (process != base::process_id()) return nullptr;
  outcome().wait();
  const auto files = std::exchange(files_written, {});
  const std::exception_ptr error = files.empty() ? nullptr : outcome().unheard_error();
  bool is_kept = false;
  for (const auto& file : files) is_kept |= file->drop(this, error);
  return is_kept ? nullptr : error;
}

Transfer::Transfer(std::unique_ptr<State> state) noexcept : state_{std::move(state)} {
  for (const auto& file : state_->files_written) {
    file->watch(state_.get(),
                [outcome = &state_->outcome()] { return outcome->take_unheard_error(); });
  }
}

Transfer::Transfer(Transfer&& other) noexcept = default;

Transfer& Transfer::operator=(Transfer&& other) noexcept {
  const Transfer previous{std::exchange(state_, std::move(other.state_))};
  return *this;
}

Transfer::~Transfer() {
  if (!state_) return;
  if (state_->process == base::process_id()) {
    std::ignore = state_->drop();
  } else {
    [[maybe_unused]] const State* const parents_to_clean_up = state_.release();
  }
}

Report Transfer::wait() const {
  transfer::Outcome& outcome = state_->own().outcome();
  outcome.wait();
  return outcome.get();
}

bool Transfer::wait_for(std::chrono::nanoseconds timeout) const {
  return state_->own().outcome().wait_for(timeout);
}

bool Transfer::done() const { return wait_for({}); }

Progress Transfer::progress() const noexcept {
  Progress sum{.bytes = state_->outcome().bytes()};
  for (const auto& job : state_->jobs) sum.total_bytes += job->total_bytes();
  return sum;
}

void Transfer::cancel() const {
  for (const auto& job : state_->own().jobs) job->cancel();
}

}  // namespace headrace
