#include "compute/kernels/signature.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <optional>

#include <fmt/core.h>

#include "base/text.hpp"

namespace headrace::compute {
namespace {

using Kind = Parameter::Kind;
constexpr auto nowhere = std::string_view::npos;

struct NumericType {
  std::string_view name;
  DType element;
  unsigned lanes = 1;
};

constexpr auto scalars = std::to_array<NumericType>({
    {"bool", DType::boolean},
    {"char", DType::int8},
    {"signed char", DType::int8},
    {"unsigned char", DType::uint8},
    {"short", DType::int16},
    {"unsigned short", DType::uint16},
    {"int", DType::int32},
    {"unsigned int", DType::uint32},
    {"long", DType::int64},
    {"unsigned long", DType::uint64},
    {"long long", DType::int64},
    {"unsigned long long", DType::uint64},
    {"float", DType::float32},
    {"double", DType::float64},
    {"__half", DType::float16},
    {"__half2", DType::float16, 2},
    {"__nv_bfloat16", DType::bfloat16},
    {"__nv_bfloat162", DType::bfloat16, 2},
    {"__nv_fp8_e4m3", DType::float8_e4m3fn},
    {"__nv_fp8_e5m2", DType::float8_e5m2},
    {"dim3", DType::uint32, 3},
});

/// CUDA's vector types, whose names add the number of lanes, from 1 to 4.
constexpr auto vectors = std::to_array<NumericType>({
    {"char", DType::int8},
    {"uchar", DType::uint8},
    {"short", DType::int16},
    {"ushort", DType::uint16},
    {"int", DType::int32},
    {"uint", DType::uint32},
    {"long", DType::int64},
    {"ulong", DType::uint64},
    {"longlong", DType::int64},
    {"ulonglong", DType::uint64},
    {"float", DType::float32},
    {"double", DType::float64},
});

bool strip_suffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

NumericType numeric_type_of(std::string_view type) {
  if (const auto* found = std::ranges::find(scalars, type, &NumericType::name);
      found != scalars.end()) {
    return *found;
  }
  if (type.ends_with("::complex<float>")) return {type, DType::float32, 2};
  if (type.ends_with("::complex<double>")) return {type, DType::float64, 2};
  if (!strip_suffix(type, "_16a")) strip_suffix(type, "_32a");
  if (!type.empty() && type.back() >= '1' && type.back() <= '4') {
    const auto* found =
        std::ranges::find(vectors, type.substr(0, type.size() - 1), &NumericType::name);
    if (found != vectors.end())
      return {type, found->element, static_cast<unsigned>(type.back() - '0')};
  }
  return {type, DType::opaque};
}

int depth_change(char letter) {
  return (letter == '(' || letter == '<' ? 1 : 0) - (letter == ')' || letter == '>' ? 1 : 0);
}

/// The first `wanted` that is in no brackets.
std::size_t find_outside(std::string_view text, std::string_view wanted) {
  int depth = 0;
  for (std::size_t at = 0; at < text.size(); depth += depth_change(text[at++])) {
    if (depth == 0 && text.substr(at).starts_with(wanted)) return at;
  }
  return nowhere;
}

/// Where the brackets that end a declaration open.
std::size_t parameters_start(std::string_view declaration) {
  if (!declaration.ends_with(')')) return nowhere;
  int depth = 0;
  for (std::size_t at = declaration.size(); at-- > 0;) {
    depth += (declaration[at] == ')' ? 1 : 0) - (declaration[at] == '(' ? 1 : 0);
    if (depth == 0) return at;
  }
  return nowhere;
}

std::optional<std::vector<Parameter>> typed_parameters(std::span<const RawParameter> raws,
                                                       std::string_view declaration) {
  const std::size_t start = parameters_start(declaration);
  if (start == nowhere) return std::nullopt;
  std::vector<Parameter> parameters;
  for (auto list = declaration.substr(start + 1, declaration.size() - start - 2); !list.empty();) {
    const std::size_t end = std::min(find_outside(list, ","), list.size());
    parameters.push_back(parse_type(base::trim(list.substr(0, end))));
    list.remove_prefix(std::min(end + 1, list.size()));
  }
  if (parameters.size() != raws.size()) return std::nullopt;
  for (std::size_t i = 0; i < raws.size(); ++i) {
    Parameter& parameter = parameters[i];
    parameter.size = raws[i].size;
    const std::size_t expected = parameter.kind == Kind::pointer
                                     ? sizeof(void*)
                                     : parameter.lanes * bits_of(parameter.element) / 8;
    if (parameter.size != expected) {
      parameter = {.text = parameter.text, .kind = Kind::record, .size = parameter.size};
    }
  }
  return parameters;
}

Parameter from_raw(RawParameter raw) {
  if (raw.holds == RawParameter::Holds::real && (raw.size == 4 || raw.size == 8)) {
    Parameter parameter = parse_type(raw.size == 4 ? "float" : "double");
    parameter.size = raw.size;
    return parameter;
  }
  if (raw.holds != RawParameter::Holds::integer || raw.size == 0 || raw.size > 8) {
    return {.text = fmt::format("{} bytes", raw.size), .size = raw.size};
  }
  return {.text = fmt::format("{}-bit integer{}", 8 * raw.size, raw.size == 8 ? " or array" : ""),
          .kind = Kind::integer,
          .size = raw.size};
}

}  // namespace

std::string demangle(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return symbol;  // Or a kernel called `f` would be "float".
  const std::unique_ptr<char, void (*)(void*)> text{
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free};
  return text ? text.get() : symbol;
}

std::string source_name(const std::string& symbol) {
  std::string name = demangle(symbol);
  name.resize(std::min(parameters_start(name), name.size()));
  if (constexpr std::string_view result = "void "; name.starts_with(result)) {
    name.erase(0, result.size());
  }
  constexpr std::string_view unnamed = "(anonymous namespace)::";
  for (std::size_t at = 0; (at = name.find(unnamed)) != nowhere;) name.erase(at, unnamed.size());
  return name;
}

Parameter parse_type(std::string_view type) {
  Parameter parameter{.text = std::string{type}, .kind = Kind::pointer};
  std::string_view target = type.substr(0, find_outside(type, " (*)"));
  const bool is_pointer =
      target.size() < type.size() || strip_suffix(target, "*") || strip_suffix(target, "&");
  const std::string_view declarator = type.substr(target.size());
  strip_suffix(target, " volatile");
  parameter.is_const = strip_suffix(target, " const");
  if (parameter.is_const && !target.ends_with('*')) {
    parameter.text = fmt::format("const {}{}", target, declarator);
  }
  const NumericType numbers = numeric_type_of(target);
  parameter.element = numbers.element;
  parameter.lanes = numbers.lanes;
  parameter.is_char = target == "char";
  if (!is_pointer) parameter.kind = numbers.element == DType::opaque ? Kind::record : Kind::numbers;
  return parameter;
}

Signature signature_of(const KernelEntry& entry, std::string_view declaration) {
  Signature signature;
  if (auto parameters = typed_parameters(entry.parameters, declaration)) {
    signature.parameters = std::move(*parameters);
  } else {
    std::ranges::transform(entry.parameters, std::back_inserter(signature.parameters), from_raw);
  }
  std::string list;
  for (const Parameter& parameter : signature.parameters) {
    list += (list.empty() ? "" : ", ") + parameter.text;
  }
  signature.text = base::printable(fmt::format("{}({})", source_name(entry.symbol), list));
  return signature;
}

}  // namespace headrace::compute
