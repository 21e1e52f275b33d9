// NumPy's arrays and scalars, whose bytes lie in the pickle itself.

#include <algorithm>
#include <numeric>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/formats/npy_types.hpp"
#include "tensors/formats/pytorch/values.hpp"

namespace headrace::tensors::pytorch {
namespace {

/// NumPy 2 has the functions of `numpy.core` in `numpy._core`.
bool is_numpy_function(std::string_view name, std::string_view function) {
  return name == fmt::format("numpy.core.{}", function) ||
         name == fmt::format("numpy._core.{}", function);
}

Shape ascending_axes(std::size_t rank) {
  Shape axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

/// From little-endian UTF-32. Nothing for a number that is no character.
std::optional<std::string> utf8_from_utf32(std::string_view bytes) {
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 4) {
    const std::uint64_t code = little_endian_at(bytes, at, 4);
    if (code > 0x10ffff) return std::nullopt;
    unsigned tail = 0;
    for (const unsigned first : {0x80U, 0x800U, 0x10000U}) tail += code >= first ? 1 : 0;
    text += static_cast<char>(tail == 0 ? code : (0xff80U >> tail) | (code >> (6 * tail)));
    while (tail-- > 0) text += static_cast<char>(0x80U | ((code >> (6 * tail)) & 63U));
  }
  return text;
}

/// What Python's `str` gives for an integer, a boolean or a string. Others go by their bytes.
std::optional<std::string> scalar_as_key(std::string_view type, std::string bytes) {
  const char kind = type[1];
  if (type.starts_with('>')) return to_base64(bytes);  // NumPy writes scalars in the host's order.
  if (kind == 'U') return utf8_from_utf32(bytes);
  if (kind == 'b') return bytes[0] != 0 ? "True" : "False";
  if (kind == 'u') return std::to_string(little_endian_at(bytes, 0, bytes.size()));
  if (kind != 'i') return to_base64(bytes);
  bytes.resize(8, static_cast<unsigned char>(bytes.back()) >= 0x80 ? '\xff' : '\0');
  return std::to_string(static_cast<std::int64_t>(little_endian_at(bytes, 0, 8)));
}

}  // namespace

// The first argument is a code such as "f8". The state starts with a version and the byte order.
std::optional<std::string> Interpreter::numpy_type_at(pickle::Id id) {
  const pickle::Value& call = at(id);
  if (call.kind != pickle::Kind::call || global_at(call.callee) != "numpy.dtype") return {};
  const Ids arguments = at(call.arguments).items;
  const Ids state = at(call.state).items;
  constexpr std::size_t fields_without_metadata = 8;
  if (arguments.empty() || state.size() != fields_without_metadata) return {};
  const std::string_view code = string_at(arguments[0]).value_or("");
  const std::string_view order = string_at(state[1]).value_or("");
  if (code.find_first_of("biufcSU") != 0 || !base::parse_integer<std::uint16_t>(code.substr(1)) ||
      (order != "<" && order != ">" && order != "|")) {
    return {};
  }
  std::string type = fmt::format("{}{}", order, code);
  const auto element = npy::parse_type(type);
  const bool is_text = code.find_first_of("SU") == 0;
  if (!element || (!is_text && element->dtype == DType::opaque)) return {};
  return type;
}

std::optional<Node> Interpreter::as_numpy(const pickle::Value& call, Ids arguments) {
  const std::string_view name = global_at(call.callee);
  const Ids state = at(call.state).items;
  if (!name.starts_with("numpy.") || !call.items.empty()) return std::nullopt;
  if (is_numpy_function(name, "multiarray.scalar") && arguments.size() == 2 && state.empty()) {
    return numpy_node({.type = arguments[0], .bytes = arguments[1], .is_scalar = true});
  }
  NumpyFields fields;
  std::optional<Shape> shape;
  std::optional<Shape> axes;
  bool is_fortran_order = false;
  if (is_numpy_function(name, "multiarray._reconstruct") && state.size() == 5 &&
      class_of(call) == "numpy.ndarray") {
    // The state is a version, the shape, the type, whether it is in Fortran order, and the bytes.
    fields = {.type = state[2], .bytes = state[4]};
    shape = naturals_at(state[1]);
    is_fortran_order = at(state[3]).number != 0;
  } else if (is_numpy_function(name, "numeric._frombuffer") && arguments.size() >= 4 &&
             state.empty()) {
    // Protocol 5 passes the bytes, the type, the shape, the order, and for "K" a transposition.
    fields = {.type = arguments[1], .bytes = arguments[0]};
    shape = naturals_at(arguments[2]);
    is_fortran_order = string_at(arguments[3]) == "F";
    if (arguments.size() > 4) axes = naturals_at(arguments[4]);
  }
  if (!shape || shape->size() > max_rank) return std::nullopt;
  fields.shape = std::move(*shape);
  fields.axes = axes.value_or(ascending_axes(fields.shape.size()));
  if (!std::ranges::is_permutation(fields.axes, ascending_axes(fields.shape.size()))) return {};
  if (is_fortran_order) {
    std::ranges::reverse(fields.shape);
    std::ranges::reverse(fields.axes);
  }
  return numpy_node(fields);
}

std::optional<Node> Interpreter::numpy_node(const NumpyFields& fields) {
  const auto type = numpy_type_at(fields.type);
  // Python 2 has strings for bytes.
  const pickle::Value& data = pickle_->values[fields.bytes];
  const bool is_raw = data.kind == pickle::Kind::bytearray || data.kind == pickle::Kind::string;
  const auto bytes = is_raw ? std::optional{at(fields.bytes).text} : bytes_at(fields.bytes);
  if (!type || !bytes) return std::nullopt;
  const std::uint64_t item_bits = npy::parse_type(*type).value_or(npy::ElementType{}).bits;
  // An empty string has a type of no size, though NumPy may write a character of zeros for it.
  const std::string_view content = item_bits == 0 ? "" : std::string_view{*bytes};
  if (!count_bits(fields.shape, 8) || count_bits(fields.shape, item_bits) != 8 * content.size()) {
    return std::nullopt;
  }
  if (!fields.is_scalar) {
    return Node{
        .form = Node::Form::literal,
        .text = fmt::format(R"({{"numpy_array":["{}","{}",{},{}]}})", *type, to_base64(content),
                            format_shape(fields.shape), format_shape(fields.axes))};
  }
  auto key = scalar_as_key(*type, std::string{content});
  if (!key) return std::nullopt;
  return Node{.form = Node::Form::literal,
              .text = fmt::format(R"({{"numpy_scalar":["{}","{}"]}})", *type, to_base64(content)),
              .key = std::move(key)};
}

}  // namespace headrace::tensors::pytorch
