#pragma once

#include <sys/types.h>

#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>

#include "base/descriptor.hpp"
#include "storage/local/locked_folder.hpp"
#include "storage/local/permissions.hpp"

namespace headrace::storage {

/// The failure after which the path is still sure to hold the whole old file or the whole new one.
enum class Withstands { kill, power_cut };

/// A new file that is to take a path's place in one step. Until then only its owner may open it.
/// Where the file system allows, it has no name either, so that not even a crash leaves it behind.
/// Threads may share one.
class Replacement {
 public:
  explicit Replacement(const std::filesystem::path& target);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  /// Removes what killed processes left beside the target, and creates the file. Once only.
  [[nodiscard]] base::Descriptor create();

  /// A path to that file, for those who cannot use its descriptor. It gets a hidden one if need be.
  [[nodiscard]] std::filesystem::path name(const base::Descriptor& file);

  /// Names the file, and covers it by a lock that it shares with others in the folder, so that
  /// all of its descriptors may be closed. Once only, and before threads share it.
  void share_lock(const base::Descriptor& file);

  /// The file's path, or empty while it has none.
  [[nodiscard]] std::filesystem::path path();

  /// If nothing is at the target, the file is to get these permissions.
  void inherit_permissions(const Permissions& previous);

  /// Gives the file the permissions of what it replaces, and puts it in place.
  void publish(const base::Descriptor& file, Withstands withstands = Withstands::power_cut);

 private:
  [[nodiscard]] std::filesystem::path folder() const { return target_.parent_path(); }
  [[nodiscard]] base::Descriptor create_named(mode_t mode);
  [[nodiscard]] std::shared_ptr<Replacement> folder_lock() const;
  void lock_nameless(const base::Descriptor& file);
  void link_nameless(const base::Descriptor& file);
  void remove_name() noexcept;
  void check(bool has_succeeded) const;

  std::filesystem::path target_;
  pid_t creator_;
  std::mutex mutex_;
  std::optional<Permissions> permissions_;  // For the case that the target is gone or is new.
  std::filesystem::path temporary_;  // The file's name while it has one that is not the target.
  LockDescriptor in_use_;
  std::shared_ptr<Replacement> lock_file_;  // In place of `in_use_`. It is never published.
  std::atomic<std::size_t> sharers_{0};     // Of a lock file: how many names it has given out.
  bool is_published_ = false;
};

}  // namespace headrace::storage
