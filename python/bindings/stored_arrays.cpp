// Arrays in storage, and batches of their rows.

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>
#include <utility>
#include <vector>

#include "arrays/batch_plan.hpp"
#include "arrays/blocks/block_grid.hpp"
#include "arrays/file_pattern.hpp"
#include "bindings.hpp"
#include "models.hpp"
#include "transfer/access.hpp"

namespace headrace::python {
namespace {

using namespace nb::literals;
using arrays::BatchPlan;
using arrays::BlockFiles;
using arrays::BlockLayout;
using arrays::Codec;
using arrays::EpochReads;
using arrays::RowFile;

std::vector<nb::bytes> expand(const std::vector<nb::bytes>& names) {
  const auto paths = paths_of(names);
  std::vector<nb::bytes> files;
  for (const auto& file : without_gil([&] { return arrays::expand_patterns(paths); })) {
    files.push_back(to_bytes(file.native()));
  }
  return files;
}

StoredArray open_stored(const std::vector<nb::bytes>& names, const Engine& engine,
                        std::optional<std::string> name, TypeName dtype, std::optional<bool> raw,
                        Shape row_shape, std::uint64_t offset, bool is_big_endian,
                        std::optional<std::uint64_t> window, std::optional<std::uint64_t> step) {
  const auto paths = paths_of(names);
  const ArrayOptions options{std::move(name), dtype_named(dtype), raw,    std::move(row_shape),
                             offset,          is_big_endian,      window, step};
  return StoredArray{opening([&] { return arrays::open_array_files(paths, options, engine); })};
}

/// A file whose metadata a library has read through `file`, which then had that `version`. It is
/// one of `count`. The array lies at an offset, or else in blocks.
RowFile describe_file(const File& file, const nb::bytes& path,
                      std::pair<std::uint64_t, std::uint64_t> version, std::size_t count,
                      std::string name, TensorInfo info, std::uint64_t offset, bool is_big_endian,
                      std::optional<BlockLayout> blocks) {
  const std::shared_ptr<storage::Source>& source = detail::Access::source(file);
  info.name = std::move(name);
  info.offset = offset;
  RowFile described{.path = path_of(path),
                    .tensor = {std::move(info), {.is_big_endian = is_big_endian}},
                    .identity = source->identity(),
                    .version = {version.first, version.second},
                    .source = source};
  if (blocks) {
    described.grid = std::make_shared<arrays::BlockGrid>(described.tensor.info.shape,
                                                         std::move(*blocks), source->name());
  }
  source->set_group_size(count);
  return described;
}

BlockLayout layout_of(Shape block_shape, std::vector<std::size_t> axis_order,
                      std::vector<Codec> codecs, const nb::bytes& fill) {
  return {std::move(block_shape), std::move(axis_order), std::move(codecs),
          std::string{fill.c_str(), fill.size()}};
}

/// From a block's number, offset, length and skipped codecs, in turn for each.
void set_table(BlockLayout& layout, Region numbers) {
  arrays::BlockTable table;
  for (std::span rest = span_of<const std::uint64_t>(numbers); !rest.empty();
       rest = rest.subspan(4)) {
    table.entries.push_back({rest[0], {rest[1], rest[2]}, static_cast<std::uint32_t>(rest[3])});
  }
  layout.storage = std::move(table);
}

void set_files(BlockLayout& layout, std::string prefix, std::string separator,
               std::optional<std::tuple<Shape, std::vector<Codec>, bool>> shards) {
  BlockFiles files{std::move(prefix), std::move(separator)};
  if (shards) files.shards = std::make_from_tuple<BlockFiles::Shards>(std::move(*shards));
  layout.storage = std::move(files);
}

/// The size and the time stamp of each file, mixed into one number.
std::uint64_t stamp_of(const StoredArray& array) {
  std::uint64_t stamp = 0;
  for (const RowFile& file : arrays::files_of(array)->files()) {
    for (const std::uint64_t part : {file.version.size, file.version.stamp}) {
      stamp = (stamp + part) * 0x9e3779b97f4a7c15U;
    }
  }
  return stamp;
}

/// An index of an array, checked, before it has its memory.
struct ArrayIndex {
  arrays::SharedFiles array;
  arrays::Selection selection;
  TensorInfo result;

  ArrayIndex(const StoredArray& stored, nb::handle index, std::optional<Region> rows, TypeName cast)
      : array{arrays::files_of(stored)}, result{stored.info()} {
    const Slice slice = slice_of(index, result.name);
    selection = rows ? arrays::select(result, span_of<const std::int64_t>(*rows), slice)
                     : arrays::select(result, slice);
    result.dtype = dtype_named(cast).value_or(result.dtype);
    if (result.dtype != DType::opaque) result.numpy_type.clear();
    result.shape = selection.shape;
    result.bytes = selection.rows() * arrays::row_bytes_of(stored.info(), selection, result.dtype);
  }

  [[nodiscard]] Pending read(std::uintptr_t address, const TransferOptions& options,
                             nb::object owners) const {
    const auto start = [&] {
      return arrays::ArrayReader{array, {}, options.verify}.start(
          selection, {span_of({address, result.bytes}), result.dtype}, options, array->engine(),
          transfer::Caller::goes_on);
    };
    return {without_gil(start), std::move(owners)};
  }
};

void plan_batches(BatchPlan* plan, const std::vector<StoredArray>& stored,
                  const std::vector<TypeName>& dtypes, std::uint64_t size, bool shuffle,
                  std::uint64_t rank, std::uint64_t ranks, bool drop_last, std::uint64_t read_ahead,
                  std::uint64_t shuffle_window) {
  BatchOptions options{.size = size,
                       .shuffle = shuffle,
                       .rank = rank,
                       .ranks = ranks,
                       .drop_last = drop_last,
                       .read_ahead = read_ahead};
  for (const TypeName name : dtypes) options.dtypes.push_back(dtype_named(name));
  new (plan) BatchPlan{stored, options, shuffle_window};
}

/// For each array, `regions` has the memory of each batch from `first`.
Pending read_batches(EpochReads& epoch, std::uint64_t first,
                     const std::vector<std::vector<Region>>& regions,
                     const TransferOptions& options, nb::object owners) {
  std::vector<std::vector<std::span<std::byte>>> memories;
  for (const std::vector<Region>& of_array : regions) {
    auto& spans = memories.emplace_back();
    for (const Region& region : of_array) spans.push_back(span_of(region));
  }
  const auto start = [&] {
    return epoch.read_async(epoch.rows_of(first, regions.front().size()), memories, options);
  };
  return {without_gil(start), std::move(owners)};
}

void bind_blocks(nb::module_& module) {
  nb::enum_<Codec::Kind>(module, "CodecKind")
      .value("swap", Codec::Kind::swap)
      .value("shuffle", Codec::Kind::shuffle)
      .value("deflate", Codec::Kind::deflate)
      .value("zstd", Codec::Kind::zstd)
      .value("blosc", Codec::Kind::blosc)
      .value("crc32", Codec::Kind::crc32)
      .value("crc32c", Codec::Kind::crc32c)
      .value("adler32", Codec::Kind::adler32)
      .value("fletcher32", Codec::Kind::fletcher32);
  nb::class_<Codec>(module, "Codec")
      .def(nb::init<Codec::Kind, std::uint32_t, bool>(), "kind"_a, "width"_a = 1,
           "is_first"_a = false);
  nb::class_<BlockLayout>(module, "BlockLayout")
      .def_static("of", layout_of)
      .def("set_table", set_table)
      .def("set_inline",
           [](BlockLayout& layout, const nb::bytes& bytes) {
             layout.storage = arrays::InlineBlock{{bytes.c_str(), bytes.size()}};
           })
      .def("set_files", set_files, "prefix"_a, "separator"_a, "shards"_a.none());
  nb::class_<RowFile>(module, "RowFile")
      .def_static("describe", describe_file, "file"_a, "path"_a, "version"_a, "count"_a, "name"_a,
                  "spec"_a, "offset"_a, "is_big_endian"_a, "blocks"_a.none());
}

void bind_batches(nb::module_& module) {
  nb::class_<BatchPlan>(module, "BatchPlan")
      .def("__init__", plan_batches, "arrays"_a, "dtypes"_a, "batch_size"_a, "shuffle"_a, "rank"_a,
           "ranks"_a, "drop_last"_a, "read_ahead"_a, "shuffle_window"_a)
      .def("size", &BatchPlan::size)
      .def("rows_in", &BatchPlan::rows_in)
      .def("group_from", &BatchPlan::group_from)
      .def("batches_in_flight", &BatchPlan::batches_in_flight)
      .def("spec", &BatchPlan::info_of)
      .def("window", [](const BatchPlan& plan) {
        const auto& windows = plan.windows();
        return windows ? Shape{windows->units, windows->unit_rows} : Shape{};
      });
  nb::class_<EpochReads>(module, "EpochReads")
      .def(nb::init<const BatchPlan&, std::uint64_t, std::uint64_t, bool>(), nb::keep_alive<1, 2>())
      .def("rows_of", &EpochReads::rows_of)
      .def("read", read_batches);
}

}  // namespace

void bind_stored_arrays(nb::module_& module) {
  bind_blocks(module);
  module.def("expand_patterns", expand);
  nb::class_<StoredArray>(module, "StoredArray")
      .def_static("open", open_stored, "paths"_a, "engine"_a, "name"_a.none(), "dtype"_a.none(),
                  "raw"_a.none(), "row_shape"_a, "offset"_a, "is_big_endian"_a, "window"_a.none(),
                  "step"_a.none())
      .def_static(
          "join",
          [](std::vector<RowFile> files, const Engine& engine) {
            return StoredArray{std::make_shared<arrays::ArrayFiles>(std::move(files), engine)};
          })
      .def("spec", [](const StoredArray& array) { return array.info(); })
      .def("stamp", stamp_of);
  nb::class_<ArrayIndex>(module, "ArrayIndex")
      .def(nb::init<const StoredArray&, nb::handle, std::optional<Region>, TypeName>(), "array"_a,
           "index"_a.none(), "rows"_a.none(), "dtype"_a.none())
      .def_ro("spec", &ArrayIndex::result)
      .def("read", &ArrayIndex::read);
  bind_batches(module);
}

}  // namespace headrace::python
