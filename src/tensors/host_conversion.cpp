#include "tensors/host_conversion.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

namespace headrace::tensors {
namespace {

using cuda::Conversion;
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

template <unsigned FromSize, unsigned ToSize>
void convert_each(Conversion conversion, Run run) {
  for (std::ptrdiff_t i = 0; i < run.count; ++i) {
    Word<FromSize> stored = 0;
    std::memcpy(&stored, run.from + (i * FromSize), FromSize);
    const auto result = static_cast<Word<ToSize>>(cuda::convert(conversion, stored));
    std::memcpy(run.to + (i * run.stride * ToSize), &result, ToSize);
  }
}

/// With its types known and all inlined, the loop keeps only their arithmetic, and is vectorised.
template <Number From, Number To>
[[gnu::flatten]] bool try_pair(Conversion conversion, Run run) {
  if (conversion.from != From || conversion.to != To) return false;
  convert_each<size_of(From), size_of(To)>({From, To, false}, {run.from, run.to, run.count, 1});
  return true;
}

template <Number From, Number... To>
bool try_from(Conversion conversion, Run run) {
  return (try_pair<From, To>(conversion, run) || ...);
}

bool try_common_casts(Conversion conversion, Run run) {
  using enum Number;
  return try_from<float32, bfloat16, float16, float64>(conversion, run) ||
         try_from<bfloat16, float32, float16>(conversion, run) ||
         try_from<float16, float32, bfloat16>(conversion, run) ||
         try_from<float8_e4m3fn, bfloat16, float32>(conversion, run) ||
         try_from<float64, float32>(conversion, run) || try_from<uint8, float32>(conversion, run) ||
         try_from<int64, int32>(conversion, run);
}

template <Number Type>
[[gnu::flatten]] bool try_swap(Conversion conversion, Run run) {
  if (size_of(conversion.from) != size_of(Type)) return false;
  convert_each<size_of(Type), size_of(Type)>({Type, Type, true}, {run.from, run.to, run.count, 1});
  return true;
}

/// Copies, plain swaps and the common casts of a dense run.
bool try_fast_ways(Conversion conversion, Run run) {
  using enum Number;
  if (conversion.from != conversion.to)
    return !conversion.swaps && try_common_casts(conversion, run);
  if (conversion.swaps) {
    return try_swap<uint16>(conversion, run) || try_swap<uint32>(conversion, run) ||
           try_swap<uint64>(conversion, run);
  }
  std::memcpy(run.to, run.from, static_cast<std::size_t>(run.count) * size_of(conversion.to));
  return true;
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

void convert_run(Conversion conversion, Run run) {
  if (run.stride == 1 && try_fast_ways(conversion, run)) return;
  with_size_of(conversion.from, [&](auto from_size) {
    with_size_of(conversion.to, [&](auto to_size) {
      convert_each<decltype(from_size)::value, decltype(to_size)::value>(conversion, run);
    });
  });
}

}  // namespace

void convert_on_host(Conversion conversion, std::span<const std::byte> stored,
                     std::uint64_t first_index, std::byte* origin, const cuda::Order& order) {
  const unsigned size = size_of(conversion.from);
  const cuda::Order::Axis fastest = order.rank == 0 ? cuda::Order::Axis{~0ULL, 1} : order.axes[0];
  for (std::uint64_t index = first_index; !stored.empty();) {
    const auto count =
        std::min<std::uint64_t>(stored.size() / size, fastest.size - (index % fastest.size));
    convert_run(conversion, {.from = stored.data(),
                             .to = origin + (order.place_of(index) * size_of(conversion.to)),
                             .count = static_cast<std::ptrdiff_t>(count),
                             .stride = fastest.stride});
    index += count;
    stored = stored.subspan(count * size);
  }
}

}  // namespace headrace::tensors
