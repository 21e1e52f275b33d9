#include "tensors/background_saves.hpp"

#include <algorithm>
#include <utility>

#include <headrace/error.hpp>

#include "base/per_process.hpp"
#include "base/thread.hpp"
#include "storage/locked_folder.hpp"
#include "transfer/exit_guard.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;
using Results = std::vector<std::shared_future<Report>>;

fs::path place_of(const fs::path& path) {
  std::error_code ignored;
  const fs::path place = fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  return place.has_filename() ? place : place.parent_path();
}

bool is_done(const std::shared_future<Report>& result) {
  return result.wait_for(std::chrono::seconds{0}) == std::future_status::ready;
}

void wait_for_all(const Results& results, const SaveOptions& options) {
  for (const auto& result : results) {
    while (result.wait_for(progress_period) != std::future_status::ready) {
      if (options.on_progress) options.on_progress({});
    }
  }
}

}  // namespace

struct BackgroundSaves::Task {
  SavePlan plan;
  SnapshotPool::Lease snapshot;
  SaveOptions options;
  Engine engine;
  Results earlier{};

  Report run() {
    wait_for_all(earlier, options);
    options.on_progress({});
    // An idle stream: pinned memory would otherwise follow the default one, which the caller is
    // using.
    const Stream idle{snapshot.buffer().location().device};
    options.stream = idle;
    return plan.run(options, engine);
  }
};

BackgroundSaves& BackgroundSaves::instance() {
  static auto* const saves = new base::PerProcess<BackgroundSaves>;
  return saves->get();
}

Results BackgroundSaves::related_to(const fs::path& place) {
  entries_.remove_if([](const Entry& entry) { return is_done(entry.result); });
  Results results;
  for (const auto& [other, result] : entries_) {
    const auto [rest, other_rest] =
        std::mismatch(place.begin(), place.end(), other.begin(), other.end());
    if (rest == place.end() || other_rest == other.end()) results.push_back(result);
  }
  return results;
}

void BackgroundSaves::wait_for(const fs::path& path, const SaveOptions& options) {
  storage::LockedFolder::refuse_if_held_here(path);
  const fs::path place = place_of(path);
  std::unique_lock lock{mutex_};
  const Results results = related_to(place);
  lock.unlock();
  wait_for_all(results, options);
}

std::shared_ptr<SaveState> BackgroundSaves::start(SavePlan plan, SnapshotPool::Lease snapshot,
                                                  const SaveOptions& options, const Engine& engine,
                                                  base::Clock::time_point asked_at) {
  transfer::exit_guard::finish_first([] { instance().wait_for("/", {}); },
                                     snapshot.buffer().location().device);
  const auto promise = std::make_shared<std::promise<Report>>();
  const auto state = std::make_shared<SaveState>();
  state->path = plan.path();
  state->result = promise->get_future();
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
  entries_.push_back({place, state->result});
  // The task goes before the result is set, so that a waiter finds its snapshot free again.
  base::start_thread("headrace-save", [task, promise, asked_at] {
    try {
      Report report = (*task)->run();
      report.seconds = base::seconds_since(asked_at);
      task->reset();
      promise->set_value(std::move(report));
    } catch (...) {
      task->reset();
      promise->set_exception(std::current_exception());
    }
  }).detach();
  return state;
}

}  // namespace headrace::tensors
