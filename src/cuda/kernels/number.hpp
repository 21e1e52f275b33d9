#pragma once

// One number from any type to any other. The host and the kernel share this code, and so give the
// same bits. NVRTC compiles this file too, so it includes nothing.
namespace headrace::cuda {

using Bits = unsigned long long;

enum class Number : unsigned char {
  boolean,
  uint8,
  uint16,
  uint32,
  uint64,
  int8,
  int16,
  int32,
  int64,
  float64,
  float32,
  bfloat16,
  float16,
  float8_e5m2,
  float8_e4m3fn,
  float8_e5m2fnuz,
  float8_e4m3fnuz,
  float8_e8m0fnu,  ///< Only to convert from.
};

/// Aligned as a word, since a kernel loads it as one and would else pass the end of shared memory.
struct alignas(4) Conversion {
  Number from;
  Number to;
  bool swaps;  ///< The stored bytes are in the opposite order.
};

constexpr unsigned size_of(Number type) {
  switch (type) {
    case Number::uint16:
    case Number::int16:
    case Number::bfloat16:
    case Number::float16: return 2;
    case Number::uint32:
    case Number::int32:
    case Number::float32: return 4;
    case Number::uint64:
    case Number::int64:
    case Number::float64: return 8;
    default: return 1;
  }
}

namespace number {

template <typename To, typename From>
constexpr To reinterpret(From value) {
  return __builtin_bit_cast(To, value);
}

constexpr bool is_float(Number type) { return type >= Number::float64; }
constexpr bool is_signed(Number type) { return type >= Number::int8; }

/// How a float of one or two bytes is encoded.
struct Format {
  enum class NotANumber { above_infinity, all_ones, negative_zero };

  unsigned mantissa_bits;
  unsigned bias;
  unsigned sign_bit;
  NotANumber nan;

  /// How many more bits of mantissa a float32 has.
  [[nodiscard]] constexpr unsigned shift() const { return 23 - mantissa_bits; }
  [[nodiscard]] constexpr unsigned infinity() const { return sign_bit - (1U << mantissa_bits); }
};

constexpr Format format_of(Number type) {
  using NotANumber = Format::NotANumber;
  switch (type) {
    case Number::bfloat16: return {7, 127, 0x8000, NotANumber::above_infinity};
    case Number::float16: return {10, 15, 0x8000, NotANumber::above_infinity};
    case Number::float8_e5m2: return {2, 15, 0x80, NotANumber::above_infinity};
    case Number::float8_e4m3fn: return {3, 7, 0x80, NotANumber::all_ones};
    case Number::float8_e5m2fnuz: return {2, 16, 0x80, NotANumber::negative_zero};
    default: return {3, 8, 0x80, NotANumber::negative_zero};
  }
}

inline constexpr unsigned float_infinity = 0x7f800000U;
inline constexpr unsigned float_nan = 0x7fc00000U;

/// A float of up to four bytes as the bits of a float32, exactly.
constexpr unsigned widen(Number type, unsigned bits) {
  if (type == Number::float32) return bits;
  if (type == Number::bfloat16) return bits << 16;
  if (type == Number::float8_e8m0fnu) {
    return bits == 0xff ? float_nan : bits == 0 ? 1U << 22 : bits << 23;
  }
  const Format format = format_of(type);
  const unsigned magnitude = bits & (format.sign_bit - 1);
  const auto unit = reinterpret<float>((128 - format.bias - format.mantissa_bits) << 23);
  const auto if_subnormal =
      reinterpret<unsigned>(static_cast<float>(static_cast<int>(magnitude)) * unit);
  unsigned wide = (magnitude << format.shift()) + ((127 - format.bias) << 23);
  if (magnitude >> format.mantissa_bits == 0) wide = if_subnormal;
  if (format.nan == Format::NotANumber::above_infinity) {
    if (magnitude >= format.infinity()) wide |= float_infinity;
  } else if (format.nan == Format::NotANumber::all_ones) {
    if (magnitude == format.sign_bit - 1) wide = float_nan;
  } else if (bits == format.sign_bit) {
    wide = float_nan;
  }
  return wide | (bits == magnitude ? 0 : 1U << 31);
}

/// The bits of a float32 as a float of up to four bytes: the nearest, and on a tie the even one.
/// What is too large becomes infinity, or NaN in a type that has none.
constexpr unsigned narrow(Number type, unsigned bits) {
  if (type == Number::float32) return bits;
  const Format format = format_of(type);
  const unsigned shift = format.shift();
  const unsigned magnitude = bits & ~(1U << 31);
  const unsigned sign = bits == magnitude ? 0 : format.sign_bit;
  const unsigned below_half = (1U << (shift - 1)) - 1;
  unsigned rounded =
      (magnitude - ((127 - format.bias) << 23) + below_half + ((magnitude >> shift) & 1U)) >> shift;
  // This float's last place is the type's smallest step, so adding it makes the hardware round.
  const unsigned rounder = (128 - format.bias + shift) << 23;
  const unsigned if_subnormal =
      reinterpret<unsigned>(reinterpret<float>(magnitude) + reinterpret<float>(rounder)) - rounder;
  if (type != Number::bfloat16 && magnitude < (128 - format.bias) << 23) rounded = if_subnormal;

  const unsigned all_ones = format.sign_bit - 1;
  if (format.nan == Format::NotANumber::negative_zero) {
    return rounded > all_ones ? format.sign_bit : rounded == 0 ? 0 : sign | rounded;
  }
  const bool has_infinity = format.nan == Format::NotANumber::above_infinity;
  const unsigned largest = has_infinity ? format.infinity() : all_ones;
  return sign | (magnitude > float_infinity ? all_ones : rounded < largest ? rounded : largest);
}

/// Cuts to a float32 whose last bit says whether anything was lost. Rounding that again gives what
/// rounding once would have.
constexpr unsigned round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const auto bits = reinterpret<unsigned>(nearest);
  const double error = static_cast<double>(nearest) - value;
  if (!(error < 0 || error > 0)) return bits;
  return (bits - ((error > 0) == (value > 0) ? 1 : 0)) | 1U;
}

/// Towards zero. What is too large becomes the largest, and NaN becomes 0.
constexpr Bits truncate(Number type, double value) {
  const unsigned value_bits = (8 * size_of(type)) - (is_signed(type) ? 1 : 0);
  const Bits largest = ~Bits{0} >> (64 - value_bits);
  const double limit = 2 * static_cast<double>(Bits{1} << (value_bits - 1));
  if (value >= 0) return value >= limit ? largest : static_cast<Bits>(value);
  if (!(value < 0) || !is_signed(type)) return 0;
  return value <= -limit ? ~largest : Bits{0} - static_cast<Bits>(-value);
}

constexpr Bits from_double(Number type, double value) {
  if (type == Number::boolean) return value == 0 ? 0 : 1;
  if (!is_float(type)) return truncate(type, value);
  if (type == Number::float64) return reinterpret<Bits>(value);
  if (type == Number::float32) return reinterpret<unsigned>(static_cast<float>(value));
  return narrow(type, round_to_odd(value));
}

constexpr Bits from_integer(Number from, Number to, Bits bits) {
  if (from == Number::boolean || to == Number::boolean) bits = bits == 0 ? 0 : 1;
  const Bits sign_bit = Bits{1} << ((8 * size_of(from)) - 1);
  const bool is_negative = is_signed(from) && (bits & sign_bit) != 0;
  if (is_negative) bits |= Bits{0} - sign_bit;
  if (!is_float(to)) return bits;
  Bits magnitude = is_negative ? Bits{0} - bits : bits;
  // Rounded to odd, where a double cannot hold it and is not the last stop.
  if (to != Number::float64 && magnitude >> 53 != 0 && (magnitude & 0x7ffU) != 0) {
    magnitude = (magnitude & ~Bits{0x7ff}) | 0x800U;
  }
  const auto value = static_cast<double>(magnitude);
  return from_double(to, is_negative ? -value : value);
}

}  // namespace number

/// Of the result, only the low `size_of(to)` bytes count. Integers wrap.
constexpr Bits convert(Conversion conversion, Bits bits) {
  const Number from = conversion.from;
  const Number to = conversion.to;
  if (conversion.swaps) {
    Bits swapped = 0;
    for (unsigned i = 0; i < size_of(from); ++i, bits >>= 8)
      swapped = swapped << 8 | (bits & 0xffU);
    bits = swapped;
  }
  if (from == to) return bits;
  if (!number::is_float(from)) return number::from_integer(from, to, bits);
  if (from == Number::float64) return number::from_double(to, number::reinterpret<double>(bits));
  const unsigned wide = number::widen(from, static_cast<unsigned>(bits));
  if (to > Number::float64) return number::narrow(to, wide);
  return number::from_double(to, static_cast<double>(number::reinterpret<float>(wide)));
}

}  // namespace headrace::cuda
