#include "tensors/catalog/catalog.hpp"

#include <algorithm>
#include <optional>
#include <unordered_set>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "storage/local/path.hpp"
#include "tensors/catalog/listing.hpp"
#include "tensors/catalog/model_folder.hpp"
#include "tensors/catalog/remote_model.hpp"
#include "tensors/catalog/save_records.hpp"
#include "tensors/catalog/shard_sets.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;

Error repeated(std::string_view path, std::string_view name) {
  return format_error(path, fmt::format("it has a duplicate of the tensor {}", quote_name(name)));
}

void add_file(Catalog& catalog, const Listing& file) {
  catalog.paths.emplace_back(file.path());
  catalog.sources.push_back(file.source());
  catalog.versions.push_back(file.version());
}

void add_tensor(Catalog& catalog, Entry entry, std::size_t file) {
  entry.info.file = file;
  catalog.tensors.push_back(std::move(entry.info));
  catalog.encodings.push_back(entry.encoding);
}

std::vector<Entry> add_safetensors(Catalog& catalog, const Listing& file) {
  safetensors::Header header = file.as_safetensors();
  catalog.metadata.merge(header.metadata);
  catalog.marks[catalog.paths.size() - 1] = header.mark;
  return std::move(header.entries);
}

std::vector<Listing> open_shards(const fs::path& index, std::span<const std::string> names) try {
  if (const auto url = base::parse_url(index.native())) return open_beside(*url, names);
  std::vector<Listing> shards;
  for (const std::string& name : names) {
    shards.emplace_back(index.parent_path() / name).source()->set_group_size(names.size());
  }
  return shards;
} catch (const Error& error) {
  if (error.code() != ErrorCode::not_found) throw;
  ErrorDetails details = error.details();
  details.cause =
      fmt::format("this shard is missing, though {} names it",
                  base::quote(fs::path{base::without_secrets(index.native())}.filename().native()));
  details.hint = "Download or copy the model again";
  throw Error{std::move(details)};
}

/// Gives the entries of each shard.
std::vector<std::vector<Entry>> read_shards(Catalog& catalog, std::span<const Listing> shards) {
  std::vector<std::vector<Entry>> entries;
  for (const Listing& shard : shards) {
    if (shard.kind() != FileKind::safetensors) {
      throw format_error(shard.path(), "it is named as a shard, but it is no safetensors file",
                         "If the shards are pickles, get the model's safetensors files");
    }
    add_file(catalog, shard);
    std::unordered_set<std::string_view> names;
    for (const Entry& entry : entries.emplace_back(add_safetensors(catalog, shard))) {
      if (!names.insert(entry.info.name).second) throw repeated(shard.path(), entry.info.name);
    }
  }
  return entries;
}

Omission in_no_shard(const Listing& index, const std::string& name, std::string_view shard) {
  return {name,
          {.code = ErrorCode::no_tensor,
           .operation = "load",
           .path = index.path(),
           .cause = fmt::format("the index puts the tensor {} in {}, but no shard holds it",
                                quote_name(name), quote_name(shard)),
           .hint = "Download the model again, or if it has no such tensor, remove the entry"}};
}

/// It goes by names alone, since a server's folder cannot be listed.
std::optional<std::string> find_unnamed_shards(const ShardIndex& index) {
  for (const ShardSet& set : shard_sets({index.shards.begin(), index.shards.end()})) {
    // Some programs count from 0, so the last number may rightly be absent.
    if (set.names.size() >= set.count) continue;
    return fmt::format("its index names {}, but only {} of the {} shards of that set",
                       base::quote(set.first_name()), set.names.size(), set.count);
  }
  return std::nullopt;
}

/// Every tensor of the shards is loaded, as in transformers. Between copies the index decides, and
/// where it does not, the shard whose name sorts last.
void add_shards(Catalog& catalog, const Listing& index_file, const fs::path& index_path) {
  const ShardIndex index = index_file.as_index();
  const auto entries = read_shards(catalog, open_shards(index_path, index.shards));
  catalog.unnamed_shards = find_unnamed_shards(index);

  std::unordered_map<std::string_view, std::size_t> listed;
  for (const auto& [name, shard] : index.tensors) listed.emplace(name, shard);
  const auto precedence = [&](std::string_view name, std::size_t shard) {
    const auto found = listed.find(name);
    return std::pair{found != listed.end() && found->second == shard,
                     std::string_view{index.shards[shard]}};
  };
  std::unordered_map<std::string_view, std::pair<const Entry*, std::size_t>> chosen;
  std::vector<std::string_view> unlisted;
  for (std::size_t shard = 0; shard < entries.size(); ++shard) {
    for (const Entry& entry : entries[shard]) {
      const std::string_view name = entry.info.name;
      const auto [copy, is_first] = chosen.try_emplace(name, &entry, shard);
      if (is_first && !listed.contains(name)) unlisted.push_back(name);
      if (!is_first && precedence(name, shard) > precedence(name, copy->second.second)) {
        copy->second = {&entry, shard};
      }
    }
  }
  for (const auto& [name, shard] : index.tensors) {
    if (const auto copy = chosen.find(name); copy != chosen.end()) {
      add_tensor(catalog, *copy->second.first, copy->second.second);
    } else {
      catalog.omissions.push_back(in_no_shard(index_file, name, index.shards[shard]));
    }
  }
  for (const std::string_view name : unlisted) {
    add_tensor(catalog, *chosen[name].first, chosen[name].second);
  }
}

/// A name that repeats may be that of parts of one tensor, so no copy is taken for the whole.
void add_unindexed_shards(Catalog& catalog, const Listing& first, const ModelFiles& files) {
  std::vector<Listing> shards{first};
  for (const fs::path& path : files.further_shards) {
    shards.emplace_back(path).source()->set_group_size(files.further_shards.size() + 1);
  }
  const auto entries = read_shards(catalog, shards);
  std::unordered_set<std::string_view> names;
  for (std::size_t shard = 0; shard < entries.size(); ++shard) {
    for (const Entry& entry : entries[shard]) {
      if (!names.insert(entry.info.name).second) {
        throw format_error(shards[shard].path(),
                           fmt::format("an earlier shard has the tensor {} too, and there is no "
                                       "index to decide between them",
                                       quote_name(entry.info.name)),
                           "Download the index too, or load each file by itself");
      }
      add_tensor(catalog, entry, shard);
    }
  }
}

/// `path` is the file's own, with any secrets that its neighbours need too.
void add_model(Catalog& catalog, const Listing& file, const fs::path& path) {
  std::vector<Entry> entries;
  const FileKind kind = file.kind();
  if (kind != FileKind::json) add_file(catalog, file);
  switch (kind) {
    case FileKind::json: add_shards(catalog, file, path); break;
    case FileKind::safetensors: entries = add_safetensors(catalog, file); break;
    case FileKind::npy:
      catalog.format = Format::npy;
      entries.push_back(file.as_npy());
      break;
    case FileKind::zip: {
      catalog.format = Format::npz;
      Archive archive = file.as_npz();
      entries = std::move(archive.entries);
      catalog.omissions = std::move(archive.omissions);
      break;
    }
  }
  catalog.tensors.reserve(entries.size());
  for (Entry& entry : entries) add_tensor(catalog, std::move(entry), 0);
}

/// `file` is the open head of `files`.
Catalog read_catalog(const Listing& file, const ModelFiles& files) {
  Catalog catalog;
  if (files.further_shards.empty()) {
    add_model(catalog, file, files.head);
  } else {
    add_unindexed_shards(catalog, file, files);
  }
  // A model of which nothing can be loaded must not pass for an empty one.
  const auto lost = std::ranges::find_if(catalog.omissions, &Omission::is_array);
  if (catalog.tensors.empty() && lost != catalog.omissions.end()) throw Error{lost->reason};
  catalog.numbers.reserve(catalog.tensors.size());
  for (const TensorInfo& tensor : catalog.tensors) {
    if (!catalog.numbers.emplace(tensor.name, catalog.numbers.size()).second) {
      throw repeated(file.path(), tensor.name);
    }
  }
  catalog.mixed_saves = find_mixed_saves(catalog);
  drop_stale_repeats(catalog);
  return catalog;
}

/// Whether the path still leads to this file. Since it is open, no other can have its identity.
bool is_current(const fs::path& path, const Listing& file) try {
  return Listing{find_model_files(path).head}.source()->identity() == file.source()->identity();
} catch (const Error& error) {
  return error.code() != ErrorCode::not_found;
}

}  // namespace

Catalog open_catalog(const fs::path& given) {
  const fs::path path = storage::without_file_scheme(given);
  if (const auto url = base::parse_url(path.native())) {
    const RemoteModel model = find_remote_model(*url);
    Catalog catalog = read_catalog(model.file, {model.url.text()});
    catalog.path = base::without_secrets(path.native());
    return catalog;
  }
  constexpr int attempts = 100;
  int misses = 0;
  for (int attempt = 0; attempt < attempts; ++attempt) {
    std::optional<Listing> file;
    try {
      const ModelFiles found = find_model_files(path);
      Catalog catalog = read_catalog(file.emplace(found.head), found);
      catalog.path = path;
      if (catalog.sources.size() < 2 || is_current(path, *file)) return catalog;
    } catch (const Error&) {
      // A save that changes the layout can remove the file between the finding and the opening.
      if (file ? is_current(path, *file) : ++misses == 3) throw;
    }
  }
  throw Error{{.code = ErrorCode::file_changed,
               .operation = "load",
               .path = path,
               .cause = "it was replaced each time that it was opened",
               .hint = "Try again when saves have paused"}};
}

Catalog open_catalog_of(const ModelFiles& files) {
  return read_catalog(Listing{files.head}, files);
}

std::size_t count_arrays(const Catalog& catalog) {
  const auto omitted = std::ranges::count_if(catalog.omissions, &Omission::is_array);
  return catalog.tensors.size() + static_cast<std::size_t>(omitted);
}

std::size_t number_of(const Catalog& catalog, std::string_view name) {
  if (const auto found = catalog.numbers.find(name); found != catalog.numbers.end()) {
    return found->second;
  }
  const auto omitted = std::ranges::find(catalog.omissions, name, &Omission::name);
  if (omitted != catalog.omissions.end()) throw Error{omitted->reason};
  const auto similar = std::ranges::find_if(catalog.tensors, [&](const TensorInfo& tensor) {
    return tensor.name.ends_with(name) || name.ends_with(tensor.name);
  });
  throw Error{{.code = ErrorCode::no_tensor,
               .operation = "load",
               .path = catalog.path,
               .cause = fmt::format("it has no tensor {}", quote_name(name)),
               .hint = similar == catalog.tensors.end()
                           ? "`headrace inspect` lists those that it has"
                           : fmt::format("It does have {}", quote_name(similar->name))}};
}

}  // namespace headrace::tensors
