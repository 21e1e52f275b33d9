#include "tensors/formats/shard_index.hpp"

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/formats/json.hpp"

namespace headrace::tensors {
namespace {

using Kind = JsonValue::Kind;

bool stays_inside(std::string_view name) {
  return !name.empty() && !name.starts_with('/') && name.find('\0') == std::string_view::npos &&
         std::ranges::count(base::split(name, '/'), "..") == 0;
}

/// Python writes NaN and Infinity, which JSON lacks. Each becomes an empty array of the same
/// length, so that errors keep their positions.
std::string without_non_finite_numbers(std::string_view text) {
  std::string json{text};
  bool is_in_string = false;
  for (std::size_t at = 0; at < json.size(); ++at) {
    if (json[at] == '"') is_in_string = !is_in_string;
    if (is_in_string) {
      if (json[at] == '\\') ++at;
      continue;
    }
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (std::string_view{json}.substr(at).starts_with(word)) {
        json.replace(at, word.size(), fmt::format("[{:{}}]", "", word.size() - 2));
      }
    }
  }
  return json;
}

/// The names of tensors and of their files, in the order of the text.
using WeightMap = std::vector<std::pair<std::string, std::string>>;

WeightMap read_weight_map(std::string_view json, std::string_view path) {
  std::optional<WeightMap> map;
  std::unordered_map<std::string, std::size_t> places;
  const auto take = [&](JsonKeys keys, const JsonValue& value) {
    if (keys.empty() || keys[0] != "weight_map") return;
    if (keys.size() == 1) {
      if (value.kind != Kind::object) {
        throw format_error(path, "its weight_map is not a JSON object");
      }
      map.emplace();
      places.clear();
    } else if (map && keys.size() == 2) {
      const auto [place, is_new] = places.try_emplace(keys[1], map->size());
      if (is_new) map->emplace_back(keys[1], "");
      (*map)[place->second].second = value.text;
    }
  };
  if (const auto fault = read_json(without_non_finite_numbers(json), take)) {
    throw format_error(path, "it " + *fault);
  }
  if (map) return std::move(*map);
  throw format_error(path, "it is JSON with no weight_map, so not the index of a model",
                     "Name the model's folder, its index or a safetensors file");
}

}  // namespace

ShardIndex parse_shard_index(std::string_view json, std::string_view path) {
  ShardIndex index;
  std::unordered_map<std::string, std::size_t> numbers;
  for (auto& [name, file] : read_weight_map(json, path)) {
    const auto [shard, is_new] = numbers.try_emplace(file, index.shards.size());
    if (is_new && !stays_inside(file)) {
      throw format_error(path,
                         fmt::format("it puts the tensor {} in {}, which is no file in its folder",
                                     quote_name(name), quote_name(file)),
                         "A shard's name must be relative, and have no '..'");
    }
    if (is_new) index.shards.push_back(std::move(file));
    index.tensors.push_back({std::move(name), shard->second});
  }
  return index;
}

std::string format_shard_index(const ShardIndex& index, std::uint64_t total_bytes,
                               std::string_view path) {
  std::string json = fmt::format(
      "{{\n  \"metadata\": {{\n    \"total_size\": {}\n  }},\n  \"weight_map\": {{", total_bytes);
  const char* separator = "";
  for (const auto& [name, shard] : index.tensors) {
    json += fmt::format("{}\n    {}: {}", std::exchange(separator, ","), json_string(name),
                        json_string(index.shards[shard]));
  }
  json += "\n  }\n}\n";
  if (json.size() <= ShardIndex::max_size) return json;
  throw save_refusal(path,
                     fmt::format("its index would be too large: {} bytes, with a limit of {}",
                                 json.size(), ShardIndex::max_size),
                     "Use fewer tensors or shorter names");
}

}  // namespace headrace::tensors
