#include "cluster/division.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <unordered_map>

#include <fmt/core.h>

#include "base/size.hpp"
#include "tensors/formats/entry.hpp"

namespace headrace::cluster {
namespace {

using tensors::quote_name;

std::string describe(const Offer& offer) {
  return fmt::format(
      "{} of shape {}{}", to_string(offer.tensor.dtype), tensors::format_shape(offer.tensor.shape),
      offer.split_axis ? fmt::format(", split along axis {},", *offer.split_axis) : "");
}

bool go_together(const Offer& first, const Offer& other) {
  Shape shape = other.tensor.shape;
  if (first.split_axis != other.split_axis || first.tensor.shape.size() != shape.size())
    return false;
  if (const auto axis = first.split_axis) shape[*axis] = first.tensor.shape[*axis];
  return first.tensor.dtype == other.tensor.dtype && first.tensor.shape == shape;
}

/// The choices are made last, and the largest first, which evens the ranks out best.
void balance(std::vector<Assignment>& assignments, std::size_t ranks) {
  std::vector<Assignment*> order;
  for (Assignment& assignment : assignments) order.push_back(&assignment);
  std::ranges::sort(order, {}, [](const Assignment* assignment) {
    return std::tuple{assignment->holders.size() > 1, ~assignment->whole.bytes, assignment};
  });
  std::vector<std::uint64_t> loads(ranks);
  for (Assignment* const assignment : order) {
    const auto& holders = assignment->holders;
    const auto writer =
        std::ranges::min_element(holders, {}, [&](const auto& it) { return loads[it.rank]; });
    assignment->writer = static_cast<std::size_t>(writer - holders.begin());
    loads[writer->rank] += assignment->whole.bytes;
  }
}

}  // namespace

Interval part_of(std::uint64_t whole, std::size_t part, std::size_t parts) noexcept {
  const std::uint64_t each = base::divide_up(whole, parts);
  const std::uint64_t first = std::min(whole, part * each);
  return {first, std::min(each, whole - first)};
}

std::size_t axis_of(std::string_view name, const Shape& shape, int axis) {
  const auto axes = std::ssize(shape);
  if (-axes <= axis && axis < axes) return static_cast<std::size_t>(axis < 0 ? axis + axes : axis);
  throw Error{
      {.code = ErrorCode::out_of_range,
       .operation = fmt::format("split the tensor {}", quote_name(name)),
       .cause = fmt::format("its shape {} has no axis {}", tensors::format_shape(shape), axis)}};
}

std::uint64_t step_for(std::uint64_t bytes, std::uint64_t most) noexcept {
  return std::min(most, std::max<std::uint64_t>(base::divide_up(bytes, 8), 256 * base::kib));
}

std::vector<std::size_t> choose_readers(std::span<const std::uint64_t> sizes, std::size_t ranks) {
  const std::uint64_t each = (std::reduce(sizes.begin(), sizes.end()) / ranks) + 1;
  std::vector<std::size_t> readers;
  std::uint64_t start = 0;
  for (const std::uint64_t size : sizes) {
    readers.push_back((start + (size / 2)) / each);
    start += size;
  }
  return readers;
}

std::vector<Assignment> choose_writers(std::span<const std::vector<Offer>> offers,
                                       std::string_view path) {
  std::vector<Assignment> assignments;
  std::unordered_map<std::string_view, std::size_t> numbers;
  for (std::size_t rank = 0; rank < offers.size(); ++rank) {
    for (std::size_t i = 0; i < offers[rank].size(); ++i) {
      const Offer& offer = offers[rank][i];
      const auto [found, is_new] = numbers.emplace(offer.tensor.name, assignments.size());
      if (is_new) assignments.push_back({offer.tensor, offer.split_axis, {}});
      Assignment& assignment = assignments[found->second];
      assignment.holders.push_back({rank, i, offer.tensor.bytes});
      if (is_new) continue;
      const Assignment::Holder& first = assignment.holders.front();
      if (!go_together(offers[first.rank][first.offer], offer)) {
        throw tensors::save_refusal(
            path,
            fmt::format("the tensor {} is {} on rank {}, but {} on rank {}",
                        quote_name(offer.tensor.name), describe(offers[first.rank][first.offer]),
                        first.rank, describe(offer), rank),
            "If these are its parts, give the axis that it is split along, on every rank");
      }
      if (const auto axis = offer.split_axis) {
        assignment.whole.shape[*axis] += offer.tensor.shape[*axis];
        assignment.whole.bytes += offer.tensor.bytes;
      }
    }
  }
  balance(assignments, offers.size());
  return assignments;
}

std::uint64_t least_memory(const ProductSizes& sizes) noexcept {
  // The last term is for the tiles that the matmul of a band and a panel needs.
  return std::max({2 * sizes.depth * sizes.a_size, 16 * sizes.depth * sizes.b_size, base::mib});
}

ProductCuts cut_product(const ProductSizes& sizes, std::uint64_t limit) noexcept {
  // Below this width BLAS loses speed, and the result is written in small pieces.
  const std::uint64_t wide_enough = std::min<std::uint64_t>(sizes.columns, 512);
  const std::uint64_t room = std::min(limit / 16, 256 * base::mib);
  const std::uint64_t most_rows =
      std::min(limit / 2 / (sizes.depth * sizes.a_size), room / (wide_enough * sizes.result_size));
  const std::uint64_t rows = base::divide_up(sizes.rows, base::divide_up(sizes.rows, most_rows));
  // Only the first panel is shared with no arithmetic to hide it, so there should be several.
  const std::uint64_t columns =
      std::min({std::max(wide_enough, base::divide_up(sizes.columns, 8)),
                room / (sizes.depth * sizes.b_size), room / (rows * sizes.result_size)});
  return {rows, std::max<std::uint64_t>(columns, 1)};
}

}  // namespace headrace::cluster
