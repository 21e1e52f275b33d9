#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "base/descriptor.hpp"
#include "base/system_error.hpp"
#include "storage/local/locked_folder.hpp"

// The hidden files, `.headrace-*.tmp`, that are to replace others. Each is locked by its writer for
// as long as it has that name, so one with no lock was left by a process that was killed. A lock
// needs a descriptor, so the files of a large group share the lock of one empty file.
namespace headrace::storage {

/// A random name, which also tells on which machine it was made.
[[nodiscard]] std::filesystem::path temporary_name_in(const std::filesystem::path& folder);

/// The name for a file that is in use for as long as the temporary file `lock_file` is.
[[nodiscard]] std::filesystem::path name_locked_by(const std::filesystem::path& lock_file,
                                                   std::size_t number);

/// Marks a file as in use until the descriptor, which must allow writing, is closed. Gives false if
/// the file is being removed as a leftover. A file system with no locks always gives true.
[[nodiscard]] bool mark_in_use(const LockDescriptor& file);

/// Removes the files that killed processes left in the folder, as far as this user may.
///
/// A network file system may keep each machine's locks to itself, so another machine's file stays
/// there until it has not changed for a day. A large folder is searched at a process's first call,
/// and then only now and again, so that filling a folder does not take quadratic time.
void remove_leftovers(const std::filesystem::path& folder);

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
