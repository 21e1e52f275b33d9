#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <vector>

#include <headrace/save.hpp>

#include "tensors/save/new_files.hpp"
#include "tensors/save/target.hpp"

namespace headrace::tensors {

/// Drops the entries that describe the whole model, and grow with it. The first shard has those.
void keep_for_later_shards(Metadata& metadata);

/// A save that has been checked and laid out. It borrows nothing but the tensors' memory.
class SavePlan {
 public:
  /// Throws for what cannot be stored.
  SavePlan(const std::filesystem::path& path, std::span<const TensorWrite> tensors,
           const SaveOptions& options);
  SavePlan(SavePlan&&) noexcept = default;  // No copies: the members point into one another.
  SavePlan& operator=(SavePlan&&) noexcept = default;
  ~SavePlan() = default;

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return target_.path; }
  [[nodiscard]] const SaveTarget& target() const noexcept { return target_; }
  [[nodiscard]] std::span<const NewFile> files() const noexcept { return files_; }

  /// Those of all the files, in order, with only a name and memory. That may be changed for a copy.
  [[nodiscard]] std::span<TensorWrite> tensors() noexcept { return tensors_; }

  /// Once only.
  [[nodiscard]] Report run(const SaveOptions& options, const Engine& engine);

 private:
  SaveTarget target_;
  std::vector<TensorInfo> infos_;
  std::vector<TensorWrite> tensors_;
  std::vector<NewFile> files_;
};

}  // namespace headrace::tensors
