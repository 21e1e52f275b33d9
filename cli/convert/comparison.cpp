#include "convert/comparison.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "tensors/dtype_table.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/load/host_conversion.hpp"

namespace headrace::cli::convert {
namespace {

static_assert(std::numeric_limits<long double>::digits >= 64, "it must hold any 64-bit integer");

/// The elements that are widened at a time. Those of a packed type fill whole bytes.
constexpr std::size_t block_elements = 1024;

/// Room for a block of complex elements.
template <typename Number>
using NumberBlock = std::array<Number, 2 * block_elements>;

bool is_complex(DType type) { return tensors::family_of(type) == tensors::Family::complex; }

bool is_long_integer(DType type) { return type == DType::int64 || type == DType::uint64; }

/// The packed types have neither NaN nor infinity. Their elements fill bytes from the lowest bit.
double packed_value(DType type, std::span<const std::byte> bytes, std::size_t index) {
  const unsigned bits = bits_of(type);
  const unsigned exponent_bits = type == DType::float6_e3m2fn ? 3 : 2;
  const unsigned fraction_bits = bits - exponent_bits - 1;
  const std::size_t first = index * bits / 8;
  unsigned code = std::to_integer<unsigned>(bytes[first]);
  if (first + 1 < bytes.size()) code |= std::to_integer<unsigned>(bytes[first + 1]) << 8;
  code = (code >> (index * bits % 8)) % (1U << bits);

  const unsigned exponent = (code >> fraction_bits) % (1U << exponent_bits);
  const unsigned significand =
      (code % (1U << fraction_bits)) | (exponent > 0 ? 1U << fraction_bits : 0);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double magnitude = std::ldexp(significand, static_cast<int>(std::max(exponent, 1U)) - bias -
                                                       static_cast<int>(fraction_bits));
  return code >> (bits - 1) != 0 ? -magnitude : magnitude;
}

template <typename Stored, typename Wide>
void widen_from(std::span<const std::byte> bytes, NumberBlock<Wide>& numbers) {
  for (std::size_t i = 0; i < bytes.size() / sizeof(Stored); ++i) {
    Stored number{};
    std::memcpy(&number, &bytes[i * sizeof(Stored)], sizeof(Stored));
    numbers[i] = static_cast<Wide>(number);
  }
}

template <typename Wide>
void widen(DType type, std::span<const std::byte> bytes, NumberBlock<Wide>& numbers) {
  if (type == DType::int64) return widen_from<std::int64_t>(bytes, numbers);
  if (type == DType::uint64) return widen_from<std::uint64_t>(bytes, numbers);
  if (const auto number = tensors::traits_of(type).number) {
    NumberBlock<double> doubles;
    tensors::convert_on_host({*number, cuda::Number::float64, false}, bytes, 0,
                             reinterpret_cast<std::byte*>(doubles.data()), {});
    std::copy_n(doubles.begin(), bytes.size() / size_of(*number), numbers.begin());
    return;
  }
  for (std::size_t i = 0; i < 8 * bytes.size() / bits_of(type); ++i) {
    numbers[i] = packed_value(type, bytes, i);
  }
}

/// Equal infinities are no distance apart, though their difference is NaN.
template <typename Wide>
Wide distance_between(Wide one, Wide other) {
  return one == other ? 0 : std::abs(one - other);
}

template <typename Wide>
void compare_block(const Elements& one, const Elements& other, std::size_t count,
                   ValueDifference& difference) {
  NumberBlock<Wide> first;
  NumberBlock<Wide> second;
  widen(one.tensor.dtype, one.bytes, first);
  widen(other.tensor.dtype, other.bytes, second);
  const std::size_t parts = is_complex(one.tensor.dtype) ? 2 : 1;
  Wide largest = 0;
  for (std::size_t real = 0; real < count * parts; real += parts) {
    const std::size_t last = real + parts - 1;
    const bool first_is_nan = std::isnan(first[real]) || std::isnan(first[last]);
    const bool second_is_nan = std::isnan(second[real]) || std::isnan(second[last]);
    if (first_is_nan || second_is_nan) {
      difference.nans += first_is_nan != second_is_nan ? 1 : 0;
      difference.count += first_is_nan != second_is_nan ? 1 : 0;
      continue;
    }
    Wide distance = distance_between(first[real], second[real]);
    if (parts == 2) distance = std::hypot(distance, distance_between(first[last], second[last]));
    difference.count += distance > 0 ? 1 : 0;
    largest = std::max(largest, distance);
  }
  difference.largest = std::max<long double>(difference.largest, largest);
}

}  // namespace

bool have_same_bytes(std::span<const std::byte> one, std::span<const std::byte> other) {
  return one.empty() || std::memcmp(one.data(), other.data(), one.size()) == 0;
}

bool are_comparable(const TensorInfo& one, const TensorInfo& other) {
  return one.shape == other.shape && one.numpy_type == other.numpy_type &&
         is_complex(one.dtype) == is_complex(other.dtype);
}

void compare(const Elements& one, const Elements& other, ValueDifference& difference) {
  if (one.bytes.empty()) return;
  const DType type = one.tensor.dtype;
  const std::uint64_t all = tensors::count_bits(one.tensor.shape, 1).value();
  const std::uint64_t total = 8 * one.bytes.size() / (8 * one.tensor.bytes / all);
  const std::uint64_t step = type == DType::opaque ? 1 : block_elements;
  for (std::uint64_t first = 0; first < total; first += step) {
    const std::uint64_t count = std::min(step, total - first);
    const auto block_of = [&](const Elements& side) -> Elements {
      const std::uint64_t bits = 8 * side.tensor.bytes / all;
      return {side.tensor, side.bytes.subspan(first * bits / 8, count * bits / 8)};
    };
    const Elements left = block_of(one);
    const Elements right = block_of(other);
    if (type == other.tensor.dtype && have_same_bytes(left.bytes, right.bytes)) continue;
    if (type == DType::opaque) {
      ++difference.count;
    } else if (is_long_integer(type) || is_long_integer(other.tensor.dtype)) {
      compare_block<long double>(left, right, count, difference);
    } else {
      compare_block<double>(left, right, count, difference);
    }
  }
}

}  // namespace headrace::cli::convert
