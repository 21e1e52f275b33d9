#include "tensors/load/part_reads.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include <fmt/core.h>

#include "base/size.hpp"
#include "tensors/catalog/joined.hpp"
#include "tensors/load/indexing.hpp"
#include "tensors/load/layout.hpp"

namespace headrace::tensors {
namespace {

/// Of the indices that a slice takes on one axis, in ascending order, those that lie in one part.
struct AxisShare {
  std::uint64_t skipped = 0;
  std::uint64_t count = 0;
};

/// Nothing if the slice misses the part.
std::optional<std::vector<AxisShare>> shares_of(std::span<const SlicedAxis> axes,
                                                const Shape& offset, const Shape& shape) {
  std::vector<AxisShare> shares;
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    const auto count_below =
        [taken = axes[axis].indices.ascending()](std::uint64_t index) -> std::uint64_t {
      if (index <= taken.first) return 0;
      return std::min(taken.count, base::divide_up(index - taken.first, magnitude(taken.step)));
    };
    const std::uint64_t skipped = count_below(offset[axis]);
    shares.push_back({skipped, count_below(offset[axis] + shape[axis]) - skipped});
    if (shares.back().count == 0) return std::nullopt;
  }
  return shares;
}

/// The memory of a read, as the axes of its tensor step through it.
class ReadMemory {
 public:
  ReadMemory(const TensorInfo& tensor, const TensorRead& read) : tensor_{&tensor}, read_{&read} {
    auto [axes, shape] = apply_slice(tensor, read.slice);
    axes_ = std::move(axes);
    const Strides of_result = read.strides.empty() ? c_order_strides(shape) : read.strides;
    for (const auto& [indices, result_axis] : axes_) {
      const std::int64_t stride = indices.count > 1 ? of_result[result_axis] : 0;
      strides_.push_back(indices.step < 0 ? -stride : stride);
    }
  }

  /// Nothing if the read takes none of the part.
  [[nodiscard]] std::optional<TensorRead> read_of(const TensorInfo& part,
                                                  const Shape& offset) const {
    const auto shares = shares_of(axes_, offset, part.shape);
    if (!shares) return std::nullopt;
    TensorRead read{.name = part.name, .dtype = read_->dtype, .strides = strides_};
    std::uint64_t lowest = 0;
    std::uint64_t reach = 1;
    bool is_dense = true;
    for (std::size_t axis = axes_.size(); axis-- > 0;) {
      const Indices taken = axes_[axis].indices.ascending();
      const auto [skipped, count] = (*shares)[axis];
      const auto first = static_cast<std::int64_t>(taken[skipped] - offset[axis]);
      const auto last = static_cast<std::int64_t>(taken[skipped + count - 1] - offset[axis]);
      read.slice.emplace(read.slice.begin(), Range{first, last + 1, taken.step});
      const std::uint64_t stride = magnitude(strides_[axis]);
      is_dense = is_dense && (count == 1 || std::cmp_equal(strides_[axis], reach));
      lowest += stride * (strides_[axis] < 0 ? taken.count - skipped - count : skipped);
      reach += stride * (count - 1);
    }
    if (is_dense) read.strides.clear();  // Only such a read can be shared by several memories.
    read.memory = read_->memory.subspan(to_bytes(lowest), to_bytes(reach));
    return read;
  }

 private:
  [[nodiscard]] std::uint64_t to_bytes(std::uint64_t elements) const {
    const std::uint64_t bits = elements * bits_of(read_->dtype.value_or(tensor_->dtype));
    if (bits % 8 == 0) return bits / 8;
    throw slice_error(*tensor_, ErrorCode::unsupported,
                      fmt::format("its parts split bytes of packed {}", to_string(tensor_->dtype)),
                      "Take runs that start and end on whole bytes");
  }

  const TensorInfo* tensor_;
  const TensorRead* read_;
  std::vector<SlicedAxis> axes_;
  Strides strides_;  // In elements, for ascending indices of the tensor.
};

}  // namespace

std::vector<TensorRead> reads_of_parts(const Catalog& catalog, std::span<const TensorRead> reads) {
  const std::vector<TensorInfo>& stored = catalog.stored->tensors;
  std::vector<TensorRead> result;
  for (const TensorRead& read : reads) {
    const std::size_t number = number_of(catalog, read.name);
    const TensorInfo& tensor = catalog.tensors[number];
    const std::uint64_t bytes = ReadLayout{tensor, {}, read}.memory_bytes();
    if (room_for(tensor, bytes, read.memory).empty()) continue;
    if (!is_in_parts(catalog, number)) {
      result.emplace_back(read).name = stored[catalog.parts[number].front().number].name;
      continue;
    }
    const ReadMemory memory{tensor, read};
    for (const auto& [part, offset] : catalog.parts[number]) {
      if (auto share = memory.read_of(stored[part], offset)) result.push_back(std::move(*share));
    }
  }
  return result;
}

std::vector<ReachedPart> parts_reached(const Catalog& catalog, std::size_t number,
                                       const Slice& slice) {
  const std::vector<SlicedAxis> axes = apply_slice(catalog.tensors[number], slice).axes;
  const std::vector<StoredPart> itself{{number, Shape(axes.size())}};
  std::vector<ReachedPart> reached;
  for (const auto& [part, offset] : catalog.stored ? catalog.parts[number] : itself) {
    const Shape& shape = stored_in(catalog).tensors[part].shape;
    if (const auto shares = shares_of(axes, offset, shape)) {
      reached.push_back({part, std::ranges::equal(*shares, shape, {}, &AxisShare::count)});
    }
  }
  return reached;
}

}  // namespace headrace::tensors
