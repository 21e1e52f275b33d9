#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "base/descriptor.hpp"

namespace headrace::cli {

/// Runs an action at the end of the scope, or when a signal such as Ctrl-C ends the process first.
/// The action must be safe in a signal handler. Only one thread may make and destroy these.
class Cleanup {
 public:
  explicit Cleanup(std::function<void()> action);
  Cleanup(const Cleanup&) = delete;
  Cleanup& operator=(const Cleanup&) = delete;
  ~Cleanup();

 private:
  static void run_all_and_die(int signal);

  static inline std::atomic<Cleanup*> newest_cleanup{nullptr};
  std::function<void()> action_;
  std::atomic<Cleanup*> older_;
};

/// A new hidden file or folder, which a `Cleanup` removes with all that it holds.
class Scratch {
 public:
  /// A nameless file is gone even after SIGKILL, but cuFile refuses it.
  enum class Kind { nameless_file, file, folder };

  /// Throws if `parent` cannot be written.
  Scratch(const std::filesystem::path& parent, Kind kind);

  /// Where it can be opened.
  [[nodiscard]] const std::string& path() const noexcept { return path_; }

 private:
  std::string path_;
  base::Descriptor nameless_;
  std::optional<Cleanup> removal_;
};

}  // namespace headrace::cli
