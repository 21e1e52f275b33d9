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
#include "tensors/catalog/model_folder.hpp"
#include "tensors/formats/shard_index.hpp"
#include "tensors/save/new_files.hpp"

namespace headrace::tensors {

/// Weights that other libraries find in a folder by their name, as one file or as shards.
struct WeightsPlace {
  std::filesystem::path folder;
  std::string stem;
  Format format = Format::safetensors;  ///< Or .hrz.

  [[nodiscard]] std::string single_name() const { return name_in(format, stem + ".safetensors"); }
  [[nodiscard]] std::string index_name() const { return single_name() + ".index.json"; }

  [[nodiscard]] WeightsPlace in_other_format() const {
    return {folder, stem, format == Format::hrz ? Format::safetensors : Format::hrz};
  }
};

/// A folder whose model is being replaced, by one process or by the leader of several.
///
/// A folder cannot be replaced atomically. So new shards get unused names, and one step commits
/// them: renaming the index or the single file, or removing whichever of the two readers would
/// prefer to the new one. Once the previous shards are gone, the new ones are hard-linked to the
/// usual names, unless a foreign file has one of those, and a second index commits the links.
///
/// If the previous model is in the other format, a marker makes readers pass over the new files,
/// and the commit is the removal of the previous index or single file.
///
/// A save calls the members in the order below.
class FolderSave {
 public:
  /// Waits for the folder's lock, and holds it.
  FolderSave(const WeightsPlace& place, const SaveOptions& options);

  [[nodiscard]] const std::filesystem::path& folder() const noexcept { return locked_.path(); }

  /// The weights of the previous model, whose permissions the new ones take. They need not exist.
  [[nodiscard]] std::vector<std::filesystem::path> previous_files() const;

  /// Chooses the shards' names, and writes their indices without committing them. `index` lists the
  /// tensors. A save of one file skips this.
  const std::vector<std::string>& name_shards(std::size_t count, ShardIndex index,
                                              std::uint64_t bytes, const Engine& engine);

  /// Lists the old and new shards in a journal, before any file is committed. If the process is
  /// killed, the next save removes them by that list. It also sets the marker.
  void record_shards(const Engine& engine) const;

  /// Makes the new files the model. They must all have been committed.
  void commit();

  /// After the commit: removes the previous model, and gives the shards their usual names.
  void clean_up(Report& report) const;

  /// After a failure: removes the new files, unless they have become the model.
  void abandon() const;

 private:
  /// Gives false, and leaves none, if a link cannot be made.
  [[nodiscard]] bool link_usual_names() const;

  /// Gives false if the new files have become the model, or could not be removed.
  [[nodiscard]] bool undo_change_of_format() const;

  /// Where `missing_index_` belongs.
  [[nodiscard]] WeightsPlace unindexed_place() const;

  storage::LockedFolder locked_;
  WeightsPlace place_;
  std::set<std::string> indexed_;
  std::optional<ShardIndex> missing_index_;  // An index for previous shards that lack one.
  std::set<std::string> previous_;           // `indexed_`, and what killed saves have left.
  std::vector<std::string> names_;
  std::optional<File> index_;
  std::vector<std::string> usual_names_;  // Empty, like `usual_index_`, if `names_` are final.
  std::optional<File> usual_index_;
  bool changes_format_ = false;
  bool is_committed_ = false;
};

/// Whether the single file is not all that a save must replace. The folder then has shards, weights
/// in the other format, or what a killed save has left.
[[nodiscard]] bool has_other_files(const WeightsPlace& place);

/// Whether the journal lists this shard, in the folder as this process sees it.
[[nodiscard]] bool is_recorded(const WeightsPlace& place, const std::string& shard);

/// Gives `files` only the permissions that all of `previous` have. New names would otherwise open a
/// private model to everyone whom the umask allows.
void inherit_permissions(std::span<const std::filesystem::path> previous,
                         std::span<const File> files);

/// Replaces a folder's model with one file or several shards, whose paths it chooses.
[[nodiscard]] Report save_to_folder(const WeightsPlace& place, std::vector<NewFile> files,
                                    const NextBatch& next, const CheckFiles& check,
                                    const SaveOptions& options, const Engine& engine);

}  // namespace headrace::tensors
