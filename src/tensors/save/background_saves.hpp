#pragma once

#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include <headrace/buffer.hpp>

#include "base/clock.hpp"
#include "tensors/save/plan.hpp"
#include "transfer/job/outcome.hpp"

namespace headrace {
namespace tensors {

/// What a save's thread shares with those who wait for it.
struct SaveState {
  std::filesystem::path path;
  std::filesystem::path canonical_path;
  transfer::Outcome outcome;
  std::uint64_t total_bytes = 0;
  std::atomic<std::uint64_t> bytes{0};
  std::atomic<bool> is_cancelled{false};
  bool is_failure_printed = false;
  pid_t process = ::getpid();

  /// Returns this state. Throws in a forked child, where the save has no thread and would never
  /// end.
  [[nodiscard]] SaveState& own();

  /// Publishes the outcome: `report`, unless the save has failed.
  void finish(Report report) noexcept;
};

/// This process's unfinished saves, each with a thread, and the failed ones whose error no call has
/// thrown yet. The process's exit waits for the first, prints the second, and then has status 1.
class BackgroundSaves {
 public:
  [[nodiscard]] static BackgroundSaves& instance();

  /// Runs the plan, whose tensors lie in `snapshot`, after the earlier saves to its path.
  void start(const std::shared_ptr<SaveState>& state, SavePlan plan, Buffer snapshot,
             const SaveOptions& options, const Engine& engine, base::Clock::time_point asked_at);

  /// Waits for the saves so far to that path, or to one above or below it.
  void wait_for(const std::filesystem::path& path, const SaveOptions& options);

  /// Throws one error for all failures that no call has thrown yet. Every save ends with this. A
  /// failure of `own`, which the caller has just started, is left to its `wait`.
  void throw_unreported_failures(const SaveState* own = nullptr);

  /// For the exit: waits for all saves, prints those failures, and returns whether there were any.
  [[nodiscard]] bool finish_and_print_failures();

  /// For a process that may never reach its exit: each later failure is also printed as it happens.
  void print_failures_at_once() noexcept { prints_at_once_.store(true); }

 private:
  using States = std::vector<std::shared_ptr<SaveState>>;

  /// The saves to that path, or to one above or below it. The caller holds the lock.
  [[nodiscard]] States related_to(const std::filesystem::path& canonical_path);

  [[nodiscard]] States take_unreported_failures(const SaveState* spared);

  std::atomic<bool> prints_at_once_{false};
  std::mutex mutex_;
  std::list<std::shared_ptr<SaveState>> saves_;
};

}  // namespace tensors

struct PendingSave::State : tensors::SaveState {};

}  // namespace headrace
