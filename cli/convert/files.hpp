#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <headrace/error.hpp>

// The files of an input, in a local folder, on the Hugging Face Hub or at a server.
namespace headrace::cli::convert {

struct InputFile {
  std::filesystem::path entry;     ///< Relative to the folder.
  std::filesystem::path location;  ///< A local path, or a URL with its secrets.
};

struct FileList {
  /// The folder, which on the Hub is that of one commit. Empty if no folder was listed.
  std::filesystem::path root{};
  std::vector<InputFile> files{};  ///< Broken links are among them.
  std::vector<std::filesystem::path> empty_folders{};
  std::vector<std::filesystem::path> left_out{};  ///< Such as links that loop, and special files.
  std::optional<std::string> caveat{};  ///< Why the list may not stand for the whole folder.
};

/// Git and huggingface_hub keep copies of the weights, and records of them, in hidden folders.
enum class RecordFolders { leave_out, list };

/// All below a local folder or one on the Hub, and nothing for any other path. It follows links,
/// and passes over the folder `excluded`.
[[nodiscard]] std::optional<FileList> list_folder(const std::filesystem::path& path,
                                                  const std::filesystem::path& excluded,
                                                  RecordFolders records);

/// For any other path: the model's file, or its index and its shards.
[[nodiscard]] FileList list_model(const std::filesystem::path& path);

/// Throws for a broken link.
void require_present(const InputFile& file);

/// Copies a file from any location to a new one, durably.
void copy_content(const std::filesystem::path& location, const std::filesystem::path& path);

/// Does nothing for a URL.
void copy_permissions(const std::filesystem::path& location, const std::filesystem::path& path);

/// `path` may be a URL too. False if no file is there.
[[nodiscard]] bool have_same_content(const std::filesystem::path& location,
                                     const std::filesystem::path& path);

/// For a new file of which `what` is not as it should be.
[[nodiscard]] Error mismatch_error(const std::filesystem::path& target, const std::string& what);

/// Whether `path` is `folder` or lies below it. Both are canonical.
[[nodiscard]] bool lies_in(const std::filesystem::path& path, const std::filesystem::path& folder);

}  // namespace headrace::cli::convert
