#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include <headrace/model.hpp>

#include "storage/inflated_source.hpp"
#include "tensors/catalog.hpp"
#include "tensors/load_step.hpp"
#include "tensors/selection.hpp"
#include "transfer/access.hpp"

namespace headrace {
namespace tensors {
namespace {

std::size_t number_of(const Catalog& catalog, std::string_view name) {
  if (const auto found = catalog.numbers.find(name); found != catalog.numbers.end()) {
    return found->second;
  }
  const auto similar = std::ranges::find_if(catalog.tensors, [&](const TensorInfo& tensor) {
    return tensor.name.ends_with(name) || name.ends_with(tensor.name);
  });
  throw Error{{.code = ErrorCode::no_tensor,
               .operation = "load",
               .path = catalog.path,
               .cause = fmt::format("it has no tensor {}", quote_name(name)),
               .hint = similar == catalog.tensors.end()
                           ? "`headrace inspect` lists those that it has"
                           : fmt::format("It does have {}", quote_name(similar->name))}};
}

/// Turns reads into the extents and the step of one transfer.
class LoadPlan {
 public:
  explicit LoadPlan(std::shared_ptr<const Catalog> catalog)
      : catalog_{std::move(catalog)}, source_numbers_(catalog_->sources.size()) {}

  void add(const TensorRead& read) {
    const std::size_t number = number_of(*catalog_, read.name);
    const TensorInfo& tensor = catalog_->tensors[number];
    const Encoding& encoding = catalog_->encodings[number];
    const Selection selection{tensor, encoding, read.slice, read.dtype};
    if (read.memory.size() < selection.result_bytes()) {
      throw Error{{.code = ErrorCode::out_of_range,
                   .operation = fmt::format("load the tensor {}", quote_name(tensor.name)),
                   .cause = fmt::format("it takes {} bytes, but its memory is too small, with {}",
                                        selection.result_bytes(), read.memory.size()),
                   .hint = "Give a larger buffer"}};
    }
    const auto order = selection.order();
    deliveries_.push_back(Delivery{.tensor = number,
                                   .memory = read.memory.data(),
                                   .origin = read.memory.data() + selection.origin(),
                                   .conversion = selection.conversion(),
                                   .order = order ? std::make_unique<cuda::Order>(*order) : nullptr,
                                   .is_whole = selection.stored_bytes() == tensor.bytes});
    targets_.push_back(read.memory.first(selection.result_bytes()));
    if (selection.stored_bytes() == 0) return;

    transfer::Piece whole{.offset = encoding.deflated ? encoding.deflated->skipped : tensor.offset,
                          .memory = read.memory.data(),
                          .source = source_of(tensor.file),
                          .tag = static_cast<std::uint32_t>(deliveries_.size() - 1)};
    if (encoding.deflated) whole.source = static_cast<std::uint32_t>(sources_.size());
    selection.append_extents(whole, pieces_);
    if (encoding.deflated) add_inflater(tensor, *encoding.deflated);
  }

  Transfer start(const Engine& engine, const TransferOptions& options, transfer::Caller caller) && {
    transfer::Request request{Direction::read, sources_,
                              detail::Access::core(engine).services().ledger, start_};
    // Only now that the request has its own look at the files, so that no change can fall between.
    for (std::size_t file = 0; file < source_numbers_.size(); ++file) require_unchanged(file);
    auto step = std::make_shared<LoadStep>(catalog_, std::move(deliveries_), options.verify);
    for (transfer::Piece& piece : pieces_) piece.granule = step->granule_of(piece.tag);
    request.set_extents(std::move(pieces_), targets_, std::move(step));
    return detail::Access::start(engine, std::move(request), options, caller);
  }

 private:
  std::uint32_t source_of(std::size_t file) {
    if (!source_numbers_[file]) {
      source_numbers_[file] = static_cast<std::uint32_t>(sources_.size());
      sources_.push_back(catalog_->sources[file]);
    }
    return *source_numbers_[file];
  }

  void add_inflater(const TensorInfo& tensor, const Deflated& deflated) {
    auto source = std::make_shared<storage::InflatedSource>(
        catalog_->sources[tensor.file], storage::Range{tensor.offset, deflated.compressed_size},
        deflated.skipped + tensor.bytes, "the array " + quote_name(tensor.name));
    const transfer::Piece& last = pieces_.back();
    source->stop_at(last.rows(last.count - 1, 1).offset + last.length);
    sources_.push_back(std::move(source));
  }

  void require_unchanged(std::size_t file) const {
    if (!source_numbers_[file] || catalog_->sources[file]->version() == catalog_->versions[file])
      return;
    throw Error{{.code = ErrorCode::file_changed,
                 .operation = "load",
                 .path = catalog_->paths[file],
                 .cause = "the file has changed since its header was read",
                 .hint = "Open the model again"}};
  }

  base::Clock::time_point start_ = base::Clock::now();
  std::shared_ptr<const Catalog> catalog_;
  std::vector<std::optional<std::uint32_t>> source_numbers_;  // By file, for those that are used.
  std::vector<std::shared_ptr<storage::Source>> sources_;
  std::vector<transfer::Piece> pieces_;
  std::vector<Delivery> deliveries_;  // By tag, like the targets.
  std::vector<std::span<std::byte>> targets_;
};

LoadPlan plan_for(std::shared_ptr<const Catalog> catalog, std::span<const TensorRead> reads) {
  LoadPlan plan{std::move(catalog)};
  for (const TensorRead& read : reads) plan.add(read);
  return plan;
}

}  // namespace
}  // namespace tensors

struct Model::State {
  Engine engine;
  std::shared_ptr<const tensors::Catalog> catalog;
};

std::string_view to_string(Format format) noexcept {
  return format == Format::safetensors ? "safetensors" : format == Format::npy ? "npy" : "npz";
}

Model::Model(const std::filesystem::path& path, const Engine& engine)
    : state_{std::make_shared<State>(
          State{engine, std::make_shared<tensors::Catalog>(tensors::open_catalog(path))})} {}

Format Model::format() const noexcept { return state_->catalog->format; }

std::span<const std::filesystem::path> Model::files() const noexcept {
  return state_->catalog->paths;
}

const Metadata& Model::metadata() const noexcept { return state_->catalog->metadata; }

std::span<const TensorInfo> Model::tensors() const noexcept { return state_->catalog->tensors; }

const TensorInfo* Model::find(std::string_view name) const noexcept {
  const auto found = state_->catalog->numbers.find(name);
  return found == state_->catalog->numbers.end() ? nullptr : &tensors()[found->second];
}

const TensorInfo& Model::at(std::string_view name) const {
  return tensors()[tensors::number_of(*state_->catalog, name)];
}

Report Model::load(std::span<const TensorRead> reads, const TransferOptions& options) const {
  return tensors::plan_for(state_->catalog, reads)
      .start(state_->engine, options, transfer::Caller::waits)
      .wait();
}

Transfer Model::load_async(std::span<const TensorRead> reads,
                           const TransferOptions& options) const {
  return tensors::plan_for(state_->catalog, reads)
      .start(state_->engine, options, transfer::Caller::goes_on);
}

}  // namespace headrace
