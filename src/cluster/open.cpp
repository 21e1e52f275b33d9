// Opens one save of a model on all ranks.

#include <algorithm>
#include <optional>

#include <fmt/core.h>

#include <headrace/ranks.hpp>

#include "base/crc.hpp"
#include "base/size.hpp"
#include "cluster/agreement.hpp"
#include "cluster/fingerprint.hpp"
#include "storage/io_context.hpp"
#include "storage/local/blocks.hpp"
#include "tensors/catalog/joined.hpp"

namespace headrace {
namespace {

/// Some bytes from the middle of a few tensors. Where there are no checksums, they tell two saves
/// of one network apart, and the files that some programs write for each rank.
void add_samples(cluster::Message& listing, const tensors::Catalog& catalog) {
  constexpr std::size_t most_samples = 8;
  const std::size_t step = base::divide_up(catalog.tensors.size(), most_samples);
  storage::IoContext io{2 * storage::block_size};
  for (std::size_t i = 0; i < catalog.tensors.size(); i += step) {
    const TensorInfo& tensor = catalog.tensors[i];
    if (tensor.has_checksum || tensor.bytes == 0 || catalog.encodings[i].deflated) continue;
    if (!catalog.encodings[i].strides.empty()) continue;
    std::string sample(std::min<std::uint64_t>(tensor.bytes, 256), '\0');
    const storage::Segment segment{tensor.offset + ((tensor.bytes - sample.size()) / 2),
                                   reinterpret_cast<std::byte*>(sample.data()), sample.size()};
    catalog.sources[tensor.file]->read({&segment, 1}, storage::ReadMode::cached, io);
    listing.add(sample);
  }
}

bool is_current(const std::filesystem::path& path, const tensors::Listing& before) {
  const tensors::Listing now = tensors::find_model(path).head;
  return now.source()->identity() == before.source()->identity() &&
         now.version() == before.version();
}

}  // namespace

std::uint32_t cluster::fingerprint_of(const tensors::Catalog& model) {
  const tensors::Catalog& catalog = tensors::stored_in(model);
  cluster::Message listing;
  for (std::size_t i = 0; i < catalog.tensors.size(); ++i) {
    const TensorInfo& tensor = catalog.tensors[i];
    listing.add(tensor.name).add(to_string(tensor.dtype)).add(tensor.shape).add(tensor.offset);
    listing.add(catalog.encodings[i].checksum);
  }
  for (const auto& [key, value] : catalog.metadata) listing.add(key).add(value);
  headrace::add_samples(listing, catalog);
  return base::crc::checksum(base::crc::Polynomial::castagnoli,
                             std::as_bytes(std::span{listing.bytes()}));
}

// If the file that commits a save is the same before any rank opens the model and after all have,
// they all have that save.
Model open_model(Ranks& ranks, const std::filesystem::path& path, const Engine& engine) {
  constexpr int attempts = 10;
  cluster::Agreement agreement{ranks, "open"};
  for (int attempt = 0; attempt < attempts; ++attempt) {
    std::optional<tensors::Listing> before;
    std::optional<Model> model;
    agreement.try_local([&] { before = tensors::find_model(path).head; });
    agreement.barrier();
    const auto fingerprints = agreement.all_gather([&](cluster::Message& own) {
      own.add(cluster::fingerprint_of(tensors::catalog_of(model.emplace(path, engine))));
    });
    const auto changes = agreement.all_gather([&](cluster::Message& own) {
      if (!is_current(path, *before)) own.add("changed");
    });
    if (!std::ranges::all_of(changes, std::ranges::empty)) continue;

    const auto other = std::ranges::adjacent_find(fingerprints, std::not_equal_to{});
    if (other == fingerprints.end()) return *model;
    throw cluster::disagreement(
        "load", path.native(),
        fmt::format("rank {} has another model than rank 0", other - fingerprints.begin() + 1),
        "Give all ranks the same model");
  }
  throw Error{{.code = ErrorCode::file_changed,
               .operation = "load",
               .path = path,
               .cause = "it was replaced each time that the ranks opened it",
               .hint = "Try again when saves have paused"}};
}

}  // namespace headrace
