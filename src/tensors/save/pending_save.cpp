#include "tensors/save/pending_save.hpp"

#include <utility>

#include <headrace/error.hpp>

#include "storage/local/locked_folder.hpp"

namespace headrace {
namespace tensors {

void SaveState::finish(Report report) noexcept {
  outcome.update([&](Report& kept) { kept = std::move(report); });
  outcome.publish();
}

std::shared_ptr<SaveState> finished(Report report) {
  auto state = std::make_shared<SaveState>();
  state->bytes = state->total_bytes = report.bytes;
  state->finish(std::move(report));
  return state;
}

}  // namespace tensors

tensors::SaveState& PendingSave::State::own() const {
  if (process == ::getpid()) return *save;
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = "use the save",
               .cause = "it belongs to the process that this one was forked from"}};
}

Report PendingSave::wait() const {
  while (!wait_for(std::chrono::hours{1})) continue;
  return state_->own().outcome.get();
}

bool PendingSave::wait_for(std::chrono::nanoseconds timeout) const {
  if (done()) return true;
  storage::LockedFolder::refuse_if_held_here(state_->save->path);
  return state_->own().outcome.wait_for(timeout);
}

bool PendingSave::done() const { return state_->own().outcome.wait_for({}); }

Progress PendingSave::progress() const noexcept {
  return {state_->save->bytes.load(), state_->save->total_bytes};
}

void PendingSave::cancel() const { state_->own().is_cancelled.store(true); }

}  // namespace headrace
