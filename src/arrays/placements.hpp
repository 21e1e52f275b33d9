#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "arrays/array_files.hpp"
#include "arrays/blocks/block_parts.hpp"
#include "arrays/selection.hpp"
#include "tensors/load/step.hpp"
#include "transfer/request/request.hpp"

namespace headrace::arrays {

/// Says where the bytes of assembled sources go, in their order, and makes the request that casts
/// and delivers them.
class Placements {
 public:
  /// `dtype` is what the elements become. The array must outlive it.
  Placements(const ArrayFiles& array, DType dtype) noexcept : array_{&array}, dtype_{dtype} {}

  /// The calls of `add` that follow are for this source, from its start.
  void add_source(std::shared_ptr<storage::Source> source, bool is_big_endian);

  /// The next elements fill this memory.
  void add(std::span<std::byte> memory);

  /// The next elements are a tile of some rows, each of which takes `row_bytes` when it is whole.
  void add(const RowRun& run, const Selection& selection, const Tile& tile,
           std::uint64_t row_bytes);

  [[nodiscard]] transfer::Request request(const Engine& engine, Casting casting) &&;

 private:
  void add_delivery(std::span<std::byte> target, std::uint64_t stored_bytes);
  [[nodiscard]] std::vector<std::shared_ptr<storage::Source>> interleave(const Engine& engine,
                                                                         bool is_on_host);

  const ArrayFiles* array_;
  DType dtype_;
  cuda::Conversion conversion_{};
  std::vector<std::shared_ptr<storage::Source>> sources_;
  std::uint64_t next_offset_ = 0;  // In the last source.
  // These three have one item for each tag, until `interleave` cuts the pieces.
  std::vector<transfer::Piece> pieces_;
  std::vector<tensors::Delivery> deliveries_;
  std::vector<std::span<std::byte>> targets_;
};

}  // namespace headrace::arrays
