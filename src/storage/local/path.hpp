#pragma once

#include <filesystem>
#include <memory>

#include "base/url.hpp"
#include "storage/source.hpp"

namespace headrace::storage {

namespace remote {
/// An object behind HTTP or S3, as a source. Its name is the URL with no secret in it.
[[nodiscard]] std::shared_ptr<Source> open_url(const base::Url& url);
}  // namespace remote

/// Opens a local file or a URL. A `file://` URL must have been made a path.
[[nodiscard]] std::shared_ptr<Source> open_for_reading(const std::filesystem::path& path);

/// The path that a `file://` URL names. Anything else is given back as it is. Each entry point
/// applies it once, and the code below sees only paths.
[[nodiscard]] std::filesystem::path without_file_scheme(const std::filesystem::path& path);

/// The same, for a call that takes only local files. Throws `unsupported` for every other URL, also
/// a misspelt one or one of an unknown scheme, which the system would take for a local folder.
[[nodiscard]] std::filesystem::path local_path(const std::filesystem::path& path,
                                               const char* operation = "write");

}  // namespace headrace::storage
