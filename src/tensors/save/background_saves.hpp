#pragma once

#include <atomic>
#include <filesystem>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "base/clock.hpp"
#include "tensors/save/pending_save.hpp"
#include "tensors/save/snapshot.hpp"

namespace headrace::tensors {

/// This process's unfinished saves, and those whose failure nobody has heard of. Each save has a
/// thread. The process's exit waits for them, prints the unheard failures, and then has status 1.
class BackgroundSaves {
 public:
  [[nodiscard]] static BackgroundSaves& instance();

  [[nodiscard]] SnapshotPool& pool() noexcept { return pool_; }

  /// The plan's memory is the snapshot. It runs after the saves to its path that came before.
  [[nodiscard]] std::shared_ptr<SaveState> start(SavePlan plan, SnapshotPool::Lease snapshot,
                                                 const SaveOptions& options, const Engine& engine,
                                                 base::Clock::time_point asked_at);

  /// Waits for the saves so far to that path, or to one above or below it.
  void wait_for(const std::filesystem::path& path, const SaveOptions& options);

  /// For the end of a later save: throws one error for the failures so far that nobody has heard
  /// of. Those of `own`, which that call has just started, are left to its `wait`.
  void throw_unheard_failures(const SaveState* own = nullptr);

  /// For the end of the process: waits for all saves, and prints the failures that nobody has heard
  /// of. Gives whether there were any.
  [[nodiscard]] bool finish_and_print_failures();

  /// For a process that may never reach its exit: from now on, a save prints its failure as it
  /// fails. That does not count as heard.
  void print_failures_at_once() noexcept { prints_at_once_.store(true); }

 private:
  using States = std::vector<std::shared_ptr<SaveState>>;

  struct Entry {
    std::filesystem::path place;
    std::shared_ptr<SaveState> state;
  };
  struct Task;

  /// With the lock held.
  [[nodiscard]] States related_to(const std::filesystem::path& place);

  [[nodiscard]] States take_unheard_failures(const SaveState* spared);

  SnapshotPool pool_;
  std::atomic<bool> prints_at_once_{false};
  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace headrace::tensors
