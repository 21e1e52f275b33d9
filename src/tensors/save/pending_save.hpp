#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>

#include <headrace/save.hpp>

#include "transfer/job/outcome.hpp"

namespace headrace {
namespace tensors {

/// What a save's thread shares with those who wait for it.
struct SaveState {
  std::filesystem::path path;
  transfer::Outcome outcome;
  std::uint64_t total_bytes = 0;
  std::atomic<std::uint64_t> bytes{0};
  std::atomic<bool> is_cancelled{false};
  bool is_failure_printed = false;

  /// Publishes the outcome: `report`, unless it has failed.
  void finish(Report report) noexcept;
};

/// The state of a save that its caller has already seen to the end.
[[nodiscard]] std::shared_ptr<SaveState> finished(Report report);

}  // namespace tensors

struct PendingSave::State {
  std::shared_ptr<tensors::SaveState> save;
  pid_t process = ::getpid();

  /// Throws in a forked child, where the save has no thread and would never end.
  [[nodiscard]] tensors::SaveState& own() const;
};

}  // namespace headrace
