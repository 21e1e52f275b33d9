#include "tensors/formats/shard_index.hpp"

#include <algorithm>
#include <map>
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

}  // namespace

ShardIndex parse_shard_index(std::string_view json, std::string_view path) {
  ShardIndex index;
  std::map<std::string, std::size_t, std::less<>> numbers;
  bool has_map = false;
  const auto fault = read_json(json, [&](JsonKeys keys, const JsonValue& value) {
    if (keys.empty() || keys[0] != "weight_map") return;
    if (keys.size() == 1) {
      if (value.kind == Kind::object && !std::exchange(has_map, true)) return;
      throw format_error(path, "its weight_map is not one JSON object");
    }
    auto shard = numbers.find(value.text);
    if (shard == numbers.end()) {
      if (!stays_inside(value.text)) {
        throw format_error(
            path,
            fmt::format("it puts the tensor {} in {}, which is no file in its folder",
                        quote_name(keys[1]), quote_name(value.text)),
            "A shard's name must be relative, and have no '..'");
      }
      shard = numbers.emplace(value.text, index.shards.size()).first;
      index.shards.emplace_back(value.text);
    }
    index.tensors.push_back({keys[1], shard->second});
  });
  if (fault) throw format_error(path, "it " + *fault);
  if (!has_map) {
    throw format_error(path, "it is JSON with no weight_map, so not the index of a model",
                       "Name the model's folder, its index or a safetensors file");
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
