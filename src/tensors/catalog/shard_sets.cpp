#include "tensors/catalog/shard_sets.hpp"

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <string_view>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/catalog/listing.hpp"

namespace headrace::tensors {
namespace {

/// A save of "model" gives its shards that stem, or "model2" and so on while the first is taken.
bool is_saved_as(const ShardSet& set, std::string_view model) {
  return set.model.starts_with(model) &&
         set.model.find_first_not_of("0123456789", model.size()) == std::string::npos;
}

}  // namespace

std::optional<std::uint64_t> ShardSet::first_missing() const {
  std::uint64_t number = 1;
  while (names.contains(number)) ++number;
  return number <= count ? std::optional{number} : std::nullopt;
}

ModelFiles ShardSet::files_in(const std::filesystem::path& folder) const {
  ModelFiles files{folder / first_name()};
  for (auto shard = std::next(names.begin()); shard != names.end(); ++shard) {
    files.further_shards.push_back(folder / shard->second);
  }
  return files;
}

std::vector<ShardSet> shard_sets(const std::set<std::string>& names) {
  std::vector<ShardSet> sets;
  for (const std::string& name : names) {
    const auto parsed = parse_model_name(name);
    if (!parsed || parsed->role != ModelName::Role::shard) continue;
    auto set = std::ranges::find_if(sets, [&](const ShardSet& each) {
      return each.model == parsed->model && each.count == parsed->count;
    });
    if (set == sets.end()) set = sets.insert(set, {parsed->model, parsed->count});
    set->names.emplace(parsed->number, name);
  }
  return sets;
}

std::vector<ShardSet> unindexed_sets(const std::filesystem::path& folder,
                                     const std::set<std::string>& names) {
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
    for (const std::filesystem::path shard : shards_named_by(folder / name)) {
      indexed.insert(shard.lexically_normal());
    }
    std::erase_if(sets, [&](const ShardSet& set) {
      return std::ranges::any_of(set.names,
                                 [&](const auto& shard) { return indexed.contains(shard.second); });
    });
  }
  return sets;
}

std::vector<std::string> shards_named_by(const std::filesystem::path& index) try {
  return Listing{index}.as_index().shards;
} catch (const Error&) {
  return {};
}

std::optional<Error> find_missing_shard(const std::filesystem::path& folder, const ShardSet& set) {
  const auto missing = set.first_missing();
  if (!missing) return std::nullopt;
  return Error{{.code = ErrorCode::not_found,
                .operation = "load",
                .path = folder,
                .cause = fmt::format("it holds shards such as {}, but no {}{}.index.json, and "
                                     "shard {} of {} is missing",
                                     base::quote(set.first_name()), base::printable(set.model),
                                     weights_suffix, *missing, set.count),
                .hint = "Download the rest of the model, or name the file that you mean",
                .system_error = ENOENT}};
}

}  // namespace headrace::tensors
