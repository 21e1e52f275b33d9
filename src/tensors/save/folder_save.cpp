#include "tensors/save/folder_save.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <string>
#include <thread>
#include <utility>

#include <fmt/core.h>

#include "base/system_error.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/catalog/model_folder.hpp"
#include "transfer/access.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

/// The shards that an index names. An index may name anything, and a subfolder may be a
/// link to someone else's files, so only weights that lie in the folder itself count.
Names shards_in(const WeightsPlace& place, const std::string& index) {
  Names names;
  for (std::string& name : shards_named_by(place.folder / index)) {
    const bool is_here = name.find('/') == std::string::npos;
    const bool is_weights = name.ends_with(weights_suffix) || name.ends_with(compressed_suffix);
    if (is_here && is_weights && name_in(place.format, name) != place.single_name()) {
      names.insert(std::move(name));
    }
  }
  return names;
}

/// Whether the folder's model is a whole set of shards of this stem, with no index.
bool has_unindexed_shards(const WeightsPlace& place) try {
  const fs::path head = find_model_files(place.folder).front();
  const auto name = parse_model_name(head.filename().native());
  return name && name->role == ModelName::Role::shard && name->model == place.stem &&
         head.parent_path() == place.folder;
} catch (const Error&) {
  return false;
}

/// Builds an index for such shards, if they can be read.
std::optional<ShardIndex> missing_index(const WeightsPlace& place) try {
  if (!has_unindexed_shards(place)) return std::nullopt;
  const Catalog catalog = open_catalog(place.folder);
  ShardIndex index;
  for (const fs::path& shard : catalog.paths) index.shards.push_back(shard.filename());
  for (const TensorInfo& tensor : catalog.tensors)
    index.tensors.push_back({tensor.name, tensor.file});
  return index;
} catch (const Error&) {
  return std::nullopt;
}

/// The index of .hrz shards has the same bytes as that of the plain ones.
File write_index(const WeightsPlace& place, ShardIndex index, std::uint64_t bytes,
                 const Engine& engine) {
  for (std::string& shard : index.shards) shard = name_in(Format::safetensors, shard);
  return write_text(place.folder / place.index_name(),
                    format_shard_index(index, bytes, place.folder.native()), engine);
}

std::vector<std::string> shard_names(std::string_view stem, Format format, std::size_t count) {
  std::vector<std::string> names;
  while (names.size() < count) {
    names.push_back(name_in(
        format, fmt::format("{}-{:05}-of-{:05}{}", stem, names.size() + 1, count, weights_suffix)));
  }
  return names;
}

std::vector<std::string> unused_names(const WeightsPlace& place, const Names& previous,
                                      std::size_t count) {
  const auto is_used = [&](const std::string& name) {
    return previous.contains(name) || has_entry(place.folder, name);
  };
  std::vector<std::string> names = shard_names(place.stem, place.format, count);
  for (int generation = 2; std::ranges::any_of(names, is_used); ++generation) {
    names = shard_names(fmt::format("{}{}", place.stem, generation), place.format, count);
  }
  return names;
}

void write_journal(const WeightsPlace& place, const Names& shards, const Engine& engine) {
  ShardIndex journal;
  for (const std::string& name : shards) {
    journal.tensors.push_back({name, journal.shards.size()});
    journal.shards.push_back(name);
  }
  const std::string text = format_shard_index(journal, 0, place.folder.native());
  write_text(place.folder / journal_name(place.stem), text, engine).commit();
}

bool is_in_place(const File& file) {
  struct stat status{};
  return ::stat(file.path().c_str(), &status) == 0 &&
         storage::Identity{status.st_dev, status.st_ino} ==
             detail::Access::source(file)->identity();
}

/// Removes files, and returns whether all are gone. A failure loses no data, so it is only a note.
bool discard(const fs::path& folder, const auto& names, Report& report) {
  bool are_gone = true;
  for (const std::string& name : names) {
    const fs::path path = folder / name;
    if (::unlink(path.c_str()) == 0 || errno == ENOENT) continue;
    report.notes.emplace_back(base::system_error(errno, "remove", path.native()).what());
    are_gone = false;
  }
  return are_gone;
}

/// Removes a file durably, if it is there.
void remove_durably(const fs::path& folder, const std::string& name) {
  const fs::path path = folder / name;
  if (::unlink(path.c_str()) == 0) {
    storage::sync_folder(folder);
  } else if (errno != ENOENT) {
    throw base::system_error(errno, "remove", path.native());
  }
}

/// Whether the folder has a single file or an index in this format.
bool has_head(const WeightsPlace& place) {
  return has_entry(place.folder, place.single_name()) ||
         has_entry(place.folder, place.index_name());
}

/// The index goes first. It may be stale, and would otherwise be the model for a moment.
void remove_heads(const WeightsPlace& place) {
  remove_durably(place.folder, place.index_name());
  remove_durably(place.folder, place.single_name());
}

std::string marker_name(const WeightsPlace& place) {
  return pending_name(place.stem, place.format);
}

/// Ends an unfinished change to this format, so that the model stays the one that readers take.
void settle_change_to(const WeightsPlace& place) {
  if (!has_entry(place.folder, marker_name(place))) return;
  if (has_head(place.in_other_format())) remove_heads(place);
  remove_durably(place.folder, marker_name(place));
}

void name_files(FolderSave& save, std::span<NewFile> files, const Engine& engine) {
  ShardIndex index;
  std::uint64_t bytes = 0;
  for (std::size_t shard = 0; shard < files.size(); ++shard) {
    for (const TensorInfo& tensor : files[shard].infos) {
      index.tensors.push_back({tensor.name, shard});
      bytes += tensor.bytes;
    }
  }
  const auto& names = save.name_shards(files.size(), std::move(index), bytes, engine);
  for (std::size_t i = 0; i < files.size(); ++i) files[i].path = save.folder() / names[i];
}

}  // namespace

FolderSave::FolderSave(const WeightsPlace& place, const SaveOptions& options)
    : locked_{place.folder}, place_{locked_.path(), place.stem, place.format} {
  while (!locked_.try_lock()) {
    if (options.on_progress) options.on_progress({});
    std::this_thread::sleep_for(progress_period);
  }
  const WeightsPlace other = place_.in_other_format();
  settle_change_to(place_);
  settle_change_to(other);
  indexed_ = shards_in(place_, place_.index_name());
  indexed_.merge(shards_in(other, other.index_name()));
  missing_index_ = missing_index(place_);
  if (missing_index_) indexed_ = {missing_index_->shards.begin(), missing_index_->shards.end()};
  previous_ = shards_in(place_, journal_name(place_.stem));
  previous_.insert(indexed_.begin(), indexed_.end());
  // A folder that has both formats is an error for readers, and stays one until the commit.
  changes_format_ = missing_index_ ? unindexed_place().format != place_.format
                                   : has_head(other) && !has_head(place_);
}

WeightsPlace FolderSave::unindexed_place() const {
  const std::string& shard = missing_index_.value().shards.front();
  return name_in(place_.format, shard) == shard ? place_ : place_.in_other_format();
}

std::vector<fs::path> FolderSave::previous_files() const {
  std::vector<fs::path> files{folder() / place_.single_name(),
                              folder() / place_.in_other_format().single_name()};
  for (const std::string& name : indexed_) files.push_back(folder() / name);
  return files;
}

const std::vector<std::string>& FolderSave::name_shards(std::size_t count, ShardIndex index,
                                                        std::uint64_t bytes, const Engine& engine) {
  const auto index_of = [&](const std::vector<std::string>& names) {
    index.shards = names;
    return write_index(place_, index, bytes, engine);
  };
  const auto is_foreign = [&](const std::string& name) {
    return !previous_.contains(name) && has_entry(folder(), name);
  };
  names_ = unused_names(place_, previous_, count);
  index_ = index_of(names_);
  std::vector<std::string> usual = shard_names(place_.stem, place_.format, count);
  if (usual != names_ && std::ranges::none_of(usual, is_foreign)) {
    usual_index_ = index_of(usual);
    usual_names_ = std::move(usual);
  }
  return names_;
}

void FolderSave::record_shards(const Engine& engine) const {
  // The old shards get an index first. A kill could otherwise leave two sets of shards, and
  // nothing to tell which is the model.
  if (missing_index_) {
    const File index = write_index(unindexed_place(), *missing_index_, 0, engine);
    inherit_permissions(previous_files(), {&index, 1});
    index.commit();
  }
  Names all = previous_;
  all.insert(names_.begin(), names_.end());
  all.insert(usual_names_.begin(), usual_names_.end());
  if (!all.empty()) write_journal(place_, all, engine);
  if (changes_format_) write_text(folder() / marker_name(place_), "", engine).commit();
}

void FolderSave::commit() {
  if (index_) {
    inherit_permissions(previous_files(), {&*index_, 1});
    index_->commit();
  }
  is_committed_ = true;
  // transformers prefers a single file to an index, and diffusers an index to a single file.
  remove_durably(folder(), index_ ? place_.single_name() : place_.index_name());
  remove_heads(place_.in_other_format());
}

void FolderSave::clean_up(Report& report) const {
  if (changes_format_) discard(folder(), Names{marker_name(place_)}, report);
  bool is_clear = discard(folder(), previous_, report);
  if (usual_index_ && link_usual_names()) {
    storage::sync_folder(folder());
    usual_index_->commit();
    is_clear = discard(folder(), names_, report) && is_clear;
  }
  if (is_clear) discard(folder(), Names{journal_name(place_.stem)}, report);
}

bool FolderSave::link_usual_names() const {
  for (std::size_t i = 0; i < names_.size(); ++i) {
    if (::link((folder() / names_[i]).c_str(), (folder() / usual_names_[i]).c_str()) == 0) continue;
    Report ignored;
    discard(folder(), std::span{usual_names_}.first(i), ignored);
    return false;
  }
  return true;
}

bool FolderSave::undo_change_of_format() const try {
  const bool is_uncommitted = has_head(place_.in_other_format()) || !has_head(place_);
  settle_change_to(place_);
  return is_uncommitted;
} catch (const Error&) {
  return false;  // The marker stays, and so does the journal.
}

void FolderSave::abandon() const {
  // A commit can fail after its rename.
  if (changes_format_ ? !undo_change_of_format()
                      : is_committed_ || (index_ && is_in_place(*index_))) {
    return;
  }
  Report ignored;
  if (discard(folder(), names_, ignored) && previous_ == indexed_) {
    discard(folder(), Names{journal_name(place_.stem)}, ignored);
  }
}

bool has_other_files(const WeightsPlace& place) {
  const WeightsPlace other = place.in_other_format();
  return has_entry(place.folder, place.index_name()) || has_head(other) ||
         has_entry(place.folder, marker_name(place)) ||
         has_entry(place.folder, marker_name(other)) ||
         has_entry(place.folder, journal_name(place.stem)) || has_unindexed_shards(place);
}

bool is_recorded(const WeightsPlace& place, const std::string& shard) {
  // Opening the folder makes NFS forget what it knew of the names in it.
  const base::Descriptor refreshes{
      ::open(place.folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  return shards_in(place, journal_name(place.stem)).contains(shard);
}

void inherit_permissions(std::span<const fs::path> previous, std::span<const File> files) {
  const auto common = storage::Permissions::common_to(previous);
  if (!common) return;
  for (const File& file : files)
    detail::Access::source(file)->local()->inherit_permissions(*common);
}

Report save_to_folder(const WeightsPlace& place, std::vector<NewFile> files, const NextBatch& next,
                      const CheckFiles& check, const SaveOptions& options, const Engine& engine) {
  FolderSave save{place, options};
  files.front().path = save.folder() / place.single_name();
  if (files.size() > 1) name_files(save, files, engine);
  Written written = write_files(files, place.format, next, options, engine);
  if (check) check(written.temporary_paths());
  inherit_permissions(save.previous_files(), written.files);
  try {
    save.record_shards(engine);
    for (const File& file : written.files) file.commit();
    save.commit();
  } catch (...) {
    save.abandon();
    throw;
  }
  save.clean_up(written.report);
  return written.report;
}

}  // namespace headrace::tensors
