#include "tensors/folder_save.hpp"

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
#include "storage/locked_folder.hpp"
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

/// Files with new names would otherwise open a private model to all that the umask allows.
void inherit_permissions(const fs::path& folder, const Names& shards, const File& file) {
  const bool was_single = shards.empty() || has_entry(folder, single_name);
  storage::copy_permissions(folder / (was_single ? single_name : *shards.begin()),
                            open_file(file).buffered());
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

File write_index(const fs::path& folder, std::span<const NewFile> files, const Engine& engine) {
  ShardIndex index;
  std::uint64_t bytes = 0;
  for (const NewFile& file : files) {
    for (const TensorWrite& tensor : file.tensors) {
      index.tensors.push_back({std::string{tensor.name}, index.shards.size()});
      bytes += tensor.memory.size();
    }
    index.shards.push_back(file.path.filename());
  }
  return write_text(folder / index_name, format_shard_index(index, bytes, folder.native()), engine);
}

void commit_shards(const fs::path& folder, Written& shards, const File& index) {
  try {
    for (const File& shard : shards.files) shard.commit();
    index.commit();
  } catch (...) {
    // A commit can fail after its rename, and then the new shards are the model.
    if (!is_in_place(index)) {
      for (const File& shard : shards.files) discard(shard.path(), shards.report);
    }
    throw;
  }
  const fs::path single = folder / single_name;
  if (::unlink(single.c_str()) == 0) {
    storage::sync_folder(folder);
  } else if (errno != ENOENT) {
    throw base::system_error(errno, "remove", single.native());
  }
}

}  // namespace

Report save_to_folder(const fs::path& path, std::vector<NewFile> files, const SaveOptions& options,
                      const Engine& engine) {
  storage::LockedFolder locked{path};
  while (!locked.try_lock()) {
    if (options.on_progress) options.on_progress({});
    std::this_thread::sleep_for(progress_period);
  }
  const fs::path& folder = locked.path();
  const Names indexed = shards_in(folder / index_name);
  Names previous = shards_in(folder / journal_name);
  previous.insert(indexed.begin(), indexed.end());
  const std::string other_model = model_of_other_stem(folder);
  const bool is_sharded = files.size() > 1;
  const auto names = is_sharded ? unused_names(folder, previous, files.size())
                                : std::vector{std::string{single_name}};
  for (std::size_t i = 0; i < files.size(); ++i) files[i].path = folder / names[i];

  std::optional<File> index;
  if (is_sharded) index = write_index(folder, files, engine);
  Written written = write_files(files, Format::safetensors, options, engine);
  for (const File& file : written.files) inherit_permissions(folder, indexed, file);
  if (index) {
    inherit_permissions(folder, indexed, *index);
    Names all = previous;
    all.insert(names.begin(), names.end());
    write_journal(folder, all, engine);
    commit_shards(folder, written, *index);
  } else {
    written.files.front().commit();
  }

  if (!other_model.empty()) {
    written.report.notes.push_back(
        fmt::format("the folder's {} was left as it is, and other programs may load that",
                    base::quote(other_model)));
  }
  // What names the old shards goes last.
  for (const std::string& name : previous) discard(folder / name, written.report);
  if (!index) discard(folder / index_name, written.report);
  discard(folder / journal_name, written.report);
  return written.report;
}

}  // namespace headrace::tensors
