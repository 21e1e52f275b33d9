#include "arrays/array_reader.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "arrays/blocks/block_cache.hpp"
#include "arrays/blocks/block_parts.hpp"
#include "arrays/blocks/block_source.hpp"
#include "arrays/joined_source.hpp"
#include "arrays/placements.hpp"
#include "tensors/load/layout.hpp"
#include "tensors/load/plan.hpp"
#include "transfer/access.hpp"

namespace headrace::arrays {
namespace {

using Memories = std::span<const std::span<std::byte>>;

/// Whether the rows are better put together on the host than given to the engine as extents, where
/// each file has tasks of its own. Those are what requests to servers and cuFile need.
bool joins_rows(const ArrayFiles& array, const Selection& selection, Route route) {
  return !selection.list.empty() && array.has_dense_rows() && !array.needs_server() &&
         route == Route::automatic && takes_whole_rows(array.info(), selection);
}

/// The reads that can share a request: those of one format, either plain or in `.hrz` blocks.
struct FileGroup {
  std::shared_ptr<tensors::Catalog> catalog = std::make_shared<tensors::Catalog>();
  std::map<std::size_t, std::size_t> numbers;  ///< Of each file in the catalog.
  std::vector<RowRun> runs;

  void add(const RowFile& file, const RowRun& run) {
    runs.push_back(run);
    if (!numbers.try_emplace(run.file, numbers.size()).second) return;
    catalog->format = file.format.value_or(Format::npy);
    add_to_catalog(file, file.source, *catalog);
  }
};

void add_extent_requests(const ArrayFiles& array, const Selection& selection,
                         std::span<const RowRun> runs, DType dtype, const TransferOptions& options,
                         const Engine& engine, std::vector<transfer::Request>& requests) {
  std::map<std::pair<std::optional<Format>, bool>, FileGroup> groups;
  for (const RowRun& run : runs) {
    const RowFile& file = array.files()[run.file];
    groups[{file.format, file.tensor.encoding.blocks.empty()}].add(file, run);
  }
  const std::uint64_t row_bytes = row_bytes_of(array.info(), selection, dtype);
  for (const auto& [kind, group] : groups) {
    tensors::LoadPlan plan{group.catalog};
    for (const RowRun& run : group.runs) {
      plan.add(group.numbers.at(run.file), {.memory = {run.memory, run.rows.count * row_bytes},
                                            .slice = slice_of(selection, run.rows),
                                            .dtype = dtype});
    }
    requests.push_back(std::move(plan).request(engine, options.verify, options.casting));
  }
}

}  // namespace

// Blocks behind URLs always get tasks of their own, so that their requests overlap.
ArrayReader::ArrayReader(SharedFiles array, Reuse reuse, bool verifies)
    : array_{std::move(array)},
      holds_all_{reuse.holds_all && array_->is_all_in_blocks() && !array_->needs_server()} {
  if (array_->largest_block() == 0) return;
  const unsigned threads = detail::Access::runtime(array_->engine()).settings.budget.threads;
  blocks_ = std::make_shared<BlockCache>(
      array_, std::max(reuse.bytes, 2 * wave_bytes(*array_, threads)), verifies);
}

void ArrayReader::add_requests(const Selection& selection, Memories memories,
                               std::optional<DType> dtype, const TransferOptions& options,
                               const Engine& engine,
                               std::vector<transfer::Request>& requests) const {
  const ArrayFiles& array = *array_;
  const std::uint64_t row_bytes = row_bytes_of(array.info(), selection, dtype);
  if (row_bytes == 0 || selection.rows() == 0) return;
  Placements placements{array, dtype.value_or(array.info().dtype)};
  const auto add_in_order = [&](std::shared_ptr<storage::Source> source, bool is_big_endian) {
    placements.add_source(std::move(source), is_big_endian);
    for (const std::span<std::byte> memory : memories) placements.add(memory);
    requests.push_back(std::move(placements).request(engine, options.casting));
  };

  if (joins_rows(array, selection, options.route.value_or(engine.options().route))) {
    const auto source = std::make_shared<JoinedSource>(array_, selection.list);
    const storage::Segment all{.length = selection.rows() * array.row_bytes()};
    if (array.row_bytes() < JoinedSource::long_row || source->is_cached({&all, 1})) {
      return add_in_order(source, array.files().front().tensor.encoding.is_big_endian);
    }
  }

  std::vector<RowRun> runs = runs_of(array, selection, memories, row_bytes);
  if (holds_all_) {
    const BlockPart all{std::move(runs), whole_tile(selection)};
    return add_in_order(std::make_shared<BlockSource>(array_, blocks_, all), false);
  }
  const auto in_blocks = std::ranges::partition(
      runs, [&](const RowRun& run) { return !array.files()[run.file].grid; });
  add_extent_requests(array, selection, {runs.begin(), in_blocks.begin()},
                      dtype.value_or(array.info().dtype), options, engine, requests);
  if (in_blocks.empty()) return;

  for (const BlockPart& part :
       cut_into_parts(array, selection, {in_blocks.begin(), in_blocks.end()}, row_bytes)) {
    placements.add_source(std::make_shared<BlockSource>(array_, blocks_, part), false);
    for (const RowRun& run : part.runs) placements.add(run, selection, part.tile, row_bytes);
  }
  requests.push_back(std::move(placements).request(engine, options.casting));
}

Transfer ArrayReader::start(const Selection& selection, const ArrayRead& into,
                            const TransferOptions& options, const Engine& engine,
                            transfer::Caller caller) const {
  const std::uint64_t bytes =
      selection.rows() * row_bytes_of(array_->info(), selection, into.dtype);
  const std::span memory = tensors::room_for(array_->info(), bytes, into.memory);
  std::vector<transfer::Request> requests;
  add_requests(selection, {&memory, 1}, into.dtype, options, engine, requests);
  return start_requests(std::move(requests), options, engine, caller);
}

std::shared_ptr<storage::Source> source_of(const SharedFiles& array) {
  if (array->has_dense_rows()) {
    return std::make_shared<JoinedSource>(array, std::vector<std::uint64_t>{});
  }
  if (!array->is_all_in_blocks()) return nullptr;
  BlockPart whole{.tile = whole_tile(select(array->info(), Slice{}))};
  for (std::size_t file = 0; file < array->files().size(); ++file) {
    whole.runs.push_back({file, {0, array->start_of(file + 1) - array->start_of(file)}});
  }
  auto blocks = std::make_shared<BlockCache>(array, 2 * decoding_limit, true);
  return std::make_shared<BlockSource>(array, std::move(blocks), whole);
}

ArrayReader::Reuse reuse_in_order(const ArrayFiles& array) {
  std::uint64_t bytes = 0;
  for (const RowFile& file : array.files()) {
    if (file.grid) bytes = std::max(bytes, file.grid->slab_blocks() * array.largest_block());
  }
  return {.bytes = 2 * std::min(bytes, decoding_limit)};
}

Transfer start_requests(std::vector<transfer::Request> requests, const TransferOptions& options,
                        const Engine& engine, transfer::Caller caller) {
  if (requests.empty()) {
    requests.emplace_back(Direction::read, std::span<const std::shared_ptr<storage::Source>>{},
                          detail::Access::runtime(engine).ledger);
  }
  return detail::Access::start(engine, requests, options, caller);
}

}  // namespace headrace::arrays
