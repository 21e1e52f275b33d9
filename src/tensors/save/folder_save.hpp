#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <headrace/save.hpp>

#include "storage/local/locked_folder.hpp"
#include "tensors/formats/shard_index.hpp"
#include "tensors/save/new_files.hpp"
#include "tensors/save/target.hpp"

namespace headrace::tensors {

/// A folder whose model is being replaced, by one process or by the leader of several.
///
/// A folder cannot be swapped, so shards get names that are not in use, and one step commits them:
/// the renaming of the index or the single file, or the removal of the one that would win over it.
/// Once the previous shards are gone, a second index commits hard links with the usual names.
/// That is left out if a file that is no part of the model has one of them.
/// A save takes the steps below in order.
class FolderSave {
 public:
  /// Waits for the folder's lock, and holds it.
  FolderSave(const WeightsPlace& place, const SaveOptions& options);

  [[nodiscard]] const std::filesystem::path& folder() const noexcept { return locked_.path(); }

  /// The weights of the previous model, whose permissions the new ones take. They need not exist.
  [[nodiscard]] std::vector<std::filesystem::path> previous_files() const;

  /// For shards only: chooses the names, and writes unseen indices. `index` comes with its tensors.
  const std::vector<std::string>& name_shards(std::size_t count, ShardIndex index,
                                              std::uint64_t bytes, const Engine& engine);

  /// Before any file gets its name: leaves word of all shards for the save after a kill.
  void announce(const Engine& engine) const;

  /// Once all the files have their names.
  void commit();

  /// After the commit: removes the previous model, and gives the shards their usual names.
  void tidy(Report& report) const;

  /// After a failure: removes the new shards, unless they have become the model.
  void abandon() const;

 private:
  /// Gives false, and leaves none, if a link cannot be made.
  [[nodiscard]] bool link_usual_names() const;

  storage::LockedFolder locked_;
  WeightsPlace place_;
  std::set<std::string> indexed_;
  std::optional<ShardIndex> missing_index_;  // For previous shards that have none.
  std::set<std::string> previous_;           // With what killed saves have left.
  std::vector<std::string> names_;
  std::optional<File> index_;
  std::vector<std::string> usual_names_;  // Only if `names_` are others, like the next.
  std::optional<File> usual_index_;
  bool is_committed_ = false;
};

/// Whether shards are there, of a model or of a killed save.
[[nodiscard]] bool has_shards(const WeightsPlace& place);

/// Whether `FolderSave::announce` has named this shard in the folder, as this process sees it.
[[nodiscard]] bool is_announced(const WeightsPlace& place, const std::string& shard);

/// Files with new names would otherwise open a private model to all that the umask allows.
/// They get only the rights that all of `previous` give.
void inherit_permissions(std::span<const std::filesystem::path> previous,
                         std::span<const File> files);

/// Puts one file or several shards in the place of a folder's model. It gives them their paths.
[[nodiscard]] Report save_to_folder(const WeightsPlace& place, std::vector<NewFile> files,
                                    const SaveOptions& options, const Engine& engine);

}  // namespace headrace::tensors
