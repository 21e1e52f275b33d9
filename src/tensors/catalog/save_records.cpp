#include "tensors/catalog/save_records.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <tuple>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/formats/json.hpp"
#include "tensors/formats/safetensors.hpp"

namespace headrace::tensors {
namespace {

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

/// Python escapes a lone surrogate, as in a path that is not UTF-8, and the parser refuses that. No
/// tensor's name has one, so any other character can take its place.
std::string without_lone_surrogates(std::string json) {
  const auto has_escape = [&](std::size_t at, std::string_view third_digits) {
    return at + 6 <= json.size() && json.compare(at, 3, "\\ud") == 0 &&
           third_digits.find(json[at + 3]) != std::string_view::npos;
  };
  for (std::size_t at = json.find('\\'); at < json.size(); at = json.find('\\', at + 2)) {
    if (has_escape(at, "89ab") && has_escape(at + 6, "cdef")) {
      at += 6;
    } else if (has_escape(at, "89abcdef")) {
      json.replace(at, 6, "\\ufffd");
    }
  }
  return json;
}

/// The first record of a name counts.
using TiedNames = std::set<std::string>;

/// For names that are not stored. Gives whether the checkpoint is nested.
bool add_checkpoint_ties(Catalog& catalog, const std::string& json, TiedNames& seen) {
  constexpr std::size_t max_depth = 512;  // Each of a checkpoint's 64 levels takes three of JSON.
  const std::size_t earlier_ties = catalog.ties.size();
  std::uint64_t version = 0;
  bool is_nested = false;
  const auto visit = [&](JsonKeys keys, const JsonValue& value) {
    if (keys.size() == 1 && keys[0] == "version") version = value.natural;
    if (keys.size() == 1 && keys[0] == "structure") is_nested = value.kind != JsonValue::Kind::null;
    if (keys.size() == 2 && keys[0] == "ties" && value.kind == JsonValue::Kind::string &&
        catalog.numbers.contains(value.text) && !catalog.numbers.contains(keys[1]) &&
        seen.insert(keys[1]).second) {
      catalog.ties.push_back({keys[1], std::string{value.text}});
    }
  };
  const auto fault = read_json(without_lone_surrogates(json), visit, max_depth);
  if (!fault && version >= 1 && version <= 3) return is_nested;
  catalog.ties.resize(earlier_ties);
  catalog.losses.push_back("any tied names: its headrace.checkpoint " +
                           fault.value_or("is of a version that needs a later Headrace"));
  return false;
}

/// A repeat is stored too, so a fault in this list loses no tensor.
void add_repeats(Catalog& catalog, const std::string& json, TiedNames& seen) {
  std::ignore = read_json(json, [&](JsonKeys keys, const JsonValue& value) {
    if (keys.size() == 1 && value.kind == JsonValue::Kind::string &&
        are_stored_alike(catalog, keys[0], value.text) && seen.insert(keys[0]).second) {
      catalog.ties.push_back({keys[0], std::string{value.text}});
    }
  });
}

void tie_identical_views(Catalog& catalog) {
  using View = std::tuple<std::size_t, std::uint64_t, DType, const Shape&,
                          const std::vector<std::uint64_t>&>;
  std::map<View, const TensorInfo*> firsts;
  for (std::size_t i = 0; i < catalog.tensors.size(); ++i) {
    const TensorInfo& tensor = catalog.tensors[i];
    if (tensor.bytes == 0) continue;
    const auto [first, is_first] = firsts.try_emplace(
        {tensor.file, tensor.offset, tensor.dtype, tensor.shape, catalog.encodings[i].strides},
        &tensor);
    if (!is_first) catalog.ties.push_back({tensor.name, first->second->name});
  }
}

void append_item(std::string& list, std::string_view item) {
  list.append(list.empty() ? "" : ",").append(item);
}

/// Several files load as a flat dict, which needs a node only for the sake of its axis orders.
std::string structure_of(Catalog& catalog, bool has_axis_orders) {
  if (catalog.structures.size() == 1) return std::move(catalog.structures.front().json);
  if (!std::ranges::all_of(catalog.structures, &pytorch::Structure::is_flat)) {
    catalog.losses.emplace_back(
        "the structure of its files, and their values that are no tensors: load a file by itself "
        "for those");
  }
  if (!has_axis_orders) return "null";
  std::string pairs;
  for (const TensorInfo& tensor : catalog.tensors) {
    append_item(pairs, fmt::format(R"([{0},{{"tensor":{0}}}])", json_string(tensor.name)));
  }
  return fmt::format(R"({{"dict":[{}]}})", pairs);
}

}  // namespace

void add_pytorch_records(Catalog& catalog) {
  tie_identical_views(catalog);
  std::string orders;
  std::string devices;
  for (const TensorInfo& tensor : catalog.tensors) {
    const pytorch::Structure& file = catalog.structures[tensor.file];
    if (const auto order = file.axis_orders.find(tensor.name); order != file.axis_orders.end()) {
      append_item(orders, json_string(tensor.name) + ":" + format_shape(order->second));
    }
    if (const auto gpu = file.gpus.find(tensor.name); gpu != file.gpus.end()) {
      append_item(devices, fmt::format(R"({}:"cuda:{}")", json_string(tensor.name), gpu->second));
    }
  }
  catalog.metadata[checkpoint_key] =
      fmt::format(R"({{"version":3,"structure":{},"modules":null,"ties":{{}},)"
                  R"("axis_orders":{{{}}},"device":"host","elsewhere":{{{}}}}})",
                  structure_of(catalog, !orders.empty()), orders, devices);
}

std::optional<Error> find_mixed_saves(const Catalog& catalog) {
  std::map<std::tuple<std::filesystem::path, std::string, std::uint64_t>, std::size_t> first_files;
  for (std::size_t file = 0; file < catalog.paths.size(); ++file) {
    const std::filesystem::path& path = catalog.paths[file];
    const auto name = parse_model_name(path.filename().native());
    const bool is_shard = name && name->role == ModelName::Role::shard;
    if (!is_shard || catalog.marks[file] == safetensors::no_mark) continue;
    const std::size_t first =
        first_files.try_emplace({path.parent_path(), name->model, name->count}, file).first->second;
    if (catalog.marks[first] == catalog.marks[file]) continue;
    return format_error(
        path.native(),
        fmt::format("it is a shard of another save than {}",
                    base::quote(catalog.paths[first].filename().native())),
        "Copy all the shards from one save, or turn `verify` off to take them as they are");
  }
  return std::nullopt;
}

void add_ties(Catalog& catalog) {
  TiedNames seen;
  const auto add_record = [&](std::string_view key, const std::string& json) {
    if (key == repeats_key) add_repeats(catalog, json, seen);
    return key == checkpoint_key && add_checkpoint_ties(catalog, json, seen);
  };
  for (const auto& [key, json] : catalog.metadata) add_record(key, json);
  bool loses_structure = false;
  for (const auto& [key, json] : catalog.other_metadata) loses_structure |= add_record(key, json);
  if (loses_structure) {
    catalog.losses.emplace_back(
        "the structure of a checkpoint in a later file, and its values that are no tensors: load "
        "that file by itself for those");
  }
  for (const Tie& tie : catalog.ties) catalog.numbers.emplace(tie.name, catalog.numbers.at(tie.to));
}

}  // namespace headrace::tensors
