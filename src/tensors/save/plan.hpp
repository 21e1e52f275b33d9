#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include <headrace/save.hpp>

#include "tensors/save/folder_save.hpp"

namespace headrace::tensors {

/// How the libraries that find weights in a folder start the names of those files.
inline constexpr std::string_view transformers_stem = "model";
inline constexpr std::string_view diffusers_stem = "diffusion_pytorch_model";
inline constexpr std::string_view peft_stem = "adapter_model";

/// What the path of a save stands for.
struct SaveTarget {
  std::filesystem::path path;  ///< A local one.
  Format format = Format::safetensors;
  bool is_folder = false;
  std::optional<WeightsPlace> weights{};          ///< Nothing for a file that cannot become shards.
  const char* hint_for_shards = "Name a folder";  ///< If such a file is asked to be shards.
};

/// Throws if the path is named for another format, or if its readers would not find the new
/// weights. `format` and `compress` are as in `SaveOptions`.
[[nodiscard]] SaveTarget find_save_target(const std::filesystem::path& given,
                                          std::optional<Format> format = {}, bool compress = false);

/// The same, and it also throws for options that do not suit the target.
[[nodiscard]] SaveTarget target_for_options(const std::filesystem::path& path,
                                            const SaveOptions& options);

/// For tensors that pass `max_shard_size`, where the target cannot become shards.
[[nodiscard]] Error shards_refusal(const SaveTarget& target);

/// Throws for a bad or repeated name, and for memory that is not of its tensor's size.
[[nodiscard]] std::vector<TensorInfo> describe_writes(std::span<const TensorWrite> tensors,
                                                      std::string_view path);

/// Drops Headrace's own entries. They describe the whole model, so only the first shard has them.
void keep_for_later_shards(Metadata& metadata);

/// A save that has been checked and laid out. It borrows nothing but the tensors' memory.
class SavePlan {
 public:
  /// Throws for what cannot be stored.
  SavePlan(const std::filesystem::path& path, std::span<const TensorWrite> tensors,
           const SaveOptions& options);

  /// For tensors that `run` gets in batches.
  SavePlan(SaveTarget target, std::vector<TensorInfo> tensors, const SaveOptions& options);

  /// The same for one file with a given header, as in `verbatim_file`.
  SavePlan(SaveTarget target, std::vector<TensorInfo> tensors, std::string header);

  SavePlan(SavePlan&&) noexcept = default;  // No copies: the members point into one another.
  SavePlan& operator=(SavePlan&&) noexcept = default;
  ~SavePlan() = default;

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return target_.path; }
  [[nodiscard]] const SaveTarget& target() const noexcept { return target_; }
  [[nodiscard]] std::span<const NewFile> files() const noexcept { return files_; }
  [[nodiscard]] std::span<NewFile> files() noexcept { return files_; }

  /// The tensors of all files, in order, with only their names and memory. A snapshot replaces the
  /// memory with its copies.
  [[nodiscard]] std::span<TensorWrite> tensors() noexcept { return tensors_; }

  /// Writes and commits the files. A plan runs only once.
  [[nodiscard]] Report run(const SaveOptions& options, const Engine& engine,
                           const NextBatch& next = {}, const CheckFiles& check = {});

 private:
  void lay_out(const SaveOptions& options);

  SaveTarget target_;
  std::vector<TensorInfo> infos_;
  std::vector<TensorWrite> tensors_;
  std::vector<NewFile> files_;
};

}  // namespace headrace::tensors
