#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::tensors {

inline constexpr std::string_view weights_suffix = ".safetensors";
inline constexpr std::string_view single_name = "model.safetensors";
inline constexpr std::string_view index_name = "model.safetensors.index.json";

/// Whether the path is taken for tensors and not for plain bytes, where it could be either: a
/// folder is, and so is a file with a format's suffix.
[[nodiscard]] bool names_model(const std::filesystem::path& path);

struct ModelFiles {
  /// The file that the model is opened by: its one file, its index, or else its first shard.
  std::filesystem::path head;
  std::vector<std::filesystem::path> further_shards{};  ///< Only where there is no index.
};

/// The path itself, or the model in a folder. Throws if a folder has no model or several, saying
/// what it has.
[[nodiscard]] ModelFiles find_model_files(const std::filesystem::path& path);

/// What a file's name says of it.
struct ModelName {
  enum class Role { single, index, shard };

  Role role{};
  std::string model;         ///< The stem with its variant, such as "unet.fp16".
  std::uint64_t number = 0;  ///< A shard is this one of `count`.
  std::uint64_t count = 0;
};

/// Nothing unless it is the name of a safetensors file or an index.
[[nodiscard]] std::optional<ModelName> parse_model_name(std::string_view name);

/// The folder's entries, but for hidden ones.
[[nodiscard]] std::set<std::string> visible_names(const std::filesystem::path& folder);

/// Whether the folder has anything of that name, even a broken link.
[[nodiscard]] bool has_entry(const std::filesystem::path& folder, std::string_view name);

}  // namespace headrace::tensors
