#pragma once

#include <filesystem>
#include <vector>

#include "verify/result.hpp"

// Finds the models that `verify` is to check. Only names count, so that a broken model is found
// too.
namespace headrace::verify {

/// Whether a folder itself holds a safetensors model, or parts of one.
[[nodiscard]] bool holds_model(const std::filesystem::path& folder);

struct FoundModels {
  /// What opens each one: its file, its index, or a folder of shards with no index.
  std::vector<std::filesystem::path> paths;
  /// A skipped check for each folder that could not be listed, and a failed one for each set of
  /// shards that makes no model.
  std::vector<Result> findings;

  /// The failed ones too.
  [[nodiscard]] std::size_t count() const;
};

/// All in a folder and below it, variants and `.npz` files too. It follows links, and passes over
/// hidden names.
[[nodiscard]] FoundModels find_models_below(const std::filesystem::path& folder);

}  // namespace headrace::verify
