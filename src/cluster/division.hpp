#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/tensor.hpp>

#include "compute/matmul/schedule.hpp"

// Who reads, writes and computes what. All pure, so that every rank comes to the same answer.
namespace headrace::cluster {

using compute::matmul::Interval;

/// The route of bytes that came from other ranks.
inline constexpr const char* ranks_route = "ranks";

/// One of `parts` parts of `whole`. They are equal but for the last ones.
[[nodiscard]] Interval part_of(std::uint64_t whole, std::size_t part, std::size_t parts) noexcept;

/// Throws `out_of_range` for an axis that the tensor lacks.
[[nodiscard]] std::size_t axis_of(std::string_view name, const Shape& shape, int axis);

/// How much of a rank's `bytes` to read or share at once: little enough for a short load to
/// overlap the two, and no more than `most`.
[[nodiscard]] std::uint64_t step_for(std::uint64_t bytes, std::uint64_t most) noexcept;

/// The rank that reads each of the things of these sizes. Each rank gets one unbroken run, so that
/// no two read ahead into the same part of a file.
[[nodiscard]] std::vector<std::size_t> choose_readers(std::span<const std::uint64_t> sizes,
                                                      std::size_t ranks);

/// A tensor, or part of one, that a rank wants saved.
struct Offer {
  TensorInfo tensor;
  std::optional<std::size_t> split_axis;
};

/// A tensor of the saved model.
struct Assignment {
  struct Holder {
    std::size_t rank = 0;
    std::size_t offer = 0;
    std::uint64_t bytes = 0;
  };

  TensorInfo whole;
  std::optional<std::size_t> split_axis;
  std::vector<Holder> holders;
  std::size_t writer = 0;  ///< An index into `holders`.

  [[nodiscard]] bool is_joined() const noexcept { return split_axis && holders.size() > 1; }
  [[nodiscard]] bool is_replicated() const noexcept { return !split_axis && holders.size() > 1; }
};

/// From the offers of each rank, in the order that names first occur. A tensor is written by the
/// holder that has least to write. Throws `invalid_argument` for offers that do not go together.
[[nodiscard]] std::vector<Assignment> choose_writers(std::span<const std::vector<Offer>> offers,
                                                     std::string_view path);

/// The sizes of a matmul, none of which is 0. The sizes of elements are in bytes.
struct ProductSizes {
  std::uint64_t rows = 0;  ///< Of the rank with most.
  std::uint64_t columns = 0;
  std::uint64_t depth = 0;
  std::uint64_t a_size = 0;
  std::uint64_t b_size = 0;
  std::uint64_t result_size = 0;
};

/// A rank holds a *band* of its rows of `a`, while all *panels* of columns of `b` pass by.
struct ProductCuts {
  std::uint64_t band_rows = 0;
  std::uint64_t panel_columns = 0;
};

/// A band takes up to half of `limit`, and a panel and a tile of the result a sixteenth each.
[[nodiscard]] std::uint64_t least_memory(const ProductSizes& sizes) noexcept;
[[nodiscard]] ProductCuts cut_product(const ProductSizes& sizes, std::uint64_t limit) noexcept;

}  // namespace headrace::cluster
