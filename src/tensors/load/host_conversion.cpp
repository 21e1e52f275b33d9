#include "tensors/load/host_conversion.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

namespace headrace::tensors {
namespace {

using cuda::Bits;
using cuda::Conversion;
using cuda::Converted;
using cuda::Number;

static_assert(std::endian::native == std::endian::little);

template <unsigned Size>
using Word = std::conditional_t<
    Size == 1, std::uint8_t,
    std::conditional_t<Size == 2, std::uint16_t,
                       std::conditional_t<Size == 4, std::uint32_t, std::uint64_t>>>;

/// Numbers that lie back to back at `from`, and `stride` apart at `to`.
struct Run {
  const std::byte* from;
  std::byte* to;
  std::ptrdiff_t count;
  std::ptrdiff_t stride;
};

/// Gives whether any number overflows.
template <unsigned FromSize, unsigned ToSize, typename Convert>
bool convert_each(Run run, Convert convert) {
  Word<ToSize> overflows = 0;  // The compiler vectorises no sum of `bool`s.
  for (std::ptrdiff_t i = 0; i < run.count; ++i) {
    Word<FromSize> stored = 0;
    std::memcpy(&stored, run.from + (i * FromSize), FromSize);
    Converted result = convert(stored);  // Were it const, g++ would not vectorise the loop.
    const auto bits = static_cast<Word<ToSize>>(result.bits);
    std::memcpy(run.to + (i * run.stride * ToSize), &bits, ToSize);
    overflows |= static_cast<Word<ToSize>>(result.overflows);
  }
  return overflows != 0;
}

template <unsigned FromSize, unsigned ToSize>
void convert_unchecked(Conversion conversion, Run run) {
  convert_each<FromSize, ToSize>(
      run, [=](Bits stored) { return Converted{cuda::convert(conversion, stored), false}; });
}

/// Few arrays hold an infinity or an extreme value, so the quick check serves until a block fails
/// it. The exact one takes over from the start of that block. Gives whether any number overflows.
template <unsigned FromSize, unsigned ToSize>
bool convert_checked(Conversion conversion, Run run) {
  constexpr std::ptrdiff_t block_size = 4096;
  const cuda::CheckedConversion<Word<FromSize>, Word<ToSize>> checked{conversion};
  const auto quick = [=](auto stored) { return checked.quick(stored); };
  const auto exact = [=](auto stored) { return checked.exact(stored); };
  for (std::ptrdiff_t first = 0; first < run.count; first += block_size) {
    const Run rest{run.from + (first * FromSize), run.to + (first * run.stride * ToSize),
                   run.count - first, run.stride};
    const Run block{rest.from, rest.to, std::min(block_size, rest.count), rest.stride};
    if (convert_each<FromSize, ToSize>(block, quick))
      return convert_each<FromSize, ToSize>(rest, exact);
  }
  return false;
}

template <typename Visit>
void with_size_of(Number type, const Visit& visit) {
  switch (size_of(type)) {
    case 1: return visit(std::integral_constant<unsigned, 1>{});
    case 2: return visit(std::integral_constant<unsigned, 2>{});
    case 4: return visit(std::integral_constant<unsigned, 4>{});
    default: return visit(std::integral_constant<unsigned, 8>{});
  }
}

/// Picks the fastest loop for each run of one array.
class Converter {
 public:
  Converter(Conversion conversion, bool checks)
      : conversion_{conversion},
        checks_{checks && cuda::CheckedConversion{conversion}.is_needed()} {}

  /// Gives whether any number overflows.
  bool convert(std::span<const std::byte> stored, std::uint64_t first_index, std::byte* origin,
               const cuda::Order& order) {
    const unsigned size = size_of(conversion_.from);
    const cuda::Order::Axis fastest = order.rank == 0 ? cuda::Order::Axis{~0ULL, 1} : order.axes[0];
    for (std::uint64_t index = first_index; !stored.empty();) {
      const auto count =
          std::min<std::uint64_t>(stored.size() / size, fastest.size - (index % fastest.size));
      convert_run({.from = stored.data(),
                   .to = origin + (order.place_of(index) * size_of(conversion_.to)),
                   .count = static_cast<std::ptrdiff_t>(count),
                   .stride = fastest.stride});
      index += count;
      stored = stored.subspan(count * size);
    }
    return overflows_;
  }

 private:
  void convert_run(Run run) {
    if (run.stride == 1 && try_fast_loops(run)) return;
    with_size_of(conversion_.from, [&](auto from_size) {
      with_size_of(conversion_.to, [&](auto to_size) {
        convert_sized<decltype(from_size)::value, decltype(to_size)::value>(conversion_, run);
      });
    });
  }

  template <unsigned FromSize, unsigned ToSize>
  void convert_sized(Conversion conversion, Run run) {
    if (!checks_) return convert_unchecked<FromSize, ToSize>(conversion, run);
    if (convert_checked<FromSize, ToSize>(conversion, run)) overflows_ = true;
  }

  /// Copies, plain swaps and the common casts of a dense run.
  bool try_fast_loops(Run run) {
    using enum Number;
    if (conversion_.from != conversion_.to) return !conversion_.swaps && try_common_casts(run);
    if (conversion_.swaps) {
      return try_swap<uint16>(run) || try_swap<uint32>(run) || try_swap<uint64>(run);
    }
    std::memcpy(run.to, run.from, static_cast<std::size_t>(run.count) * size_of(conversion_.to));
    return true;
  }

  bool try_common_casts(Run run) {
    using enum Number;
    return try_from<float32, bfloat16, float16, float64>(run) ||
           try_from<bfloat16, float32, float16>(run) || try_from<float16, float32, bfloat16>(run) ||
           try_from<float8_e4m3fn, bfloat16, float32>(run) || try_from<float64, float32>(run) ||
           try_from<uint8, float32>(run) || try_from<int64, int32>(run);
  }

  template <Number From, Number... To>
  bool try_from(Run run) {
    return (try_pair<From, To>(run) || ...);
  }

  /// With its types known and all inlined, the loop keeps only their arithmetic, and is vectorised.
  template <Number From, Number To>
  [[gnu::flatten]] bool try_pair(Run run) {
    if (conversion_.from != From || conversion_.to != To) return false;
    constexpr Conversion known{From, To, false};
    const Run dense{run.from, run.to, run.count, 1};
    if constexpr (cuda::CheckedConversion{known}.is_needed()) {
      convert_sized<size_of(From), size_of(To)>(known, dense);
    } else {
      convert_unchecked<size_of(From), size_of(To)>(known, dense);
    }
    return true;
  }

  template <Number Type>
  [[gnu::flatten]] bool try_swap(Run run) {
    if (size_of(conversion_.from) != size_of(Type)) return false;
    convert_unchecked<size_of(Type), size_of(Type)>({Type, Type, true},
                                                    {run.from, run.to, run.count, 1});
    return true;
  }

  Conversion conversion_;
  bool checks_;
  bool overflows_ = false;
};

}  // namespace

bool convert_on_host(Conversion conversion, std::span<const std::byte> stored,
                     std::uint64_t first_index, std::byte* origin, const cuda::Order& order,
                     bool checks) {
  return Converter{conversion, checks}.convert(stored, first_index, origin, order);
}

}  // namespace headrace::tensors
