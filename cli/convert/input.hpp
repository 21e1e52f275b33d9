#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/model.hpp>

namespace headrace::cli::convert {

/// One model of the input, such as a pipeline's text encoder.
struct Component {
  std::filesystem::path folder;  ///< Relative to the input's. Empty for the input's own model.
  Model model;
  std::string stem;  ///< What its library expects the name of a safetensors file to start with.
};

/// All that the path of a model leads to. The lists of files are relative to `root`.
struct Input {
  std::filesystem::path root;  ///< Empty unless the path is a local folder.
  std::vector<Component> components;
  std::vector<std::filesystem::path> other_files;
  /// Weights that belong to no component, version control, links that loop, and special files.
  std::vector<std::filesystem::path> left_out;
};

/// Opens the model, and for a folder those in its subfolders too. It follows links, and passes over
/// the folder `excluded`. Throws for a model that cannot be opened, and for a broken link.
[[nodiscard]] Input open_input(const std::filesystem::path& path,
                               const std::filesystem::path& excluded = {});

/// Throws if the model lists a tensor below `prefix` that cannot be loaded, and else warns of
/// what is left out. An empty prefix stands for the whole model.
void require_all_tensors(const Model& model, std::string_view prefix);

/// Whether `path` is `folder` or lies below it. Both are canonical.
[[nodiscard]] bool lies_in(const std::filesystem::path& path, const std::filesystem::path& folder);

}  // namespace headrace::cli::convert
