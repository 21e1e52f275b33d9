#pragma once

#include <span>
#include <string_view>
#include <vector>

#include <headrace/buffer.hpp>
#include <headrace/save.hpp>

#include "cluster/agreement.hpp"
#include "cluster/division.hpp"

// What a save does about tensors that several ranks give. `own` is what this one gave, and no
// queued work is changing it. Both calls end with a barrier.
namespace headrace::cluster {

/// Compares the checksums of replicas. Storing one of several that differ would lose the rest.
void require_equal_replicas(Agreement& agreement, std::span<const Assignment> assignments,
                            std::span<const TensorWrite> own, std::string_view path);

/// For each assignment: the whole tensor, if it is joined from parts and this rank writes it.
[[nodiscard]] std::vector<Buffer> join_parts(Agreement& agreement,
                                             std::span<const Assignment> assignments,
                                             std::span<const TensorWrite> own);

}  // namespace headrace::cluster
