#include "verify/model_search.hpp"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include <headrace/error.hpp>

#include "tensors/listing.hpp"
#include "tensors/model_folder.hpp"

namespace headrace::verify {
namespace {

namespace fs = std::filesystem;
using Role = tensors::ModelName::Role;

bool has_role(const std::string& name, Role role) {
  const auto parsed = tensors::parse_model_name(name);
  return parsed && parsed->role == role;
}

/// None for an index that cannot be read, whose own check then says why.
std::vector<std::string> shards_named_by(const fs::path& index) try {
  return tensors::Listing{index}.as_index().shards;
} catch (const Error&) {
  return {};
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
      found_.unsearched.push_back(
          {folder.lexically_relative(root_), Status::skipped, error.what()});
    }
    std::vector<fs::path> folders;
    std::vector<std::string> files;
    for (const std::string& name : names) {
      if (fs::is_directory(folder / name, ignored)) {
        folders.push_back(folder / name);
      } else if (name.ends_with(".npz") || tensors::parse_model_name(name)) {
        files.push_back(name);
      }
    }
    add_models(folder, files);
    for (const fs::path& below : folders) search(below);
  }

  void add_models(const fs::path& folder, std::vector<std::string>& files) {
    for (const std::string& name : files) {
      if (!has_role(name, Role::index)) continue;
      for (const std::string& shard : shards_named_by(folder / name)) {
        indexed_.insert((folder / shard).lexically_normal());
      }
    }
    std::erase_if(files, [&](const std::string& name) {
      return !has_role(name, Role::index) && indexed_.contains((folder / name).lexically_normal());
    });
    // Shards that are all that a folder has must be complete. Beside a model they are leftovers,
    // and each is checked by itself.
    const bool has_model = std::ranges::any_of(files, [](const std::string& name) {
      return has_role(name, Role::single) || has_role(name, Role::index);
    });
    const auto is_shard = [](const std::string& name) { return has_role(name, Role::shard); };
    if (!has_model && std::erase_if(files, is_shard) > 0) found_.paths.push_back(folder);
    for (const std::string& name : files) found_.paths.push_back(folder / name);
  }

  fs::path root_;
  std::set<fs::path> visited_;  // Links may lead in circles.
  std::set<fs::path> indexed_;  // These are checked through their index.
  FoundModels found_;
};

}  // namespace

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
