#include "tensors/catalog/model_names.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;
using Role = ModelName::Role;

/// The last suffix of weights in a name, and where it starts.
std::optional<std::pair<Format, std::size_t>> find_suffix(std::string_view name) {
  std::optional<std::pair<Format, std::size_t>> last;
  for (const Format format : {Format::safetensors, Format::hrz}) {
    const std::size_t start = name.rfind(suffix_of(format));
    if (start != std::string_view::npos && (!last || start > last->second)) last = {format, start};
  }
  return last;
}

}  // namespace

std::string_view suffix_of(Format format) {
  return format == Format::hrz ? compressed_suffix : weights_suffix;
}

std::optional<ModelName> parse_shard_stem(std::string_view stem) {
  constexpr std::string_view of = "-of-";
  const std::size_t middle = stem.rfind(of);
  if (middle == std::string_view::npos) return std::nullopt;
  const std::string_view front = stem.substr(0, middle);
  const std::string_view back = stem.substr(middle + of.size());
  constexpr std::string_view digits = "0123456789";
  const std::size_t number_start = front.find_last_not_of(digits) + 1;
  const std::size_t count_end = std::min(back.find_first_not_of(digits), back.size());
  const auto number = base::parse_integer<std::uint64_t>(front.substr(number_start));
  const auto count = base::parse_integer<std::uint64_t>(back.substr(0, count_end));
  if (!number || !count) return std::nullopt;
  // One character parts the stem from the number.
  const std::string_view model = front.substr(0, std::max<std::size_t>(number_start, 1) - 1);
  return ModelName{Role::shard, std::string{model}.append(back.substr(count_end)), *number, *count};
}

std::optional<ModelName> parse_model_name(std::string_view name) {
  const auto found = find_suffix(name);
  if (!found) return std::nullopt;
  const auto [format, suffix] = *found;
  const std::string_view stem = name.substr(0, suffix);
  std::string rest{name.substr(suffix + suffix_of(format).size())};
  if (rest.empty()) {
    ModelName weights = parse_shard_stem(stem).value_or(ModelName{.model = std::string{stem}});
    weights.format = format;
    return weights;
  }

  // Both ".index.fp16.json" and ".fp16.index.json" are in use.
  constexpr std::string_view index_word = ".index";
  constexpr std::string_view json_suffix = ".json";
  const std::size_t index = rest.find(".index.");
  if (index == std::string::npos || !rest.ends_with(json_suffix)) return std::nullopt;
  rest.erase(index, index_word.size());
  rest.resize(rest.size() - json_suffix.size());
  return ModelName{.role = Role::index, .model = std::string{stem} + rest, .format = format};
}

std::string name_in(Format format, std::string_view name) {
  std::string changed{name};
  const auto found = find_suffix(name);
  if (!found || !parse_model_name(name.substr(name.rfind('/') + 1))) return changed;
  return changed.replace(found->second, suffix_of(found->first).size(), suffix_of(format));
}

std::string pending_name(std::string_view model, Format format) {
  return fmt::format(".headrace-pending.{}{}", model, suffix_of(format));
}

std::string journal_name(std::string_view model) {
  return fmt::format(".headrace-shards{}.json", model == "model" ? "" : fmt::format(".{}", model));
}

std::optional<std::uint64_t> ShardSet::first_missing() const {
  std::uint64_t number = 1;
  while (names.contains(number)) ++number;
  return number <= count ? std::optional{number} : std::nullopt;
}

ModelFiles ShardSet::files_in(const fs::path& folder) const {
  ModelFiles files;
  for (const auto& [number, name] : names) files.push_back(folder / name);
  return files;
}

std::vector<ShardSet> shard_sets(const std::set<std::string>& names) {
  std::vector<ShardSet> sets;
  for (const std::string& name : names) {
    const auto parsed = parse_model_name(name);
    if (!parsed || parsed->role != ModelName::Role::shard) continue;
    auto set = std::ranges::find_if(sets, [&](const ShardSet& each) {
      return each.model == parsed->model && each.count == parsed->count &&
             each.format == parsed->format;
    });
    if (set == sets.end()) set = sets.insert(set, {parsed->model, parsed->count, parsed->format});
    set->names.emplace(parsed->number, name);
  }
  return sets;
}

bool is_saved_as(const ShardSet& set, std::string_view model) {
  return set.model.starts_with(model) &&
         set.model.find_first_not_of("0123456789", model.size()) == std::string::npos;
}

}  // namespace headrace::tensors
