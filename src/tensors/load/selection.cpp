#include "tensors/load/selection.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "tensors/dtype_table.hpp"
#include "tensors/formats/npy_types.hpp"
#include "tensors/indexing.hpp"

namespace headrace {
namespace tensors {
namespace {

using Axis = Selection::Axis;
using cuda::Number;

bool is_complex(DType type) { return type == DType::complex64 || type == DType::complex128; }

cuda::Conversion conversion_for(const TensorInfo& tensor, const Encoding& encoding, DType wanted) {
  if (npy::is_void_array_of(tensor, wanted)) return {Number::uint8, Number::uint8, false};
  const auto from = traits_of(tensor.dtype).number;
  const auto to = traits_of(wanted).number;
  const bool can_cast =
      from && to && to != Number::float8_e8m0fnu && is_complex(tensor.dtype) == is_complex(wanted);
  if (wanted != tensor.dtype && !can_cast) {
    throw Error{{.code = ErrorCode::unsupported,
                 .operation = fmt::format("cast the tensor {}", quote_name(tensor.name)),
                 .cause = fmt::format("there is no cast from {} to {}", to_string(tensor.dtype),
                                      to_string(wanted)),
                 .hint = "Load it as it is stored"}};
  }
  return {from.value_or(Number::uint8), to.value_or(Number::uint8), encoding.is_big_endian};
}

bool continues_in_file(const Axis& inner, const Axis& outer) {
  return outer.stride == inner.stride * inner.count;
}

bool continues_in_result(const Axis& inner, const Axis& outer) {
  return outer.place == inner.place * static_cast<std::int64_t>(inner.count);
}

/// Joins each axis to the one before if it continues it. Only the first may keep a count of 1.
template <typename Continues>
std::vector<Axis> joined(const std::vector<Axis>& axes, const Continues& continues) {
  std::vector<Axis> result;
  for (const Axis& axis : axes) {
    if (!result.empty() && (axis.count == 1 || continues(result.back(), axis))) {
      result.back().count *= axis.count;
    } else {
      result.push_back(axis);
    }
  }
  return result;
}

/// An extent covers the first two axes, so each index of the others takes one.
std::uint64_t count_extents(const std::vector<Axis>& axes) {
  const std::vector<Axis> in_file = joined(axes, continues_in_file);
  std::uint64_t count = 1;
  for (std::size_t i = 2; i < in_file.size(); ++i) count *= in_file[i].count;
  return count;
}

/// Where the file's order takes too many extents, lets each run along the longest axis instead.
/// That sweeps the tensor several times, which a compressed one cannot afford.
void limit_extents(std::vector<Axis>& axes, const TensorInfo& tensor, const Encoding& encoding) {
  constexpr std::uint64_t many = 1 << 16;
  constexpr std::uint64_t limit = 1 << 22;
  if (count_extents(axes) > many && !encoding.deflated) {
    std::vector<Axis> turned = axes;
    const auto longest =
        std::ranges::max_element(turned.begin() + 1, turned.end(), {}, &Axis::count);
    std::rotate(turned.begin() + 1, longest, longest + 1);
    if (count_extents(turned) < count_extents(axes) / 16) axes = std::move(turned);
  }
  if (count_extents(axes) <= limit) return;
  throw Error{{.code = ErrorCode::unsupported,
               .operation = fmt::format("slice the tensor {}", quote_name(tensor.name)),
               .cause = fmt::format("the slice takes {} strided ranges, with a limit of {}",
                                    count_extents(axes), limit),
               .hint = "Load a coarser slice, and index that"}};
}

}  // namespace

Selection::Selection(const TensorInfo& tensor, const Encoding& encoding, const Slice& slice,
                     std::optional<DType> dtype)
    : conversion_{conversion_for(tensor, encoding, dtype.value_or(tensor.dtype))} {
  if (slice.empty() && !encoding.is_fortran_order) {
    numbers_ = tensor.bytes / size_of(conversion_.from);
  } else {
    select(tensor, encoding, slice);
    limit_extents(axes_, tensor, encoding);
  }
}

// It works in bits until the end, which lets packed types take the same way as all others.
void Selection::select(const TensorInfo& tensor, const Encoding& encoding, const Slice& slice) {
  const std::vector<Taken> taken = apply_slice(tensor, slice).axes;
  if (tensor.bytes == 0 || std::ranges::count(taken, 0U, &Taken::count) > 0) return;
  const std::uint64_t item_bits = 8 * tensor.bytes / count_bits(tensor.shape, 1).value();

  std::vector<std::uint64_t> places(taken.size());
  std::uint64_t bits = item_bits;
  for (std::size_t i = taken.size(); i-- > 0;)
    places[i] = std::exchange(bits, bits * taken[i].count);

  std::vector<Axis> axes{{item_bits, 1, 1}};
  std::uint64_t stride = item_bits;
  for (std::size_t n = 0; n < taken.size(); ++n) {
    const std::size_t i = encoding.is_fortran_order ? n : taken.size() - 1 - n;
    const auto& [first, count, step, is_reversed] = taken[i];
    const auto place = static_cast<std::int64_t>(places[i]);
    axes.push_back({count, stride * step, is_reversed ? -place : place});
    first_ += first * stride;
    origin_ += is_reversed ? (count - 1) * places[i] : 0;
    stride *= tensor.shape[i];
  }
  axes_ = joined(axes, [](const Axis& inner, const Axis& outer) {
    return continues_in_file(inner, outer) && continues_in_result(inner, outer);
  });

  const auto to_numbers = [&]<typename Integer>(Integer& value) {
    const auto number_bits = 8 * static_cast<Integer>(size_of(conversion_.from));
    if (value % number_bits != 0) {
      throw Error{
          {.code = ErrorCode::unsupported,
           .operation = fmt::format("slice the tensor {}", quote_name(tensor.name)),
           .cause = fmt::format("the slice splits bytes of packed {}", to_string(tensor.dtype)),
           .hint = "Take runs that start and end on whole bytes"}};
    }
    value /= number_bits;
  };
  numbers_ = bits;
  for (std::uint64_t* value : {&numbers_, &first_, &origin_, &axes_.front().count})
    to_numbers(*value);
  for (Axis& axis : std::span{axes_}.subspan(1)) {
    to_numbers(axis.stride);
    to_numbers(axis.place);
  }
}

std::optional<cuda::Order> Selection::order() const {
  const std::vector<Axis> axes = joined(axes_, continues_in_result);
  if (axes.size() <= 1) return std::nullopt;
  cuda::Order order;
  for (const Axis& axis : axes) {
    if (axis.count > 1) order.axes[order.rank++] = {axis.count, axis.place};
  }
  return order;
}

void Selection::append_extents(const transfer::Piece& whole,
                               std::vector<transfer::Piece>& pieces) const {
  if (numbers_ == 0) return;
  const unsigned size = size_of(conversion_.from);
  const std::vector<Axis> axes = joined(axes_, continues_in_file);
  transfer::Piece extent = whole;
  extent.length = axes.empty() ? stored_bytes() : axes[0].count * size;
  if (axes.size() > 1) {
    extent.count = axes[1].count;
    extent.file_stride = axes[1].stride * size;
  }
  for (std::uint64_t n = 0; n < stored_bytes() / extent.bytes(); ++n) {
    std::uint64_t first = first_;
    std::uint64_t rest = n;
    for (std::size_t i = 2; i < axes.size(); rest /= axes[i++].count) {
      first += rest % axes[i].count * axes[i].stride;
    }
    extent.offset = whole.offset + (first * size);
    extent.memory = whole.memory + (n * extent.bytes());
    pieces.push_back(extent);
  }
}

}  // namespace tensors

std::uint64_t bytes_of(const TensorInfo& tensor, const Slice& slice, std::optional<DType> dtype) {
  return tensors::Selection{tensor, {}, slice, dtype}.result_bytes();
}

}  // namespace headrace
