#include "tensors/catalog/catalog.hpp"

#include <algorithm>
#include <iterator>
#include <unordered_set>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "storage/local/path.hpp"
#include "tensors/catalog/joined.hpp"
#include "tensors/catalog/remote_model.hpp"
#include "tensors/catalog/save_records.hpp"
#include "tensors/formats/pytorch/distcp.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;

Error repeated(std::string_view path, std::string_view name) {
  return format_error(path, fmt::format("it has a duplicate of the tensor {}", quote_name(name)));
}

/// Gives the file's tensors, which the caller may add.
std::vector<Entry> add_file(Catalog& catalog, const Listing& file, const FileFormat& format) {
  FileContents contents = format.list(file);
  for (Entry& entry : contents.entries) entry.info.file = catalog.paths.size();
  catalog.format = format.format;
  catalog.paths.emplace_back(file.path());
  catalog.sources.push_back(file.source());
  catalog.versions.push_back(file.version());
  catalog.marks.push_back(contents.mark);
  catalog.metadata.merge(contents.metadata);
  for (const auto& entry : contents.metadata) {
    if (catalog.metadata.at(entry.first) != entry.second) catalog.other_metadata.insert(entry);
  }
  std::ranges::move(contents.omissions, std::back_inserter(catalog.omissions));
  std::ranges::move(contents.objects, std::back_inserter(catalog.objects));
  catalog.structures.push_back(std::move(contents.structure));
  return std::move(contents.entries);
}

void add_tensor(Catalog& catalog, Entry entry) {
  catalog.tensors.push_back(std::move(entry.info));
  catalog.encodings.push_back(std::move(entry.encoding));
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
  throw missing_shard(error.details().path, index);
}

/// Gives the entries of all shards, among which a name may repeat. They must be of the `format`, or
/// all be PyTorch's, or all be compressed.
std::vector<Entry> read_shards(Catalog& catalog, std::span<const Listing> shards, Format format) {
  std::vector<Entry> all;
  for (const Listing& shard : shards) {
    const FileFormat* const found = shard.format();
    for (const Format other : {Format::pytorch, Format::hrz}) {
      if (&shard == shards.data() && found == &file_format(other)) format = other;
    }
    if (found != &file_format(format)) {
      throw format_error(
          shard.path(),
          fmt::format("it is named as a shard, but it is no {} file", to_string(format)),
          "Give shards of one format");
    }
    std::vector<Entry> entries = add_file(catalog, shard, file_format(format));
    std::unordered_set<std::string_view> names;
    for (const Entry& entry : entries) {
      if (!names.insert(entry.info.name).second) throw repeated(shard.path(), entry.info.name);
    }
    std::ranges::move(entries, std::back_inserter(all));
  }
  return all;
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
void note_unnamed_shards(Catalog& catalog, const ShardIndex& index) {
  for (const ShardSet& set : shard_sets({index.shards.begin(), index.shards.end()})) {
    // Some programs count from 0, so the last number may rightly be absent.
    if (set.names.size() >= set.count) continue;
    return catalog.losses.push_back(
        fmt::format("some shards: its index names {}, but only {} of the {} shards of that set",
                    base::quote(set.first_name()), set.names.size(), set.count));
  }
}

/// Every tensor of the shards is loaded, as in transformers. Between copies the index decides, and
/// where it does not, the shard whose name sorts last.
void add_shards(Catalog& catalog, const Listing& index_file, const fs::path& index_path) {
  const ShardIndex index = index_file.as_index();
  const std::vector<Entry> entries =
      read_shards(catalog, open_shards(index_path, index.shards), Format::safetensors);
  note_unnamed_shards(catalog, index);

  std::unordered_map<std::string_view, std::size_t> listed;
  for (const auto& [name, shard] : index.tensors) listed.emplace(name, shard);
  const auto precedence = [&](const TensorInfo& copy) {
    const auto found = listed.find(copy.name);
    return std::pair{found != listed.end() && found->second == copy.file,
                     std::string_view{index.shards[copy.file]}};
  };
  std::unordered_map<std::string_view, const Entry*> chosen;
  std::vector<std::string_view> unlisted;
  for (const Entry& entry : entries) {
    const auto [copy, is_first] = chosen.try_emplace(entry.info.name, &entry);
    if (is_first && !listed.contains(entry.info.name)) unlisted.push_back(entry.info.name);
    if (!is_first && precedence(entry.info) > precedence(copy->second->info)) copy->second = &entry;
  }
  std::unordered_set<std::string_view> objects;
  for (const Omission& object : catalog.objects) objects.insert(object.name);
  for (const auto& [name, shard] : index.tensors) {
    if (const auto copy = chosen.find(name); copy != chosen.end()) {
      add_tensor(catalog, *copy->second);
    } else if (!objects.contains(name)) {
      catalog.omissions.push_back(in_no_shard(index_file, name, index.shards[shard]));
    }
  }
  for (const std::string_view name : unlisted) add_tensor(catalog, *chosen[name]);
}

Catalog read_catalog(const fs::path& given, const FoundModel& found) {
  const auto& [files, head] = found;
  Catalog catalog;
  catalog.path =
      base::is_url(given.native()) ? base::without_secrets(given.native()) : given.native();
  if (files.front().filename() == pytorch::distcp_metadata_name && !base::is_url(head.path())) {
    return read_distcp(catalog.path, head);
  }
  const FileFormat* const format = head.format();
  if (files.size() > 1) {
    std::vector<Listing> shards{head};
    for (const fs::path& path : std::span{files}.subspan(1)) {
      shards.emplace_back(path).source()->set_group_size(files.size());
    }
    const Format common = format == nullptr ? Format::safetensors : format->format;
    for (Entry& entry : read_shards(catalog, shards, common)) add_tensor(catalog, std::move(entry));
  } else if (format == nullptr) {
    add_shards(catalog, head, files.front());
  } else {
    for (Entry& entry : add_file(catalog, head, *format)) add_tensor(catalog, std::move(entry));
  }
  // A model of which nothing can be loaded must not pass for an empty one.
  const auto lost = std::ranges::find_if(catalog.omissions, &Omission::is_array);
  if (catalog.tensors.empty() && lost != catalog.omissions.end()) throw Error{lost->reason};
  catalog.numbers.reserve(catalog.tensors.size());
  for (const TensorInfo& tensor : catalog.tensors) {
    if (catalog.numbers.emplace(tensor.name, catalog.numbers.size()).second) continue;
    if (files.size() == 1) throw repeated(head.path(), tensor.name);
    // Such shards may each hold a part of the tensor, so no copy is taken for the whole.
    throw format_error(catalog.paths[tensor.file].native(),
                       fmt::format("an earlier shard has the tensor {} too, and there is no index "
                                   "to decide between them",
                                   quote_name(tensor.name)),
                       "Download the index too, or load each file by itself");
  }
  catalog.mixed_saves = find_mixed_saves(catalog);
  catalog.format == Format::pytorch ? add_pytorch_records(catalog) : add_ties(catalog);
  catalog.structures = {};
  // A shard that is opened by itself shows what it stores.
  if (files.size() == 1 && format != nullptr) return catalog;
  return join_recorded_parts(std::move(catalog));
}

/// Whether the name is the key itself, or that of something within it.
bool is_at_or_below(std::string_view name, std::string_view key) {
  return name.starts_with(key) && (name.size() == key.size() || name[key.size()] == '.');
}

std::string describe_omissions(const Catalog& catalog, std::string_view prefix) {
  constexpr std::size_t most_names = 8;
  std::vector<const Omission*> omissions;
  for (const Omission& each : catalog.omissions) {
    if (is_reached_by(prefix, each.name)) omissions.push_back(&each);
  }
  if (omissions.empty()) return {};
  std::string names;
  for (const Omission* each : std::span{omissions}.first(std::min(most_names, omissions.size()))) {
    names.append(names.empty() ? "" : ", ").append(quote_name(each->name));
  }
  if (omissions.size() > most_names) {
    names += fmt::format(" and {} more", omissions.size() - most_names);
  }
  return fmt::format("{}: {}", names, omissions.front()->reason.cause);
}

void refuse_broken_link(const fs::path& file) {
  std::error_code ignored;
  if (!fs::is_symlink(file, ignored) ||
      fs::status(file, ignored).type() != fs::file_type::not_found)
    return;
  throw format_error(file.native(), "it is a link to a file that is missing",
                     "Download or copy the model again, with the files that it links to");
}

/// Whether the path still leads to this file. Since it is open, no other can have its identity.
bool is_current(const fs::path& path, const Listing& file) try {
  return find_model(path).head.source()->identity() == file.source()->identity();
} catch (const Error& error) {
  return error.code() != ErrorCode::not_found && error.code() != ErrorCode::bad_format;
}

}  // namespace

Error missing_shard(std::string_view shard, const fs::path& index) {
  const fs::path name = fs::path{base::without_secrets(index.native())}.filename();
  return format_error(
      shard, fmt::format("this shard is missing, though {} names it", base::quote(name.native())),
      "Download or copy the model again");
}

FoundModel find_model(const fs::path& given) {
  const fs::path path = storage::without_file_scheme(given);
  if (base::is_hub_url(path.native())) {
    const ModelFiles files = find_hub_model(path.native());
    return {files, Listing{files.front()}};
  }
  if (const auto url = base::parse_url(path.native())) {
    const RemoteModel model = find_remote_model(*url);
    return {{model.url.text()}, model.file};
  }
  for (int misses = 1;; ++misses) {
    try {
      const ModelFiles files = find_model_files(path);
      for (const fs::path& file : files) {
        if (file != path) refuse_broken_link(file);
      }
      return {files, Listing{files.front()}};
    } catch (const Error&) {
      // A save that changes the layout can remove the file between the finding and the opening.
      if (misses == 3) throw;
    }
  }
}

Catalog open_catalog(const fs::path& given) {
  const fs::path path = storage::without_file_scheme(given);
  if (base::is_url(path.native())) return read_catalog(path, find_model(path));
  constexpr int attempts = 100;
  for (int attempt = 0; attempt < attempts; ++attempt) {
    const FoundModel found = find_model(path);
    try {
      Catalog catalog = read_catalog(path, found);
      if (catalog.sources.size() < 2 || is_current(path, found.head)) return catalog;
    } catch (const Error&) {
      if (is_current(path, found.head)) throw;
    }
  }
  throw Error{{.code = ErrorCode::file_changed,
               .operation = "load",
               .path = path,
               .cause = "it was replaced each time that it was opened",
               .hint = "Try again when saves have paused"}};
}

Catalog open_catalog(std::span<const fs::path> files) {
  if (files.empty()) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "load",
                 .cause = "the list of files is empty",
                 .hint = "Check the pattern that was to find them"}};
  }
  if (files.size() == 1) return open_catalog(files.front());
  ModelFiles parts;
  for (const fs::path& path : files) parts.push_back(storage::without_file_scheme(path));
  return read_catalog(parts.front(), {parts, Listing{parts.front()}});
}

base::crc::Polynomial polynomial_of(Format format) noexcept {
  return file_format(format).polynomial;
}

std::size_t count_arrays(const Catalog& catalog) {
  const auto omitted = std::ranges::count_if(catalog.omissions, &Omission::is_array);
  return catalog.tensors.size() + static_cast<std::size_t>(omitted);
}

bool is_reached_by(std::string_view prefix, std::string_view name) {
  if (prefix.ends_with('.')) prefix.remove_suffix(1);
  return prefix.empty() || is_at_or_below(name, prefix) || is_at_or_below(prefix, name);
}

void require_no_objects(const Catalog& catalog, std::string_view prefix) {
  for (const Omission& object : catalog.objects) {
    if (is_reached_by(prefix, object.name)) throw Error{object.reason};
  }
}

std::optional<std::string> warning_for(const Catalog& catalog, std::string_view prefix) {
  std::string losses = describe_omissions(catalog, prefix);
  for (const std::string& loss : catalog.losses) {
    losses.append(losses.empty() ? "" : "; and without ").append(loss);
  }
  if (!losses.empty()) {
    return fmt::format("{} loads without {}", base::quote(catalog.path.native()), losses);
  }
  for (const auto& source : catalog.sources) {
    if (auto doubt = source->warning()) return doubt;
  }
  return std::nullopt;
}

std::size_t number_of(const Catalog& catalog, std::string_view name) {
  if (const auto found = catalog.numbers.find(name); found != catalog.numbers.end()) {
    return found->second;
  }
  const auto omitted = std::ranges::find(catalog.omissions, name, &Omission::name);
  if (omitted != catalog.omissions.end()) throw Error{omitted->reason};
  for (const Omission& object : catalog.objects) {
    if (is_at_or_below(name, object.name)) throw Error{object.reason};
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
