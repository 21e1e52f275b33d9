#include "compute/kernels/packing.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include <fmt/core.h>

#include <headrace/kernel.hpp>

#include "base/size.hpp"
#include "tensors/dtype_table.hpp"

namespace headrace::compute {
namespace {

using detail::Array;
using detail::Number;
using detail::Role;
using Kind = Parameter::Kind;
using Numbers = std::span<const Number>;

constexpr std::size_t widest_alignment = 16;

/// What is wrong with a value. Whoever catches it knows where that value was going.
struct BadValue {
  std::string cause;
  std::string hint{};
  bool is_of_range = false;
};

[[noreturn]] void raise(const BadValue& bad, ErrorDetails details) {
  if (!bad.is_of_range) throw SignatureError{std::move(details)};
  details.code = ErrorCode::out_of_range;
  throw Error{std::move(details)};
}

std::string text_of(const Number& number) {
  return number.is_integer ? fmt::format("{:.0f}", number.value)
                           : fmt::format("{:#}", static_cast<double>(number.value));
}

std::string describe(const Argument& argument) {
  if (const auto* number = std::get_if<Number>(&argument.value())) {
    return "the number " + text_of(*number);
  }
  if (const auto* numbers = std::get_if<Numbers>(&argument.value())) {
    return fmt::format("a list of {} numbers", numbers->size());
  }
  const auto* const array = std::get_if<Array>(&argument.value());
  if (array == nullptr) return "null";
  return array->dtype == DType::opaque ? fmt::format("{} bytes", array->bytes)
                                       : fmt::format("an array of {}", to_string(array->dtype));
}

BadValue out_of_range(const Number& number) {
  return {.cause = "cannot hold " + text_of(number), .is_of_range = true};
}

/// Stores an integer of `size` bytes, which must be at least `lowest` and less than `end`.
void put_integer(std::byte* place, std::size_t size, const Number& number, long double lowest,
                 long double end) {
  if (!number.is_integer) {
    throw BadValue{"was given " + text_of(number), "Give an integer, so that nothing is cut off"};
  }
  if (number.value < lowest || number.value >= end) throw out_of_range(number);
  const auto bits = number.value < 0
                        ? static_cast<std::uint64_t>(static_cast<std::int64_t>(number.value))
                        : static_cast<std::uint64_t>(number.value);
  std::memcpy(place, &bits, size);
}

long double half_range(std::size_t size) {
  return static_cast<long double>(std::uint64_t{1} << ((8 * size) - 1));
}

void put_number(std::byte* place, DType type, const Number& number, bool is_char = false) {
  const cuda::Number to = tensors::traits_of(type).number.value();
  const std::size_t size = cuda::size_of(to);
  if (!cuda::number::is_float(to)) {
    const long double half = type == DType::boolean ? 1 : half_range(size);
    const bool is_signed = cuda::number::is_signed(to);
    put_integer(place, size, number, is_signed ? -half : 0,
                is_signed && !is_char ? half : 2 * half);
    return;
  }
  constexpr cuda::Number wide = cuda::Number::float64;
  const cuda::Bits bits = cuda::convert(
      {wide, to, false}, std::bit_cast<cuda::Bits>(static_cast<double>(number.value)));
  const auto kept = std::bit_cast<double>(cuda::convert({to, wide, false}, bits));
  if (std::isfinite(number.value) && !std::isfinite(kept)) throw out_of_range(number);
  std::memcpy(place, &bits, size);
}

void put_numbers(std::byte* place, const Parameter& parameter, Numbers numbers) {
  for (const Number& number : numbers) {
    put_number(place, parameter.element, number, parameter.is_char);
    place += bits_of(parameter.element) / 8;
  }
}

/// One number, or a list of them, or else none.
Numbers numbers_in(const Argument& argument) {
  if (const auto* number = std::get_if<Number>(&argument.value())) return {number, 1};
  const auto* const numbers = std::get_if<Numbers>(&argument.value());
  return numbers != nullptr ? *numbers : Numbers{};
}

void check_elements(const Parameter& parameter, const Array& array) {
  const DType given = array.dtype;
  const DType wanted = parameter.element;
  if (given == wanted || wanted == DType::opaque) return;
  if (given == DType::opaque && (!array.is_record || parameter.lanes > 1)) return;
  const bool is_pair = parameter.lanes == 2;
  if ((parameter.is_char && given == DType::uint8) ||
      (is_pair && wanted == DType::float32 && given == DType::complex64) ||
      (is_pair && wanted == DType::float64 && given == DType::complex128)) {
    return;
  }
  throw BadValue{
      fmt::format("was given an array of {}", array.is_record ? "records" : to_string(given)),
      fmt::format("Convert it to {}", to_string(wanted))};
}

void check_pointer(const Parameter& parameter, const Array& array) {
  check_elements(parameter, array);
  const bool comes_back = array.role == Role::out || array.role == Role::in_out;
  if (comes_back && parameter.is_const) {
    throw BadValue{"was given as an output, which the kernel cannot write", "Pass it as In"};
  }
  if (comes_back && !array.is_writable) {
    throw BadValue{"was given an output that is read-only", "Give writable memory"};
  }
  if (parameter.kind == Kind::pointer && !parameter.is_const && !array.is_writable &&
      array.role == Role::as_is) {
    throw BadValue{"was given read-only memory",
                   "If the kernel only reads it, declare it const or pass it as In"};
  }
}

bool takes_address(const Parameter& parameter) {
  const bool is_vague = parameter.kind == Kind::integer || parameter.kind == Kind::untyped;
  return parameter.kind == Kind::pointer || (is_vague && parameter.size == sizeof(void*));
}

bool is_pageable(const Array& array) {
  return !array.gpu && locate(array.data).kind == MemoryKind::pageable;
}

/// Whether the parameter takes the array's bytes, and not its address.
bool takes_bytes(const Parameter& parameter, const Array& array) {
  if (parameter.kind == Kind::pointer || array.role != Role::as_is) return false;
  if (takes_address(parameter) && array.dtype != DType::opaque) return false;
  return array.bytes == parameter.size && is_pageable(array);
}

std::string how_to_give(const Parameter& parameter) {
  if (parameter.kind == Kind::pointer) return "Give an array";
  if (parameter.kind == Kind::integer) return "Give an integer";
  if (parameter.kind == Kind::numbers) {
    return parameter.lanes == 1 ? "Give a number" : fmt::format("Give {} numbers", parameter.lanes);
  }
  return fmt::format("Its type is not known, so give a struct or a typed number of {} bytes",
                     parameter.size);
}

void put_value(std::byte* place, const Parameter& parameter, const Argument& argument) {
  const Numbers numbers = numbers_in(argument);
  const auto* const number = std::get_if<Number>(&argument.value());
  if (parameter.kind == Kind::numbers && numbers.size() == parameter.lanes) {
    put_numbers(place, parameter, numbers);
  } else if (parameter.kind == Kind::integer && number != nullptr) {
    const long double half = half_range(parameter.size);
    put_integer(place, parameter.size, *number, -half, 2 * half);
  } else if ((parameter.kind == Kind::record || parameter.kind == Kind::untyped) &&
             number != nullptr && number->dtype != DType::opaque &&
             bits_of(number->dtype) == 8 * parameter.size) {
    put_number(place, number->dtype, *number);
  } else if (!takes_address(parameter) ||
             !std::holds_alternative<std::nullptr_t>(argument.value())) {
    throw BadValue{"was given " + describe(argument), how_to_give(parameter)};
  }
}

}  // namespace

PackedArguments::PackedArguments(const Signature& signature, std::span<const Argument> arguments)
    : signature_{&signature} {
  const std::size_t count = signature.parameters.size();
  if (arguments.size() != count) {
    throw SignatureError{{.code = ErrorCode::invalid_argument,
                          .operation = "launch " + signature.text,
                          .cause = fmt::format("it takes {} argument{}, and was given {}", count,
                                               count == 1 ? "" : "s", arguments.size())}};
  }
  places_.reserve(count);
  pointers_.reserve(count);
  try {
    for (const Argument& argument : arguments) add(argument);
  } catch (const BadValue& bad) {
    raise(bad, fault(places_.size() - 1, bad.cause, bad.hint));
  }
}

void PackedArguments::add(const Argument& argument) {
  const std::size_t index = places_.size();
  const Parameter& parameter = signature_->parameters[index];
  std::byte* const place =
      arena_.allocate(std::max<std::size_t>(parameter.size, 1), widest_alignment);
  std::memset(place, 0, parameter.size);
  places_.push_back(place);
  const auto* const array = std::get_if<Array>(&argument.value());
  if (array != nullptr && takes_bytes(parameter, *array)) {
    check_elements(parameter, *array);
    std::memcpy(place, array->data, array->bytes);
  } else if (array != nullptr && takes_address(parameter)) {
    check_pointer(parameter, *array);
    pointers_.push_back({.index = index, .array = *array});
  } else {
    put_value(place, parameter, argument);
  }
}

void PackedArguments::set_address(std::size_t index, const void* address) {
  const Parameter& parameter = signature_->parameters[index];
  const std::size_t alignment = std::clamp<std::size_t>(
      bits_of(parameter.element) / 8 * (parameter.lanes == 3 ? 1 : parameter.lanes), 1,
      widest_alignment);
  if (base::address_of(address) % alignment != 0) {
    throw Error{fault(index, fmt::format("needs an address that is a multiple of {}", alignment),
                      "Copy the array, or slice it elsewhere")};
  }
  std::memcpy(places_[index], static_cast<const void*>(&address), sizeof address);
}

ErrorDetails PackedArguments::fault(std::size_t index, std::string cause, std::string hint) const {
  return {.code = ErrorCode::invalid_argument,
          .operation = "launch " + signature_->text,
          .cause = fmt::format("parameter {} ({}) {}", index + 1,
                               signature_->parameters[index].text, cause),
          .hint = std::move(hint)};
}

std::vector<std::byte> pack_variable(const std::string& name, const Parameter& type,
                                     const Argument& value) try {
  const auto sized = [&](std::size_t size) {
    if (size <= type.size) return std::vector<std::byte>(size);
    throw BadValue{.cause = fmt::format("holds {} bytes, and was given {}", type.size, size),
                   .is_of_range = true};
  };
  const auto* const array = std::get_if<Array>(&value.value());
  if (array != nullptr && array->bytes > 0) {
    check_elements(type, *array);
    std::vector<std::byte> bytes = sized(array->bytes);
    copy(bytes, {static_cast<const std::byte*>(array->data), array->bytes});
    return bytes;
  }
  const Numbers numbers = numbers_in(value);
  if (numbers.empty()) throw BadValue{"was given no values"};
  Parameter as_given = type;
  if (type.element == DType::opaque) as_given.element = numbers.front().dtype;
  if (as_given.element == DType::opaque) {
    throw BadValue{"is of a type that is not known", "Give an array, a struct or a typed number"};
  }
  std::vector<std::byte> bytes = sized(numbers.size() * bits_of(as_given.element) / 8);
  put_numbers(bytes.data(), as_given, numbers);
  return bytes;
} catch (const BadValue& bad) {
  raise(bad, {.code = ErrorCode::invalid_argument,
              .operation = "set the variable " + name,
              .cause = "it " + bad.cause,
              .hint = bad.hint});
}

}  // namespace headrace::compute
