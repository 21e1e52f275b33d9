#include "tensors/catalog/model_folder.hpp"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>

#include <fmt/core.h>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/url.hpp"
#include "storage/remote/hub.hpp"
#include "tensors/catalog/listing.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/formats/identify.hpp"
#include "tensors/formats/pytorch/distcp.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;
using Role = ModelName::Role;

/// A model in a folder, and why it cannot be loaded, if its names alone show that.
struct Candidate {
  ModelFiles files;
  std::optional<Error> fault{};
};

bool has_distcp_shard(const Names& names) {
  return std::ranges::any_of(names, [](const auto& name) { return name.ends_with(".distcp"); });
}

/// By name. One file comes before an index, as in transformers, and a variant such as "model.fp16"
/// yields to its "model".
using Models = std::multimap<std::string, Candidate>;

/// For a folder without safetensors. A trainer's `optimizer.pt` yields to a `model.bin` beside it.
Models pytorch_models_among(const fs::path& folder, const Names& names) {
  Models models;
  const auto add_all_ending_in = [&](std::initializer_list<std::string_view> suffixes) {
    if (!models.empty()) return;
    for (const std::string& name : names) {
      if (std::ranges::any_of(suffixes, [&](auto suffix) { return name.ends_with(suffix); })) {
        models.emplace(name, Candidate{.files = {folder / name}});
      }
    }
  };
  for (const std::string_view usual : usual_pytorch_names) {
    const std::string name{usual};
    if (names.contains(name)) return {{name, Candidate{.files = {folder / name}}}};
  }
  add_all_ending_in({"model.bin"});
  add_all_ending_in({".bin.index.json"});
  // The tensors of a distributed checkpoint are in none of the files beside them.
  if (!has_distcp_shard(names) && !has_distcp_metadata(folder)) {
    add_all_ending_in({".pt", ".pth", ".ckpt"});
  }
  if (models.empty() && (holds_distcp(folder) || has_distcp_metadata(folder))) {
    models.emplace("", Candidate{.files = {folder / pytorch::distcp_metadata_name}});
  }
  return models;
}

/// The models that have a single file or an index.
Models headed_models_among(const fs::path& folder, const Names& names) {
  Models models;
  for (const Format format : {Format::safetensors, Format::hrz}) {
    for (const Role role : {Role::single, Role::index}) {
      for (const std::string& name : names) {
        const auto parsed = parse_model_name(name);
        if (!parsed || parsed->role != role || parsed->format != format) continue;
        auto model = models.find(parsed->model);
        if (model == models.end())
          model = models.emplace(parsed->model, Candidate{{folder / name}});
        const std::string first = model->second.files.front().filename();
        if (name_in(format, first) != first && !model->second.fault) {
          model->second.fault = both_formats_error(folder, first, name);
        }
      }
    }
  }
  return models;
}

/// Adds what transformers or diffusers saved with PyTorch, unless `models` has that very model. A
/// variant or an adapter would otherwise load in its place.
void add_rivals_from_pytorch(Models& models, const fs::path& folder, const Names& names) {
  for (const std::string_view usual : usual_pytorch_names) {
    for (const std::string& name : names) {
      if (!name.ends_with(usual)) continue;
      const std::string stem = name.substr(0, name.rfind(".bin"));
      const std::string model = name == usual ? "model" : stem;
      if (models.contains(model) || models.contains(stem)) continue;
      models.emplace(model, Candidate{.files = {folder / name}});
    }
  }
}

Models models_among(const fs::path& folder, const Names& names) {
  Models models = headed_models_among(folder, names);
  // A set that has lost a shard counts too, or another model would load in its place.
  for (const ShardSet& set : unindexed_sets(folder, names)) {
    if (set.first_missing() && is_of_unfinished_save(folder, set)) continue;
    models.emplace(set.model, Candidate{set.files_in(folder), find_missing_shard(folder, set)});
  }
  if (models.empty()) return pytorch_models_among(folder, names);
  add_rivals_from_pytorch(models, folder, names);
  std::erase_if(models, [&](const auto& model) {
    const std::size_t dot = model.first.rfind('.');
    return dot != std::string::npos && models.contains(model.first.substr(0, dot));
  });
  return models;
}

Error no_model(const fs::path& folder, const Names& names) {
  if (has_distcp_shard(names)) return distributed_checkpoint_refusal(folder.native());
  const auto shard = std::ranges::find_if(names, [](std::string_view name) {
    return name.ends_with(".bin") && name.find("model") != std::string_view::npos &&
           parse_shard_stem(name.substr(0, name.rfind('.')));
  });
  if (shard != names.end()) {
    return format_error(
        folder.native(),
        fmt::format("it holds shards such as {}, but their index is missing", base::quote(*shard)),
        "Download the index, or load the list of the shards");
  }
  const auto is_gguf = [](const std::string& name) { return name.ends_with(".gguf"); };
  if (const auto gguf = std::ranges::find_if(names, is_gguf); gguf != names.end()) {
    return format_error(folder.native(),
                        fmt::format("its weights, in {}, are a GGUF file", base::quote(*gguf)),
                        "Get the model's safetensors files");
  }
  return Error{{.code = ErrorCode::not_found,
                .operation = "load",
                .path = folder,
                .cause = "the folder holds no safetensors model, nor one of PyTorch's",
                .hint = "Name a model's folder, or a safetensors, .hrz, PyTorch, .npy or .npz file",
                .system_error = ENOENT}};
}

Names usual_names_where(const auto& is_there) {
  Names names;
  for (const std::string_view name : usual_names) {
    if (is_there(std::string{name})) names.emplace(name);
  }
  return names;
}

/// Leaves out what a save has put beside a model of the other format, and not yet committed.
Names committed_among(const fs::path& folder, Names names) {
  std::set<std::pair<std::string, Format>> heads;
  for (const std::string& name : names) {
    const auto head = parse_model_name(name);
    if (head && head->role != Role::shard) heads.emplace(head->model, head->format);
  }
  const auto is_pending = [&](const std::string& model, Format format) {
    return has_entry(folder, pending_name(model, format));
  };
  std::erase_if(names, [&](const std::string& name) {
    const auto head = parse_model_name(name);
    if (!head || head->role == Role::shard) return false;
    const Format other = head->format == Format::hrz ? Format::safetensors : Format::hrz;
    return heads.contains({head->model, other}) && is_pending(head->model, head->format) &&
           !is_pending(head->model, other);
  });
  return names;
}

ModelFiles find_in_folder(const fs::path& folder) {
  Names names = usual_names_where([&](const auto& name) { return has_entry(folder, name); });
  if (names.empty()) {
    if (const auto snapshot = main_snapshot(folder)) return find_in_folder(*snapshot);
    names = visible_names(folder);
  }
  ModelFiles files = find_model_among(folder, committed_among(folder, std::move(names)));
  if (const std::string head = files.front().filename();
      head != pytorch::distcp_metadata_name && holds_distcp(folder)) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "load",
                 .path = folder,
                 .cause = fmt::format("it holds {}, and PyTorch's own writer has saved to it too",
                                      base::quote(head)),
                 .hint = "Name that file or .metadata, or remove the one that is stale"}};
  }
  return files;
}

/// For a file that is missing. Its shards are not loaded in its place, since those of "model.v12"
/// may belong to "model.v1".
void refuse_lost_index(const fs::path& path) {
  const auto name = parse_model_name(path.filename().native());
  if (!name || name->role == Role::shard) return;
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  std::vector<ShardSet> sets;
  try {
    sets = unindexed_sets(folder, visible_names(folder));
  } catch (const Error&) {
    return;  // Opening the file says what is wrong with its folder.
  }
  for (const ShardSet& set : sets) {
    if (!is_saved_as(set, name->model) || is_of_unfinished_save(folder, set)) continue;
    throw format_error(path.native(),
                       fmt::format("its folder holds shards such as {}, but their index is missing",
                                   base::quote(set.first_name())),
                       "Copy the index again, or load the folder or the list of the shards");
  }
}

}  // namespace

Error both_formats_error(const fs::path& folder, std::string_view plain,
                         std::string_view compressed) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "load",
                .path = folder,
                .cause = fmt::format("it holds a model in both formats, as {} and as {}",
                                     base::quote(plain), base::quote(compressed)),
                .hint = "Remove the one that is stale, or name the file that you mean"}};
}

std::set<std::string> visible_names(const fs::path& folder) {
  std::error_code error;
  Names names;
  for (fs::directory_iterator entry{folder, error}; !error && entry != end(entry);
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with('.')) names.insert(name);
  }
  if (error) throw base::system_error(error.value(), "list", folder.native());
  return names;
}

bool has_entry(const fs::path& folder, std::string_view name) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(folder / name, ignored));
}

bool has_distcp_metadata(const fs::path& folder) {
  constexpr int start_of_pickle = 0x80;
  const fs::path path = folder / pytorch::distcp_metadata_name;
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && std::ifstream{path}.get() == start_of_pickle;
}

bool holds_distcp(const fs::path& folder) {
  return has_entry(folder, pytorch::distcp_metadata_name) &&
         has_distcp_shard(visible_names(folder));
}

std::optional<fs::path> main_snapshot(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_regular_file(folder / "refs/main", ignored)) return std::nullopt;
  std::string revision;
  std::ifstream reference{folder / "refs/main"};
  reference.width(256);
  reference >> revision;
  const fs::path snapshot = folder / "snapshots" / revision;
  const bool is_name = !revision.empty() && revision.find_first_of("/.") == std::string::npos;
  return is_name && fs::is_directory(snapshot, ignored) ? std::optional{snapshot} : std::nullopt;
}

ModelFiles find_model_files(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return find_in_folder(path);
  if (fs::exists(path, ignored)) return {path};
  // A save to this path may have made shards instead.
  const fs::path index = path.native() + ".index.json";
  if (has_entry(index.parent_path(), index.filename().native())) return {index};
  refuse_lost_index(path);
  return {path};
}

ModelFiles find_model_among(const fs::path& folder, const std::set<std::string>& names) {
  const Names usual = usual_names_where([&](const auto& name) { return names.contains(name); });
  const Models models =
      usual.empty() ? models_among(folder, names) : headed_models_among(folder, usual);
  if (models.empty()) throw no_model(folder, names);
  for (const auto& [name, model] : models) {
    if (model.fault) throw Error{*model.fault};
  }
  const ModelFiles& first = models.begin()->second.files;
  if (models.size() == 1) return first;
  const ModelFiles& last = models.rbegin()->second.files;
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = "load",
               .path = folder,
               .cause = fmt::format("it holds {} models, such as {} and {}", models.size(),
                                    base::quote(first.front().filename().native()),
                                    base::quote(last.front().filename().native())),
               .hint = "Name the file or the index that you mean, or move the others away"}};
}

std::vector<std::string> in_one_format(const fs::path& folder, std::vector<std::string> names) {
  Names present{names.begin(), names.end()};
  std::erase_if(present, [&](const std::string& name) { return !has_entry(folder, name); });
  const Names committed = committed_among(folder, present);
  for (const auto& [name, model] : headed_models_among(folder, committed)) {
    if (model.fault) throw Error{*model.fault};
  }
  std::erase_if(names, [&](const std::string& name) {
    return present.contains(name) && !committed.contains(name);
  });
  return names;
}

bool names_model(const fs::path& path) {
  if (base::is_hub_url(path.native())) {
    // Only the Hub knows its folders, so a path with no suffix is taken for one.
    const fs::path inside = storage::remote::parse_hub_url(path.native()).front().path;
    if (!inside.has_extension() || !path.has_filename()) return true;
  }
  const auto url = base::parse_url(path.native());
  const std::string name = base::lower_case(url ? url->path : path.native());
  std::error_code ignored;
  return (url ? url->is_folder() : std::filesystem::is_directory(path, ignored)) ||
         format_by_suffix(name) != nullptr || name.ends_with(".index.json") ||
         parse_model_name(fs::path{name}.filename().native());
}

std::vector<ShardSet> unindexed_sets(const fs::path& folder, const std::set<std::string>& names) {
  std::vector<ShardSet> sets = shard_sets(names);
  std::set<std::string> whole_models;
  for (const ShardSet& set : sets) {
    if (!set.first_missing()) whole_models.insert(set.model);
  }
  std::erase_if(sets, [&](const ShardSet& set) {
    return set.first_missing() && whole_models.contains(set.model);
  });
  for (const std::string& name : names) {
    const auto head = parse_model_name(name);
    if (!head || head->role == ModelName::Role::shard) continue;
    std::erase_if(sets, [&](const ShardSet& set) { return is_saved_as(set, head->model); });
    if (sets.empty() || head->role != ModelName::Role::index) continue;
    // An index may name shards of any stem.
    std::set<std::string> indexed;
    for (const fs::path shard : shards_named_by(folder / name)) {
      indexed.insert(shard.lexically_normal());
    }
    std::erase_if(sets, [&](const ShardSet& set) {
      return std::ranges::any_of(set.names,
                                 [&](const auto& shard) { return indexed.contains(shard.second); });
    });
  }
  return sets;
}

std::vector<std::string> shards_named_by(const fs::path& index) try {
  return Listing{index}.as_index().shards;
} catch (const Error&) {
  return {};
}

bool is_of_unfinished_save(const fs::path& folder, const ShardSet& set) {
  const std::string journal =
      journal_name(set.model.substr(0, set.model.find_last_not_of("0123456789") + 1));
  if (!has_entry(folder, journal)) return false;
  const std::vector<std::string> shards = shards_named_by(folder / journal);
  return std::ranges::find(shards, set.first_name()) != shards.end();
}

std::optional<Error> find_missing_shard(const fs::path& folder, const ShardSet& set) {
  const auto missing = set.first_missing();
  if (!missing) return std::nullopt;
  return format_error(folder.native(),
                      fmt::format("it holds shards such as {}, but no {}{}.index.json, and shard "
                                  "{} of {} is missing",
                                  base::quote(set.first_name()), base::printable(set.model),
                                  suffix_of(set.format), *missing, set.count),
                      "Download the rest of the model, or name the file that you mean");
}

}  // namespace headrace::tensors
