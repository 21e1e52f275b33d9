#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include <headrace/model.hpp>

#include "base/crc_polynomial.hpp"
#include "storage/source.hpp"
#include "tensors/catalog/listing.hpp"
#include "tensors/catalog/model_folder.hpp"

namespace headrace::tensors {

/// One of the stored tensors that make up a whole one.
struct StoredPart {
  std::size_t number = 0;  ///< In `Catalog::stored`.
  Shape offset{};          ///< Of its first element in the whole.
};

/// A model's open files, and what they say beside their tensors. The whole tensors of a distributed
/// checkpoint have this in common with their parts.
struct CatalogFiles {
  std::filesystem::path path;  ///< As the caller gave it.
  Format format = Format::safetensors;
  Metadata metadata;  ///< Where files have a key in common, the first one's value.
  std::set<std::pair<std::string, std::string>> other_metadata;  ///< The later files' values.
  std::optional<Error> mixed_saves;  ///< What a load that verifies must throw.

  // By file.
  std::vector<std::filesystem::path> paths;
  std::vector<std::shared_ptr<storage::Source>> sources;
  std::vector<storage::Version> versions;      ///< When the headers were read.
  std::vector<std::uint32_t> marks;            ///< The shards of one save have the same.
  std::vector<pytorch::Structure> structures;  ///< Empty once they are in the `metadata`.

  std::vector<Omission> omissions;
  /// What a PyTorch file has that only code could rebuild. Those with tensors are omissions too.
  std::vector<Omission> objects;
  std::vector<std::string> losses;  ///< What else a load goes without, and why.
};

/// A model's open files, and all that their headers say.
struct Catalog : CatalogFiles {
  // By tensor.
  std::vector<TensorInfo> tensors;
  std::vector<Encoding> encodings;

  /// Only for a distributed checkpoint, whose `tensors` are whole: the tensors of its files, and
  /// for each whole one its parts among them. One in several parts has no `offset` or encoding.
  std::shared_ptr<const Catalog> stored;
  std::vector<std::vector<StoredPart>> parts;

  std::vector<Tie> ties;
  /// Of the tensors, by their own names and by tied ones. The keys point into the two lists.
  std::unordered_map<std::string_view, std::size_t> numbers;
};

struct FoundModel {
  ModelFiles files;  ///< Their paths keep any secrets that URLs need.
  Listing head;      ///< The first of them. Renaming this file commits a save.
};

/// Its code is not `not_found`, which a trainer takes to mean that it may start anew and save over
/// the other shards.
[[nodiscard]] Error missing_shard(std::string_view shard, const std::filesystem::path& index);

/// Takes a path or a URL, of a file or a folder.
[[nodiscard]] FoundModel find_model(const std::filesystem::path& path);

/// Gives one save's files, even while another replaces them.
[[nodiscard]] Catalog open_catalog(const std::filesystem::path& path);

/// Takes the files as the parts of one model, which have one format and no name in common.
[[nodiscard]] Catalog open_catalog(std::span<const std::filesystem::path> files);

[[nodiscard]] const Catalog& catalog_of(const Model& model) noexcept;

/// The arrays that the model lists, whether or not they can be loaded.
[[nodiscard]] std::size_t count_arrays(const Catalog& catalog);

/// Throws `no_tensor` for a name that is not there, and for an omission or an object its reason.
[[nodiscard]] std::size_t number_of(const Catalog& catalog, std::string_view name);

/// Whether a load of all below the prefix would take the name's value, or a part of it.
[[nodiscard]] bool is_reached_by(std::string_view prefix, std::string_view name);

/// For a caller that takes all below a key, or with "" the whole model: throws the reason of the
/// first of the `objects` there.
void require_no_objects(const Catalog& catalog, std::string_view prefix);

/// For the same caller: `Model::warning`, without the omissions that lie elsewhere.
[[nodiscard]] std::optional<std::string> warning_for(const Catalog& catalog,
                                                     std::string_view prefix);

/// Of the checksums that a format stores.
[[nodiscard]] base::crc::Polynomial polynomial_of(Format format) noexcept;

}  // namespace headrace::tensors
