#include "tensors/formats/pytorch/views.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include <fmt/core.h>

#include "base/size.hpp"
#include "tensors/dtype_table.hpp"

namespace headrace::tensors::pytorch {
namespace {

// A load gives each view its own memory, so broadcasts and overlaps take more than is stored.
constexpr std::uint64_t free_view_bytes = 256 * base::mib;
constexpr std::uint64_t view_ratio = 4;
// Tied names share their memory in a load, but a conversion writes each.
constexpr std::uint64_t tie_ratio = 1024;

using AxisOrder = std::vector<std::size_t>;

AxisOrder c_order(const View& view) {
  AxisOrder order(view.shape.size());
  std::iota(order.begin(), order.end(), 0);
  return order;
}

/// Among axes with one stride, those of length 1 are the inner ones.
AxisOrder stride_order(const View& view) {
  AxisOrder order = c_order(view);
  std::ranges::sort(order, std::greater{}, [&](std::size_t axis) {
    return std::tuple{view.strides[axis], view.shape[axis], order.size() - axis};
  });
  return order;
}

/// Whether the elements follow each other in that order of axes. The stride of an axis of length 1
/// leads nowhere, so it counts only if `is_exact`.
bool is_dense_in(const View& view, const AxisOrder& order, bool is_exact = false) {
  std::uint64_t stride = 1;
  for (std::size_t i = order.size(); i-- > 0;) {
    const std::size_t axis = order[i];
    if ((is_exact || view.shape[axis] != 1) && view.strides[axis] != stride) return false;
    stride *= view.shape[axis];
  }
  return true;
}

/// The bytes of its storage before the view's first element, and up to the end of its last.
/// Nothing if they overflow. The view is not empty.
std::optional<std::pair<std::uint64_t, std::uint64_t>> bounds_of(const View& view,
                                                                 std::uint64_t item_size) {
  std::uint64_t position = 0;
  bool overflows = false;
  const auto advance = [&](std::uint64_t count, std::uint64_t stride, std::uint64_t size) {
    std::uint64_t bytes = 0;
    overflows = overflows || __builtin_mul_overflow(count, stride, &bytes) ||
                __builtin_mul_overflow(bytes, size, &bytes) ||
                __builtin_add_overflow(position, bytes, &position);
  };
  advance(view.storage.first, 1, view.storage.item_size);
  advance(view.first, 1, item_size);
  const std::uint64_t start = position;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    advance(view.shape[axis] - 1, view.strides[axis], item_size);
  }
  advance(1, 1, item_size);
  if (overflows) return std::nullopt;
  return std::pair{start, position};
}

/// An axis of length 1 gets the stride 0, since the file may give it any.
std::vector<std::uint64_t> strides_that_count(const View& view) {
  std::vector<std::uint64_t> strides = view.strides;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (view.shape[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

/// PyTorch counts float4 in pairs, along the last axis.
std::optional<TensorInfo> type_and_shape_of(const View& view) {
  if (view.dtype == "float4_e2m1fn_x2" && !view.shape.empty() && is_dense_in(view, c_order(view))) {
    TensorInfo tensor{.dtype = DType::float4_e2m1fn, .shape = view.shape};
    tensor.shape.back() *= 2;
    return tensor;
  }
  const auto dtype = find_dtype(&DTypeTraits::name, view.dtype);
  if (!dtype || !traits_of(*dtype).number) return std::nullopt;
  return TensorInfo{.dtype = *dtype, .shape = view.shape};
}

}  // namespace

ViewLocator::ViewLocator(const Storages& storages, std::string_view path)
    : storages_{&storages}, path_{path} {
  for (const auto& [key, storage] : storages) stored_bytes_ += storage.size;
}

std::variant<Entry, Obstacle> ViewLocator::locate(const View& view, const std::string& name) {
  const auto found = storages_->find(view.storage.key);
  if (found == storages_->end()) {
    throw fault(name, fmt::format("is in the storage {}, which the file lacks",
                                  quote_name(view.storage.key)));
  }
  const Storage& storage = found->second;
  if (view.shape.size() > max_rank) throw fault(name, fmt::format("has over {} axes", max_rank));
  std::optional<TensorInfo> typed = type_and_shape_of(view);
  if (!typed) return Obstacle{"of the type " + quote_name(view.dtype)};
  Entry entry{.info = std::move(*typed)};
  auto& [tensor, encoding] = entry;
  const auto bits = count_bits(tensor.shape, bits_of(tensor.dtype));
  if (!bits) throw fault(name, "is larger than any memory");
  tensor.name = name;
  tensor.bytes = *bits / 8;
  tensor.offset = storage.offset;
  if (tensor.bytes == 0) return entry;

  const std::uint64_t item_size = std::max(bits_of(tensor.dtype) / 8, 1U);
  const auto bounds = bounds_of(view, item_size);
  if (!bounds || bounds->second > storage.size) {
    throw fault(name, fmt::format("reaches past the {} bytes of its storage", storage.size));
  }
  tensor.offset += bounds->first;
  encoding.is_big_endian = storage.is_big_endian && item_size > 1;
  if (!is_dense_in(view, c_order(view))) encoding.strides = strides_that_count(view);
  const bool fills_storage = tensor.bytes == storage.size && is_dense_in(view, stride_order(view));
  tensor.has_checksum = fills_storage && storage.checksum != 0;
  if (tensor.has_checksum) encoding.checksum = storage.checksum;
  if (storage.compressed_size) {
    if (!fills_storage) return Obstacle{"a view of a compressed storage"};
    encoding.deflated = Deflated{.compressed_size = *storage.compressed_size};
  }
  if (!admit(view, storage, tensor)) {
    return Obstacle{fmt::format("a view of {}, past the limit for views of this file",
                                base::format_size(tensor.bytes))};
  }
  return entry;
}

Error ViewLocator::fault(std::string_view name, std::string_view what) const {
  return format_error(path_, fmt::format("the tensor {} {}", quote_name(name), what));
}

// Only what passes a storage's size counts, so no broadcast can crowd out an ordinary tensor.
bool ViewLocator::admit(const View& view, const Storage& storage, const TensorInfo& tensor) {
  std::tuple identity{tensor.offset, tensor.dtype, view.shape, strides_that_count(view)};
  if (!admitted_.contains(identity)) {
    std::uint64_t& taken = taken_bytes_[&storage];
    const std::uint64_t within = std::min(tensor.bytes, storage.size - taken);
    const std::uint64_t extra = extra_bytes_ + (tensor.bytes - within);
    if (extra > free_view_bytes + (view_ratio * stored_bytes_)) return false;
    taken += within;
    extra_bytes_ = extra;
    admitted_.insert(std::move(identity));
  }
  listed_bytes_ += tensor.bytes;
  if (listed_bytes_ <= free_view_bytes + (tie_ratio * stored_bytes_)) return true;
  throw format_error(
      path_,
      fmt::format("its tied tensors pass the limit of {} times the bytes that it stores",
                  tie_ratio),
      "Save each tensor under fewer names");
}

std::vector<std::size_t> axis_order_of(const View& view) {
  AxisOrder order = stride_order(view);
  const bool is_c_order = is_dense_in(view, c_order(view));
  const bool is_empty = std::ranges::count(view.shape, 0U) > 0;
  if (is_empty || order == c_order(view) || !is_dense_in(view, order, is_c_order)) return {};
  return order;
}

}  // namespace headrace::tensors::pytorch
