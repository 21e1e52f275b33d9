#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/model.hpp>

#include "convert/files.hpp"

namespace headrace::cli::convert {

/// One model of the input, such as a pipeline's text encoder, or one file of weights.
struct Component {
  /// Where its weights belong in a new folder, if they are one safetensors file.
  std::filesystem::path entry;
  Model model;
  std::filesystem::path location;  ///< What it was opened by.
};

/// All that the path of a model leads to.
struct Input {
  std::vector<Component> components{};
  /// What lies beside them. Each file's entry is its place in a new folder. The weights that belong
  /// to no component are left out.
  FileList others{};
};

/// Opens the model, and for a folder those in its subfolders too. It follows links, and passes over
/// the folder `excluded`. Throws for a model that cannot be opened, and for a broken link.
[[nodiscard]] Input open_input(const std::filesystem::path& path,
                               const std::filesystem::path& excluded = {});

/// The same for a change between safetensors and .hrz that can be undone. Each file of the format
/// `from` is a component, its indexes get the names of the other format, and a local folder's other
/// files all stay. Nothing if there is no such file.
[[nodiscard]] std::optional<Input> open_files_of(Format from, const std::filesystem::path& path,
                                                 const std::filesystem::path& excluded);

/// Throws if the model lists a tensor below `prefix` that cannot be loaded, and else warns of
/// what is left out. An empty prefix stands for the whole model.
void require_all_tensors(const Model& model, std::string_view prefix);

}  // namespace headrace::cli::convert
