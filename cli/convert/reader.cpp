#include "convert/reader.hpp"

#include <algorithm>
#include <utility>

#include "storage/local/page_cache.hpp"
#include "tensors/catalog/joined.hpp"
#include "tensors/load/layout.hpp"
#include "tensors/load/plan.hpp"
#include "tensors/load/selection.hpp"
#include "tensors/load/stored_check.hpp"
#include "transfer/access.hpp"

namespace headrace::cli::convert {
namespace {

using tensors::batch_bytes;
using tensors::Catalog;

/// Consecutive elements of a tensor in C order.
struct ElementRun {
  Slice slice;
  std::uint64_t count;
};

/// The longest run from `position` that one slice can take, of at most `most` elements. `position`
/// is where the run before has ended.
ElementRun run_at(const Shape& shape, std::uint64_t position, std::uint64_t most) {
  if (shape.empty()) return {{}, 1};
  std::size_t axis = shape.size() - 1;
  std::uint64_t row = 1;  // The elements that one index of `axis` stands for.
  while (axis > 0 && row * shape[axis] <= most) row *= shape[axis--];
  std::uint64_t rows = most / row;
  if (rows > 4) rows -= rows % 4;  // Four elements of any packed type fill whole bytes.

  std::uint64_t outer = position / row;
  const std::uint64_t first = outer % shape[axis];
  rows = std::min(rows, shape[axis] - first);
  Slice slice(axis + 1);
  slice[axis] = Range{static_cast<std::int64_t>(first), static_cast<std::int64_t>(first + rows)};
  for (; axis > 0; --axis) {
    outer /= shape[axis];
    slice[axis - 1] = static_cast<std::int64_t>(outer % shape[axis - 1]);
  }
  return {std::move(slice), rows * row};
}

/// The engine sees one batch at a time, which always fits in the page cache. A model that does not
/// would push all else out of it, and its own start too.
TransferOptions options_for(std::span<const WantedTensor> wanted, std::optional<Cache> cache) {
  std::uint64_t bytes = 0;
  for (const WantedTensor& tensor : wanted) bytes += tensor.stored->bytes;
  const Engine& engine = default_engine();
  const auto& system = detail::Access::runtime(engine).settings.system;
  TransferOptions options{.route = Route::automatic, .cache = cache};
  if (!cache && engine.options().cache == Cache::automatic &&
      storage::page_cache::note_if_too_large(system, bytes, false)) {
    options.cache = Cache::bypass;
  }
  return options;
}

/// The library suggests an argument of a load, but these commands always check what they read.
Error without_hint_of_verify(ErrorDetails details) {
  details.hint.resize(std::min(details.hint.size(), details.hint.find(", or turn `verify` off")));
  return Error{std::move(details)};
}

}  // namespace

BatchReader::BatchReader(Model model, std::vector<WantedTensor> wanted, std::optional<Cache> cache)
    : model_{std::move(model)}, wanted_{std::move(wanted)}, options_{options_for(wanted_, cache)} {
  if (const auto& mixed = tensors::catalog_of(model_).mixed_saves) {
    throw without_hint_of_verify(mixed->details());
  }
}

std::optional<tensors::TensorBatch> BatchReader::next() try {
  const auto start = [this] {
    return wanted_[next_].cost > batch_bytes ? start_piece() : start_whole_tensors();
  };
  while (next_ < wanted_.size() && !must_wait() && reads_.try_start(start)) continue;
  if (reads_.empty()) return std::nullopt;
  return reads_.take().first;
} catch (const Error& error) {
  throw without_hint_of_verify(error.details());
}

// Two reads of a deflated tensor could overtake each other, and one would then start over.
bool BatchReader::must_wait() const {
  return large_ && large_->catalog->sources.front()->traits().is_sequential && !reads_.empty();
}

BatchReader::Queue::Read BatchReader::start_whole_tensors() {
  tensors::TensorBatch batch = pool_.empty_batch();
  std::vector<TensorRead> reads;
  std::span rest = batch.buffer->span();
  std::size_t end = next_;
  for (std::uint64_t cost = 0; end < wanted_.size(); ++end) {
    const WantedTensor& tensor = wanted_[end];
    cost += tensors::memory_cost({.bytes = tensor.cost});
    if (cost > batch_bytes) break;
    const std::span memory = rest.first(bytes_of(*tensor.stored, {}, tensor.dtype));
    rest = rest.subspan(memory.size());
    reads.push_back({.name = tensor.stored->name, .memory = memory, .dtype = tensor.dtype});
    batch.pieces.push_back({end, 0, memory});
  }
  Transfer started = model_.load_async(reads, options_);
  next_ = end;
  return {std::move(batch), std::move(started)};
}

BatchReader::LargeTensor BatchReader::open_large(const TensorInfo& tensor) {
  const Catalog& all = tensors::catalog_of(model_);
  const std::size_t number = tensors::number_of(all, tensor.name);
  LargeTensor large{tensors::catalog_of_one(all, number), nullptr};
  large.is_one_run = !tensor.compressed_bytes && !tensors::is_in_parts(all, number);
  if (tensor.compressed_bytes) return large;
  const auto check = [&](const Catalog& catalog, std::size_t stored) {
    if (!tensors::is_checked_only_whole(catalog, stored)) return;
    tensors::check_stored_bytes(catalog, stored, pool_.empty_batch().buffer->span(),
                                default_engine());
  };
  if (!large.is_one_run) {
    for (const tensors::StoredPart& part : all.parts[number]) check(*all.stored, part.number);
    return large;
  }
  const Catalog& one = *large.catalog;
  large.checksum = tensors::running_checksum_of(one, 0);
  // In any other order than C's, each piece would be scattered all over the stored bytes.
  if (large.checksum && tensors::ReadLayout{one.tensors[0], one.encodings[0], {}}.order()) {
    check(all, number);
    large.checksum = nullptr;
  }
  return large;
}

BatchReader::Queue::Read BatchReader::start_piece() {
  const WantedTensor& wanted = wanted_[next_];
  const TensorInfo& stored = *wanted.stored;
  if (!large_) large_ = open_large(stored);
  std::uint64_t& position = large_->position;
  const std::uint64_t elements = tensors::count_bits(stored.shape, 1).value();
  const auto bits_each = [&](std::uint64_t bytes) { return 8 * bytes / elements; };
  const std::uint64_t most = std::max<std::uint64_t>(8 * batch_bytes / bits_each(wanted.cost), 1);
  const ElementRun run = run_at(stored.shape, position, most);

  const std::uint64_t bits = bits_each(bytes_of(stored, {}, wanted.dtype));
  const std::uint64_t bytes = bytes_of(stored, run.slice, wanted.dtype);
  tensors::TensorBatch batch = pool_.empty_batch(std::max(bytes, batch_bytes));
  const std::span memory = batch.buffer->span().first(bytes);
  batch.pieces.push_back({next_, position * bits / 8, memory});

  const TensorRead read{stored.name, memory, run.slice, wanted.dtype};
  // A load checks each block of a compressed tensor, even for a slice.
  Transfer started = large_->is_one_run ? start_uncompressed(read, run.count)
                                        : model_.load_async({&read, 1}, options_);
  position += run.count;
  if (position == elements) {
    large_.reset();
    ++next_;
  }
  return {std::move(batch), std::move(started)};
}

Transfer BatchReader::start_uncompressed(const TensorRead& read, std::uint64_t count) const {
  const auto& [catalog, checksum, position, is_one_run] = large_.value();
  const TensorInfo& stored = catalog->tensors.front();
  tensors::LoadPlan plan{catalog};
  const auto tag = plan.add(0, read);
  transfer::Request request = std::move(plan).request(default_engine(), false, Casting::checked);
  if (checksum) {
    const std::uint64_t bits = 8 * stored.bytes / tensors::count_bits(stored.shape, 1).value();
    const tensors::CheckedExtent checked{checksum,
                                         {.offset = stored.offset + (position * bits / 8),
                                          .memory = read.memory.data(),
                                          .length = count * bits / 8,
                                          .tag = tag}};
    request.set_step(tensors::with_running_checksums(request.take_step(), {&checked, 1}));
  }
  return detail::Access::start(default_engine(), std::move(request), options_,
                               transfer::Caller::goes_on);
}

}  // namespace headrace::cli::convert
