#include "convert/plain_values.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <utility>
#include <vector>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "output.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/catalog/save_records.hpp"

// The nodes are those of docs/reference/stored-formats.md.
namespace headrace::cli::convert {
namespace {

using Node = nlohmann::json;

constexpr std::array further_fields{"modules", "tensors", "factory", "maxlen"};

/// A list has no tag, and a literal is its own content.
std::pair<std::string_view, const Node&> tag_and_content(const Node& node) {
  if (!node.is_object()) return {"", node};
  for (const auto& [key, content] : node.get_ref<const Node::object_t&>()) {
    if (std::ranges::count(further_fields, key) == 0) return {key, content};
  }
  return {"", node};
}

bool is_mapping(std::string_view tag) {
  return tag.ends_with("dict") || tag == "counter" || tag.ends_with("namespace");
}

/// Whether the value needs no names for its parts.
bool is_single_value(const Node& node) {
  const auto [tag, content] = tag_and_content(node);
  if (tag == "tensor" || tag == "object") return false;
  if (is_mapping(tag)) return content.empty();
  return !content.is_array() || std::ranges::all_of(content, is_single_value);
}

/// Python and C spell a hexadecimal float differently, so the text is made from its value.
std::string float_text(std::string_view hexadecimal) {
  const double value = std::strtod(std::string{hexadecimal}.c_str(), nullptr);
  if (std::isnan(value)) return "nan";
  const std::string text = fmt::format("{}", value == 0 ? 0.0 : value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string text_of(const Node& node) {
  const auto [tag, content] = tag_and_content(node);
  if (is_mapping(tag)) return "{}";
  if (content.is_null()) return "None";
  if (content.is_boolean()) return content.get<bool>() ? "True" : "False";
  if (tag == "int") return content.get<std::string>();
  if (tag == "float") return float_text(content.get<std::string>());
  std::vector<std::string> items;
  if (tag == "complex") {
    for (const auto part : base::split(content.get_ref<const std::string&>(), ' ')) {
      items.push_back(float_text(part));
    }
  } else if (content.is_array()) {
    for (const Node& item : content) items.push_back(text_of(item));
    if (tag.ends_with("set")) std::ranges::sort(items);
  } else {
    items.push_back(content.dump());
  }
  const std::string text = join(items, ", ");
  if (tag.empty()) return content.is_array() ? "[" + text + "]" : text;
  return fmt::format("{}({})", tag == "tuple" ? "" : tag, text);
}

/// Different keys may be spelt alike, such as "a.b" and "b" within "a".
void add_value(PlainValues& values, const std::string& name, const std::string& text) {
  const auto [value, is_new] = values.texts.try_emplace(name, text);
  if (!is_new) value->second.append(" and ").append(text);
}

class StructureWalk {
 public:
  StructureWalk(std::string_view prefix, PlainValues& values) : prefix_{prefix}, values_{&values} {
    if (prefix_.ends_with('.')) prefix_.remove_suffix(1);
  }

  void visit(const Node& node, const std::string& name) {
    const auto [tag, content] = tag_and_content(node);
    if (!name.empty() && !tensors::is_reached_by(prefix_, name)) return;
    if (tag == "object") return add_object(name, content.get<std::string>());
    // The mapping that is taken is no value within itself, even if it is empty.
    if (is_single_value(node) && !(is_mapping(tag) && name == prefix_)) {
      if (name.size() >= prefix_.size()) add_value(*values_, stripped(name), text_of(node));
      return;
    }
    const std::string start = name.empty() ? "" : name + ".";
    for (std::size_t i = 0; content.is_array() && i < content.size(); ++i) {
      if (!is_mapping(tag)) {
        visit(content[i], start + std::to_string(i));
        continue;
      }
      const Node& key = content[i].at(0);
      visit(content[i].at(1), start + (key.is_string() ? key.get<std::string>() : text_of(key)));
    }
  }

 private:
  [[nodiscard]] std::string stripped(const std::string& name) const {
    return prefix_.empty() || name == prefix_ ? name : name.substr(prefix_.size() + 1);
  }

  void add_object(const std::string& name, const std::string& type) {
    add_value(*values_, name.size() > prefix_.size() ? stripped(name) : name, type);
    if (values_->obstacle) return;
    values_->obstacle = {.cause = fmt::format("{} is an object of the class {}",
                                              tensors::quote_name(name), base::quote(type))};
  }

  std::string_view prefix_;
  PlainValues* values_;
};

void add_structure(const std::string& json, std::string_view prefix, PlainValues& values) try {
  const Node record = Node::parse(json);
  const Node& structure = record.at("structure");
  if (!structure.is_null()) StructureWalk{prefix, values}.visit(structure, "");
} catch (const Node::exception&) {
  values.obstacle = {.cause = "its values that are no tensors cannot all be read"};
}

}  // namespace

PlainValues plain_values_of(const Model& model, std::string_view prefix) {
  const tensors::Catalog& catalog = tensors::catalog_of(model);
  PlainValues values;
  const auto record = catalog.metadata.find(tensors::checkpoint_key);
  // A record that nests too deep for the walk is among the losses.
  if (!catalog.losses.empty()) {
    values.obstacle = {.cause = "it loads without " + catalog.losses.front()};
  } else if (record != catalog.metadata.end()) {
    add_structure(record->second, prefix, values);
  }
  for (const auto* const list : {&catalog.objects, &catalog.omissions}) {
    for (const tensors::Omission& omission : *list) {
      if (!tensors::is_reached_by(prefix, omission.name)) continue;
      if (omission.reason.code == ErrorCode::no_tensor) throw Error{omission.reason};
      if (!values.obstacle) values.obstacle = {.cause = omission.reason.cause};
    }
  }
  if (values.obstacle) {
    values.obstacle = {.code = ErrorCode::unsupported,
                       .operation = "compare",
                       .path = catalog.path,
                       .cause = values.obstacle->cause,
                       .hint = "Compare a part of it with --prefix"};
  }
  return values;
}

void add_metadata(const Model& model, PlainValues& values) {
  const auto add = [&](const auto& entry) {
    const auto& [key, value] = entry;
    if (key == "format" || key.starts_with("headrace.")) return;
    add_value(values, "__metadata__." + key, text_of(value));
  };
  std::ranges::for_each(model.metadata(), add);
  std::ranges::for_each(tensors::catalog_of(model).other_metadata, add);
}

}  // namespace headrace::cli::convert
