#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include <headrace/model.hpp>

namespace headrace::tensors {

/// Weights that other libraries find in a folder by their name, as one file or as shards.
struct WeightsPlace {
  std::filesystem::path folder;
  std::string stem;

  [[nodiscard]] std::string single_name() const { return stem + ".safetensors"; }
  [[nodiscard]] std::string index_name() const { return single_name() + ".index.json"; }
};

/// What the path of a save stands for.
struct SaveTarget {
  std::filesystem::path path;  ///< A local one.
  Format format = Format::safetensors;
  bool is_folder = false;
  std::optional<WeightsPlace> weights{};  ///< Nothing for a file that cannot become shards.
  const char* hint_for_shards =
      "Name a folder";  ///< For the refusal of shards in such a file's place.
};

/// Throws for a path that promises what a save would not give.
[[nodiscard]] SaveTarget find_save_target(const std::filesystem::path& given);

}  // namespace headrace::tensors
