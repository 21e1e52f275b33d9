#pragma once

#include <optional>

#include <headrace/error.hpp>

// Compares what a save has recorded with the files that were found. The records are
// described in docs/reference/stored-formats.md.
namespace headrace::tensors {

inline constexpr const char* checkpoint_key = "headrace.checkpoint";
inline constexpr const char* repeats_key = "headrace.repeats";

struct Catalog;

/// The error for a load that verifies, if shards of one `N-of-M` set have the marks of two saves.
[[nodiscard]] std::optional<Error> find_mixed_saves(const Catalog& catalog);

/// Adds the ties that any file's metadata records. Tools copy metadata along with tensors that they
/// have changed, so only those count that agree with the catalog's names and checksums.
void add_ties(Catalog& catalog);

/// For PyTorch's files: ties the names that see the same bytes alike, and records their structures
/// in the metadata, as a save would have.
void add_pytorch_records(Catalog& catalog);

}  // namespace headrace::tensors
