#include "tensors/formats/pytorch/values.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/dtype_table.hpp"
#include "tensors/formats/entry.hpp"

namespace headrace::tensors::pytorch {
namespace {

using pickle::Id;
using pickle::Kind;
using pickle::Value;
using Form = Node::Form;

// A pickle's shared values may expand to a fixed amount, and in proportion to its size. All the
// work on it may take a few times as much, since a value is given up only once it has passed that.
constexpr std::uint64_t free_expansion = 8'000'000;
constexpr std::uint64_t expansion_ratio = 64;
constexpr std::uint64_t work_ratio = 4;
constexpr std::uint64_t max_expansion = 500'000'000;
constexpr std::uint64_t bytes_for_a_value = 32;

struct StorageClass {
  std::string_view name;
  std::string_view dtype;
  std::uint64_t item_size;
};

constexpr auto storage_classes = std::to_array<StorageClass>({
    {"UntypedStorage", "uint8", 1},
    {"BoolStorage", "bool", 1},
    {"ByteStorage", "uint8", 1},
    {"CharStorage", "int8", 1},
    {"ShortStorage", "int16", 2},
    {"IntStorage", "int32", 4},
    {"LongStorage", "int64", 8},
    {"HalfStorage", "float16", 2},
    {"BFloat16Storage", "bfloat16", 2},
    {"FloatStorage", "float32", 4},
    {"DoubleStorage", "float64", 8},
    {"ComplexFloatStorage", "complex64", 8},
    {"ComplexDoubleStorage", "complex128", 16},
    {"QInt8Storage", "", 1},
    {"QUInt8Storage", "", 1},
    {"QUInt4x2Storage", "", 1},
    {"QUInt2x4Storage", "", 1},
    {"QInt32Storage", "", 4},
});

constexpr std::string_view torch_prefix = "torch.";

std::string_view last_word_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

Node object_node(std::string_view name) {
  return {.form = Form::object, .text = std::string{name}};
}

Node text_node(std::string_view tag, std::string text) {
  return {.form = Form::text, .tag = tag, .text = std::move(text)};
}

Node literal_node(std::string json) { return {.form = Form::literal, .text = std::move(json)}; }

Node integer_node(std::int64_t number) {
  constexpr std::int64_t exact_in_json = std::int64_t{1} << 53;
  return number > -exact_in_json && number < exact_in_json
             ? literal_node(std::to_string(number))
             : text_node("int", fmt::format("{:#x}", number));
}

std::string hex_float(const Value& real) {
  return fmt::format("{:a}", std::bit_cast<double>(real.number));
}

/// Of PyTorch's globals, only its types are values.
Node global_node(std::string_view name) {
  if (!name.starts_with(torch_prefix)) return object_node(name);
  const std::string_view type = name.substr(torch_prefix.size());
  const auto dtype = find_dtype(&DTypeTraits::name, type);
  const bool is_dtype =
      (dtype && traits_of(*dtype).number) ||
      is_one_of(type, {"float4_e2m1fn_x2", "complex32", "qint8", "quint8", "qint32", "quint4x2"});
  return is_dtype ? text_node("torch_dtype", std::string{type}) : object_node(name);
}

/// Protocol 2 has no bytes, and writes each as the character of that number.
std::optional<std::string> to_latin1(std::string_view utf8) {
  if (!base::is_utf8(utf8)) return std::nullopt;
  std::string bytes;
  for (std::size_t at = 0; at < utf8.size(); ++at) {
    unsigned code = static_cast<unsigned char>(utf8[at]);
    if (code > 0xc3) return std::nullopt;
    if (code >= 0x80) code = (code & 3U) << 6 | (static_cast<unsigned char>(utf8[++at]) & 63U);
    bytes += static_cast<char>(code);
  }
  return bytes;
}

}  // namespace

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

std::string to_base64(std::string_view bytes) {
  constexpr std::string_view letters =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 3) {
    const std::string_view group = bytes.substr(at, 3);
    std::uint32_t bits = 0;
    for (std::size_t i = 0; i < 3; ++i) {
      bits = bits << 8 | (i < group.size() ? static_cast<unsigned char>(group[i]) : 0U);
    }
    for (std::size_t i = 0; i < 4; ++i) {
      text += i <= group.size() ? letters[(bits >> (18 - (6 * i))) & 63U] : '=';
    }
  }
  return text;
}

Interpreter::Interpreter(const pickle::Pickle& pickle, std::string_view path)
    : pickle_{&pickle},
      path_{path},
      limit_{
          std::min(work_ratio * (free_expansion + (expansion_ratio * pickle.size)), max_expansion)},
      is_searched_(pickle.values.size()) {}

std::uint64_t Interpreter::limit_for_repeats() const noexcept { return limit_ / work_ratio; }

void Interpreter::spend(std::uint64_t bytes) {
  spent_ += bytes;
  if (spent_ <= limit_) return;
  throw format_error(
      path_,
      fmt::format("its pickle of {} bytes expands past the limit of {}", pickle_->size, limit_),
      "Save it with fewer values, or fewer references to the same ones");
}

const Value& Interpreter::at(Id id) {
  const Value& value = pickle_->values[id];
  spend(bytes_for_a_value + value.text.size() + value.items.size());
  return value;
}

// The legacy format puts a module's class in a reference, beside its source code.
std::string_view Interpreter::global_at(Id id) {
  const Value* value = &at(id);
  if (value->kind == Kind::persistent) {
    const Ids fields = at(value->arguments).items;
    if (fields.size() > 1 && string_at(fields[0]) == "module") value = &at(fields[1]);
  }
  return value->kind == Kind::global ? std::string_view{value->text} : "";
}

std::optional<std::string_view> Interpreter::string_at(Id id) {
  const Value& value = at(id);
  if (value.kind != Kind::string) return std::nullopt;
  return value.text;
}

std::optional<std::uint64_t> Interpreter::natural_at(Id id) {
  const Value& value = at(id);
  if (value.kind != Kind::integer || value.number < 0) return std::nullopt;
  return static_cast<std::uint64_t>(value.number);
}

std::optional<Shape> Interpreter::naturals_at(Id id) {
  const Value* value = &at(id);
  if (value->kind == Kind::call && global_at(value->callee) == "torch.Size") {
    const Ids arguments = at(value->arguments).items;
    if (arguments.size() == 1) value = &at(arguments[0]);
  }
  if (value->kind != Kind::tuple && value->kind != Kind::list) return std::nullopt;
  Shape naturals;
  for (const Id item : value->items) {
    const auto natural = natural_at(item);
    if (!natural) return std::nullopt;
    naturals.push_back(*natural);
  }
  return naturals;
}

std::optional<std::string> Interpreter::bytes_at(Id id) {
  const Value& value = at(id);
  if (value.kind == Kind::bytes) return value.text;
  if (value.kind != Kind::call) return std::nullopt;
  const std::string_view name = global_at(value.callee);
  const Ids arguments = at(value.arguments).items;
  if (name == "builtins.bytes" && arguments.empty()) return "";
  if (name != "_codecs.encode" || arguments.size() != 2 || string_at(arguments[1]) != "latin1") {
    return std::nullopt;
  }
  const auto text = string_at(arguments[0]);
  return text ? to_latin1(*text) : std::nullopt;
}

// Many classes are made by a helper, whose first argument is the class.
std::string Interpreter::class_of(const Value& call) {
  const std::string_view name = global_at(call.callee);
  const Ids arguments = at(call.arguments).items;
  const bool is_helper = is_one_of(last_word_of(name), {"_reconstructor", "_reconstruct"});
  if (is_helper && !arguments.empty()) return std::string{global_at(arguments[0])};
  return name.empty() ? "builtins.object" : std::string{name};
}

std::optional<StorageReference> Interpreter::storage_of(Id id) {
  const Value& value = at(id);
  if (value.kind != Kind::persistent) return std::nullopt;
  const Ids fields = at(value.arguments).items;
  if (fields.size() < 5 || string_at(fields[0]) != "storage") return std::nullopt;
  const std::string_view name = global_at(fields[1]);
  const auto* const type =
      std::ranges::find(storage_classes, last_word_of(name), &StorageClass::name);
  const auto key = string_at(fields[2]);
  const auto count = natural_at(fields[4]);
  std::optional<std::uint64_t> first = 0;
  if (fields.size() > 5 && fields[5] != pickle::none) {
    const Ids part = at(fields[5]).items;
    first = part.size() == 3 ? natural_at(part[1]) : std::nullopt;
  }
  if (!name.starts_with(torch_prefix) || type == storage_classes.end() || !key || !count ||
      !first) {
    return std::nullopt;
  }
  return StorageReference{*key,   type->dtype, type->item_size,
                          *count, *first,      string_at(fields[3]).value_or("")};
}

bool Interpreter::holds_storage(Id id) {
  std::vector<Id> found;
  const auto add = [&](Id next) {
    if (!is_searched_[next]) found.push_back(next);
    is_searched_[next] = true;
  };
  add(id);
  for (std::size_t next = 0; next < found.size(); ++next) {
    const Value& value = at(found[next]);
    if (value.kind == Kind::persistent && storage_of(found[next])) {
      for (const Id each : found) is_searched_[each] = false;
      return true;
    }
    for (const Id each : {value.callee, value.arguments, value.state}) add(each);
    for (const Id each : value.items) add(each);
  }
  return false;
}

Node Interpreter::interpret(Id id) {
  const Value& value = at(id);
  const auto container = [&](Form form, std::string_view tag) {
    return Node{.form = form, .tag = tag, .items = value.items};
  };
  switch (value.kind) {
    case Kind::null: return literal_node("null");
    case Kind::boolean: return literal_node(value.number != 0 ? "true" : "false");
    case Kind::integer: return integer_node(value.number);
    case Kind::big_integer: return text_node("int", value.text);
    case Kind::real: return text_node("float", hex_float(value));
    case Kind::string: return text_node("", value.text);
    case Kind::bytes: return text_node("bytes", to_base64(value.text));
    case Kind::bytearray: return text_node("bytearray", to_base64(value.text));
    case Kind::tuple: return container(Form::sequence, "tuple");
    case Kind::list: return container(Form::sequence, "");
    case Kind::set: return container(Form::sequence, "set");
    case Kind::frozenset: return container(Form::sequence, "frozenset");
    case Kind::dict: return container(Form::mapping, "dict");
    case Kind::global: return global_node(value.text);
    case Kind::persistent: return object_node(storage_of(id) ? "torch.Storage" : global_at(id));
    case Kind::call: break;
  }
  if (auto tensor = as_tensor(value)) return std::move(*tensor);
  const std::string name = class_of(value);
  const Ids arguments = at(value.arguments).items;
  if (auto node = as_container(name, value, arguments)) return std::move(*node);
  if (auto node = as_numpy(value, arguments)) return std::move(*node);
  // Whatever is added to a value after its making would be lost.
  if (value.state != pickle::none || !value.items.empty()) return object_node(name);
  if (const auto bytes = bytes_at(id)) return text_node("bytes", to_base64(*bytes));
  if (auto node = as_scalar(name, arguments)) return std::move(*node);
  return as_path(name, arguments).value_or(object_node(name));
}

// A parameter, or a tensor with attributes, is a call around the one that makes the tensor.
std::optional<Node> Interpreter::as_tensor(const Value& call) {
  constexpr int most_calls = 4;
  if (call.state != pickle::none) return std::nullopt;
  std::string_view name = global_at(call.callee);
  Ids arguments = at(call.arguments).items;
  for (int calls = 0; calls < most_calls && name.starts_with("torch._"); ++calls) {
    const std::string_view function = last_word_of(name);
    if (function.starts_with("_rebuild_parameter") && !arguments.empty()) {
      const Value& data = at(arguments[0]);
      if (data.kind != Kind::call || data.state != pickle::none) return std::nullopt;
      name = global_at(data.callee);
      arguments = at(data.arguments).items;
    } else if (function.starts_with("_rebuild_from_type") && arguments.size() == 4) {
      const std::string_view type = global_at(arguments[1]);
      if (!is_one_of(type, {"torch.Tensor", "torch.nn.parameter.Parameter"})) {
        return object_node(type);
      }
      name = global_at(arguments[0]);
      arguments = at(arguments[2]).items;
    } else {
      return as_view(function, arguments);
    }
  }
  return std::nullopt;
}

std::optional<Node> Interpreter::as_view(std::string_view function, Ids arguments) {
  if (function == "_rebuild_sparse_tensor") return object_node("torch.Tensor (sparse)");
  if (function == "_rebuild_qtensor") return object_node("torch.Tensor (quantised)");
  if (function == "_rebuild_meta_tensor_no_storage") return object_node("torch.Tensor (meta)");
  if (!is_one_of(function, {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"})) {
    return std::nullopt;
  }
  const auto malformed = [&] { return format_error(path_, "its pickle has a malformed tensor"); };
  // The arguments are the storage, offset, shape, strides, requires_grad, hooks, in version 3 the
  // type, and perhaps flags.
  const bool has_dtype = function.ends_with("_v3");
  if (arguments.size() < (has_dtype ? 7U : 4U)) throw malformed();
  const auto storage = storage_of(arguments[0]);
  const auto first = natural_at(arguments[1]);
  auto shape = naturals_at(arguments[2]);
  auto strides = naturals_at(arguments[3]);
  if (!storage || !first || !shape || !strides || shape->size() != strides->size()) {
    throw malformed();
  }
  // Such a tensor's values are not those that are stored.
  const std::size_t flags = has_dtype ? 7 : 6;
  if (arguments.size() > flags && !at(arguments[flags]).items.empty()) {
    return object_node("torch.Tensor (lazily conjugated or negated)");
  }
  const std::string_view dtype = has_dtype ? last_word_of(global_at(arguments[6])) : storage->dtype;
  return Node{.form = Form::tensor,
              .view = {*storage, dtype, *first, std::move(*shape), std::move(*strides)}};
}

std::optional<Node> Interpreter::as_scalar(std::string_view name, Ids arguments) {
  if (name == "builtins.bytearray" && arguments.size() <= 1) {
    const auto bytes = arguments.empty() ? std::optional<std::string>{""} : bytes_at(arguments[0]);
    if (bytes) return text_node("bytearray", to_base64(*bytes));
  }
  if (name == "builtins.complex" && arguments.size() == 2) {
    const Value& real = at(arguments[0]);
    const Value& imaginary = at(arguments[1]);
    if (real.kind != Kind::real || imaginary.kind != Kind::real) return std::nullopt;
    return text_node("complex", hex_float(real) + " " + hex_float(imaginary));
  }
  if (name == "torch.device" && (arguments.size() == 1 || arguments.size() == 2)) {
    const auto type = string_at(arguments[0]);
    if (type && arguments.size() == 1) return text_node("torch_device", std::string{*type});
    const auto index = natural_at(arguments.back());
    if (type && index) return text_node("torch_device", fmt::format("{}:{}", *type, *index));
  }
  return std::nullopt;
}

std::optional<Node> Interpreter::as_path(std::string_view name, Ids arguments) {
  const std::string_view type = last_word_of(name);
  const bool is_windows = is_one_of(type, {"WindowsPath", "PureWindowsPath"});
  const bool is_posix = is_one_of(type, {"PosixPath", "PurePosixPath"});
  if (!name.starts_with("pathlib.") || !(is_windows || is_posix)) return std::nullopt;
  const std::string_view separators = is_windows ? "\\/:" : "/";
  std::string text;
  for (const Id id : arguments) {
    const auto part = string_at(id);
    if (!part) return std::nullopt;
    if (!is_windows && part->starts_with('/')) text.clear();
    if (!text.empty() && separators.find(text.back()) == std::string_view::npos) text += '/';
    text += *part;
  }
  const std::string_view posix_tag = type == "PosixPath" ? "path" : "posix_path";
  return text_node(is_windows ? "windows_path" : posix_tag, std::move(text));
}

std::map<std::string_view, StorageReference> storage_references(const pickle::Pickle& pickle,
                                                                std::string_view path) {
  Interpreter interpreter{pickle, path};
  std::map<std::string_view, StorageReference> references;
  for (Id id = 0; id < pickle.values.size(); ++id) {
    if (pickle.values[id].kind != Kind::persistent) continue;
    if (const auto found = interpreter.storage_of(id)) references.emplace(found->key, *found);
  }
  return references;
}

}  // namespace headrace::tensors::pytorch
