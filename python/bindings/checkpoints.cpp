// What headrace.torch.checkpoint needs beyond an ordinary load.

#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/mapping.hpp"
#include "base/size.hpp"
#include "cluster/fingerprint.hpp"
#include "models.hpp"
#include "tensors/catalog/joined.hpp"
#include "tensors/formats/pytorch/distcp.hpp"
#include "tensors/load/part_reads.hpp"
#include "tensors/load/stored_check.hpp"
#include "tensors/save/snapshot.hpp"
#include "tensors/save/staged_save.hpp"

namespace headrace::python {
namespace {

namespace parts = tensors::parts;

SaveOptions staging_options(bool compress, Metadata metadata, const TransferOptions& how,
                            GilReleased& released) {
  return {.metadata = std::move(metadata),
          .stream = how.stream,
          .route = how.route,
          .cache = how.cache,
          .on_progress = checking_signals(released),
          .compress = compress};
}

void begin_staging(const nb::bytes& path, bool compress) {
  const std::filesystem::path folder = path_of(path);
  GilReleased released;
  tensors::begin_staged_save(folder, staging_options(compress, {}, {}, released));
}

nb::tuple stage(const nb::bytes& path, const std::vector<WriteFields>& fields, bool compress,
                const TransferOptions& how, const Engine& engine) {
  const std::filesystem::path folder = path_of(path);
  const tensors::StagedShards staged = [&] {
    GilReleased released;
    return tensors::stage_shards(folder, writes_of(fields),
                                 staging_options(compress, {}, how, released), engine);
  }();
  return nb::make_tuple(staged.names, to_fields(staged.report));
}

using ItemFields = std::tuple<std::string, parts::Keys, std::optional<std::string>>;

void commit_staged(const nb::bytes& path, std::vector<std::string> shards,
                   std::vector<std::pair<std::string, Shape>> shapes,
                   const std::vector<ItemFields>& fields, bool compress, Metadata metadata,
                   const Engine& engine) {
  const std::filesystem::path folder = path_of(path);
  GilReleased released;
  std::vector<parts::Item> items;
  items.reserve(fields.size());
  for (const auto& [name, keys, value] : fields) items.push_back({name, keys, value});
  tensors::commit_staged_save(folder, std::move(shards), {std::move(shapes)}, items,
                              staging_options(compress, std::move(metadata), {}, released), engine);
}

/// The node of what `torch.save` wrote, and its tensors with their strides. Throws for an object.
nb::tuple describe_item(Region memory, const std::string& name, const nb::bytes& path) {
  const std::span bytes = span_of<const char>(memory);
  const auto fetch = [&](std::span<tensors::Frame> frames) {
    for (auto& [offset, into] : frames) {
      std::ranges::copy(bytes.subspan(offset, into.size()), into.begin());
    }
  };
  const auto [entries, objects, structure] = [&] {
    try {
      return tensors::pytorch::parse_item(fetch, bytes.size(), name, path_of(path).native());
    } catch (const Error& error) {
      const ErrorDetails& details = error.details();
      throw tensors::save_refusal(
          details.path, "for the value " + tensors::quote_name(name) + ", " + details.cause,
          details.hint);
    }
  }();
  if (!objects.empty()) {
    throw tensors::save_refusal(path_of(path).native(), objects.front().reason.cause,
                                "Save its state as tensors and plain values",
                                ErrorCode::unsupported);
  }
  nb::list views;
  for (const auto& [info, encoding] : entries) {
    views.append(nb::make_tuple(TensorInfo{info}, encoding.strides));
  }
  return nb::make_tuple(structure.json, views);
}

/// A tensor's name, and the offset and shape of a box in it.
using BoxFields = std::tuple<std::string_view, Shape, Shape>;

/// Of the stored tensors that only a whole read checks: those that the boxes take whole, and the
/// sizes of those that they take in part.
auto reached_by(const Model& model, const std::vector<BoxFields>& boxes) {
  const tensors::Catalog& catalog = tensors::catalog_of(model);
  const tensors::Catalog& stored = tensors::stored_in(catalog);
  std::pair<std::set<std::size_t>, std::map<std::size_t, std::uint64_t>> reached;
  for (const auto& [name, offset, shape] : boxes) {
    Slice slice;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      slice.emplace_back(Range{offset.at(axis), offset.at(axis) + shape[axis]});
    }
    for (const auto [part, is_whole] :
         tensors::parts_reached(catalog, tensors::number_of(catalog, name), slice)) {
      if (!tensors::is_checked_only_whole(stored, part)) continue;
      if (is_whole) {
        reached.first.insert(part);
      } else {
        reached.second[part] = stored.tensors[part].bytes;
      }
    }
  }
  return reached;
}

void check_stored(const Model& model, const std::vector<std::size_t>& numbers,
                  const Engine& engine) {
  if (numbers.empty()) return;
  const tensors::Catalog& stored = tensors::stored_in(tensors::catalog_of(model));
  GilReleased released;
  Buffer memory{64 * base::mib, Device::host()};
  for (const std::size_t number : numbers) {
    released.check_signals();
    tensors::check_stored_bytes(stored, number, memory.span(), engine);
  }
}

void new_snapshot(tensors::Snapshot* snapshot, const std::vector<WriteFields>& fields,
                  const TransferOptions& how, const Engine& engine) {
  GilReleased released;
  new (snapshot) tensors::Snapshot{
      tensors::snapshot_of(writes_of(fields), staging_options(false, {}, how, released), engine)};
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  module.def("begin_staged_save", begin_staging);
  module.def("stage_shards", stage);
  module.def("commit_staged_save", commit_staged);
  module.def("part_name", [](std::string_view name, const Shape& whole, Shape offset, Shape shape) {
    return parts::stored_name(name, whole, {std::move(offset), std::move(shape)});
  });
  module.def("describe_item", describe_item);
  module.def("parts_reached", reached_by);
  module.def("check_stored", check_stored);
  module.def(
      "fingerprint",
      [](const Model& model) { return cluster::fingerprint_of(tensors::catalog_of(model)); },
      releases_gil);
  nb::class_<tensors::Snapshot>(module, "Snapshot")
      .def("__init__", new_snapshot)
      .def("region",
           [](const tensors::Snapshot& snapshot) {
             return Region{base::address_of(snapshot.memory.data()), snapshot.memory.size()};
           })
      .def_ro("offsets", &tensors::Snapshot::offsets);
}

}  // namespace headrace::python
