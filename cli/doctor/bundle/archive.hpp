#pragma once

#include <string>
#include <string_view>

#include "doctor/facts/machine_files.hpp"

namespace headrace::diagnose {

/// The bytes of a .tar.gz that unpacks to `tree` under `folder`. It names no owner and no time.
[[nodiscard]] std::string make_archive(const Snapshot& tree, std::string_view folder);

/// Whether the regular file at `path` starts as such an archive does. Throws if it cannot be
/// opened.
[[nodiscard]] bool is_archive_of(const std::string& path, std::string_view folder);

}  // namespace headrace::diagnose
