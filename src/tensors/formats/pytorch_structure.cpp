#include <bit>
#include <filesystem>
#include <unordered_map>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/formats/json.hpp"
#include "tensors/formats/pytorch.hpp"
#include "tensors/formats/pytorch_values.hpp"
#include "tensors/formats/pytorch_views.hpp"

namespace headrace::tensors::pytorch {
namespace {

constexpr std::size_t max_nesting = 64;

/// About the memory that a listed tensor or object takes, beside its name and its shape.
constexpr std::uint64_t bytes_for_a_name = 400;

/// Nothing unless it is UTF-8. Python also writes lone surrogates, as in a path that is not.
std::optional<std::string> python_string_json(std::string_view text) {
  const auto byte_at = [&](std::size_t at) -> unsigned {
    return at < text.size() ? static_cast<unsigned char>(text[at]) : 0U;
  };
  const auto is_surrogate = [&](std::size_t at) {
    return byte_at(at) == 0xed && (byte_at(at + 1) & 0xe0U) == 0xa0 &&
           (byte_at(at + 2) & 0xc0U) == 0x80;
  };
  std::string json = "\"";
  while (true) {
    std::size_t end = 0;
    while (end < text.size() && !is_surrogate(end)) ++end;
    if (!base::is_utf8(text.substr(0, end))) return std::nullopt;
    const std::string quoted = json_string(text.substr(0, end));
    json.append(quoted, 1, quoted.size() - 2);
    if (end == text.size()) return json + '"';
    json += fmt::format("\\ud{:03x}", (byte_at(end + 1) & 63U) << 6 | (byte_at(end + 2) & 63U));
    text.remove_prefix(end + 3);
  }
}

std::optional<unsigned> gpu_named(std::string_view device) {
  constexpr std::string_view prefix = "cuda:";
  if (!device.starts_with(prefix)) return std::nullopt;
  return base::parse_integer<std::uint8_t>(device.substr(prefix.size()));
}

/// Writes a pickle's values as JSON, and lists the tensors and objects that it meets on the way.
class StructureWriter {
 public:
  StructureWriter(const pickle::Pickle& pickle, const Storages& storages, std::string_view path)
      : pickle_{&pickle}, interpreter_{pickle, path}, locator_{storages, path}, path_{path} {}

  Contents run() && {
    write(pickle_->root, 0);
    contents_.structure.is_flat = is_flat(interpreter_.interpret(pickle_->root));
    return std::move(contents_);
  }

 private:
  using Form = Node::Form;

  /// Once the root has been written.
  [[nodiscard]] bool is_flat(const Node& root) const {
    if (root.tag != "dict" && root.tag != "ordered_dict") return false;
    for (std::size_t i = 0; i < root.items.size(); i += 2) {
      if (pickle_->values[root.items[i]].kind != pickle::Kind::string) return false;
    }
    return 2 * top_tensors_ == root.items.size();
  }

  void emit(std::string_view json) {
    interpreter_.spend(json.size());
    contents_.structure.json += json;
  }

  void emit_tagged(std::string_view tag, std::string_view json) {
    emit(tag.empty() ? std::string{json} : fmt::format(R"({{"{}":{}}})", tag, json));
  }

  void write(pickle::Id id, std::size_t depth) {
    const Node node = interpreter_.interpret(id);
    if (depth == 1 && node.form == Form::tensor) ++top_tensors_;
    switch (node.form) {
      case Form::literal: return emit(node.text);
      case Form::text:
        if (const auto json = python_string_json(node.text)) return emit_tagged(node.tag, *json);
        return write_object(id, "builtins.str (not UTF-8)");
      case Form::tensor: return write_tensor(id, node.view);
      case Form::object: return write_object(id, node.text);
      case Form::sequence:
      case Form::mapping: return write_container(id, node, depth);
    }
  }

  void require_shallow(std::size_t depth) const {
    if (depth < max_nesting) return;
    throw format_error(
        path_, fmt::format("a container in it holds itself, or nests deeper than the limit of {}",
                           max_nesting));
  }

  void write_container(pickle::Id id, const Node& node, std::size_t depth) {
    require_shallow(depth);
    const bool is_mapping = node.form == Form::mapping;
    const std::size_t step = is_mapping ? 2 : 1;
    const bool has_keys = is_mapping || node.tag.ends_with("set");
    std::vector<std::string> keys;
    for (std::size_t i = 0; has_keys && i < node.items.size(); i += step) {
      std::optional<std::string> key = key_text(node.items[i], depth + 1);
      if (!key) return write_object(id, fmt::format("{} (with a tensor as a key)", node.tag));
      keys.push_back(std::move(*key));
    }
    emit(node.tag.empty() ? "[" : fmt::format(R"({{"{}":[)", node.tag));
    const std::size_t outer_size = name_.size();
    for (std::size_t i = 0; i < node.items.size(); i += step) {
      if (depth > 0) name_ += '.';
      name_ += has_keys ? keys[i / step] : std::to_string(i);
      if (i > 0) emit(",");
      if (is_mapping) emit("[");
      write(node.items[i], depth + 1);
      if (is_mapping) {
        emit(",");
        write(node.items[i + 1], depth + 1);
        emit("]");
      }
      name_.resize(outer_size);
    }
    emit("]");
    if (node.modules != pickle::none) write_modules(node.modules, depth + 1);
    if (!node.tag.empty()) emit("}");
  }

  /// What a key adds to the names below it. Nothing for a value that no structure has as a key.
  std::optional<std::string> key_text(pickle::Id id, std::size_t depth) {
    const Node node = interpreter_.interpret(id);
    const pickle::Value& value = pickle_->values[id];
    if (value.kind == pickle::Kind::null) return "None";
    if (value.kind == pickle::Kind::boolean) return value.number != 0 ? "True" : "False";
    if (value.kind == pickle::Kind::integer) return std::to_string(value.number);
    if (value.kind == pickle::Kind::real) {
      const std::string text = fmt::format("{}", std::bit_cast<double>(value.number));
      return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
    }
    if (node.tag == "torch_dtype") return "torch." + node.text;
    if (node.form == Form::object || (node.form == Form::text && node.tag != "bytearray")) {
      return base::is_utf8(node.text) ? node.text : base::printable(node.text);
    }
    if (node.tag != "tuple" && node.tag != "frozenset" && node.tag != "torch_size") {
      return std::nullopt;
    }
    require_shallow(depth);
    std::string joined;
    for (std::size_t i = 0; i < node.items.size(); ++i) {
      const auto part = key_text(node.items[i], depth + 1);
      if (!part) return std::nullopt;
      joined.append(i == 0 ? "" : ".").append(*part);
    }
    return joined;
  }

  /// Leaves out a `_metadata` that is not a mapping from names to mappings of plain values.
  void write_modules(pickle::Id id, std::size_t depth) {
    const Node modules = interpreter_.interpret(id);
    if (modules.form != Form::mapping || interpreter_.holds_storage(id)) return;
    const std::size_t start = contents_.structure.json.size();
    const std::size_t objects = contents_.objects.size();
    emit(R"(,"modules":{)");
    bool is_plain = true;
    for (std::size_t i = 0; is_plain && i < modules.items.size(); i += 2) {
      if (i > 0) emit(",");
      write(modules.items[i], depth);
      emit(":");
      write(modules.items[i + 1], depth);
      is_plain = pickle_->values[modules.items[i]].kind == pickle::Kind::string &&
                 interpreter_.interpret(modules.items[i + 1]).form == Form::mapping &&
                 contents_.objects.size() == objects;
    }
    emit("}");
    if (is_plain) return;
    contents_.structure.json.resize(start);
    contents_.objects.resize(objects);
  }

  /// A value that is the whole file is named after it, as the array of a `.npy` file is.
  [[nodiscard]] std::string name_of(pickle::Id id) const {
    if (id != pickle_->root) return name_;
    return base::printable(std::filesystem::path{path_}.stem().native());
  }

  std::string unused_name(const std::string& wanted) {
    std::string name = wanted;
    std::size_t& uses = uses_[wanted];
    while (++uses > 1) {
      name = fmt::format("{}#{}", wanted, uses);
      interpreter_.spend(name.size());
      if (uses_.try_emplace(name, 1).second) break;
    }
    return name;
  }

  void write_tensor(pickle::Id id, const View& view) {
    interpreter_.spend(bytes_for_a_name + name_.size());
    const std::string name = unused_name(name_of(id));
    std::variant<Entry, Obstacle> located = locator_.locate(view, name);
    if (const auto* const obstacle = std::get_if<Obstacle>(&located)) {
      return write_object(id, fmt::format("torch.Tensor ({})", obstacle->description));
    }
    contents_.entries.push_back(std::get<Entry>(std::move(located)));
    Structure& structure = contents_.structure;
    if (auto order = axis_order_of(view); !order.empty()) {
      structure.axis_orders[name] = std::move(order);
    }
    if (const auto gpu = gpu_named(view.storage.device)) structure.gpus[name] = *gpu;
    emit_tagged("tensor", json_string(name));
  }

  void write_object(pickle::Id id, std::string_view class_name) {
    constexpr std::size_t longest = 300;
    const std::string type = base::printable(class_name.substr(0, longest));
    const bool is_root = id == pickle_->root;
    ErrorDetails reason{
        .code = ErrorCode::unsupported,
        .operation = "load",
        .path = std::string{path_},
        .cause = fmt::format("{} is an object of the class '{}', which Headrace does not rebuild",
                             is_root ? "it" : quote_name(name_), type),
        .hint = is_root ? "If you trust it, open it with torch.load, and save its state_dict()"
                        : "Take another part of the file with prefix= or --prefix, or tensors "
                          "with names="};
    interpreter_.spend(bytes_for_a_name + name_.size() + path_.size() + reason.cause.size());
    if (is_root) throw Error{std::move(reason)};
    contents_.objects.push_back({name_, std::move(reason), interpreter_.holds_storage(id)});
    emit_tagged("object", json_string(type));
  }

  const pickle::Pickle* pickle_;
  Interpreter interpreter_;
  ViewLocator locator_;
  std::string_view path_;
  std::string name_;  // The keys that lead to the value that is being written, joined by dots.
  std::unordered_map<std::string, std::size_t> uses_;
  std::size_t top_tensors_ = 0;  // Those that are items of the root itself.
  Contents contents_;
};

}  // namespace

Contents describe(const pickle::Pickle& pickle, const Storages& storages, std::string_view path) {
  return StructureWriter{pickle, storages, path}.run();
}

}  // namespace headrace::tensors::pytorch
