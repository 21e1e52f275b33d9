#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <headrace/error.hpp>

#include "tensors/catalog/model_folder.hpp"

// Groups files by the "N-of-M" in their names.
namespace headrace::tensors {

/// The shards of one model that agree on their count, by number.
struct ShardSet {
  std::string model;
  std::uint64_t count = 0;
  std::map<std::uint64_t, std::string> names{};

  [[nodiscard]] const std::string& first_name() const { return names.begin()->second; }
  [[nodiscard]] std::optional<std::uint64_t> first_missing() const;
  [[nodiscard]] ModelFiles files_in(const std::filesystem::path& folder) const;
};

[[nodiscard]] std::vector<ShardSet> shard_sets(const std::set<std::string>& names);

/// The sets among a folder's names that are models of their own, whole or not. Left out are those
/// that an index there names, and what saves have left beside their model.
[[nodiscard]] std::vector<ShardSet> unindexed_sets(const std::filesystem::path& folder,
                                                   const std::set<std::string>& names);

/// Gives no names for an index that cannot be read. Opening it as a model says why.
[[nodiscard]] std::vector<std::string> shards_named_by(const std::filesystem::path& index);

/// Nothing if the set is whole.
[[nodiscard]] std::optional<Error> find_missing_shard(const std::filesystem::path& folder,
                                                      const ShardSet& set);

}  // namespace headrace::tensors
