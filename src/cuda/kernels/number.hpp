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

/// With `?:`, the compiler would move floating-point work into a branch, and not vectorise it.
constexpr unsigned select(bool condition, unsigned if_true, unsigned if_false) {
  const unsigned mask = 0U - static_cast<unsigned>(condition);
  return (if_true & mask) | (if_false & ~mask);
}

constexpr bool is_float(Number type) { return type >= Number::float64; }
constexpr bool is_signed(Number type) {
  return type >= Number::int8 && type != Number::float8_e8m0fnu;
}
constexpr bool has_infinity(Number type) { return is_float(type) && type <= Number::float8_e5m2; }

/// How many bits lie below the sign.
constexpr unsigned value_bits(Number type) {
  return (8 * size_of(type)) - (is_signed(type) ? 1 : 0);
}
constexpr Bits value_mask(Number type) { return ~Bits{0} >> (64 - value_bits(type)); }

/// The first number that is too large for an integer type.
constexpr double limit_of(Number type) {
  return 2 * static_cast<double>(Bits{1} << (value_bits(type) - 1));
}

constexpr Bits in_host_order(Conversion conversion, Bits stored) {
  if (!conversion.swaps) return stored;
  Bits swapped = 0;
  for (unsigned i = 0; i < size_of(conversion.from); ++i, stored >>= 8)
    swapped = swapped << 8 | (stored & 0xffU);
  return swapped;
}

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
  wide = select(magnitude >> format.mantissa_bits == 0, if_subnormal, wide);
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
  const unsigned all_ones = format.sign_bit - 1;
  const bool is_nan = magnitude > float_infinity;
  // A bfloat16 has the exponents of a float32, so rounding is all that it needs.
  if (type == Number::bfloat16) return sign | (is_nan ? all_ones : rounded);

  // This float's last place is the type's smallest step, so adding it makes the hardware round.
  const unsigned rounder = (128 - format.bias + shift) << 23;
  const unsigned if_subnormal =
      reinterpret<unsigned>(reinterpret<float>(magnitude) + reinterpret<float>(rounder)) - rounder;
  rounded = select(magnitude < (128 - format.bias) << 23, if_subnormal, rounded);
  if (format.nan == Format::NotANumber::negative_zero) {
    return rounded > all_ones ? format.sign_bit : rounded == 0 ? 0 : sign | rounded;
  }
  const unsigned largest = has_infinity(type) && !is_nan ? format.infinity() : all_ones;
  return sign | (rounded < largest ? rounded : largest);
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
  const Bits largest = value_mask(type);
  const double limit = limit_of(type);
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
  if (is_signed(from)) bits = (bits ^ sign_bit) - sign_bit;
  if (!is_float(to)) return bits;
  Bits magnitude = is_negative ? Bits{0} - bits : bits;
  // Rounded to odd, where a double cannot hold it and is not the last stop.
  if (to != Number::float64 && magnitude >> 53 != 0 && (magnitude & 0x7ffU) != 0) {
    magnitude = (magnitude & ~Bits{0x7ff}) | 0x800U;
  }
  const auto value = static_cast<double>(magnitude);
  return from_double(to, is_negative ? -value : value);
}

/// The bits of the largest finite number.
constexpr Bits largest_of(Number type) {
  switch (type) {
    case Number::float64: return 0x7fefffffffffffffULL;
    case Number::float32: return float_infinity - 1;
    case Number::bfloat16:
    case Number::float16:
    case Number::float8_e5m2: return format_of(type).infinity() - 1;
    case Number::float8_e4m3fn:
    case Number::float8_e8m0fnu: return value_mask(type) - 1;
    default: return value_mask(type);
  }
}

}  // namespace number

/// Of the result, only the low `size_of(to)` bytes count. Integers wrap.
constexpr Bits convert(Conversion conversion, Bits bits) {
  const Number from = conversion.from;
  const Number to = conversion.to;
  bits = number::in_host_order(conversion, bits);
  if (from == to) return bits;
  if (!number::is_float(from)) return number::from_integer(from, to, bits);
  if (from == Number::float64) return number::from_double(to, number::reinterpret<double>(bits));
  const unsigned wide = number::widen(from, static_cast<unsigned>(bits));
  if (to > Number::float64) return number::narrow(to, wide);
  return number::from_double(to, static_cast<double>(number::reinterpret<float>(wide)));
}

/// A converted number, and whether its type failed to hold the stored value.
struct Converted {
  Bits bits;
  bool overflows;
};

/// Converts numbers, and finds those that the target cannot hold. A loop over numbers of known
/// types can be vectorised. `From` and `To` are unsigned types that hold a stored number and a
/// result: the narrower they are, the more fit in a vector.
template <typename From = Bits, typename To = Bits>
class CheckedConversion {
 public:
  constexpr explicit CheckedConversion(Conversion conversion)
      : conversion_{conversion},
        past_largest_{static_cast<To>(number::largest_of(conversion.to) + 1)},
        mask_{static_cast<To>(number::value_mask(conversion.to) | past_largest_)} {
    const unsigned from_bits = number::value_bits(conversion.from);
    const unsigned to_bits = number::value_bits(conversion.to);
    common_bits_ = from_bits < to_bits ? from_bits : to_bits;
    if (number::is_signed(conversion.from) && number::is_signed(conversion.to)) {
      bias_ = Bits{1} << common_bits_++;
    }
  }

  /// Whether there is any number for which `exact` differs from `convert`.
  [[nodiscard]] constexpr bool is_needed() const {
    const CheckedConversion<> unswapped{{conversion_.from, conversion_.to, false}};
    const Bits largest = number::largest_of(conversion_.from);
    // The next pattern is the smallest signed integer, or a float's infinity.
    return unswapped.quick(largest).overflows ||
           (number::is_signed(conversion_.from) && unswapped.exact(largest + 1).overflows);
  }

  /// Gives the bits of `convert`, at almost no cost beyond it. It misses no overflow, but takes
  /// some numbers for one that `exact` lets pass.
  [[nodiscard]] constexpr Converted quick(From stored) const {
    const Number from = conversion_.from;
    const Number to = conversion_.to;
    const Bits bits = convert(conversion_, stored);
    if (from == to || to == Number::boolean) return {bits, false};
    if (number::is_float(to)) return {bits, static_cast<To>(bits & mask_) == past_largest_};
    if (!number::is_float(from)) {
      const Bits lost = (bits + bias_) >> common_bits_;
      return {bits, static_cast<unsigned>(lost | lost >> 32) != 0};  // SSE2 compares only 32 bits.
    }
    const auto value =
        number::reinterpret<double>(convert({from, Number::float64, conversion_.swaps}, stored));
    const double limit = number::limit_of(to);
    const double above_smallest = number::is_signed(to) ? value + limit : value;
    const bool fits = above_smallest > -1 && value < limit;
    return {bits, !fits};
  }

  /// Between floats, NaN is no overflow, nor is an infinity that the target has. The extreme value
  /// of a type, which masks use in place of infinity, becomes that of the target.
  [[nodiscard]] constexpr Converted exact(From stored) const {
    const Number from = conversion_.from;
    const Number to = conversion_.to;
    Converted result = quick(stored);
    if (!number::is_float(from) || !number::is_float(to)) return result;
    const auto bits = static_cast<From>(number::in_host_order(conversion_, stored));
    const auto largest = static_cast<From>(number::largest_of(from));
    // The types with no negative zero have their NaN in its place, so that keeps its sign.
    const auto magnitude =
        bits == largest + 1 ? bits : static_cast<From>(bits & number::value_mask(from));
    const auto sign = static_cast<To>(bits == magnitude ? 0 : number::value_mask(to) + 1);
    const auto extreme = static_cast<To>(sign | number::largest_of(to));
    const bool loses_infinity = number::has_infinity(from) && !number::has_infinity(to);
    const bool is_lost = magnitude < largest || (loses_infinity && magnitude == largest + 1);
    return {result.overflows && magnitude == largest ? extreme : static_cast<To>(result.bits),
            result.overflows && is_lost};
  }

 private:
  Conversion conversion_;
  // Too large a float becomes the pattern after that of the largest, in the bits of the mask.
  To past_largest_;
  To mask_;
  // An integer fits if it has no more bits than both types, once the bias has made it positive.
  unsigned common_bits_ = 0;
  Bits bias_ = 0;
};

}  // namespace headrace::cuda
