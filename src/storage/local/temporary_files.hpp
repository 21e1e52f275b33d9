#pragma once

#include <filesystem>

#include "storage/local/lock_descriptor.hpp"

// The hidden files, `.headrace-*.tmp`, that are to replace others. Each is locked by its writer for
// as long as it has that name, so one with no lock was left by a process that was killed.
namespace headrace::storage {

/// A random name, which also tells on which machine it was made.
[[nodiscard]] std::filesystem::path temporary_name_in(const std::filesystem::path& folder);

/// Marks a file as in use until the descriptor, which must allow writing, is closed. Gives false if
/// the file is being removed as a leftover. A file system with no locks always gives true.
[[nodiscard]] bool mark_in_use(const LockDescriptor& file);

/// Removes the files that killed processes left in the folder, as far as this user may.
///
/// A network file system may keep each machine's locks to itself, so another machine's file stays
/// there until it has not changed for a day. A large folder is searched at a process's first call,
/// and then only now and again, so that filling a folder does not take quadratic time.
void remove_leftovers(const std::filesystem::path& folder);

}  // namespace headrace::storage
