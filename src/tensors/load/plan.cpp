#include "tensors/load/plan.hpp"

#include <utility>

#include <fmt/core.h>

#include "storage/inflated_source.hpp"
#include "tensors/load/selection.hpp"
#include "transfer/access.hpp"

namespace headrace::tensors {
namespace {

void require_room(const TensorInfo& tensor, std::uint64_t bytes, std::span<std::byte> memory) {
  if (memory.size() >= bytes) return;
  throw Error{{.code = ErrorCode::out_of_range,
               .operation = fmt::format("load the tensor {}", quote_name(tensor.name)),
               .cause = fmt::format("it takes {} bytes, but its memory is too small, with {}",
                                    bytes, memory.size()),
               .hint = "Give a larger buffer"}};
}

}  // namespace

LoadPlan::LoadPlan(std::shared_ptr<const Catalog> catalog, base::Clock::time_point start)
    : start_{start}, catalog_{std::move(catalog)}, source_numbers_(catalog_->sources.size()) {}

std::uint32_t LoadPlan::add(std::size_t number, const TensorRead& read) {
  const TensorInfo& tensor = catalog_->tensors[number];
  const Encoding& encoding = catalog_->encodings[number];
  const Selection selection{tensor, encoding, read.slice, read.dtype};
  require_room(tensor, selection.result_bytes(), read.memory);
  const auto tag = static_cast<std::uint32_t>(deliveries_.size());
  const auto order = selection.order();
  deliveries_.push_back(Delivery{.tensor = number,
                                 .memory = read.memory.data(),
                                 .origin = read.memory.data() + selection.origin(),
                                 .dtype = read.dtype.value_or(tensor.dtype),
                                 .conversion = selection.conversion(),
                                 .order = order ? std::make_unique<cuda::Order>(*order) : nullptr,
                                 .is_whole = selection.stored_bytes() == tensor.bytes});
  targets_.push_back(read.memory.first(selection.result_bytes()));
  if (selection.stored_bytes() == 0) return tag;

  transfer::Piece whole{.offset = encoding.deflated ? encoding.deflated->skipped : tensor.offset,
                        .memory = read.memory.data(),
                        .source = source_of(tensor.file),
                        .tag = tag};
  if (encoding.deflated) whole.source = static_cast<std::uint32_t>(sources_.size());
  selection.append_extents(whole, pieces_);
  if (encoding.deflated) add_inflater(tensor, *encoding.deflated);
  return tag;
}

void LoadPlan::add_copy(std::uint32_t tag, std::span<std::byte> memory) {
  const Delivery& delivery = deliveries_[tag];
  const std::span<std::byte> original = targets_[tag];
  require_room(catalog_->tensors[delivery.tensor], original.size(), memory);
  if (original.empty()) return;
  transfer::Placement placement;
  placement.add(memory.data(), original.size(), Direction::read);
  users_of_copies_.insert(placement.user());
  Copies& copies = copies_[tag];
  copies.original = original;
  copies.stored_size = size_of(delivery.conversion.from);
  copies.result_size = size_of(delivery.conversion.to);
  copies.is_in_order = !delivery.order;
  copies.destinations.push_back({.memory = memory.data(), .device = placement.target()});
}

std::vector<std::span<std::byte>> LoadPlan::memories() const {
  std::vector<std::span<std::byte>> memories = targets_;
  for (const auto& [tag, copies] : copies_) {
    for (const cuda::Destination& copy : copies.destinations) {
      memories.emplace_back(copy.memory, copies.original.size());
    }
  }
  return memories;
}

transfer::Request LoadPlan::request(const Engine& engine, bool verifies, Casting casting) && {
  if (verifies && catalog_->mixed_saves) throw Error{*catalog_->mixed_saves};
  transfer::Runtime& runtime = detail::Access::runtime(engine);
  transfer::Request request{Direction::read, sources_, runtime.ledger, start_};
  // Only now that the request has its own look at the files, so that no change can fall between.
  for (std::size_t file = 0; file < source_numbers_.size(); ++file) require_unchanged(file);
  auto step = std::make_shared<LoadStep>(catalog_, std::move(deliveries_), verifies, casting);
  for (transfer::Piece& piece : pieces_) piece.granule = step->granule_of(piece.tag);
  request.set_extents(std::move(pieces_), targets_, step);
  if (has_copies()) {
    request.set_step(std::make_shared<CopyingStep>(std::move(step), std::move(copies_),
                                                   request.placement().target(), runtime.copiers));
  }
  return request;
}

Transfer LoadPlan::start(const Engine& engine, const TransferOptions& options,
                         transfer::Caller caller) && {
  return detail::Access::start(
      engine, std::move(*this).request(engine, options.verify, options.casting), options, caller);
}

std::uint32_t LoadPlan::source_of(std::size_t file) {
  if (!source_numbers_[file]) {
    source_numbers_[file] = static_cast<std::uint32_t>(sources_.size());
    sources_.push_back(catalog_->sources[file]);
  }
  return *source_numbers_[file];
}

void LoadPlan::add_inflater(const TensorInfo& tensor, const Deflated& deflated) {
  auto source = std::make_shared<storage::InflatedSource>(
      catalog_->sources[tensor.file], storage::Range{tensor.offset, deflated.compressed_size},
      deflated.skipped + tensor.bytes, "the array " + quote_name(tensor.name));
  const transfer::Piece& last = pieces_.back();
  source->stop_at(last.rows(last.count - 1, 1).offset + last.length);
  sources_.push_back(std::move(source));
}

void LoadPlan::require_unchanged(std::size_t file) const {
  if (!source_numbers_[file] || catalog_->sources[file]->version() == catalog_->versions[file])
    return;
  throw Error{{.code = ErrorCode::file_changed,
               .operation = "load",
               .path = catalog_->paths[file],
               .cause = "the file has changed since its header was read",
               .hint = "Open the model again"}};
}

}  // namespace headrace::tensors
