#include "tensors/save/staged_save.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <utility>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/system_error.hpp"
#include "storage/local/io.hpp"
#include "storage/local/open_file.hpp"
#include "tensors/catalog/joined.hpp"
#include "tensors/save/background_saves.hpp"
#include "tensors/save/plan.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view staged_prefix = ".headrace-staged-";

std::string new_staged_name() {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{:08x}", staged_prefix, random(), random(), random());
}

WeightsPlace place_for(const fs::path& folder, const SaveOptions& options) {
  return target_for_options(folder / "", options).weights.value();
}

void make_folder_durably(const fs::path& folder) {
  if (::access(folder.c_str(), F_OK) == 0) return;
  if (errno == ENOENT) make_folder_durably(folder.parent_path());
  if (::mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) {
    throw base::system_error(errno, "make the folder", folder.native());
  }
  storage::sync_folder(folder.parent_path());
}

/// On tmpfs, a file takes one write at a time, and allocating its pages makes that slow. So there
/// each of the engine's threads gets a file.
std::optional<std::uint64_t> shard_size_in(const fs::path& folder,
                                           std::span<const TensorWrite> tensors,
                                           const Engine& engine) {
  const base::Descriptor opened{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  if (!opened || storage::file_system_of(opened.get()) != storage::FileSystem::memory) return {};
  std::uint64_t bytes = 0;
  for (const TensorWrite& tensor : tensors) bytes += tensor.memory.size();
  return std::max<std::uint64_t>(bytes / engine.options().threads, 64 * base::mib);
}

Catalog open_staged(const WeightsPlace& place, std::span<const std::string> shards) {
  std::vector<fs::path> paths;
  for (const std::string& name : shards) {
    if (!name.starts_with(staged_prefix) || !has_entry(place.folder, name)) {
      throw save_refusal(place.folder.native(), "the shard that a rank wrote is not there",
                         "Give all ranks one folder, on a file system that they share, and let one "
                         "save to it end before the next begins");
    }
    if (Listing{paths.emplace_back(place.folder / name)}.format() != &file_format(place.format)) {
      throw save_refusal(place.folder.native(), "only some of the ranks would compress it",
                         "Give all ranks the same `compress`");
    }
  }
  Catalog catalog = paths.empty() ? Catalog{} : open_catalog(paths);
  catalog.path = place.folder;
  return catalog;
}

/// Joins the parts as a load will, and gives the metadata for the first shard too.
std::pair<Catalog, Metadata> join_staged(Catalog stored, parts::Record record,
                                         std::span<const parts::Item> items) try {
  record.checksum = checksum_of_parts(stored);
  Metadata metadata = parts::format_records(record, items, stored.path.native());
  return {join_parts(std::move(stored), record), std::move(metadata)};
} catch (const Error& error) {
  throw save_refusal(error.details().path, error.details().cause,
                     "The ranks must agree on what each key holds, and on its shape and type. Put "
                     "a rank's own state under its own key");
}

/// The empty tensors of the first shard. A reader that knows nothing of parts then finds a wrong
/// shape under a tensor's name. If it found nothing, it might go on with random weights.
std::vector<TensorWrite> placeholders_for(const Catalog& whole) {
  std::vector<TensorWrite> empty{{.name = parts::record_key, .dtype = DType::uint8, .shape = {0}}};
  for (const TensorInfo& tensor : whole.tensors) {
    if (whole.stored->numbers.contains(tensor.name)) continue;
    empty.push_back({.name = tensor.name, .dtype = tensor.dtype, .shape = {0}});
  }
  return empty;
}

/// Gives the staged files their names, and commits. The first has the placeholders, and the others
/// are those of `stored`.
void publish(FolderSave& save, std::span<const std::string> shards,
             std::span<const TensorWrite> placeholders, const Catalog& stored,
             const Engine& engine) {
  ShardIndex index;
  for (const TensorWrite& empty : placeholders) {
    index.tensors.push_back({std::string{empty.name}, 0});
  }
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : stored.tensors) {
    index.tensors.push_back({tensor.name, tensor.file + 1});
    bytes += tensor.bytes;
  }
  const auto& names = save.name_shards(shards.size(), std::move(index), bytes, engine);
  save.record_shards(engine);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const fs::path target = save.folder() / names[i];
    if (std::rename((save.folder() / shards[i]).c_str(), target.c_str()) == 0) continue;
    throw base::system_error(errno, "replace", target.native());
  }
  storage::sync_folder(save.folder());
  save.commit();
}

}  // namespace

void begin_staged_save(const fs::path& folder, const SaveOptions& options) {
  const WeightsPlace place = place_for(folder, options);
  BackgroundSaves::instance().wait_for(place.folder, options);
  make_folder_durably(fs::absolute(place.folder));
  const FolderSave lock{place, options};
  std::error_code error;
  for (fs::directory_iterator entry{lock.folder(), error}; !error && entry != end(entry);
       entry.increment(error)) {
    if (entry->path().filename().native().starts_with(staged_prefix)) {
      ::unlink(entry->path().c_str());
    }
  }
}

StagedShards stage_shards(const fs::path& folder, std::span<const TensorWrite> tensors,
                          SaveOptions options, const Engine& engine) {
  if (tensors.empty()) return {};
  const auto start = base::Clock::now();
  const WeightsPlace place = place_for(folder, options);
  if (!options.compress) options.max_shard_size = shard_size_in(place.folder, tensors, engine);
  SavePlan plan{folder / "", tensors, options};
  StagedShards staged;
  for (NewFile& file : plan.files()) {
    file.path = place.folder / staged.names.emplace_back(new_staged_name());
  }
  Written written = write_tensors(plan.files(), place.format, options, engine);
  write_frames(plan.files(), written, safetensors::no_mark);
  std::vector<fs::path> previous;
  for (const std::string& name : visible_names(place.folder)) {
    if (name.starts_with(place.stem) && parse_model_name(name)) {
      previous.push_back(place.folder / name);
    }
  }
  inherit_permissions(previous, written.files);
  for (const File& file : written.files) file.commit();
  staged.report = std::move(written.report);
  staged.report.seconds = base::seconds_since(start);
  return staged;
}

void commit_staged_save(const fs::path& folder, std::vector<std::string> shards,
                        parts::Record record, std::span<const parts::Item> items,
                        SaveOptions options, const Engine& engine) {
  const WeightsPlace place = place_for(folder, options);
  FolderSave save{place, options};
  try {
    auto [whole, metadata] = join_staged(open_staged(place, shards), std::move(record), items);
    options.metadata.merge(metadata);
    const std::vector<TensorWrite> empty = placeholders_for(whole);
    shards.insert(shards.begin(), stage_shards(folder, empty, options, engine).names.front());
    publish(save, shards, empty, *whole.stored, engine);
  } catch (...) {
    save.abandon();
    for (const std::string& name : shards) {
      if (name.starts_with(staged_prefix)) ::unlink((save.folder() / name).c_str());
    }
    throw;
  }
  Report ignored;
  save.clean_up(ignored);
}

}  // namespace headrace::tensors
