#include "tensors/catalog/save_records.hpp"

#include <map>
#include <string>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/formats/json.hpp"
#include "tensors/formats/safetensors.hpp"

namespace headrace::tensors {
namespace {

constexpr std::string_view repeats_key = "headrace.repeats";

/// What the paths of a set's shards have in common: all but the N of "N-of-M".
std::optional<std::string> shard_set_of(const std::filesystem::path& path) {
  std::string name = path.filename();
  const std::size_t end = name.rfind("-of-");
  if (end == std::string::npos || end == 0) return std::nullopt;
  const std::size_t begin = name.find_last_not_of("0123456789", end - 1) + 1;
  if (begin == end) return std::nullopt;
  return path.parent_path() / name.erase(begin, end - begin);
}

bool are_stored_alike(const Catalog& catalog, std::string_view name, std::string_view other_name) {
  const auto first = catalog.numbers.find(name);
  const auto second = catalog.numbers.find(other_name);
  if (first == catalog.numbers.end() || second == catalog.numbers.end()) return false;
  const TensorInfo& one = catalog.tensors[first->second];
  const TensorInfo& other = catalog.tensors[second->second];
  return one.has_checksum && other.has_checksum && one.dtype == other.dtype &&
         one.shape == other.shape &&
         catalog.encodings[first->second].checksum == catalog.encodings[second->second].checksum;
}

}  // namespace

std::optional<Error> find_mixed_saves(const Catalog& catalog) {
  std::map<std::string, std::size_t> first_files;
  for (const auto& [file, mark] : catalog.marks) {
    const auto set = shard_set_of(catalog.paths[file]);
    if (!set || mark == safetensors::no_mark) continue;
    const std::size_t first = first_files.try_emplace(*set, file).first->second;
    if (catalog.marks.at(first) == mark) continue;
    return format_error(
        catalog.paths[file].native(),
        fmt::format("it is a shard of another save than {}",
                    base::quote(catalog.paths[first].filename().native())),
        "Copy all the shards from one save, or turn `verify` off to take them as they are");
  }
  return std::nullopt;
}

void drop_stale_repeats(Catalog& catalog) {
  const auto entry = catalog.metadata.find(repeats_key);
  if (entry == catalog.metadata.end()) return;
  std::string pairs;
  const auto fault = read_json(entry->second, [&](JsonKeys keys, const JsonValue& value) {
    if (keys.size() != 1 || value.kind != JsonValue::Kind::string) return;
    if (!are_stored_alike(catalog, keys[0], value.text)) return;
    pairs += fmt::format(",{}:{}", json_string(keys[0]), json_string(value.text));
  });
  if (fault || pairs.empty()) {
    catalog.metadata.erase(entry);
  } else {
    entry->second = fmt::format("{{{}}}", pairs.substr(1));
  }
}

}  // namespace headrace::tensors
