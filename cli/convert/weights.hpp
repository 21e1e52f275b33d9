#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "convert/reader.hpp"
#include "tensors/save/plan.hpp"

namespace headrace::cli::convert {

/// What the flags of `convert` ask for.
struct Changes {
  std::string prefix;
  std::optional<DType> dtype;
  std::optional<std::uint64_t> max_shard_size;

  [[nodiscard]] bool any() const noexcept { return !prefix.empty() || dtype || max_shard_size; }
};

/// The new weights of one model.
class NewWeights {
 public:
  struct Saved {
    std::size_t files = 0;
    std::uint64_t stored_bytes = 0;
  };

  /// It reads no tensor. Throws for a prefix, a cast or a checkpoint that cannot be converted.
  NewWeights(Model model, const Changes& changes);

  /// Keeps the header, and so all else, of one safetensors or .hrz file.
  explicit NewWeights(Model file);

  /// Those that will be stored.
  [[nodiscard]] const std::vector<TensorInfo>& tensors() const noexcept { return tensors_; }

  /// Saves them atomically. If they are compressed or keep their header, they are read back and
  /// compared with a second read of the model before the commit. The progress counts both passes.
  [[nodiscard]] Saved save(const tensors::SaveTarget& target,
                           const std::function<void(std::uint64_t bytes)>& on_progress) const;

 private:
  [[nodiscard]] tensors::NextBatch batches_for(const tensors::SavePlan& plan) const;
  void compare_with(std::span<const std::filesystem::path> files,
                    const std::filesystem::path& target,
                    const std::function<void(std::uint64_t bytes)>& on_progress) const;

  Model model_;
  std::vector<TensorInfo> tensors_;
  std::vector<WantedTensor> wanted_;  // What each of them is read from.
  SaveOptions options_;
  bool keeps_header_ = false;
};

}  // namespace headrace::cli::convert
