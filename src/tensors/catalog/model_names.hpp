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

#include <headrace/model.hpp>

// Makes and parses the names of a model's files. Nothing here reads a folder.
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

[[nodiscard]] std::string_view suffix_of(Format format);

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

/// What a model is opened by: its one file, its index, or all its shards if it has no index.
using ModelFiles = std::vector<std::filesystem::path>;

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

/// `stem` is a name without its suffix. A variant may stand before or after the numbers.
[[nodiscard]] std::optional<ModelName> parse_shard_stem(std::string_view stem);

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

/// A save of "model" gives its shards that stem, or "model2" and so on while the first is taken.
[[nodiscard]] bool is_saved_as(const ShardSet& set, std::string_view model);

}  // namespace headrace::tensors
