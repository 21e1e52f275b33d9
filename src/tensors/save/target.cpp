#include "tensors/save/target.hpp"

#include <algorithm>
#include <array>
#include <span>

#include <fmt/core.h>

#include "base/text.hpp"
#include "storage/local/path.hpp"
#include "tensors/catalog/model_folder.hpp"
#include "tensors/formats/entry.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view transformers_stem = "model";
constexpr std::string_view diffusers_stem = "diffusion_pytorch_model";
constexpr std::string_view peft_stem = "adapter_model";

// clang-format off
constexpr std::array other_file_suffixes{
    ".7z", ".arrow", ".avro", ".bin", ".bz2", ".ckpt", ".csv", ".dduf", ".dill", ".distcp",
    ".engine", ".feather", ".ggml", ".gguf", ".gz", ".h5", ".hdf", ".hdf5", ".hrz", ".joblib",
    ".json", ".jsonl", ".keras", ".lz4", ".mat", ".mlmodel", ".msgpack", ".nc", ".nemo", ".nii",
    ".onnx", ".orc", ".pb", ".pdparams", ".pickle", ".pkl", ".pt", ".pt2", ".pte", ".pth",
    ".safetensor", ".sft", ".tar", ".tflite", ".tfrecord", ".tfrecords", ".tgz", ".tif", ".tiff",
    ".txt", ".xz", ".yaml", ".yml", ".zip", ".zst", ".zstd"};
// clang-format on

/// These formats may be folders, so a folder of such a name is not taken for a model's.
constexpr std::array other_folder_suffixes{".mlpackage", ".parquet", ".zarr"};

bool ends_with_any(std::string_view name, std::span<const char* const> suffixes) {
  return std::ranges::any_of(suffixes, [&](const char* suffix) { return name.ends_with(suffix); });
}

/// The name of some weights of that stem, as a single file, an index, a variant or a pickle.
std::optional<std::string> weights_in(const fs::path& folder, std::string_view stem) {
  constexpr std::array suffixes{".safetensors", ".bin", ".json"};
  const std::string start = fmt::format("{}.", stem);
  std::error_code error;
  for (fs::directory_iterator entry{folder, error}; !error && entry != end(entry);
       entry.increment(error)) {
    std::string name = entry->path().filename();
    if (name.starts_with(start) && ends_with_any(name, suffixes)) return name;
  }
  return std::nullopt;
}

void refuse_weights_of(std::string_view library, std::string_view stem, const fs::path& folder,
                       const fs::path& path) {
  const auto name = weights_in(folder, stem);
  if (!name) return;
  const fs::path file = folder / WeightsPlace{folder, std::string{stem}}.single_name();
  throw save_refusal(
      path.native(),
      fmt::format("{} would still load the folder's {}", library, base::quote(*name)),
      fmt::format("Give {} as the path", base::quote(file.native())));
}

/// For a save to `path` that would give `folder` the weights of transformers.
void refuse_folder_of_other_library(const fs::path& folder, const fs::path& path) {
  refuse_weights_of("diffusers", diffusers_stem, folder, path);
  if (has_entry(folder, "model_index.json")) {
    const WeightsPlace example{folder / "unet", std::string{diffusers_stem}};
    throw save_refusal(path.native(),
                       "the folder is a pipeline of diffusers, which loads only its subfolders",
                       fmt::format("Give a component's weights as the path, such as {}",
                                   base::quote((example.folder / example.single_name()).native())));
  }
  // Without its configuration, an adapter beside a model is only a neighbour.
  if (has_entry(folder, "adapter_config.json") ||
      !(has_entry(folder, single_name) || has_entry(folder, index_name))) {
    refuse_weights_of("PEFT", peft_stem, folder, path);
  }
}

SaveTarget folder_target(const fs::path& folder) {
  refuse_folder_of_other_library(folder, folder);
  return {.path = folder,
          .is_folder = true,
          .weights = WeightsPlace{folder, std::string{transformers_stem}}};
}

SaveTarget file_target(const fs::path& path, Format format) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const std::string stem = path.extension() == weights_suffix ? path.stem() : "";
  if (stem == transformers_stem) refuse_folder_of_other_library(folder, path);
  if (stem == transformers_stem || stem == diffusers_stem) {
    return {.path = path, .weights = WeightsPlace{folder, stem}};
  }
  SaveTarget target{.path = path, .format = format};
  if (stem == peft_stem) {
    target.hint_for_shards =
        "PEFT reads no shards, so save from one process with no max_shard_size";
  }
  return target;
}

}  // namespace

SaveTarget find_save_target(const fs::path& given) {
  const fs::path path = storage::path_to_write(given);
  if (path.native().find('\0') != std::string::npos) {
    throw save_refusal(path.native(), "the path holds a null byte", "");
  }
  const std::string name = base::lower_case(path.filename().native());
  const bool is_of_other_format = ends_with_any(name, other_folder_suffixes);
  std::error_code ignored;
  if (fs::is_directory(path, ignored) && !is_of_other_format) return folder_target(path);
  for (const Format format : {Format::safetensors, Format::npy, Format::npz}) {
    if (name.ends_with(fmt::format(".{}", to_string(format)))) return file_target(path, format);
  }
  if (is_of_other_format || ends_with_any(name, other_file_suffixes) || fs::exists(path, ignored)) {
    throw save_refusal(path.native(),
                       "it is not a model's folder, nor named for a format that can be saved",
                       "End the name in .safetensors, .npy or .npz, or for a folder in a slash");
  }
  return folder_target(path);
}

}  // namespace headrace::tensors
