#include "arrays/stored_rows.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include <headrace/error.hpp>

#include "base/size.hpp"
#include "platform/limits.hpp"
#include "storage/local/page_cache.hpp"
#include "tensors/load/plan.hpp"
#include "transfer/access.hpp"
#include "transfer/routes/choice.hpp"

namespace headrace::arrays {
namespace {

Slice slice_for(RowRange rows) {
  return {Range{static_cast<std::int64_t>(rows.first), static_cast<std::int64_t>(rows.stop)}};
}

std::vector<std::uint64_t> ends_of(std::span<const RowFile> files) {
  std::vector<std::uint64_t> ends;
  std::uint64_t rows = 0;
  for (const RowFile& file : files) ends.push_back(rows += file.tensor.info.shape.front());
  return ends;
}

/// Where rows of a file in C order lie.
storage::Segment segment_of(const TensorInfo& tensor, const tensors::Encoding& encoding,
                            RowRange rows) {
  const std::uint64_t row_bytes = tensor.bytes / tensor.shape.front();
  if (encoding.blocks.empty()) {
    return {.offset = tensor.offset + (rows.first * row_bytes), .length = rows.count() * row_bytes};
  }
  const auto [first, last] =
      std::minmax(encoding.blocks[rows.first * row_bytes / codec::block_size],
                  encoding.blocks[(rows.stop * row_bytes - 1) / codec::block_size],
                  [](const auto& one, const auto& other) { return one.offset < other.offset; });
  return {.offset = first.offset, .length = last.offset + last.code.stored_size - first.offset};
}

/// Where rows of a file in either order lie. In Fortran order, each column holds a run of them.
transfer::Piece extent_of_rows(const tensors::Entry& tensor, RowRange rows) {
  const TensorInfo& info = tensor.info;
  const std::uint64_t columns =
      tensor.encoding.is_fortran_order
          ? tensors::count_bits(info.shape, 1).value_or(0) / info.shape.front()
          : 1;
  const std::uint64_t size = info.bytes / info.shape.front() / columns;
  return {.offset = info.offset + (rows.first * size),
          .length = rows.count() * size,
          .count = columns,
          .file_stride = info.shape.front() * size};
}

bool fits_in_cache(std::span<const RowFile> files, const RowCuts& cuts, const Engine& engine) {
  std::uint64_t bytes = 0;
  for (const auto& [file, rows] : cuts.by_file(cuts.wanted())) {
    bytes += segment_of(files[file].tensor.info, files[file].tensor.encoding, rows).length;
  }
  const auto& system = detail::Access::runtime(engine).settings.system;
  return !storage::page_cache::note_if_too_large(system, bytes, false);
}

/// Whether all of the rows are better read past the page cache than through it. Short runs, as
/// Fortran order gives, share their blocks with the next chunks.
bool is_cold_run(const tensors::Catalog& catalog, std::span<const FileRows> parts) {
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const storage::Segment segment =
        segment_of(catalog.tensors[i], catalog.encodings[i], parts[i].rows);
    if (catalog.encodings[i].is_fortran_order || segment.length < base::mib ||
        catalog.sources[i]->is_cached({&segment, 1})) {
      return false;
    }
  }
  return true;
}

/// A catalog with one file and one tensor for each part.
tensors::Catalog catalog_for(std::span<const RowFile> files, std::span<const FileRows> parts) {
  tensors::Catalog catalog;
  for (const FileRows& part : parts) {
    const RowFile& file = files[part.file];
    add_to_catalog(file, file.open(), catalog);
    // A chunk with a fixed number of rows may span more files than can be open together.
    if (!file.source && parts.size() > RowCuts::most_files) {
      catalog.sources.back()->set_group_size(files.size());
    }
  }
  return catalog;
}

/// An open array's files, each with a checksum of this stream's own.
std::vector<RowFile> files_to_stream(const ArrayFiles& array) {
  std::vector<RowFile> files{array.files().begin(), array.files().end()};
  for (RowFile& file : files) {
    if (!file.checksum) continue;
    file.checksum = std::make_shared<tensors::RunningChecksum>(
        file.source->name(), file.tensor, tensors::polynomial_of(file.format.value()));
  }
  return files;
}

/// Whether some file has windows or a grid of blocks, which only an `ArrayReader` can read.
bool needs_reader(std::span<const RowFile> files) {
  return std::ranges::any_of(files, [](const RowFile& file) {
    return file.grid || !file.tensor.encoding.strides.empty();
  });
}

}  // namespace

StoredRows::StoredRows(std::span<const std::filesystem::path> paths, const ChunkOptions& options,
                       Engine engine)
    : StoredRows{list_row_files(paths, options), options, std::move(engine)} {}

StoredRows::StoredRows(const StoredArray& array, const ChunkOptions& options, Engine engine)
    : StoredRows{files_to_stream(*files_of(array)), options, std::move(engine)} {
  if (options.name || options.raw || options.offset != 0 || !options.row_shape.empty() ||
      options.is_big_endian) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "read chunks",
                 .cause = "the options say how to open a file, but the array is open already",
                 .hint = "Give `name`, `raw`, `row_shape` and `offset` to `open_array`"}};
  }
  if (!needs_reader(files_)) return;
  reader_.emplace(files_of(array), reuse_in_order(*files_of(array)), options.verify);
}

StoredRows::StoredRows(std::vector<RowFile> files, const ChunkOptions& options, Engine engine)
    : engine_{std::move(engine)},
      files_{std::move(files)},
      array_{joined_info(files_, options.dtype)},
      row_bytes_{array_.bytes == 0 ? 0 : array_.bytes / array_.shape.front()},
      cuts_{ends_of(files_), row_bytes_, options},
      fits_in_cache_{fits_in_cache(files_, cuts_, engine_)} {}

Shape StoredRows::shape_of(RowRange rows) const {
  Shape shape = array_.shape;
  shape.front() = rows.count();
  return shape;
}

bool StoredRows::picks_cache(const TransferOptions& options) const {
  return options.cache.value_or(engine_.options().cache) == Cache::automatic &&
         options.route.value_or(engine_.options().route) == Route::automatic;
}

Transfer StoredRows::read_async(RowRange rows, std::span<std::byte> memory,
                                TransferOptions options) const {
  if (reader_) {
    return reader_->start(select(array_, slice_for(rows)), {memory, array_.dtype}, options, engine_,
                          transfer::Caller::computes);
  }
  const std::vector<FileRows> parts = cuts_.by_file(rows);
  const auto catalog = std::make_shared<const tensors::Catalog>(catalog_for(files_, parts));
  // The engine sees one chunk, which always fits. The whole stream would push all else out of the
  // cache, and its own start too.
  if (!fits_in_cache_ && picks_cache(options) && is_cold_run(*catalog, parts)) {
    options.cache = Cache::bypass;
  }
  // A request is for plain tensors or for blocks, and a stream may have files of both kinds.
  std::map<bool, tensors::LoadPlan> plans;
  const auto add = [&](std::size_t part, RowRange some) {
    const std::span place = memory.first(bytes_of(some));
    memory = memory.subspan(place.size());
    const bool has_blocks = !catalog->encodings[part].blocks.empty();
    tensors::LoadPlan& plan = plans.try_emplace(has_blocks, catalog).first->second;
    return plan.add(part, {.memory = place, .slice = slice_for(some), .dtype = array_.dtype});
  };
  std::vector<tensors::CheckedExtent> checked;
  std::uint64_t overlap = cuts_.first_new_row(rows) - rows.first;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const RowFile& file = files_[parts[i].file];
    RowRange rest = parts[i].rows;
    const std::uint64_t repeated = std::min(overlap, rest.count());
    overlap -= repeated;
    if (!options.verify || !file.checksum || repeated == rest.count() || row_bytes_ == 0) {
      add(i, rest);
      continue;
    }
    // The chunk before has counted the repeated rows.
    if (repeated > 0) add(i, {rest.first, rest.first + repeated});
    rest.first += repeated;
    transfer::Piece extent = extent_of_rows(file.tensor, rest);
    extent.memory = memory.data();
    extent.tag = add(i, rest);
    checked.push_back({file.checksum, extent});
  }
  std::vector<transfer::Request> requests;
  for (auto& [has_blocks, plan] : plans) {
    transfer::Request& request = requests.emplace_back(
        std::move(plan).request(engine_, has_blocks && options.verify, options.casting));
    if (!has_blocks)
      request.set_step(tensors::with_running_checksums(request.take_step(), checked));
  }
  return detail::Access::start(engine_, requests, options, transfer::Caller::computes);
}

}  // namespace headrace::arrays
