#include "verify/model_search.hpp"

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include <headrace/error.hpp>

#include "tensors/catalog/catalog.hpp"
#include "tensors/catalog/model_folder.hpp"
#include "tensors/catalog/shard_sets.hpp"

namespace headrace::verify {
namespace {

namespace fs = std::filesystem;
using Role = tensors::ModelName::Role;

bool has_role(const std::string& name, Role role) {
  const auto parsed = tensors::parse_model_name(name);
  return parsed && parsed->role == role;
}

/// What checking each shard by itself would not show.
std::optional<Error> fault_of(const fs::path& folder, const tensors::ShardSet& set) try {
  if (auto missing = tensors::find_missing_shard(folder, set)) return missing;
  return tensors::open_catalog_of(set.files_in(folder)).mixed_saves;
} catch (const Error& error) {
  return error;
}

bool loads_as(const fs::path& folder, const tensors::ShardSet& set) try {
  return tensors::find_model_files(folder).head == folder / set.first_name();
} catch (const Error&) {
  return false;
}

class ModelSearch {
 public:
  explicit ModelSearch(fs::path root) : root_{std::move(root)} {}

  FoundModels run() && {
    search(root_);
    return std::move(found_);
  }

 private:
  void search(const fs::path& folder) {
    std::error_code ignored;
    if (!visited_.insert(fs::canonical(folder, ignored)).second) return;
    std::set<std::string> names;
    try {
      names = tensors::visible_names(folder);
    } catch (const Error& error) {
      found_.findings.push_back({folder.lexically_relative(root_), Status::skipped, error.what()});
    }
    std::vector<fs::path> folders;
    std::set<std::string> files;
    for (const std::string& name : names) {
      if (fs::is_directory(folder / name, ignored)) {
        folders.push_back(folder / name);
      } else if (name.ends_with(".npz") || tensors::parse_model_name(name)) {
        files.insert(name);
      }
    }
    add_models(folder, files);
    for (const fs::path& below : folders) search(below);
  }

  void add_models(const fs::path& folder, std::set<std::string>& files) {
    for (const std::string& name : files) {
      if (!has_role(name, Role::index)) continue;
      for (const std::string& shard : tensors::shards_named_by(folder / name)) {
        indexed_.insert((folder / shard).lexically_normal());
      }
    }
    const auto is_indexed = [&](const std::string& name) {
      return !has_role(name, Role::index) && indexed_.contains((folder / name).lexically_normal());
    };
    for (const tensors::ShardSet& set : tensors::unindexed_sets(folder, files)) {
      if (is_indexed(set.first_name()) || !add_as_one(folder, set)) continue;
      for (const auto& [number, name] : set.names) files.erase(name);
    }
    // The shards that remain, such as a save's leftovers, are each checked by themselves.
    for (const std::string& name : files) {
      if (!is_indexed(name)) found_.paths.push_back(folder / name);
    }
  }

  /// Gives false for a sound set that no one path opens.
  bool add_as_one(const fs::path& folder, const tensors::ShardSet& set) {
    if (loads_as(folder, set)) {
      found_.paths.push_back(folder);
      return true;
    }
    const std::optional<Error> fault = fault_of(folder, set);
    if (fault) {
      found_.findings.push_back(
          {(folder / set.first_name()).lexically_relative(root_), Status::failed, fault->what()});
    }
    return fault.has_value();
  }

  fs::path root_;
  std::set<fs::path> visited_;  // Links may lead in circles.
  std::set<fs::path> indexed_;  // These are checked through their index.
  FoundModels found_;
};

}  // namespace

std::size_t FoundModels::count() const {
  const auto failed = std::ranges::count(findings, Status::failed, &Result::status);
  return paths.size() + static_cast<std::size_t>(failed);
}

bool holds_model(const fs::path& folder) try {
  if (tensors::has_entry(folder, "refs/main") && tensors::has_entry(folder, "snapshots")) {
    return true;  // It is a repository in the Hugging Face cache.
  }
  return std::ranges::any_of(tensors::visible_names(folder), [](const std::string& name) {
    return tensors::parse_model_name(name).has_value();
  });
} catch (const Error&) {
  return false;
}

FoundModels find_models_below(const fs::path& folder) { return ModelSearch{folder}.run(); }

}  // namespace headrace::verify
