#include <algorithm>
#include <bit>
#include <exception>
#include <filesystem>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/formats/json.hpp"
#include "tensors/formats/pytorch.hpp"
#include "tensors/formats/pytorch/values.hpp"
#include "tensors/formats/pytorch/views.hpp"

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

/// From what Python's `hex` gives. It stays as it is beyond 2,048 bits, where Python may refuse to
/// write a decimal.
std::string big_integer_as_key(std::string_view hex) {
  constexpr std::size_t most_digits = 512;
  const std::string_view digits = hex.substr(hex.find('x') + 1);
  if (digits.size() > most_digits) return std::string{hex};
  std::string decimal = "0";
  for (const char digit : digits) {
    int carry = digit <= '9' ? digit - '0' : digit - 'a' + 10;
    for (std::size_t i = 0; i < decimal.size() || carry > 0; ++i, carry /= 10) {
      if (i == decimal.size()) decimal += '0';
      carry += 16 * (decimal[i] - '0');
      decimal[i] = static_cast<char>('0' + (carry % 10));
    }
  }
  if (hex.starts_with('-')) decimal += '-';
  std::ranges::reverse(decimal);
  return decimal;
}

/// The values that are met more than once have passed their limit.
struct TooManyRepeats : std::exception {};

/// Writes a pickle's values as JSON, and lists the tensors and objects that it meets on the way.
class StructureWriter {
 public:
  StructureWriter(const pickle::Pickle& pickle, const Storages& storages, std::string_view path,
                  std::optional<std::string> key)
      : pickle_{&pickle},
        interpreter_{pickle, path},
        locator_{storages, path},
        path_{path},
        has_key_{key.has_value()},
        name_{std::move(key).value_or("")},
        visits_(pickle.values.size()),
        left_for_repeats_{interpreter_.limit_for_repeats()} {}

  Contents run() && {
    // A structure of null stands for a flat dict.
    const bool is_none = pickle_->root == pickle::none && !has_key_;
    is_none ? emit_tagged("none", "null") : write(pickle_->root, 0);
    contents_.structure.is_flat = is_flat(interpreter_.interpret(pickle_->root));
    return std::move(contents_);
  }

 private:
  using Form = Node::Form;
  enum class Visit : std::uint8_t { never, earlier, given_up };

  /// Once the root has been written.
  [[nodiscard]] bool is_flat(const Node& root) const {
    if (!is_one_of(root.tag, {"dict", "ordered_dict", "default_dict"})) return false;
    for (std::size_t i = 0; i < root.items.size(); i += 2) {
      if (!is_string(root.items[i])) return false;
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

  /// A container that repeats too much is given up for an object. The root is never given up, so
  /// each of its items answers for itself.
  void write(pickle::Id id, std::size_t depth) {
    const bool is_new = visits_[id] == Visit::never;
    if (repeat_end_ || depth == 0 || (!is_new && depth > 1)) return write_counted(id, depth);
    const std::tuple before{contents_.structure.json.size(),
                            contents_.entries.size(),
                            contents_.objects.size(),
                            name_.size(),
                            ancestors_.size(),
                            left_for_repeats_};
    try {
      write_counted(id, depth);
    } catch (const TooManyRepeats&) {
      const auto [json, entries, objects, name, ancestors, left] = before;
      contents_.structure.json.resize(json);
      contents_.entries.resize(entries);
      contents_.objects.resize(objects);
      name_.resize(name);
      ancestors_.resize(ancestors);
      left_for_repeats_ = left;
      repeat_end_.reset();
      if (is_new) visits_[id] = Visit::given_up;
      write_unwritable(id, "which repeats shared values past the limit");
    }
  }

  /// Counts what a value costs if it has been met before.
  void write_counted(pickle::Id id, std::size_t depth) {
    if (visits_[id] == Visit::given_up || (repeat_end_ && interpreter_.spent() > *repeat_end_)) {
      throw TooManyRepeats{};
    }
    const bool is_new = std::exchange(visits_[id], Visit::earlier) == Visit::never;
    if (is_new || repeat_end_) return write_node(id, depth);
    const std::uint64_t end = interpreter_.spent() + left_for_repeats_;
    repeat_end_ = end;
    write_node(id, depth);
    if (interpreter_.spent() > end) throw TooManyRepeats{};
    left_for_repeats_ = end - interpreter_.spent();
    repeat_end_.reset();
  }

  void write_node(pickle::Id id, std::size_t depth) {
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

  void write_container(pickle::Id id, const Node& node, std::size_t depth) {
    if (std::ranges::count(ancestors_, id) > 0) return write_unwritable(id, "which holds itself");
    if (depth >= max_nesting) {
      return write_unwritable(id, fmt::format("nested deeper than the limit of {}", max_nesting));
    }
    const bool is_mapping = node.form == Form::mapping;
    const std::size_t step = is_mapping ? 2 : 1;
    const bool has_keys = is_mapping || node.tag.ends_with("set");
    std::vector<std::string> keys;
    for (std::size_t i = 0; has_keys && i < node.items.size(); i += step) {
      std::optional<std::string> key = key_text(node.items[i], depth + 1);
      if (!key) return write_unwritable(id, "with a tensor as a key, or a key that nests too deep");
      keys.push_back(std::move(*key));
    }
    if (depth == 0 && is_mapping && !has_key_) reserve_names(node, keys);
    ancestors_.push_back(id);
    emit(node.tag.empty() ? "[" : fmt::format(R"({{"{}":[)", node.tag));
    const std::size_t outer_size = name_.size();
    for (std::size_t i = 0; i < node.items.size(); i += step) {
      if (depth > 0 || has_key_) name_ += '.';
      name_ += has_keys ? keys[i / step] : std::to_string(i);
      if (depth == 0) has_string_key_ = is_mapping && is_string(node.items[i]);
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
    if (!node.text.empty()) emit("," + node.text);
    if (!node.tag.empty()) emit("}");
    ancestors_.pop_back();
  }

  [[nodiscard]] bool is_string(pickle::Id id) const {
    return pickle_->values[id].kind == pickle::Kind::string;
  }

  /// As in a save, a string that is a key of the root is no name for a tensor that lies deeper.
  void reserve_names(const Node& root, const std::vector<std::string>& keys) {
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (!is_string(root.items[2 * i])) continue;
      uses_.emplace(keys[i], 1);
      reserved_.insert(keys[i]);
    }
  }

  /// What a key adds to the names below it. Nothing for a value that no structure has as a key.
  std::optional<std::string> key_text(pickle::Id id, std::size_t depth) {
    const Node node = interpreter_.interpret(id);
    const pickle::Value& value = pickle_->values[id];
    if (value.kind == pickle::Kind::null) return "None";
    if (value.kind == pickle::Kind::boolean) return value.number != 0 ? "True" : "False";
    if (value.kind == pickle::Kind::integer) return std::to_string(value.number);
    if (value.kind == pickle::Kind::big_integer) return big_integer_as_key(value.text);
    if (node.key) return base::is_utf8(*node.key) ? *node.key : base::printable(*node.key);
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
    if (depth >= max_nesting) return std::nullopt;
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
      is_plain = is_string(modules.items[i]) &&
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
    if (id != pickle_->root || has_key_) return name_;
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
    const bool is_named = ancestors_.size() == 1 && has_string_key_ && reserved_.erase(name_) > 0;
    const std::string name = is_named ? name_ : unused_name(name_of(id));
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

  /// For a plain value that no structure can hold.
  void write_unwritable(pickle::Id id, std::string_view why) {
    const Node node = interpreter_.interpret(id);
    std::string_view kind = node.tag;
    if (kind.empty()) kind = node.form == Form::sequence ? "list" : "value";
    write_object(id, fmt::format("{} ({})", kind, why));
  }

  void write_object(pickle::Id id, std::string_view class_name) {
    constexpr std::size_t longest = 300;
    const std::string type = base::printable(class_name.substr(0, longest));
    const bool is_root = ancestors_.empty() && !has_key_;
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
  bool has_key_;      // Whether the root is itself a value of a larger structure.
  std::string name_;  // The keys that lead to the value that is being written, joined by dots.
  std::vector<pickle::Id> ancestors_;  // The containers around that value.
  bool has_string_key_ = false;        // Whether the root has a string as the key that leads to it.
  std::unordered_map<std::string, std::size_t> uses_;
  std::unordered_set<std::string> reserved_;
  std::vector<Visit> visits_;
  std::uint64_t left_for_repeats_;
  std::optional<std::uint64_t> repeat_end_;  // Within a repeat, what may be spent by its end.
  std::size_t top_tensors_ = 0;              // Those that are items of the root itself.
  Contents contents_;
};

}  // namespace

Contents describe(const pickle::Pickle& pickle, const Storages& storages, std::string_view path,
                  std::optional<std::string> key) {
  return StructureWriter{pickle, storages, path, std::move(key)}.run();
}

}  // namespace headrace::tensors::pytorch
