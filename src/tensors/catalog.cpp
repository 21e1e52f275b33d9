#include "tensors/catalog.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "storage/local_path.hpp"
#include "tensors/listing.hpp"
#include "tensors/model_folder.hpp"
#include "tensors/remote_model.hpp"
#include "tensors/save_records.hpp"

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
  catalog.has_void_checksums = catalog.has_void_checksums || header.has_void_checksums;
  return std::move(header.entries);
}

std::vector<Listing> open_shards(const fs::path& index, std::span<const std::string> names) try {
  if (const auto url = base::parse_url(index.native())) return open_beside(*url, names);
  std::vector<Listing> shards;
  for (const std::string& name : names) shards.emplace_back(index.parent_path() / name);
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

/// The index decides: what a shard holds beyond that may be a stale copy.
void add_shards(Catalog& catalog, const Listing& index_file, const fs::path& index_path) {
  const ShardIndex index = index_file.as_index();
  const std::vector<Listing> shards = open_shards(index_path, index.shards);

  std::vector<std::vector<Entry>> entries;
  std::vector<std::unordered_map<std::string_view, const Entry*>> by_name;
  for (const Listing& shard : shards) {
    if (shard.kind() != FileKind::safetensors) {
      throw format_error(shard.path(),
                         "the index names it as a shard, but it is no safetensors file",
                         "If the shards are pickles, get the model's safetensors files");
    }
    add_file(catalog, shard);
    auto& names = by_name.emplace_back();
    for (const Entry& entry : entries.emplace_back(add_safetensors(catalog, shard))) {
      if (!names.emplace(entry.info.name, &entry).second)
        throw repeated(shard.path(), entry.info.name);
    }
  }
  for (const auto& [name, shard] : index.tensors) {
    const auto found = by_name[shard].find(name);
    if (found == by_name[shard].end()) {
      throw format_error(
          shards[shard].path(),
          fmt::format("it lacks the tensor {}, which the index puts there", quote_name(name)),
          "Download or copy the model again");
    }
    add_tensor(catalog, *found->second, shard);
  }
}

/// `path` is the file's own, with any secrets that its neighbours need too.
Catalog read_catalog(const Listing& file, const fs::path& path) {
  Catalog catalog;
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
    case FileKind::zip:
      catalog.format = Format::npz;
      entries = file.as_npz();
      break;
  }
  catalog.tensors.reserve(entries.size());
  for (Entry& entry : entries) add_tensor(catalog, std::move(entry), 0);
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
  return Listing{find_model(path)}.source()->identity() == file.source()->identity();
} catch (const Error& error) {
  return error.code() != ErrorCode::not_found;
}

}  // namespace

Catalog open_catalog(const fs::path& given) {
  const fs::path path = storage::without_file_scheme(given);
  if (const auto url = base::parse_url(path.native())) {
    const RemoteModel model = find_remote_model(*url);
    Catalog catalog = read_catalog(model.file, model.url.text());
    catalog.path = base::without_secrets(path.native());
    return catalog;
  }
  constexpr int attempts = 100;
  int misses = 0;
  for (int attempt = 0; attempt < attempts; ++attempt) {
    std::optional<Listing> file;
    try {
      const fs::path found = find_model(path);
      Catalog catalog = read_catalog(file.emplace(found), found);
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

std::size_t number_of(const Catalog& catalog, std::string_view name) {
  if (const auto found = catalog.numbers.find(name); found != catalog.numbers.end()) {
    return found->second;
  }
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
