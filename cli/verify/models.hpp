#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include <headrace/model.hpp>

#include "base/size.hpp"
#include "verify/result.hpp"

// Finds models and checks their stored checksums. The search goes by file names alone, so that it
// finds broken models too.
namespace headrace::cli::verify {

/// Whether a folder itself holds a safetensors model, or parts of one.
[[nodiscard]] bool holds_model(const std::filesystem::path& folder);

struct FoundModels {
  /// What opens each one: its file, its index, or a folder of shards with no index.
  std::vector<std::filesystem::path> paths;
  /// A skipped check for each folder that could not be listed, and a failed one for each set of
  /// shards that makes no model.
  std::vector<Result> findings;

  /// The number of models, those in `findings` that failed included.
  [[nodiscard]] std::size_t count() const;
};

/// Finds all models in and below a folder, with variants and `.npz` files. It follows links, and
/// skips hidden names.
[[nodiscard]] FoundModels find_models_below(const std::filesystem::path& folder);

/// One result for each tensor, in the model's order. One with no stored checksum is skipped.
/// The omitted names follow, of which those that no shard holds fail. At most `batch_size` bytes
/// are loaded at once, unless one tensor is larger. `name` labels the progress.
[[nodiscard]] std::vector<Result> check_checksums(const Model& model, Device device,
                                                  std::string_view name,
                                                  std::uint64_t batch_size = 256 * base::mib);

/// One result for a whole model, which names all that is wrong with it. A model that cannot be
/// opened or read fails, and one with no stored checksums is skipped.
[[nodiscard]] Result check_model(const std::filesystem::path& path, const Engine& engine,
                                 Device device, const std::string& name);

}  // namespace headrace::cli::verify
