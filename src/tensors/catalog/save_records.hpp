#pragma once

#include <optional>

#include <headrace/error.hpp>

// Holds what a save has recorded against the files that were found.
namespace headrace::tensors {

struct Catalog;

/// The error for a load that verifies, if shards of one `N-of-M` set have the marks of two saves.
[[nodiscard]] std::optional<Error> find_mixed_saves(const Catalog& catalog);

/// The metadata may say that some stored tensors repeat others, so that a load reads only one. This
/// keeps just the pairs whose checksums bear that out, since either may have been saved anew.
void drop_stale_repeats(Catalog& catalog);

}  // namespace headrace::tensors
