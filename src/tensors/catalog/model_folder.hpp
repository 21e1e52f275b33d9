#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/error.hpp>

#include "tensors/catalog/model_names.hpp"

// Finds the models in a folder by the names of their files.
namespace headrace::tensors {

/// For a folder that has one model in both formats, of which either may be stale.
[[nodiscard]] Error both_formats_error(const std::filesystem::path& folder, std::string_view plain,
                                       std::string_view compressed);

/// Whether the path is taken for tensors and not for plain bytes, where it could be either: a
/// folder is, and so is a file with a format's suffix.
[[nodiscard]] bool names_model(const std::filesystem::path& path);

/// The path itself, or the model in a folder. Throws if a folder has no model or several, saying
/// what it has, or if only shards are left of a file.
[[nodiscard]] ModelFiles find_model_files(const std::filesystem::path& path);

/// The same for a folder that has these entries, and need not be local.
[[nodiscard]] ModelFiles find_model_among(const std::filesystem::path& folder,
                                          const std::set<std::string>& names);

/// For a caller that has names of its own for one model's file or index: leaves out those that a
/// save has not committed. Throws if the folder still has the model in both formats.
[[nodiscard]] std::vector<std::string> in_one_format(const std::filesystem::path& folder,
                                                     std::vector<std::string> names);

/// In a repository's folder of the Hugging Face cache: the snapshot of its main branch.
[[nodiscard]] std::optional<std::filesystem::path> main_snapshot(
    const std::filesystem::path& folder);

/// The folder's entries, but for hidden ones.
[[nodiscard]] std::set<std::string> visible_names(const std::filesystem::path& folder);

/// Whether the folder has anything of that name, even a broken link.
[[nodiscard]] bool has_entry(const std::filesystem::path& folder, std::string_view name);

/// Whether a local folder has a checkpoint by PyTorch's own distributed writer.
[[nodiscard]] bool holds_distcp(const std::filesystem::path& folder);

/// Whether a local folder has the metadata of such a checkpoint, even if all its shards are lost.
[[nodiscard]] bool has_distcp_metadata(const std::filesystem::path& folder);

/// The sets among a folder's names that are models of their own, whole or not. Left out are those
/// that an index there names, and what saves have left beside their model.
[[nodiscard]] std::vector<ShardSet> unindexed_sets(const std::filesystem::path& folder,
                                                   const std::set<std::string>& names);

/// Gives no names for an index that cannot be read. Opening it as a model says why.
[[nodiscard]] std::vector<std::string> shards_named_by(const std::filesystem::path& index);

/// Whether the journal of a save that is running, or was killed, names these shards.
[[nodiscard]] bool is_of_unfinished_save(const std::filesystem::path& folder, const ShardSet& set);

/// Nothing if the set is whole.
[[nodiscard]] std::optional<Error> find_missing_shard(const std::filesystem::path& folder,
                                                      const ShardSet& set);

}  // namespace headrace::tensors
