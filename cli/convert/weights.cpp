#include "convert/weights.hpp"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>

#include "convert/aligned_batches.hpp"
#include "convert/comparison.hpp"
#include "convert/input.hpp"
#include "convert/plain_values.hpp"
#include "output.hpp"
#include "tensors/catalog/save_records.hpp"
#include "tensors/formats/hrz/container.hpp"
#include "tensors/formats/json.hpp"
#include "tensors/formats/parts.hpp"
#include "tensors/load/selection.hpp"

namespace headrace::cli::convert {
namespace {

using tensors::checkpoint_key;
using tensors::repeats_key;

/// The library's hints for a cast name the arguments of a load, which the command lacks.
Error with_hint_for_command(const Error& error) {
  ErrorDetails details = error.details();
  details.hint = "Leave out --dtype, or give another type";
  return Error{std::move(details)};
}

tensors::Selection select_tensors(const Model& model, const Changes& changes) {
  tensors::Selection selection{model};
  selection.strip_prefix(changes.prefix);
  selection.add_all(false);
  try {
    if (changes.dtype) selection.cast_family(*changes.dtype);
  } catch (const Error& error) {
    throw with_hint_for_command(error);
  }
  selection.find_aliases();
  return selection;
}

/// A part of a checkpoint becomes a flat dict, though its NumPy arrays may be weights too.
void warn_of_plain_values(const Model& model, std::string_view prefix) {
  constexpr std::size_t most_names = 8;
  const PlainValues values = plain_values_of(model, prefix);
  std::vector<std::string> names;
  for (const auto& [name, text] : values.texts) {
    if (names.size() < most_names) names.push_back(tensors::quote_name(name));
  }
  if (names.empty()) return;
  const std::size_t more = values.texts.size() - names.size();
  warn("--prefix leaves out the values that are no tensors: " + join(names, ", ") +
       (more > 0 ? " and " + std::to_string(more) + " more" : ""));
}

/// The safetensors file that a model's one file is, or holds.
tensors::hrz::Original plain_file_of(const Model& file) {
  const tensors::Catalog& catalog = tensors::catalog_of(file);
  const tensors::Fetch fetch = tensors::fetcher_for(*catalog.sources.front());
  const std::uint64_t size = catalog.versions.front().size;
  const std::string& path = catalog.paths.front().native();
  if (file.format() == Format::hrz) return tensors::hrz::original_of(fetch, size, path);
  using tensors::safetensors::length_size;
  const std::uint64_t json_size =
      tensors::safetensors::header_size(tensors::fetch_one(fetch, 0, length_size), size, path);
  tensors::hrz::Original plain{tensors::fetch_one(fetch, 0, length_size + json_size), size, {}};
  for (const TensorInfo& tensor : file.tensors()) plain.offsets.push_back(tensor.offset);
  return plain;
}

/// A thread waits for each direct write, so the threads are the depth of the disk's queue, however
/// few the CPUs. Reads have the default engine, where they never wait behind those writes.
const Engine& writing_engine() {
  static const auto* const engine = [] {
    EngineOptions options = EngineOptions::from_environment();
    if (options.threads == 0) options.threads = 16;
    return new Engine{options};  // A static destructor must not call CUDA.
  }();
  return *engine;
}

}  // namespace

NewWeights::NewWeights(Model model, const Changes& changes)
    : model_{std::move(model)}, options_{.max_shard_size = changes.max_shard_size} {
  const bool is_whole = changes.prefix.empty();
  if (is_whole) tensors::require_no_objects(tensors::catalog_of(model_), "");
  require_all_tensors(model_, changes.prefix);
  Metadata& metadata = options_.metadata = model_.metadata();
  if (!is_whole) metadata.erase(checkpoint_key);
  metadata.erase(repeats_key);
  metadata.erase(tensors::parts::record_key);
  // A tied name can stay unstored only if the record that lists it is copied. Otherwise it is
  // stored, as a save of a flat dict does for the readers that know nothing of ties.
  const auto& other_records = tensors::catalog_of(model_).other_metadata;
  const bool keeps_ties = is_whole && std::ranges::none_of(other_records, [](const auto& entry) {
                            return entry.first == checkpoint_key;
                          });

  const tensors::Selection selection = select_tensors(model_, changes);
  if (!is_whole) warn_of_plain_values(model_, changes.prefix);
  std::vector<std::string> repeats;
  for (const tensors::SelectedTensor& tensor : selection.tensors()) {
    const std::string& name = tensor.result.name;
    if (keeps_ties && model_.at(name).name != name) continue;
    if (tensor.alias_of) {
      const std::string& first = selection.tensors()[*tensor.alias_of].result.name;
      repeats.push_back(tensors::json_string(name) + ":" + tensors::json_string(first));
    }
    tensors_.push_back(tensor.result);
    // A repeat is read from its own bytes where it has any, so that those are checked too.
    wanted_.push_back({&selection.at(name), tensor.result.dtype, tensor.result.bytes});
  }
  if (!repeats.empty()) metadata[repeats_key] = "{" + join(repeats, ",") + "}";
}

NewWeights::NewWeights(Model file)
    : model_{std::move(file)},
      tensors_{model_.tensors().begin(), model_.tensors().end()},
      keeps_header_{true} {
  for (const TensorInfo& tensor : model_.tensors()) {
    wanted_.push_back({&tensor, tensor.dtype, tensor.bytes});
  }
}

NewWeights::Saved NewWeights::save(const tensors::SaveTarget& target,
                                   const std::function<void(std::uint64_t)>& on_progress) const {
  tensors::SavePlan plan = [&] {
    if (!keeps_header_) return tensors::SavePlan{target, tensors_, options_};
    auto [header, size, offsets] = plain_file_of(model_);
    std::vector<TensorInfo> placed = tensors_;
    for (std::size_t i = 0; i < placed.size(); ++i) placed[i].offset = offsets.at(i);
    return tensors::SavePlan{target, std::move(placed), std::move(header)};
  }();
  const bool compares = keeps_header_ || target.format == Format::hrz;
  std::uint64_t written = 0;
  SaveOptions options = options_;
  options.on_progress = [&](Progress progress) {
    written = progress.bytes;
    on_progress(compares ? written / 2 : written);
  };
  const tensors::CheckFiles compare = [&](std::span<const std::filesystem::path> files) {
    compare_with(files, target.path,
                 [&](std::uint64_t bytes) { on_progress((written + bytes) / 2); });
  };
  const std::size_t files = plan.files().size();
  try {
    const Report report =
        plan.run(options, writing_engine(), batches_for(plan), compares ? compare : nullptr);
    return {files, report.stored_bytes};
  } catch (const Error& error) {
    if (error.details().hint.find("`casting`") == std::string::npos) throw;
    throw with_hint_for_command(error);
  }
}

/// Blocks are encoded in the order of the header. A plain file is written from start to end.
tensors::NextBatch NewWeights::batches_for(const tensors::SavePlan& plan) const {
  if (plan.target().format == Format::hrz) {
    return [reader = std::make_shared<BatchReader>(model_, wanted_)] { return reader->next(); };
  }
  std::vector<TensorPlace> places;
  for (std::size_t file = 0; file < plan.files().size(); ++file) {
    for (const std::uint64_t offset : plan.files()[file].layout.offsets)
      places.push_back({file, offset});
  }
  std::vector<std::size_t> order(places.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t tensor) { return places[tensor]; });
  std::vector<WantedTensor> wanted;
  wanted.reserve(order.size());
  for (const std::size_t tensor : order) wanted.push_back(wanted_[tensor]);

  const auto reader = std::make_shared<BatchReader>(model_, std::move(wanted));
  const auto in_file_order = [reader, order] {
    std::optional<tensors::TensorBatch> batch = reader->next();
    if (!batch) return batch;
    for (tensors::TensorPiece& piece : batch->pieces) piece.tensor = order[piece.tensor];
    return batch;
  };
  const auto aligned = std::make_shared<AlignedBatches>(in_file_order, std::move(places));
  return [aligned] { return aligned->next(); };
}

// The tensors of a file that opens fill all of it but its header, so these are all of its bytes.
void NewWeights::compare_with(std::span<const std::filesystem::path> files,
                              const std::filesystem::path& target,
                              const std::function<void(std::uint64_t)>& on_progress) const {
  const Model written{files};
  if (keeps_header_ && plain_file_of(written).header != plain_file_of(model_).header) {
    throw mismatch_error(target, "the header");
  }
  std::vector<WantedTensor> copies;
  for (const TensorInfo& tensor : tensors_) {
    const TensorInfo& copy = written.at(tensor.name);
    if (copy.dtype != tensor.dtype || copy.shape != tensor.shape) {
      throw mismatch_error(target, "the header");
    }
    copies.push_back({&copy, copy.dtype, copy.bytes});
  }
  BatchReader originals{model_, wanted_};
  BatchReader from_disk{written, std::move(copies), Cache::bypass};
  std::uint64_t bytes = 0;
  while (const auto original = originals.next()) {
    const tensors::TensorBatch copy = from_disk.next().value();
    for (std::size_t i = 0; i < original->pieces.size(); ++i) {
      const tensors::TensorPiece& piece = original->pieces[i];
      if (!have_same_bytes(piece.memory, copy.pieces[i].memory)) {
        throw mismatch_error(target,
                             "the tensor " + tensors::quote_name(tensors_[piece.tensor].name));
      }
      bytes += piece.memory.size();
    }
    on_progress(bytes);
  }
}

}  // namespace headrace::cli::convert
