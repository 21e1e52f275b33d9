#pragma once

#include <atomic>
#include <filesystem>
#include <optional>
#include <string>

#include "base/descriptor.hpp"
#include "storage/local/temporary_files.hpp"

namespace headrace::bench {

/// An empty file that is gone when this is, or when a signal ends the process.
class ScratchFile {
 public:
  /// A nameless file is gone after SIGKILL too, but cuFile refuses it. A named one installs signal
  /// handlers, so it is for programs and not for the library.
  enum class Naming { nameless, named };

  static constexpr std::size_t max_named = 64;

  ScratchFile(const std::filesystem::path& folder, Naming naming);
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  /// Where it can be opened.
  [[nodiscard]] std::string path() const { return name_ ? name_->path() : descriptor_.proc_path(); }

 private:
  std::optional<storage::ScratchName> name_;
  base::Descriptor descriptor_;
  std::atomic<const char*>* entry_ = nullptr;
};

}  // namespace headrace::bench
