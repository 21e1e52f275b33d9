#include "tensors/formats/npy_types.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "tensors/dtype_table.hpp"

namespace headrace::tensors::npy {
namespace {

/// NumPy's other ways to write a code, with the sizes that they have on 64-bit Linux.
struct Synonyms {
  std::string_view code;
  std::string_view letters;  ///< Each may follow a byte order.
  std::string_view names;    ///< Separated by spaces. These never follow one.
};

constexpr auto synonyms = std::to_array<Synonyms>({
    {"b1", "?", "bool_"},
    {"i1", "b", "byte"},
    {"i2", "h", "short"},
    {"i4", "i", "intc"},
    {"i8", "lqnp", "int int_ intp long longlong"},
    {"u1", "B", "ubyte"},
    {"u2", "H", "ushort"},
    {"u4", "I", "uintc"},
    {"u8", "LQNP", "uint uintp ulong ulonglong"},
    {"f2", "e", "half"},
    {"f4", "f", "single"},
    {"f8", "d", "double float"},
    {"f16", "g", "longdouble float128"},
    {"c8", "F", "csingle"},
    {"c16", "D", "cdouble complex"},
    {"c32", "G", "clongdouble complex256"},
    {"S1", "c", ""},
    {"M8", "M", ""},
    {"m8", "m", ""},
    {"O", "", "object object_"},
});

/// `type` has no byte order.
std::string_view code_for(std::string_view type, bool had_order) {
  // A date's unit does not change its size.
  const std::string_view unitless = type.ends_with(']') ? type.substr(0, type.find('[')) : type;
  if (unitless == "M8" || unitless == "datetime64") return "M8";
  if (unitless == "m8" || unitless == "timedelta64") return "m8";
  for (const auto& [code, letters, names] : synonyms) {
    if (type.size() == 1 && letters.find(type) != std::string_view::npos) return code;
    if (!had_order && std::ranges::count(base::split(names, ' '), type) > 0) return code;
  }
  return type;
}

}  // namespace

std::optional<ElementType> parse_type(std::string_view text) {
  if (const auto named = find_dtype(&DTypeTraits::name, text); named && traits_of(*named).number) {
    return ElementType{*named, bits_of(*named)};
  }
  const bool has_order = text.find_first_of("<>|=") == 0;
  const std::string_view code = code_for(text.substr(has_order ? 1 : 0), has_order);
  if (const auto dtype = find_dtype(&DTypeTraits::numpy_code, code)) {
    return ElementType{*dtype, bits_of(*dtype), text.starts_with('>')};
  }
  if (code.starts_with('O')) return ElementType{.is_object = true};
  if (code.find_first_of("biufcSaUVMm") != 0) return std::nullopt;
  const auto count = base::parse_integer<std::uint32_t>(code.substr(1));
  if (!count) return std::nullopt;
  return ElementType{.bits = std::uint64_t{*count} * (code.front() == 'U' ? 32 : 8)};
}

bool is_void_array_of(const TensorInfo& tensor, DType dtype) {
  const DTypeTraits& traits = traits_of(dtype);
  const std::string_view literal = tensor.numpy_type;
  if (!traits.number || !traits.numpy_code.empty() || literal.size() < 2) return false;
  const std::string_view text = literal.substr(1, literal.size() - 2);
  if (text == "<f1") return dtype == DType::float8_e5m2;  // This one alone is saved as a float.
  const auto stored = parse_type(text);
  return stored && stored->bits == traits.bits && text.find('V') <= 1 && !text.starts_with('>');
}

}  // namespace headrace::tensors::npy
