#include "tensors/load/layout.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "tensors/dtype_table.hpp"
#include "tensors/formats/npy_types.hpp"
#include "tensors/load/indexing.hpp"

namespace headrace {
namespace tensors {
namespace {

using Axis = ReadLayout::Axis;
using cuda::Number;

Error destination_error(const TensorInfo& tensor, ErrorCode code, std::string cause,
                        std::string hint) {
  return Error{{.code = code,
                .operation = "load the tensor " + quote_name(tensor.name),
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

cuda::Conversion conversion_for(const TensorInfo& tensor, const Encoding& encoding, DType wanted) {
  if (npy::is_void_array_of(tensor, wanted)) return {Number::uint8, Number::uint8, false};
  const auto from = traits_of(tensor.dtype).number;
  const auto to = traits_of(wanted).number;
  const auto is_complex = [](DType type) { return family_of(type) == Family::complex; };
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

/// Each axis must step over all that the finer ones reach. Every view of a dense array does.
void require_fillable(const TensorInfo& tensor, const Shape& shape, const Strides& strides,
                      std::uint64_t item_bits) {
  const auto refuse = [&](std::string cause, std::string hint) {
    return destination_error(tensor, ErrorCode::invalid_argument, std::move(cause),
                             std::move(hint));
  };
  if (strides.size() != shape.size()) {
    throw refuse(fmt::format("there are {} strides for {} axes", strides.size(), shape.size()),
                 "Give one for each axis of the slice, or none");
  }
  std::vector<std::pair<std::uint64_t, std::uint64_t>> axes;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] > 1) axes.emplace_back(magnitude(strides[i]), shape[i]);
  }
  std::ranges::sort(axes);
  std::uint64_t reach = 1;
  for (const auto& [stride, count] : axes) {
    if (stride < reach) {
      throw refuse("the elements of its destination overlap, or its axes interleave",
                   "Give each element its own memory, as a copy of an expanded view has");
    }
    if (!count_bits({stride, count}, item_bits)) {
      throw refuse(fmt::format("the stride {} is larger than any memory", stride),
                   "Count strides in elements");
    }
    reach += stride * (count - 1);
  }
}

bool continues_in_file(const Axis& inner, const Axis& outer) {
  return outer.file_stride == inner.file_stride * inner.count;
}

bool continues_in_memory(const Axis& inner, const Axis& outer) {
  return outer.memory_stride == inner.memory_stride * static_cast<std::int64_t>(inner.count);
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

/// An extent covers the first two of these, so each index of the others takes one. Its rows may not
/// overlap, as those of a broadcast do.
std::vector<Axis> extent_axes(const std::vector<Axis>& axes) {
  std::vector<Axis> in_file = joined(axes, continues_in_file);
  if (in_file.size() > 1 && in_file[1].file_stride < in_file[0].count) {
    in_file.insert(in_file.begin() + 1, {1, in_file[0].count, 0});
  }
  return in_file;
}

/// The stride of each of a tensor's axes in the file, in elements, and the axes in the order in
/// which they are read: the finest first, and those of a broadcast last.
std::vector<std::pair<std::uint64_t, std::size_t>> stored_axes(const Shape& shape,
                                                               const Encoding& encoding) {
  std::vector<std::pair<std::uint64_t, std::size_t>> axes;
  std::uint64_t stride = 1;
  for (std::size_t n = 0; n < shape.size(); ++n) {
    const std::size_t axis = encoding.is_fortran_order ? n : shape.size() - 1 - n;
    axes.emplace_back(encoding.strides.empty() ? stride : encoding.strides[axis], axis);
    stride *= shape[axis];
  }
  if (!encoding.strides.empty()) {
    std::ranges::sort(axes, {}, [](const auto& axis) { return std::pair{axis.first == 0, axis}; });
  }
  return axes;
}

std::uint64_t count_extents(const std::vector<Axis>& axes) {
  const std::vector<Axis> in_file = extent_axes(axes);
  std::uint64_t count = 1;
  for (std::size_t i = 2; i < in_file.size(); ++i) count *= in_file[i].count;
  return count;
}

/// Where the file's order takes too many extents, lets each run along the longest axis instead.
/// That sweeps the tensor several times, which a compressed one cannot afford.
void limit_extents(std::vector<Axis>& axes, const TensorInfo& tensor, const Encoding& encoding) {
  constexpr std::uint64_t many = 1 << 16;
  if (count_extents(axes) > many && !encoding.deflated && encoding.blocks.empty()) {
    std::vector<Axis> turned = axes;
    const auto longest =
        std::ranges::max_element(turned.begin() + 1, turned.end(), {}, &Axis::count);
    std::rotate(turned.begin() + 1, longest, longest + 1);
    if (count_extents(turned) < count_extents(axes) / 16) axes = std::move(turned);
  }
  if (count_extents(axes) <= max_extents) return;
  if (!encoding.strides.empty()) throw scattered_view_error(tensor);
  throw slice_error(tensor, ErrorCode::unsupported,
                    fmt::format("the slice takes {} strided ranges, with a limit of {}",
                                count_extents(axes), max_extents),
                    "Load a coarser slice, and index that");
}

}  // namespace

ReadLayout::ReadLayout(const TensorInfo& tensor, const Encoding& encoding, const TensorRead& read)
    : conversion_{conversion_for(tensor, encoding, read.dtype.value_or(tensor.dtype))} {
  const bool is_in_c_order = !encoding.is_fortran_order && encoding.strides.empty();
  if (read.slice.empty() && read.strides.empty() && is_in_c_order) {
    reach_ = numbers_ = tensor.bytes / size_of(conversion_.from);
  } else {
    lay_out(tensor, encoding, read);
    limit_extents(axes_, tensor, encoding);
  }
}

// It counts in bits until the end, so that packed types need no code of their own.
void ReadLayout::lay_out(const TensorInfo& tensor, const Encoding& encoding,
                         const TensorRead& read) {
  const auto [sliced, shape] = apply_slice(tensor, read.slice);
  if (tensor.bytes == 0 || std::ranges::count(shape, 0U) > 0) return;
  const std::uint64_t item_bits = 8 * tensor.bytes / count_bits(tensor.shape, 1).value();
  if (!read.strides.empty()) require_fillable(tensor, shape, read.strides, item_bits);
  const Strides strides = read.strides.empty() ? c_order_strides(shape) : read.strides;

  std::vector<Axis> axes{{item_bits, 1, 1}};
  reach_ = numbers_ = item_bits;
  for (const auto& [stored_stride, i] : stored_axes(tensor.shape, encoding)) {
    const std::uint64_t file_stride = stored_stride * item_bits;
    const auto& [indices, result_axis] = sliced[i];
    const auto [first, count, step] = indices.ascending();
    const std::int64_t stride =
        count == 1 ? 0 : strides[result_axis] * static_cast<std::int64_t>(item_bits);
    const Axis& axis = axes.emplace_back(
        Axis{count, file_stride * magnitude(step), indices.step < 0 ? -stride : stride});
    first_ += first * file_stride;
    numbers_ *= count;
    reach_ += (count - 1) * magnitude(stride);
    origin_ += axis.memory_stride < 0 ? (count - 1) * magnitude(stride) : 0;
  }
  axes_ = joined(axes, [](const Axis& inner, const Axis& outer) {
    return continues_in_file(inner, outer) && continues_in_memory(inner, outer);
  });

  const auto to_numbers = [&]<typename Integer>(Integer& value) {
    const auto number_bits = 8 * static_cast<Integer>(size_of(conversion_.from));
    if (value % number_bits != 0) {
      throw slice_error(tensor, ErrorCode::unsupported,
                        fmt::format("the slice splits bytes of packed {}", to_string(tensor.dtype)),
                        "Take runs that start and end on whole bytes");
    }
    value /= number_bits;
  };
  for (std::uint64_t* value : {&numbers_, &reach_, &first_, &origin_, &axes_.front().count}) {
    to_numbers(*value);
  }
  for (Axis& axis : std::span{axes_}.subspan(1)) {
    to_numbers(axis.file_stride);
    to_numbers(axis.memory_stride);
  }
}

std::optional<cuda::Order> ReadLayout::order() const {
  const std::vector<Axis> axes = joined(axes_, continues_in_memory);
  if (axes.size() <= 1) return std::nullopt;
  cuda::Order order;
  for (const Axis& axis : axes) {
    if (axis.count > 1) order.axes[order.rank++] = {axis.count, axis.memory_stride};
  }
  return order;
}

std::vector<Axis> ReadLayout::axes_in_memory() const {
  std::vector<Axis> axes = axes_;
  for (Axis& axis : axes) axis.memory_stride = std::abs(axis.memory_stride);
  if (!axes.empty()) std::ranges::sort(axes.begin() + 1, axes.end(), {}, &Axis::memory_stride);
  return joined(axes, continues_in_memory);
}

void ReadLayout::append_extents(const transfer::Piece& whole,
                                std::vector<transfer::Piece>& pieces) const {
  if (numbers_ == 0) return;
  const unsigned size = size_of(conversion_.from);
  const std::vector<Axis> axes = extent_axes(axes_);
  transfer::Piece extent = whole;
  extent.length = axes.empty() ? stored_bytes() : axes[0].count * size;
  if (axes.size() > 1) {
    extent.count = axes[1].count;
    extent.file_stride = axes[1].file_stride * size;
  }
  for (std::uint64_t n = 0; n < stored_bytes() / extent.bytes(); ++n) {
    std::uint64_t first = first_;
    std::uint64_t rest = n;
    for (std::size_t i = 2; i < axes.size(); rest /= axes[i++].count) {
      first += rest % axes[i].count * axes[i].file_stride;
    }
    extent.offset = whole.offset + (first * size);
    extent.memory = whole.memory + (n * extent.bytes());
    pieces.push_back(extent);
  }
}

Error scattered_view_error(const TensorInfo& tensor) {
  return destination_error(
      tensor, ErrorCode::unsupported,
      fmt::format("it is a view, and with it the load passes the limit of {} strided ranges",
                  max_extents),
      "Load fewer views at once, or a slice of this one, or save it after .contiguous()");
}

std::span<std::byte> room_for(const TensorInfo& tensor, std::uint64_t bytes,
                              std::span<std::byte> memory) {
  if (memory.size() >= bytes) return memory.first(bytes);
  throw destination_error(
      tensor, ErrorCode::out_of_range,
      fmt::format("it takes {} bytes, but its memory is too small, with {}", bytes, memory.size()),
      "Give a larger buffer");
}

}  // namespace tensors

std::uint64_t bytes_of(const TensorInfo& tensor, const Slice& slice, std::optional<DType> dtype) {
  return tensors::ReadLayout{tensor, {}, {.slice = slice, .dtype = dtype}}.memory_bytes();
}

}  // namespace headrace
