#pragma once

#include <filesystem>
#include <optional>

#include "scratch.hpp"
#include "storage/local/locked_folder.hpp"

namespace headrace::cli::convert {

/// A folder that is filled under a hidden name, and appears at its path in one step.
///
/// It is removed after an error or a signal. What SIGKILL leaves behind is removed by the next one
/// for the same path.
class NewFolder {
 public:
  /// `target` is canonical, and is missing or an empty folder.
  explicit NewFolder(std::filesystem::path target);

  /// The hidden place of an entry, whose parent folders it makes.
  [[nodiscard]] std::filesystem::path place_of(const std::filesystem::path& entry) const;

  /// Makes all of it durable, and renames it.
  void commit() const;

 private:
  std::filesystem::path target_;
  storage::LockedFolder hidden_;
  std::optional<Cleanup> removes_hidden_;
  std::optional<Scratch> scratch_;  // In `hidden_`. Only this user may enter it.
  std::filesystem::path content_;   // In `scratch_`.
};

}  // namespace headrace::cli::convert
