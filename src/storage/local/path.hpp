#pragma once

#include <filesystem>

namespace headrace::storage {

/// The path that a `file://` URL names. Anything else is given back as it is.
[[nodiscard]] std::filesystem::path without_file_scheme(const std::filesystem::path& path);

/// The same, for a path that is to be written. Throws `unsupported` for every other URL, also of an
/// unknown scheme, which the system would take for a local folder.
[[nodiscard]] std::filesystem::path path_to_write(const std::filesystem::path& path);

}  // namespace headrace::storage
