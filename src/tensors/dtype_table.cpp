#include "tensors/dtype_table.hpp"

#include <algorithm>
#include <array>
#include <string>

#include <headrace/error.hpp>

#include "base/text.hpp"

namespace headrace {
namespace tensors {
namespace {

using cuda::Number;

constexpr auto table = std::to_array<DTypeTraits>({
    {DType::boolean, "bool", 8, "BOOL", "b1", Number::boolean},
    {DType::uint8, "uint8", 8, "U8", "u1", Number::uint8},
    {DType::uint16, "uint16", 16, "U16", "u2", Number::uint16},
    {DType::uint32, "uint32", 32, "U32", "u4", Number::uint32},
    {DType::uint64, "uint64", 64, "U64", "u8", Number::uint64},
    {DType::int8, "int8", 8, "I8", "i1", Number::int8},
    {DType::int16, "int16", 16, "I16", "i2", Number::int16},
    {DType::int32, "int32", 32, "I32", "i4", Number::int32},
    {DType::int64, "int64", 64, "I64", "i8", Number::int64},
    {DType::float16, "float16", 16, "F16", "f2", Number::float16},
    {DType::bfloat16, "bfloat16", 16, "BF16", "", Number::bfloat16},
    {DType::float32, "float32", 32, "F32", "f4", Number::float32},
    {DType::float64, "float64", 64, "F64", "f8", Number::float64},
    {DType::complex64, "complex64", 64, "C64", "c8", Number::float32},
    {DType::complex128, "complex128", 128, "", "c16", Number::float64},
    {DType::float8_e4m3fn, "float8_e4m3fn", 8, "F8_E4M3", "", Number::float8_e4m3fn},
    {DType::float8_e4m3fnuz, "float8_e4m3fnuz", 8, "F8_E4M3FNUZ", "", Number::float8_e4m3fnuz},
    {DType::float8_e5m2, "float8_e5m2", 8, "F8_E5M2", "", Number::float8_e5m2},
    {DType::float8_e5m2fnuz, "float8_e5m2fnuz", 8, "F8_E5M2FNUZ", "", Number::float8_e5m2fnuz},
    {DType::float8_e8m0fnu, "float8_e8m0fnu", 8, "F8_E8M0", "", Number::float8_e8m0fnu},
    {DType::float6_e2m3fn, "float6_e2m3fn", 6, "F6_E2M3", "", {}},
    {DType::float6_e3m2fn, "float6_e3m2fn", 6, "F6_E3M2", "", {}},
    {DType::float4_e2m1fn, "float4_e2m1fn", 4, "F4", "", {}},
    {DType::opaque, "opaque", 0, "", "", {}},
});

static_assert(table.size() == static_cast<std::size_t>(DType::opaque) + 1 &&
              std::ranges::is_sorted(table, {}, &DTypeTraits::dtype));

}  // namespace

std::span<const DTypeTraits> all_dtypes() noexcept { return table; }

const DTypeTraits& traits_of(DType type) noexcept { return table[static_cast<std::size_t>(type)]; }

Family family_of(DType type) noexcept {
  const DTypeTraits& traits = traits_of(type);
  if (!traits.number || type == DType::boolean) return Family::none;
  if (traits.name.starts_with("complex")) return Family::complex;
  return traits.name.find("float") == std::string_view::npos ? Family::integer : Family::floating;
}

bool is_quantized(DType type) noexcept {
  return traits_of(type).name.starts_with("float") && traits_of(type).bits <= 8;
}

std::optional<DType> find_dtype(std::string_view DTypeTraits::* column,
                                std::string_view name) noexcept {
  const auto* const row = std::ranges::find(table, name, column);
  return name.empty() || row == table.end() ? std::nullopt : std::optional{row->dtype};
}

}  // namespace tensors

std::string_view to_string(DType type) noexcept { return tensors::traits_of(type).name; }

unsigned bits_of(DType type) noexcept { return tensors::traits_of(type).bits; }

DType parse_dtype(std::string_view name) {
  if (const auto type = tensors::find_dtype(&tensors::DTypeTraits::name, name)) return *type;
  std::string names;
  for (const auto& row : tensors::all_dtypes()) {
    if (row.bits > 0) names.append(names.empty() ? "" : ", ").append(row.name);
  }
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = "use the type " + base::quote(name),
               .cause = "Headrace has none of that name",
               .hint = "Use one of " + names}};
}

}  // namespace headrace
