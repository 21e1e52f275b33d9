#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include <headrace/engine.hpp>

#include "tensors/catalog/catalog.hpp"

// For callers that read a stored tensor in slices, which a load cannot check.
namespace headrace::tensors {

/// A catalog of that tensor alone. If it is deflated, it gets one source for all its slices, so
/// that each goes on inflating where the one before has stopped.
[[nodiscard]] std::shared_ptr<const Catalog> catalog_of_one(const Catalog& all, std::size_t number);

/// Whether the tensor has a checksum that only a read of all its bytes can check.
[[nodiscard]] bool is_checked_only_whole(const Catalog& catalog, std::size_t number);

/// Checks such a tensor in a pass of its own, through host `memory` of any size but 0. Throws
/// `bad_checksum` if it is damaged.
void check_stored_bytes(const Catalog& catalog, std::size_t number, std::span<std::byte> memory,
                        const Engine& engine);

}  // namespace headrace::tensors
