#include "tensors/load/indexing.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "tensors/formats/entry.hpp"

namespace headrace {
namespace tensors {
namespace {

Indices indices_in(const Range& range, std::int64_t size) {
  const bool is_reversed = range.step < 0;
  const std::int64_t lowest = is_reversed ? -1 : 0;
  const std::int64_t highest = size + lowest;
  const auto bound = [&](std::optional<std::int64_t> index, std::int64_t otherwise) {
    return index ? std::clamp(*index < 0 ? *index + size : *index, lowest, highest) : otherwise;
  };
  const std::int64_t start = bound(range.start, is_reversed ? highest : lowest);
  const std::int64_t stop = bound(range.stop, is_reversed ? lowest : highest);
  const std::int64_t distance = is_reversed ? start - stop : stop - start;
  if (distance <= 0) return {};
  const std::uint64_t steps = static_cast<std::uint64_t>(distance - 1) / magnitude(range.step);
  return {static_cast<std::uint64_t>(start), steps + 1, steps == 0 ? 1 : range.step};
}

template <typename Item>
std::size_t count_of(const Slice& slice) {
  return static_cast<std::size_t>(std::ranges::count_if(
      slice, [](const auto& item) { return std::holds_alternative<Item>(item); }));
}

}  // namespace

Indexing apply_slice(const TensorInfo& tensor, const Slice& slice) {
  const std::size_t rank = tensor.shape.size();
  const std::size_t named = count_of<std::int64_t>(slice) + count_of<Range>(slice);
  if (named > rank) {
    throw slice_error(tensor, ErrorCode::out_of_range,
                      fmt::format("too many indices: {} for {} axes", named, rank));
  }
  if (count_of<Ellipsis>(slice) > 1) {
    throw slice_error(tensor, ErrorCode::out_of_range, "there is more than one ellipsis");
  }
  Indexing result;
  const auto next_size = [&] {
    return static_cast<std::int64_t>(tensor.shape[result.axes.size()]);
  };
  const auto keep = [&](const Range& range) {
    result.axes.push_back({indices_in(range, next_size()), result.shape.size()});
    result.shape.push_back(result.axes.back().indices.count);
  };
  for (const auto& item : slice) {
    if (const auto* const index = std::get_if<std::int64_t>(&item)) {
      if (*index < -next_size() || *index >= next_size()) {
        throw slice_error(
            tensor, ErrorCode::out_of_range,
            fmt::format("the index {} is outside axis {}", *index, result.axes.size()));
      }
      const auto first = static_cast<std::uint64_t>(*index + (*index < 0 ? next_size() : 0));
      result.axes.push_back({Indices{first, 1}});
    } else if (const auto* const range = std::get_if<Range>(&item)) {
      if (range->step == 0) throw slice_error(tensor, ErrorCode::invalid_argument, "a step is 0");
      keep(*range);
    } else if (std::holds_alternative<NewAxis>(item)) {
      result.shape.push_back(1);
    } else {
      for (std::size_t axis = named; axis < rank; ++axis) keep({});
    }
  }
  while (result.axes.size() < rank) keep({});
  return result;
}

Strides c_order_strides(const Shape& shape) {
  Strides strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    strides[i] = std::exchange(stride, stride * static_cast<std::int64_t>(shape[i]));
  }
  return strides;
}

Error slice_error(const TensorInfo& tensor, ErrorCode code, std::string cause, std::string hint) {
  return Error{{.code = code,
                .operation = fmt::format("slice the tensor {} of shape {}", quote_name(tensor.name),
                                         format_shape(tensor.shape)),
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

}  // namespace tensors

Shape shape_of(const TensorInfo& tensor, const Slice& slice) {
  return tensors::apply_slice(tensor, slice).shape;
}

}  // namespace headrace
