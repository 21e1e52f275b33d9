#include "tensors/folder_save.hpp"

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
#include "base/text.hpp"
#include "tensors/listing.hpp"
#include "tensors/model_folder.hpp"
#include "transfer/access.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

/// While old and new shards lie side by side, this index names them all. After a kill, the next
/// save learns from it what to remove.
constexpr std::string_view journal_name = ".headrace-shards.json";

const storage::OpenFile& open_file(const File& file) {
  return detail::Access::source(file)->local()->file();
}

/// The shards that an index names. An index may name anything, and a subfolder may be a
/// link to someone else's files, so only weights that lie in the folder itself count.
Names shards_in(const fs::path& index) try {
  Names names;
  for (std::string& name : Listing{index}.as_index().shards) {
    const bool is_here = name.find('/') == std::string::npos;
    if (is_here && name.ends_with(weights_suffix) && name != single_name)
      names.insert(std::move(name));
  }
  return names;
} catch (const Error&) {
  return {};
}

std::vector<std::string> unused_names(const fs::path& folder, const Names& previous,
                                      std::size_t count) {
  for (int generation = 1;; ++generation) {
    const std::string stem = generation == 1 ? "model" : fmt::format("model{}", generation);
    std::vector<std::string> names;
    while (names.size() < count) {
      names.push_back(
          fmt::format("{}-{:05}-of-{:05}{}", stem, names.size() + 1, count, weights_suffix));
    }
    const auto is_used = [&](const auto& name) {
      return previous.contains(name) || has_entry(folder, name);
    };
    if (std::ranges::none_of(names, is_used)) return names;
  }
}

/// As diffusers has. Nothing says that it is an earlier save of this model, so it must stay.
std::string model_of_other_stem(const fs::path& folder) try {
  const std::string name = find_model(folder).lexically_relative(folder);
  return name == single_name || name == index_name ? "" : name;
} catch (const Error&) {
  return "";
}

void write_journal(const fs::path& folder, const Names& shards, const Engine& engine) {
  ShardIndex journal;
  for (const std::string& name : shards) {
    journal.tensors.push_back({name, journal.shards.size()});
    journal.shards.push_back(name);
  }
  write_text(folder / journal_name, format_shard_index(journal, 0, folder.native()), engine)
      .commit();
}

bool is_in_place(const File& file) {
  struct stat status{};
  return ::stat(file.path().c_str(), &status) == 0 &&
         storage::Identity{status.st_dev, status.st_ino} == open_file(file).identity();
}

/// For what is of no more use: a failure is only worth a note.
void discard(const fs::path& path, Report& report) {
  if (::unlink(path.c_str()) == 0 || errno == ENOENT) return;
  report.notes.emplace_back(base::system_error(errno, "remove", path.native()).what());
}

void name_files(FolderSave& save, std::span<NewFile> files, const Engine& engine) {
  ShardIndex index;
  std::uint64_t bytes = 0;
  for (std::size_t shard = 0; shard < files.size(); ++shard) {
    for (const TensorWrite& tensor : files[shard].tensors) {
      index.tensors.push_back({std::string{tensor.name}, shard});
      bytes += tensor.memory.size();
    }
  }
  const auto& names = save.name_shards(files.size(), std::move(index), bytes, engine);
  for (std::size_t i = 0; i < files.size(); ++i) files[i].path = save.folder() / names[i];
}

}  // namespace

FolderSave::FolderSave(const fs::path& path, const SaveOptions& options) : locked_{path} {
  while (!locked_.try_lock()) {
    if (options.on_progress) options.on_progress({});
    std::this_thread::sleep_for(progress_period);
  }
  indexed_ = shards_in(folder() / index_name);
  previous_ = shards_in(folder() / journal_name);
  previous_.insert(indexed_.begin(), indexed_.end());
  other_model_ = model_of_other_stem(folder());
}

std::string FolderSave::previous_file() const {
  const bool was_single = indexed_.empty() || has_entry(folder(), single_name);
  return was_single ? std::string{single_name} : *indexed_.begin();
}

const std::vector<std::string>& FolderSave::name_shards(std::size_t count, ShardIndex index,
                                                        std::uint64_t bytes, const Engine& engine) {
  index.shards = names_ = unused_names(folder(), previous_, count);
  index_ = write_text(folder() / index_name, format_shard_index(index, bytes, folder().native()),
                      engine);
  return names_;
}

void FolderSave::announce(const Engine& engine) const {
  Names all = previous_;
  all.insert(names_.begin(), names_.end());
  write_journal(folder(), all, engine);
}

void FolderSave::commit_index() const {
  inherit_permissions(folder() / previous_file(), index_.value());
  index_->commit();
  const fs::path single = folder() / single_name;
  if (::unlink(single.c_str()) == 0) {
    storage::sync_folder(folder());
  } else if (errno != ENOENT) {
    throw base::system_error(errno, "remove", single.native());
  }
}

void FolderSave::abandon() const {
  // A commit can fail after its rename.
  if (!index_ || is_in_place(*index_)) return;
  Report failures;
  for (const std::string& name : names_) discard(folder() / name, failures);
  if (failures.notes.empty() && previous_ == indexed_) discard(folder() / journal_name, failures);
}

void FolderSave::tidy(Report& report) const {
  if (!other_model_.empty()) {
    report.notes.push_back(
        fmt::format("the folder's {} was left as it is, and other programs may load that",
                    base::quote(other_model_)));
  }
  // What names the old shards goes last.
  for (const std::string& name : previous_) discard(folder() / name, report);
  if (!index_) discard(folder() / index_name, report);
  discard(folder() / journal_name, report);
}

bool is_announced(const fs::path& folder, const std::string& shard) {
  // Opening the folder makes NFS forget what it knew of the names in it.
  const base::Descriptor refreshes{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  return shards_in(folder / journal_name).contains(shard);
}

void inherit_permissions(const fs::path& previous, const File& file) {
  detail::Access::source(file)->local()->inherit_permissions(previous);
}

Report save_to_folder(const fs::path& path, std::vector<NewFile> files, const SaveOptions& options,
                      const Engine& engine) {
  FolderSave save{path, options};
  const bool is_sharded = files.size() > 1;
  files.front().path = save.folder() / single_name;
  if (is_sharded) name_files(save, files, engine);
  Written written = write_files(files, Format::safetensors, options, engine);
  const fs::path previous = save.folder() / save.previous_file();
  for (const File& file : written.files) inherit_permissions(previous, file);
  try {
    if (is_sharded) save.announce(engine);
    for (const File& file : written.files) file.commit();
    if (is_sharded) save.commit_index();
  } catch (...) {
    save.abandon();
    throw;
  }
  save.tidy(written.report);
  return written.report;
}

}  // namespace headrace::tensors
