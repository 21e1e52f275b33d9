#include "tensors/save/background_saves.hpp"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <utility>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/per_process.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "storage/local/locked_folder.hpp"
#include "transfer/job/exit_guard.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;

constinit std::atomic<bool> has_started_a_save{false};

fs::path canonical_path_of(const fs::path& path) {
  std::error_code ignored;
  const fs::path place = fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  return place.has_filename() ? place : place.parent_path();
}

void wait_for_all(std::span<const std::shared_ptr<SaveState>> saves, const SaveOptions& options) {
  for (const auto& save : saves) {
    while (!save->outcome.wait_for(progress_period)) {
      if (options.on_progress) options.on_progress({});
    }
  }
}

/// The error names the failed save, since it reaches a caller who asked for something else.
ErrorDetails describe_lost_save(const SaveState& save) {
  ErrorDetails details;
  try {
    std::rethrow_exception(save.outcome.error());
  } catch (const Error& error) {
    details = error.details();
  } catch (const std::bad_alloc&) {
    details = {.code = ErrorCode::out_of_memory, .cause = "host memory ran out"};
  } catch (const std::exception& error) {
    details = {.code = ErrorCode::io, .cause = error.what()};
  }
  details.operation = "finish an earlier background save to";
  details.path = save.path;
  details.offset.reset();
  return details;
}

void print_failure_once(SaveState& save) {
  if (std::exchange(save.is_failure_printed, true)) return;
  std::fputs(fmt::format("headrace: {}\n", Error{describe_lost_save(save)}.what()).c_str(), stderr);
}

void fail_exit_if_a_save_was_lost(int status, void* /*argument*/) {
  if (!BackgroundSaves::instance().finish_and_print_failures() || status != 0) return;
  std::fflush(nullptr);
  ::_exit(EXIT_FAILURE);
}

/// Only `_exit` can change the status, and it skips the handlers that have yet to run. Destructor
/// functions come after the exit handlers, and glibc runs a handler that they add after them all.
[[gnu::destructor]] void check_saves_last() {
  if (has_started_a_save.load()) ::on_exit(fail_exit_if_a_save_was_lost, nullptr);
}

/// All that a save's thread needs.
struct SnapshotSave {
  SavePlan plan;
  Buffer snapshot;
  SaveOptions options;
  Engine engine;
  std::vector<std::shared_ptr<SaveState>> earlier{};

  Report run() {
    wait_for_all(earlier, options);
    options.on_progress({});
    // A write from pinned memory would otherwise wait for the default stream, which is in use.
    const Stream idle{snapshot.location().device};
    options.stream = idle;
    // The snapshot has staged the tensors, and a route that the engine forces is not meant for it.
    if (options.route.value_or(Route::staged) == Route::staged) options.route = Route::automatic;
    return plan.run(options, engine);
  }
};

}  // namespace

SaveState& SaveState::own() {
  if (process == ::getpid()) return *this;
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = "use the save",
               .cause = "it belongs to the process that this one was forked from"}};
}

void SaveState::finish(Report report) noexcept {
  outcome.update([&](Report& kept) { kept = std::move(report); });
  outcome.publish();
}

BackgroundSaves& BackgroundSaves::instance() {
  static auto* const saves = new base::PerProcess<BackgroundSaves>;
  return saves->get();
}

BackgroundSaves::States BackgroundSaves::related_to(const fs::path& canonical_path) {
  saves_.remove_if([](const auto& save) {
    return save->outcome.wait_for({}) && !save->outcome.unheard_error();
  });
  States related;
  for (const auto& save : saves_) {
    const fs::path& other = save->canonical_path;
    const auto [rest, other_rest] =
        std::mismatch(canonical_path.begin(), canonical_path.end(), other.begin(), other.end());
    if (rest == canonical_path.end() || other_rest == other.end()) related.push_back(save);
  }
  return related;
}

BackgroundSaves::States BackgroundSaves::take_unreported_failures(const SaveState* spared) {
  States failures;
  const std::scoped_lock lock{mutex_};
  saves_.remove_if([&](const auto& save) {
    if (save.get() == spared || !save->outcome.wait_for({})) return false;
    if (save->outcome.unheard_error()) failures.push_back(save);
    return true;
  });
  return failures;
}

void BackgroundSaves::throw_unreported_failures(const SaveState* own) {
  const States failures = take_unreported_failures(own);
  if (failures.empty()) return;
  ErrorDetails first = describe_lost_save(*failures.front());
  for (const auto& save : std::span{failures}.subspan(1)) {
    const ErrorDetails other = describe_lost_save(*save);
    first.cause += fmt::format("; nor that to {}: {}", base::quote(other.path), other.cause);
  }
  first.hint += first.hint.empty() ? "" : ". ";
  first.hint += own != nullptr ? "This call's own save goes on" : "This call's own save succeeded";
  throw Error{std::move(first)};
}

bool BackgroundSaves::finish_and_print_failures() {
  wait_for("/", {});
  const States failures = take_unreported_failures(nullptr);
  for (const auto& save : failures) print_failure_once(*save);
  return !failures.empty();
}

void BackgroundSaves::wait_for(const fs::path& path, const SaveOptions& options) {
  storage::LockedFolder::refuse_if_held_here(path);
  const fs::path place = canonical_path_of(path);
  std::unique_lock lock{mutex_};
  const States states = related_to(place);
  lock.unlock();
  wait_for_all(states, options);
}

void BackgroundSaves::start(const std::shared_ptr<SaveState>& state, SavePlan plan, Buffer snapshot,
                            const SaveOptions& options, const Engine& engine,
                            base::Clock::time_point asked_at) {
  transfer::exit_guard::finish_first([] { instance().wait_for("/", {}); },
                                     snapshot.location().device);
  has_started_a_save.store(true);
  state->path = plan.path();
  state->canonical_path = canonical_path_of(plan.path());
  for (const TensorWrite& tensor : plan.tensors()) state->total_bytes += tensor.memory.size();

  const auto task = std::make_shared<std::optional<SnapshotSave>>(
      SnapshotSave{std::move(plan), std::move(snapshot), options, engine});
  (*task)->options.on_progress = [state](Progress progress) {
    state->bytes.store(progress.bytes);
    if (!state->is_cancelled.load()) return;
    throw save_refusal(state->path.native(), "it was cancelled", "", ErrorCode::cancelled);
  };

  const std::scoped_lock lock{mutex_};
  (*task)->earlier = related_to(state->canonical_path);
  // The save is listed only once its thread exists, since a wait for it would otherwise never end.
  std::list entry{state};
  base::start_thread("headrace-save", [this, task, state, asked_at] {
    Report report;
    try {
      report = (*task)->run();
      report.seconds = base::seconds_since(asked_at);
    } catch (...) {
      state->outcome.fail(std::current_exception());
      if (prints_at_once_.load() && state->outcome.unheard_error()) print_failure_once(*state);
    }
    task->reset();  // First, so that a waiter finds the snapshot free again.
    state->finish(std::move(report));
  }).detach();
  saves_.splice(saves_.end(), entry);
}

}  // namespace headrace::tensors
