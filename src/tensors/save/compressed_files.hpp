#pragma once

#include <span>

#include "tensors/save/new_files.hpp"

namespace headrace::tensors {

/// Encodes the tensors and writes the blocks of .hrz files, in the tensors' order, so that the
/// bytes depend on nothing else. Without `next`, the tensors have their memory. `next` must give
/// the pieces in order.
[[nodiscard]] Written write_compressed(std::span<const NewFile> files, const NextBatch& next,
                                       const SaveOptions& options, const Engine& engine);

}  // namespace headrace::tensors
