#include "tensors/formats/npy.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/text.hpp"
#include "tensors/dtype_table.hpp"
#include "tensors/formats/npy_types.hpp"
#include "tensors/formats/python_literal.hpp"

namespace headrace::tensors::npy {
namespace {

using Kind = Literal::Kind;

constexpr std::size_t length_offset = 8;

Error fault(const Subject& subject, std::string_view what, std::string hint = malformed_hint) {
  return format_error(subject.path, fmt::format("the array {} {}", quote_name(subject.name), what),
                      std::move(hint));
}

char version_of(std::string_view header) { return header[magic.size()]; }
std::size_t length_size(char version) { return version == 1 ? 2 : 4; }

std::string from_latin1(std::string_view text) {
  std::string result;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code >= 0x80) result += static_cast<char>(0xc0 | code >> 6);
    result += code >= 0x80 ? static_cast<char>(code & 0xbf) : letter;
  }
  return result;
}

Shape shape_from(const Literal& literal, const Subject& subject) {
  const auto is_size = [](const Literal& item) { return item.kind == Kind::natural; };
  if (literal.kind != Kind::tuple || !std::ranges::all_of(literal.items, is_size)) {
    throw fault(subject, "has a shape that is not a tuple of whole numbers from 0");
  }
  if (literal.items.size() > max_rank) {
    throw fault(subject, fmt::format("has more axes than the limit of {}", max_rank));
  }
  Shape shape;
  for (const Literal& item : literal.items) shape.push_back(item.natural);
  return shape;
}

std::uint64_t bits_in(const Shape& shape, std::uint64_t item_bits, const Subject& subject) {
  if (const auto bits = count_bits(shape, item_bits)) return *bits;
  throw fault(subject, fmt::format("has a shape that overflows: {}", format_shape(shape)));
}

ElementType element_type(std::string_view text, const Subject& subject) {
  const auto type = parse_type(text);
  if (!type) throw fault(subject, fmt::format("has the unknown type {}", quote_name(text)));
  if (!type->is_object) return *type;
  throw ObjectArrayError{
      fault(subject, "holds Python objects, stored as a pickle, and loading one can run any code",
            "If you trust it, convert it to plain arrays with NumPy")};
}

/// A type is a code, or a list of fields: a name, a type and perhaps a shape.
std::uint64_t bits_of_type(const Literal& type, const Subject& subject) {
  if (type.kind == Kind::string) return element_type(type.text(), subject).bits;
  const auto is_field = [](const Literal& field) {
    return field.kind == Kind::tuple && field.items.size() >= 2 && field.items.size() <= 3;
  };
  if (type.kind != Kind::list || !std::ranges::all_of(type.items, is_field)) {
    throw fault(subject, "has a type that is neither a code nor a list of fields");
  }
  std::uint64_t bits = 0;
  for (const Literal& field : type.items) {
    const Shape shape = field.items.size() == 3 ? shape_from(field.items[2], subject) : Shape{};
    bits =
        bits_in({}, bits + bits_in(shape, bits_of_type(field.items[1], subject), subject), subject);
  }
  return bits;
}

const Literal& member(const Literal& dict, std::string_view key, const Subject& subject) {
  for (std::size_t i = 0; i < dict.items.size(); i += 2) {
    if (dict.items[i].text() == key) return dict.items[i + 1];
  }
  throw fault(subject, fmt::format("has no {} in its header", key));
}

std::string type_for(const TensorInfo& tensor, std::string_view path) {
  if (tensor.dtype == DType::opaque) return tensor.numpy_type;
  const DTypeTraits& traits = traits_of(tensor.dtype);
  if (!traits.numpy_code.empty()) {
    return fmt::format("'{}{}'", traits.bits == 8 ? '|' : '<', traits.numpy_code);
  }
  throw save_refusal(path,
                     fmt::format("the tensor {} is of type {}, which NumPy's formats lack",
                                 quote_name(tensor.name), traits.name),
                     "Convert it, or save to a .safetensors file", ErrorCode::unsupported);
}

}  // namespace

std::uint64_t header_size(std::string_view start, const Subject& subject) {
  if (start.size() < start_size) throw fault(subject, "is cut short within its header");
  if (!start.starts_with(magic)) throw fault(subject, "does not start as a .npy file does");
  const char version = version_of(start);
  if (version < 1 || version > 3) {
    throw fault(subject, fmt::format("is in version {} of the format", int{version}),
                "Headrace reads versions 1 to 3");
  }
  const std::uint64_t length = little_endian_at(start, length_offset, length_size(version));
  if (length > max_header_size) {
    throw fault(subject, fmt::format("has too large a header: {} bytes, with a limit of {}", length,
                                     max_header_size));
  }
  const std::uint64_t size = length_offset + length_size(version) + length;
  if (size > subject.size) throw cut_short(subject.path, subject.size, "its header", size);
  return size;
}

Entry parse(std::string_view header, const Subject& subject) {
  const char version = version_of(header);
  const std::string_view stored = header.substr(length_offset + length_size(version));
  const std::string text = version < 3 ? from_latin1(stored) : std::string{stored};
  const auto dict = base::is_utf8(text) ? parse_literal(text) : std::nullopt;
  if (!dict || dict->kind != Kind::dict || dict->items.size() > 6) {
    throw fault(subject,
                fmt::format("has a header that is no Python dict of a descr, a fortran_order and a "
                            "shape of whole numbers, or nests deeper than the limit of {}: {}",
                            max_literal_depth, quote_name(base::trim(text))));
  }
  const Literal& type = member(*dict, "descr", subject);
  const Literal& order = member(*dict, "fortran_order", subject);
  if (order.kind != Kind::boolean) throw fault(subject, "has a fortran_order that is no boolean");

  Entry entry{.info = {.name = std::string{subject.name},
                       .shape = shape_from(member(*dict, "shape", subject), subject),
                       .offset = header.size()},
              .encoding = {.is_fortran_order = order.source == "True"}};
  TensorInfo& info = entry.info;
  info.bytes = bits_in(info.shape, bits_of_type(type, subject), subject) / 8;
  const auto element =
      type.kind == Kind::string ? element_type(type.text(), subject) : ElementType{};
  info.dtype = element.dtype;
  entry.encoding.is_big_endian = element.is_big_endian;
  if (info.dtype == DType::opaque) info.numpy_type = to_python(type);
  if (info.bytes > subject.size - info.offset) {
    throw cut_short(subject.path, subject.size, "the array " + quote_name(info.name),
                    info.offset + info.bytes);
  }
  return entry;
}

std::string header_for(const TensorInfo& tensor, std::string_view path, std::size_t least_size) {
  Literal shape{.kind = Kind::tuple};
  for (const std::uint64_t size : tensor.shape) shape.items.push_back({.natural = size});
  const std::string text = fmt::format("{{'descr': {}, 'fortran_order': False, 'shape': {}, }}",
                                       type_for(tensor, path), to_python(shape));
  const bool is_ascii = from_latin1(text).size() == text.size();
  const char version = !is_ascii ? '\3' : std::max(text.size(), least_size) > 65000 ? '\2' : '\1';
  const std::size_t start = length_offset + length_size(version);
  const std::size_t size = base::align_up(std::max(start + text.size() + 1, least_size), 64);
  std::string header = std::string{magic} + version + '\0';
  append_little_endian(header, size - start, length_size(version));
  header.append(text).resize(size - 1, ' ');
  header += '\n';
  if (tensor.dtype != DType::opaque) return header;

  // The caller's description is believed only if it reads back, and with the right size.
  const Subject subject{path, tensor.name, size + tensor.bytes};
  if (parse(header.substr(0, header_size(header, subject)), subject).info.bytes == tensor.bytes) {
    return header;
  }
  throw save_refusal(
      path,
      fmt::format("the tensor {} has more bytes than its type takes", quote_name(tensor.name)),
      "Check its type and shape");
}

Layout lay_out(const TensorInfo& tensor, std::string_view path) {
  const std::string header = header_for(tensor, path);
  return {{header.size()},
          [header](auto /*checksums*/) { return std::vector<Frame>{{0, header}}; }};
}

}  // namespace headrace::tensors::npy
