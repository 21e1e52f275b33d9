#include "tensors/load/overlapping_views.hpp"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "tensors/catalog/catalog.hpp"

namespace headrace::tensors {
namespace {

struct ViewSpan {
  std::string_view name;
  const TensorInfo* tensor;
  std::vector<std::uint64_t> strides;
  std::uint64_t item_size;
  std::uint64_t end;  ///< In the file, after the last element.

  /// Views can share memory only if these are equal.
  [[nodiscard]] auto element_grid() const {
    return std::tuple{tensor->file, tensor->dtype, tensor->offset % item_size};
  }
};

/// An axis of length 1 gets the stride that it has in C order, since the catalog keeps none.
ViewSpan view_span_of(std::string_view name, const TensorInfo& tensor, const Encoding& encoding) {
  std::vector<std::uint64_t> strides(tensor.shape.size());
  std::uint64_t count = 1;
  std::uint64_t reach = 1;
  for (std::size_t axis = strides.size(); axis-- > 0;) {
    const std::uint64_t length = tensor.shape[axis];
    strides[axis] = encoding.strides.empty() || length == 1 ? count : encoding.strides[axis];
    count *= length;
    reach += (length - 1) * strides[axis];
  }
  const std::uint64_t item_size = bits_of(tensor.dtype) / 8;
  return {name, &tensor, std::move(strides), item_size, tensor.offset + (reach * item_size)};
}

/// Whether its elements have no gaps and no repeats, in any order of axes.
bool is_dense(const ViewSpan& view) {
  std::vector<std::pair<std::uint64_t, std::uint64_t>> axes;
  for (std::size_t axis = 0; axis < view.strides.size(); ++axis) {
    const std::uint64_t length = view.tensor->shape[axis];
    if (length > 1) axes.emplace_back(view.strides[axis], length);
  }
  std::ranges::sort(axes);
  std::uint64_t count = 1;
  for (const auto& [stride, length] : axes) {
    if (stride != count) return false;
    count *= length;
  }
  return true;
}

bool is_one_dense_tensor(std::span<const ViewSpan> group) {
  const ViewSpan& first = group.front();
  return is_dense(first) && std::ranges::all_of(group, [&](const ViewSpan& view) {
           return view.tensor->offset == first.tensor->offset &&
                  view.tensor->shape == first.tensor->shape && view.strides == first.strides;
         });
}

}  // namespace

std::vector<std::vector<StoredView>> overlapping_views(const Selection& selection) {
  const Catalog& catalog = catalog_of(selection.model());
  if (catalog.format != Format::pytorch || catalog.stored) return {};
  std::vector<ViewSpan> spans;
  for (const std::string_view name : selection.names()) {
    const std::size_t number = number_of(catalog, selection.model_name(name));
    const TensorInfo& tensor = catalog.tensors[number];
    const Encoding& encoding = catalog.encodings[number];
    // The offsets of compressed storages do not show which bytes they have in common.
    if (tensor.bytes == 0 || bits_of(tensor.dtype) < 8 || encoding.deflated) continue;
    spans.push_back(view_span_of(name, tensor, encoding));
  }
  std::ranges::sort(spans, {}, [](const ViewSpan& view) {
    return std::tuple{view.element_grid(), view.tensor->offset, view.tensor};
  });

  std::vector<std::vector<StoredView>> groups;
  for (auto next = spans.begin(); next != spans.end();) {
    const auto first = next;
    std::uint64_t end = first->end;
    while (next != spans.end() && next->element_grid() == first->element_grid() &&
           next->tensor->offset < end) {
      end = std::max(end, (next++)->end);
    }
    if (is_one_dense_tensor({first, next})) continue;
    std::vector<StoredView>& group = groups.emplace_back();
    for (const ViewSpan& view : std::span{first, next}) {
      const std::uint64_t offset = (view.tensor->offset - first->tensor->offset) / view.item_size;
      group.push_back({std::string{view.name}, offset, view.strides});
    }
  }
  return groups;
}

}  // namespace headrace::tensors
