#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "base/clock.hpp"
#include "tensors/snapshot.hpp"

namespace headrace::tensors {

/// What a save's thread shares with those who wait for it.
struct SaveState {
  std::filesystem::path path;
  std::shared_future<Report> result;
  std::uint64_t total_bytes = 0;
  std::atomic<std::uint64_t> bytes{0};
  std::atomic<bool> is_cancelled{false};
};

/// This process's unfinished saves. Each has a thread, and the process's exit waits for them.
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

 private:
  struct Entry {
    std::filesystem::path place;
    std::shared_future<Report> result;
  };
  struct Task;

  /// With the lock held.
  [[nodiscard]] std::vector<std::shared_future<Report>> related_to(
      const std::filesystem::path& place);

  SnapshotPool pool_;
  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace headrace::tensors
