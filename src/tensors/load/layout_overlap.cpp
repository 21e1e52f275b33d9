// Proves that no two reads of a load fill the same byte.

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "base/size.hpp"
#include "tensors/load/indexing.hpp"
#include "tensors/load/layout.hpp"
#include "transfer/plan/overlap.hpp"

namespace headrace::tensors {
namespace {

/// Adds the memory that a read fills, as rows along its longest axis.
void append_rows(const ReadLayout& layout, std::uint64_t start,
                 std::vector<transfer::Stripe>& rows) {
  constexpr std::size_t limit = 1 << 20;
  const unsigned size = size_of(layout.conversion().to);
  std::vector<ReadLayout::Axis> axes = layout.axes_in_memory();
  if (axes.size() < 2) {
    return rows.push_back({0, start, layout.memory_bytes(), 1, layout.memory_bytes()});
  }

  std::iter_swap(axes.begin() + 1, std::ranges::max_element(axes.begin() + 1, axes.end(), {},
                                                            &ReadLayout::Axis::count));
  const std::size_t first = rows.size();
  rows.push_back(
      {0, start, axes[0].count * size, axes[1].count, magnitude(axes[1].memory_stride) * size});
  for (const ReadLayout::Axis& axis : std::span{axes}.subspan(2)) {
    const std::size_t inner = rows.size() - first;
    if (first + (inner * axis.count) > limit) {
      throw Error{{.code = ErrorCode::unsupported,
                   .operation = "load",
                   .cause = "its destinations interleave too finely to rule out an overlap",
                   .hint = "Fill them by separate calls"}};
    }
    for (std::size_t i = 0; i < inner * (axis.count - 1); ++i) {
      rows.emplace_back(rows[first + i]).start += magnitude(axis.memory_stride) * size;
    }
  }
}

struct Destination {
  std::string_view name;
  std::uint64_t start;
  ReadLayout layout;
};

void require_rows_apart(std::span<const Destination> destinations) {
  std::vector<transfer::Stripe> rows;
  for (const Destination& each : destinations) append_rows(each.layout, each.start, rows);
  const auto overlap = transfer::find_overlap(std::move(rows));
  if (!overlap) return;

  const auto has_position = [&](const transfer::Stripe& stripe) {
    const std::uint64_t offset = overlap->position - stripe.start;
    return overlap->position >= stripe.start && offset / stripe.stride < stripe.count &&
           offset % stripe.stride < stripe.length;
  };
  std::vector<std::string> names;
  for (const Destination& each : destinations) {
    std::vector<transfer::Stripe> own;
    append_rows(each.layout, each.start, own);
    if (std::ranges::any_of(own, has_position)) names.push_back(quote_name(each.name));
  }
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = "load the tensor " + names.at(0),
               .cause = fmt::format("its memory overlaps that of {}: they would both fill {:#x}",
                                    names.at(1), overlap->position),
               .hint = "Give each its own place"}};
}

}  // namespace

void require_apart(const Catalog& catalog, std::span<const TensorRead> reads) {
  std::vector<Destination> all;
  for (const TensorRead& read : reads) {
    const TensorInfo& tensor = catalog.tensors[number_of(catalog, read.name)];
    ReadLayout layout{tensor, {}, read};
    if (room_for(tensor, layout.memory_bytes(), read.memory).empty()) continue;
    all.push_back({read.name, base::address_of(read.memory.data()), std::move(layout)});
  }
  std::ranges::sort(all, {}, &Destination::start);
  // Only reads whose spans of memory meet need to be compared row by row.
  for (auto next = all.begin(); next != all.end();) {
    const auto first = next;
    for (std::uint64_t end = first->start + 1; next != all.end() && next->start < end; ++next) {
      end = std::max(end, next->start + next->layout.memory_bytes());
    }
    if (next != first + 1) require_rows_apart({first, next});
  }
}

}  // namespace headrace::tensors
