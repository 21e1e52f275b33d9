#include "tensors/save/plan.hpp"

#include <algorithm>
#include <array>
#include <unordered_set>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "storage/local/path.hpp"
#include "tensors/catalog/listing.hpp"
#include "tensors/catalog/model_folder.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;
using Writes = std::span<const TensorWrite>;

// clang-format off
constexpr std::array other_file_suffixes{
    ".7z", ".arrow", ".avro", ".bin", ".bz2", ".ckpt", ".csv", ".dduf", ".dill", ".distcp",
    ".engine", ".feather", ".ggml", ".gguf", ".gz", ".h5", ".hdf", ".hdf5", ".joblib",
    ".json", ".jsonl", ".keras", ".lz4", ".mat", ".mlmodel", ".msgpack", ".nc", ".nemo", ".nii",
    ".onnx", ".orc", ".pb", ".pdparams", ".pickle", ".pkl", ".pt", ".pt2", ".pte", ".pth",
    ".safetensor", ".sft", ".tar", ".tflite", ".tfrecord", ".tfrecords", ".tgz", ".tif", ".tiff",
    ".txt", ".xz", ".yaml", ".yml", ".zip", ".zst", ".zstd"};
// clang-format on

/// These formats can be folders, so a folder with such a name is not a model's folder.
constexpr std::array other_folder_suffixes{".mlpackage", ".parquet", ".zarr"};

bool ends_with_any(std::string_view name, std::span<const char* const> suffixes) {
  return std::ranges::any_of(suffixes, [&](const char* suffix) { return name.ends_with(suffix); });
}

/// Finds a file of weights with that stem: a single file, an index, a variant or a pickle.
std::optional<std::string> weights_in(const fs::path& folder, std::string_view stem) {
  constexpr std::array suffixes{".safetensors", ".hrz", ".bin", ".json"};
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
                       const fs::path& path, Format format) {
  const auto name = weights_in(folder, stem);
  if (!name) return;
  const fs::path file = folder / WeightsPlace{folder, std::string{stem}, format}.single_name();
  throw save_refusal(
      path.native(),
      fmt::format("{} would still load the folder's {}", library, base::quote(*name)),
      fmt::format("Give {} as the path", base::quote(file.native())));
}

/// A save to `path` writes transformers' file names. Throws if `folder` is for a library that would
/// ignore those.
void refuse_folder_of_other_library(const fs::path& folder, const fs::path& path, Format format) {
  if (holds_distcp(folder)) {
    throw save_refusal(path.native(),
                       "PyTorch's own reader would still load the folder's '.metadata'",
                       "Save to another folder");
  }
  refuse_weights_of("diffusers", diffusers_stem, folder, path, format);
  if (has_entry(folder, "model_index.json")) {
    const WeightsPlace example{folder / "unet", std::string{diffusers_stem}, format};
    throw save_refusal(path.native(),
                       "the folder is a pipeline of diffusers, which loads only its subfolders",
                       fmt::format("Give a component's weights as the path, such as {}",
                                   base::quote((example.folder / example.single_name()).native())));
  }
  // PEFT ignores an adapter that lies beside a model and has no configuration.
  const auto is_there = [&](std::string_view name) { return has_entry(folder, name); };
  if (is_there("adapter_config.json") || std::ranges::none_of(usual_names, is_there)) {
    refuse_weights_of("PEFT", peft_stem, folder, path, format);
  }
}

/// The libraries prefer safetensors to their pickles, but they know nothing of .hrz files.
void refuse_pickle_beside(const WeightsPlace& place, const fs::path& path) {
  if (place.format != Format::hrz) return;
  const std::string pickle =
      (place.stem == transformers_stem ? "pytorch_model" : place.stem) + ".bin";
  for (const std::string& name : {pickle, pickle + ".index.json"}) {
    if (!has_entry(place.folder, name)) continue;
    throw save_refusal(
        path.native(),
        fmt::format("other libraries would load the folder's {} instead", base::quote(name)),
        "Move that file away, or save to another folder");
  }
}

SaveTarget folder_target(const fs::path& folder, Format format) {
  refuse_folder_of_other_library(folder, folder, format);
  refuse_pickle_beside({folder, std::string{transformers_stem}, format}, folder);
  return {.path = folder,
          .format = format,
          .is_folder = true,
          .weights = WeightsPlace{folder, std::string{transformers_stem}, format}};
}

bool is_for_models(Format format) { return format == Format::safetensors || format == Format::hrz; }

SaveTarget file_target(const fs::path& path, Format format) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const bool is_weights =
      is_for_models(format) &&
      path.filename() == WeightsPlace{folder, path.stem(), format}.single_name();
  const std::string stem = is_weights ? path.stem() : "";
  if (stem == transformers_stem) refuse_folder_of_other_library(folder, path, format);
  if (stem == transformers_stem || stem == diffusers_stem || stem == peft_stem) {
    refuse_pickle_beside({folder, stem, format}, path);
  }
  if (stem == transformers_stem || stem == diffusers_stem) {
    return {.path = path, .format = format, .weights = WeightsPlace{folder, stem, format}};
  }
  SaveTarget target{.path = path, .format = format};
  if (stem == peft_stem) {
    target.hint_for_shards =
        "PEFT reads no shards, so save from one process with no max_shard_size";
  }
  return target;
}

bool can_be_saved(Format format) {
  return is_for_models(format) || format == Format::npy || format == Format::npz;
}

SaveTarget target_of_format(const fs::path& path, Format format) {
  if (!can_be_saved(format)) {
    throw save_refusal(path.native(),
                       fmt::format("Headrace only reads the format {}", to_string(format)),
                       "Save as safetensors", ErrorCode::unsupported);
  }
  std::error_code ignored;
  if (path.has_filename() && !fs::is_directory(path, ignored)) return file_target(path, format);
  if (is_for_models(format)) return folder_target(path, format);
  throw save_refusal(
      path.native(),
      fmt::format("the format {} is for a file, and this is a folder", to_string(format)),
      "Name a file");
}

Error compression_refusal(const fs::path& path, std::string_view obstacle) {
  return save_refusal(path.native(),
                      fmt::format("only the format hrz is compressed, but {}", obstacle),
                      "Save to a folder or to a name that ends in .hrz, or do not compress");
}

/// Other libraries would take a compressed file for one of theirs if it had their suffix.
void require_compressible(const SaveTarget& target) {
  if (target.is_folder) return;
  const FileFormat* const named =
      format_by_suffix(base::lower_case(target.path.filename().native()));
  if (named == nullptr || named->format == Format::hrz || !can_be_saved(named->format)) return;
  throw compression_refusal(target.path, fmt::format("the name is that of {}", named->name));
}

SaveTarget target_by_name(const fs::path& path, Format of_folder) {
  const std::string name = base::lower_case(path.filename().native());
  const bool is_of_other_format = ends_with_any(name, other_folder_suffixes);
  std::error_code ignored;
  if (fs::is_directory(path, ignored) && !is_of_other_format) return folder_target(path, of_folder);
  const FileFormat* const named = format_by_suffix(name);
  if (named != nullptr && can_be_saved(named->format)) return file_target(path, named->format);
  if (is_of_other_format || ends_with_any(name, other_file_suffixes) || fs::exists(path, ignored)) {
    throw save_refusal(
        path.native(), "it is not a model's folder, nor named for a format that can be saved",
        fmt::format("End the name in .safetensors, .hrz, .npy or .npz, or for a folder in a slash. "
                    "To keep the name, set the format to {}",
                    to_string(of_folder)));
  }
  return folder_target(path, of_folder);
}

/// Fills one file after another, in the caller's order. There is always at least one.
std::vector<NewFile> divide(const fs::path& path, Format format, Writes tensors,
                            std::span<const TensorInfo> infos, const SaveOptions& options) {
  if (options.max_shard_size == 0U) {
    throw save_refusal(path.native(), "max_shard_size is 0", "Give a size such as 5GB");
  }
  const std::uint64_t limit = options.max_shard_size.value_or(~std::uint64_t{0});
  std::vector<NewFile> files;
  Metadata metadata = options.metadata;
  std::size_t end = 0;
  do {
    const std::size_t first = end;
    for (std::uint64_t bytes = 0; end < infos.size(); bytes += infos[end++].bytes) {
      if (end > first && bytes + infos[end].bytes > limit) break;
    }
    const auto shard = infos.subspan(first, end - first);
    files.push_back({path, tensors.subspan(first, shard.size()),
                     file_format(format).lay_out(shard, metadata, path.native()), shard});
    keep_for_later_shards(metadata);
  } while (end < infos.size());
  return files;
}

}  // namespace

SaveTarget find_save_target(const fs::path& given, std::optional<Format> format, bool compress) {
  const fs::path path = storage::local_path(given);
  if (path.native().find('\0') != std::string::npos) {
    throw save_refusal(path.native(), "the path holds a null byte", "");
  }
  if (compress && format && *format != Format::hrz) {
    throw compression_refusal(path, fmt::format("the format is set to {}", to_string(*format)));
  }
  SaveTarget target = format ? target_of_format(path, *format)
                             : target_by_name(path, compress ? Format::hrz : Format::safetensors);
  if (compress || target.format == Format::hrz) require_compressible(target);
  return target;
}

SaveTarget target_for_options(const fs::path& path, const SaveOptions& options) {
  SaveTarget target = find_save_target(path, options.format, options.compress);
  // Encoded blocks reach their file from host memory, so no other route can be honoured.
  const Route route = options.route.value_or(Route::automatic);
  if (target.format != Format::hrz || route == Route::automatic || route == Route::host ||
      route == Route::staged) {
    return target;
  }
  throw save_refusal(
      target.path.native(),
      fmt::format("the route {} was forced, but the file is compressed", to_string(route)),
      "Leave the route on auto", ErrorCode::unsupported);
}

Error shards_refusal(const SaveTarget& target) {
  return save_refusal(target.path.native(),
                      "the tensors pass max_shard_size, but the path is that of one file",
                      target.hint_for_shards);
}

std::vector<TensorInfo> describe_writes(Writes tensors, std::string_view path) {
  std::vector<TensorInfo> infos;
  infos.reserve(tensors.size());
  std::unordered_set<std::string_view> names;
  for (const auto& [name, dtype, shape, memory, numpy_type] : tensors) {
    const auto refuse = [&, quoted = name](std::string_view what) {
      return save_refusal(path, fmt::format("the tensor {} {}", quote_name(quoted), what), "");
    };
    if (!base::is_utf8(name)) throw refuse("has a name that is not UTF-8");
    if (!names.insert(name).second) throw refuse("is given twice");
    if (shape.size() > max_rank) throw refuse(fmt::format("has more than {} axes", max_rank));
    if (dtype != DType::opaque && count_bits(shape, bits_of(dtype)) != 8 * memory.size()) {
      throw refuse(fmt::format("has {} bytes, which is not the size of {} of shape {}",
                               memory.size(), to_string(dtype), format_shape(shape)));
    }
    infos.push_back({std::string{name}, dtype, shape, memory.size(), std::string{numpy_type}});
  }
  return infos;
}

void keep_for_later_shards(Metadata& metadata) {
  std::erase_if(metadata, [](const auto& entry) { return entry.first.starts_with("headrace."); });
}

SavePlan::SavePlan(const fs::path& path, Writes tensors, const SaveOptions& options)
    : target_{target_for_options(path, options)},
      infos_{describe_writes(tensors, target_.path.native())} {
  lay_out(options);
  for (std::size_t i = 0; i < tensors.size(); ++i) tensors_[i].memory = tensors[i].memory;
}

SavePlan::SavePlan(SaveTarget target, std::vector<TensorInfo> tensors, const SaveOptions& options)
    : target_{std::move(target)}, infos_{std::move(tensors)} {
  lay_out(options);
}

SavePlan::SavePlan(SaveTarget target, std::vector<TensorInfo> tensors, std::string header)
    : target_{std::move(target)},
      infos_{std::move(tensors)},
      files_{verbatim_file(target_.path, infos_, std::move(header))} {}

void SavePlan::lay_out(const SaveOptions& options) {
  tensors_.reserve(infos_.size());
  for (const TensorInfo& info : infos_) tensors_.push_back({.name = info.name});
  files_ = divide(target_.path, target_.format, tensors_, infos_, options);
  if (!target_.weights && files_.size() > 1) throw shards_refusal(target_);
}

Report SavePlan::run(const SaveOptions& options, const Engine& engine, const NextBatch& next,
                     const CheckFiles& check) {
  if (target_.is_folder || files_.size() > 1 ||
      (target_.weights && has_other_files(*target_.weights))) {
    return save_to_folder(target_.weights.value(), std::move(files_), next, check, options, engine);
  }
  Written written = write_files(files_, target_.format, next, options, engine);
  if (check) check(written.temporary_paths());
  written.files.front().commit();
  return std::move(written.report);
}

}  // namespace headrace::tensors
