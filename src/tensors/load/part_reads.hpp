#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <headrace/model.hpp>

#include "tensors/catalog/catalog.hpp"

namespace headrace::tensors {

/// Turns reads of a distributed checkpoint's whole tensors into reads of `catalog.stored` that fill
/// the same memory. Throws for a read that does not suit its tensor.
[[nodiscard]] std::vector<TensorRead> reads_of_parts(const Catalog& catalog,
                                                     std::span<const TensorRead> reads);

/// A tensor of `stored_in(catalog)` that a slice takes elements of.
struct ReachedPart {
  std::size_t number = 0;
  bool is_whole = false;
};

/// For a tensor of any catalog.
[[nodiscard]] std::vector<ReachedPart> parts_reached(const Catalog& catalog, std::size_t number,
                                                     const Slice& slice);

}  // namespace headrace::tensors
