#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/error.hpp>
#include <headrace/model.hpp>

// Finds the models in a folder by the names of their files.
namespace headrace::tensors {

inline constexpr std::string_view weights_suffix = ".safetensors";
inline constexpr std::string_view compressed_suffix = ".hrz";
inline constexpr std::string_view single_name = "model.safetensors";
inline constexpr std::string_view index_name = "model.safetensors.index.json";

/// The files by which a folder's model is usually opened, in transformers' order of preference.
inline constexpr auto usual_names =
    std::to_array<std::string_view>({single_name, index_name, "model.hrz", "model.hrz.index.json"});
inline constexpr auto usual_pytorch_names =
    std::to_array<std::string_view>({"pytorch_model.bin", "pytorch_model.bin.index.json"});

/// What a file of weights or an index is called in the `format`, which is safetensors or .hrz.
/// Other names stay as they are. An .hrz index has the bytes of the plain one, so the names in it
/// take this change too.
[[nodiscard]] std::string name_in(Format format, std::string_view name);

/// A save that changes a model's format keeps an empty file of this name, for its own format, until
/// it has removed the other. While the folder has both, readers take the other.
[[nodiscard]] std::string pending_name(std::string_view model, Format format);

/// While old and new shards lie side by side, an index of this name lists them all. After a kill,
/// the next save learns from it what to remove.
[[nodiscard]] std::string journal_name(std::string_view model);

/// For a folder that has one model in both formats, of which either may be stale.
[[nodiscard]] Error both_formats_error(const std::filesystem::path& folder, std::string_view plain,
                                       std::string_view compressed);

/// Whether the path is taken for tensors and not for plain bytes, where it could be either: a
/// folder is, and so is a file with a format's suffix.
[[nodiscard]] bool names_model(const std::filesystem::path& path);

/// What a model is opened by: its one file, its index, or all its shards if it has no index.
using ModelFiles = std::vector<std::filesystem::path>;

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

/// What a file's name says of it.
struct ModelName {
  enum class Role { single, index, shard };

  Role role{};
  std::string model;         ///< The stem with its variant, such as "unet.fp16".
  std::uint64_t number = 0;  ///< A shard is this one of `count`.
  std::uint64_t count = 0;
  Format format = Format::safetensors;
};

/// Nothing unless it is the name of a safetensors or .hrz file, or of an index of those.
[[nodiscard]] std::optional<ModelName> parse_model_name(std::string_view name);

/// The folder's entries, but for hidden ones.
[[nodiscard]] std::set<std::string> visible_names(const std::filesystem::path& folder);

/// Whether the folder has anything of that name, even a broken link.
[[nodiscard]] bool has_entry(const std::filesystem::path& folder, std::string_view name);

/// Whether a local folder has a checkpoint by PyTorch's own distributed writer.
[[nodiscard]] bool holds_distcp(const std::filesystem::path& folder);

/// Whether a local folder has the metadata of such a checkpoint, even if all its shards are lost.
[[nodiscard]] bool has_distcp_metadata(const std::filesystem::path& folder);

/// The shards of one model that agree on the M of "N-of-M" in their names, by N.
struct ShardSet {
  std::string model;
  std::uint64_t count = 0;
  Format format = Format::safetensors;
  std::map<std::uint64_t, std::string> names{};

  [[nodiscard]] const std::string& first_name() const { return names.begin()->second; }
  [[nodiscard]] std::optional<std::uint64_t> first_missing() const;
  [[nodiscard]] ModelFiles files_in(const std::filesystem::path& folder) const;
};

[[nodiscard]] std::vector<ShardSet> shard_sets(const std::set<std::string>& names);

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
