#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>

#include "tensors/catalog/catalog.hpp"
#include "tensors/formats/parts.hpp"

// Shows a distributed checkpoint as one model of whole tensors.
namespace headrace::tensors {

/// The catalog of the record's tensors, whose parts are the tensors of `stored`. Throws
/// `bad_format` unless those make up exactly these.
[[nodiscard]] Catalog join_parts(Catalog stored, const parts::Record& record);

/// The same if the shards have such a record. Otherwise it gives them as they are.
[[nodiscard]] Catalog join_recorded_parts(Catalog shards);

/// For `Record::checksum`. Nothing if a part has no checksum.
[[nodiscard]] std::optional<std::uint32_t> checksum_of_parts(const Catalog& stored);

/// Reads a folder that PyTorch's own writer has saved, from its `.metadata`.
[[nodiscard]] Catalog read_distcp(const std::filesystem::path& given, const Listing& metadata);

/// The catalog whose tensors are those of the files.
[[nodiscard]] inline const Catalog& stored_in(const Catalog& catalog) noexcept {
  return catalog.stored ? *catalog.stored : catalog;
}

/// Whether the tensor has no one place in a file.
[[nodiscard]] inline bool is_in_parts(const Catalog& catalog, std::size_t number) noexcept {
  return catalog.stored && catalog.parts[number].size() > 1;
}

}  // namespace headrace::tensors
