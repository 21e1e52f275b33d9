#include "tensors/save/background_saves.hpp"

#include <unistd.h>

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

fs::path place_of(const fs::path& path) {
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

/// Says whose failure it is, since whoever hears of it has asked for something else.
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

}  // namespace

struct BackgroundSaves::Task {
  SavePlan plan;
  SnapshotPool::Lease snapshot;
  SaveOptions options;
  Engine engine;
  States earlier{};

  Report run() {
    wait_for_all(earlier, options);
    options.on_progress({});
    // An idle stream: pinned memory would otherwise follow the default one, which the caller is
    // using.
    const Stream idle{snapshot.buffer().location().device};
    options.stream = idle;
    // The snapshot has staged the tensors, and a route that the engine forces is not meant for it.
    if (options.route.value_or(Route::staged) == Route::staged) options.route = Route::automatic;
    return plan.run(options, engine);
  }
};

BackgroundSaves& BackgroundSaves::instance() {
  static auto* const saves = new base::PerProcess<BackgroundSaves>;
  return saves->get();
}

BackgroundSaves::States BackgroundSaves::related_to(const fs::path& place) {
  entries_.remove_if([](const Entry& entry) {
    return entry.state->outcome.wait_for({}) && !entry.state->outcome.unheard_error();
  });
  States states;
  for (const auto& [other, state] : entries_) {
    const auto [rest, other_rest] =
        std::mismatch(place.begin(), place.end(), other.begin(), other.end());
    if (rest == place.end() || other_rest == other.end()) states.push_back(state);
  }
  return states;
}

BackgroundSaves::States BackgroundSaves::take_unheard_failures(const SaveState* spared) {
  States failures;
  const std::scoped_lock lock{mutex_};
  entries_.remove_if([&](const Entry& entry) {
    const SaveState& save = *entry.state;
    if (&save == spared || !save.outcome.wait_for({})) return false;
    if (save.outcome.unheard_error()) failures.push_back(entry.state);
    return true;
  });
  return failures;
}

void BackgroundSaves::throw_unheard_failures(const SaveState* own) {
  const States failures = take_unheard_failures(own);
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
  const States failures = take_unheard_failures(nullptr);
  for (const auto& save : failures) print_failure_once(*save);
  return !failures.empty();
}

void BackgroundSaves::wait_for(const fs::path& path, const SaveOptions& options) {
  storage::LockedFolder::refuse_if_held_here(path);
  const fs::path place = place_of(path);
  std::unique_lock lock{mutex_};
  const States states = related_to(place);
  lock.unlock();
  wait_for_all(states, options);
}

std::shared_ptr<SaveState> BackgroundSaves::start(SavePlan plan, SnapshotPool::Lease snapshot,
                                                  const SaveOptions& options, const Engine& engine,
                                                  base::Clock::time_point asked_at) {
  transfer::exit_guard::finish_first([] { instance().wait_for("/", {}); },
                                     snapshot.buffer().location().device);
  has_started_a_save.store(true);
  const auto state = std::make_shared<SaveState>();
  state->path = plan.path();
  for (const TensorWrite& tensor : plan.tensors()) state->total_bytes += tensor.memory.size();

  const fs::path place = place_of(plan.path());
  const auto task = std::make_shared<std::optional<Task>>(
      Task{std::move(plan), std::move(snapshot), options, engine});
  (*task)->options.on_progress = [state](Progress progress) {
    state->bytes.store(progress.bytes);
    if (!state->is_cancelled.load()) return;
    throw save_refusal(state->path.native(), "it was cancelled", "", ErrorCode::cancelled);
  };

  const std::scoped_lock lock{mutex_};
  (*task)->earlier = related_to(place);
  // Listed only once its thread exists, since nothing else would ever end it.
  std::list<Entry> entry{{place, state}};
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
  entries_.splice(entries_.end(), entry);
  return state;
}

}  // namespace headrace::tensors
