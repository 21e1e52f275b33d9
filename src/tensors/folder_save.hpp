#pragma once

#include <filesystem>
#include <vector>

#include <headrace/save.hpp>

#include "tensors/new_files.hpp"

namespace headrace::tensors {

/// Puts one file or several shards in the place of a folder's model. It gives them their paths.
///
/// A folder cannot be swapped, so shards get names that are not in use, and one step commits them:
/// the renaming of the index or the single file, or the removal of a single file, which would
/// otherwise win over the index.
[[nodiscard]] Report save_to_folder(const std::filesystem::path& path, std::vector<NewFile> files,
                                    const SaveOptions& options, const Engine& engine);

}  // namespace headrace::tensors
