#include "convert/weights.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "convert/input.hpp"
#include "output.hpp"
#include "tensors/formats/json.hpp"
#include "tensors/load/selection.hpp"

namespace headrace::cli::convert {
namespace {

constexpr const char* checkpoint_key = "headrace.checkpoint";
constexpr const char* repeats_key = "headrace.repeats";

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

}  // namespace

NewWeights::NewWeights(Model model, const Changes& changes)
    : model_{std::move(model)}, options_{.max_shard_size = changes.max_shard_size} {
  const bool is_whole = changes.prefix.empty();
  if (is_whole) tensors::require_no_objects(tensors::catalog_of(model_), "");
  require_all_tensors(model_, changes.prefix);
  Metadata& metadata = options_.metadata = model_.metadata();
  if (!is_whole) metadata.erase(checkpoint_key);
  metadata.erase(repeats_key);
  // A tied name can stay unstored only if the record that lists it is copied. Otherwise it is
  // stored, as a save of a flat dict does for the readers that know nothing of ties.
  const auto& other_records = tensors::catalog_of(model_).other_metadata;
  const bool keeps_ties = is_whole && std::ranges::none_of(other_records, [](const auto& entry) {
                            return entry.first == checkpoint_key;
                          });

  const tensors::Selection selection = select_tensors(model_, changes);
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

std::size_t NewWeights::save(const tensors::SaveTarget& target,
                             std::function<void(Progress)> on_progress) const {
  SaveOptions options = options_;
  options.on_progress = std::move(on_progress);
  tensors::SavePlan plan{target, tensors_, options};
  const std::size_t files = plan.files().size();
  BatchReader reader{model_, wanted_};
  const auto next = [&] {
    try {
      return reader.next();
    } catch (const Error& error) {
      if (error.details().hint.find("`casting`") == std::string::npos) throw;
      throw with_hint_for_command(error);
    }
  };
  std::ignore = plan.run(options, default_engine(), next);
  return files;
}

}  // namespace headrace::cli::convert
