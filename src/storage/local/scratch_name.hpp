#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "base/descriptor.hpp"
#include "base/system_error.hpp"

namespace headrace::storage {

/// A new, empty, hidden file that loses its name at the end of the scope. Whoever has opened it
/// meanwhile keeps it, and leaves nothing behind however the process ends.
class ScratchName {
 public:
  explicit ScratchName(const std::filesystem::path& folder) : path_{folder / ".headrace-XXXXXX"} {
    const base::Descriptor made{::mkostemp(path_.data(), O_CLOEXEC)};
    if (!made) throw base::system_error(errno, "make a scratch file in", folder.native());
  }
  ScratchName(const ScratchName&) = delete;
  ScratchName& operator=(const ScratchName&) = delete;
  ~ScratchName() { ::unlink(path_.c_str()); }

  [[nodiscard]] const std::string& path() const noexcept { return path_; }

 private:
  std::string path_;
};

}  // namespace headrace::storage
