// `headrace diff`: pairs the tensors and plain values of two models by name, and reports those
// that differ.

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/clock.hpp"
#include "base/text.hpp"
#include "command.hpp"
#include "convert/comparison.hpp"
#include "convert/input.hpp"
#include "convert/plain_values.hpp"
#include "convert/reader.hpp"
#include "output.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/dtype_table.hpp"
#include "tensors/load/selection.hpp"

namespace headrace::cli::convert {
namespace {

/// Exit statuses, as those of diff(1).
constexpr int models_differ = 1;
constexpr int trouble = 2;

/// A name, and its tensor on each side that has one.
struct TensorPair {
  std::string name;
  const TensorInfo* a = nullptr;
  const TensorInfo* b = nullptr;
  std::optional<ValueDifference> values{};  ///< If they can be compared.

  [[nodiscard]] bool is_equal() const {
    return values && values->count == 0 && a->dtype == b->dtype;
  }
};

/// A plain value that differs, on each side that has it.
struct ValuePair {
  std::string name;
  std::optional<std::string> a{};
  std::optional<std::string> b{};
};

struct Differences {
  std::vector<TensorPair> tensors;
  std::size_t tensor_count = 0;  ///< With those that are equal.
  std::vector<ValuePair> values;

  [[nodiscard]] bool empty() const { return tensors.empty() && values.empty(); }
};

/// What is taken of one model.
struct ModelPart {
  tensors::Selection tensors;
  PlainValues values;
  std::filesystem::path location;
};

/// The models that the two sides have in one subfolder, or in none.
struct ModelPair {
  std::optional<ModelPart> a;
  std::optional<ModelPart> b;
};

using ModelPairs = std::map<std::string, ModelPair>;

ModelPart part_below(const Component& component, std::string_view prefix) {
  ModelPart part{tensors::Selection{component.model}, plain_values_of(component.model, prefix),
                 component.location};
  part.tensors.strip_prefix(prefix, /*may_keep_none=*/true);
  return part;
}

/// A side with nothing below the prefix is taken whole, as the result of a conversion must be.
ModelPairs pair_models(const Input& a, const Input& b, const std::string& prefix) {
  ModelPairs pairs;
  bool has_prefix = prefix.empty();
  for (const auto& [input, side] : {std::pair{&a, &ModelPair::a}, std::pair{&b, &ModelPair::b}}) {
    for (const Component& component : input->components) {
      ModelPart part = part_below(component, prefix);
      const bool is_found = !part.tensors.names().empty() || !part.values.texts.empty();
      if (!is_found) part = part_below(component, "");
      if (prefix.empty()) add_metadata(component.model, part.values);
      pairs[component.entry.parent_path()].*side = std::move(part);
      has_prefix |= is_found;
    }
  }
  // This throws, and lists the keys that there are.
  if (!has_prefix) tensors::Selection{a.components.front().model}.strip_prefix(prefix);
  return pairs;
}

bool have_same_files(const ModelPart& a, const ModelPart& b) {
  const auto locations = [](const ModelPart& part) {
    std::vector<std::filesystem::path> all = tensors::find_model(part.location).files;
    if (all.size() > 1) return all;
    all.clear();
    for (const InputFile& file : list_model(part.location).files) all.push_back(file.location);
    return all;
  };
  return std::ranges::equal(locations(a), locations(b), have_same_content);
}

/// What cannot be read by value is known to be equal only if all the bytes are.
void require_comparable(const ModelPair& models) {
  if (!models.a || !models.b) return;
  const auto& obstacle = (models.a->values.obstacle ? models.a : models.b)->values.obstacle;
  if (obstacle && !have_same_files(*models.a, *models.b)) throw Error{*obstacle};
}

void add_different_values(const std::string& start, const ModelPair& models,
                          std::vector<ValuePair>& different) {
  std::map<std::string, ValuePair> pairs;
  for (const auto& [part, side] :
       {std::pair{&models.a, &ValuePair::a}, std::pair{&models.b, &ValuePair::b}}) {
    if (!*part) continue;
    for (const auto& [name, text] : (*part)->values.texts) {
      pairs.try_emplace(name, ValuePair{start + name}).first->second.*side = text;
    }
  }
  for (auto& [name, pair] : pairs) {
    if (pair.a != pair.b) different.push_back(std::move(pair));
  }
}

std::vector<TensorPair> pair_tensors(const std::string& start, const ModelPair& models) {
  std::vector<TensorPair> pairs;
  const auto add = [&](std::string_view name) {
    pairs.push_back({start + std::string{name}, models.a ? models.a->tensors.find(name) : nullptr,
                     models.b ? models.b->tensors.find(name) : nullptr});
  };
  if (models.a) std::ranges::for_each(models.a->tensors.names(), add);
  if (!models.b) return pairs;
  for (const std::string_view name : models.b->tensors.names()) {
    if (!models.a || models.a->tensors.find(name) == nullptr) add(name);
  }
  return pairs;
}

void compare_tensors(const Model& a, const Model& b, std::span<TensorPair> pairs) {
  std::vector<TensorPair*> compared;
  std::vector<WantedTensor> of_a;
  std::vector<WantedTensor> of_b;
  Progress progress;
  for (TensorPair& pair : pairs) {
    if (pair.a == nullptr || pair.b == nullptr || !are_comparable(*pair.a, *pair.b)) continue;
    pair.values.emplace();
    compared.push_back(&pair);
    const std::uint64_t cost = std::max(pair.a->bytes, pair.b->bytes);
    of_a.push_back({pair.a, pair.a->dtype, cost});
    of_b.push_back({pair.b, pair.b->dtype, cost});
    progress.total_bytes += pair.a->bytes;
  }
  BatchReader reader_a{a, std::move(of_a)};
  BatchReader reader_b{b, std::move(of_b)};
  const auto start = base::Clock::now();
  StatusLine status;
  while (const auto batch_a = reader_a.next()) {
    const tensors::TensorBatch batch_b = reader_b.next().value();
    for (std::size_t i = 0; i < batch_a->pieces.size(); ++i) {
      const tensors::TensorPiece& piece = batch_a->pieces[i];
      TensorPair& pair = *compared[piece.tensor];
      compare({*pair.a, piece.memory}, {*pair.b, batch_b.pieces[i].memory}, *pair.values);
      progress.bytes += piece.memory.size();
    }
    status.show(progress, base::seconds_since(start));
  }
}

std::string type_name(const TensorInfo& tensor) {
  return tensor.dtype == DType::opaque ? tensor.numpy_type : std::string{to_string(tensor.dtype)};
}

/// Null if no two numbers differ. JSON has no infinity, so that is a string.
Json largest_difference(const TensorPair& pair) {
  if (!pair.values || pair.values->largest == 0) return nullptr;
  const long double largest = pair.values->largest;
  const auto is_integer = [](const TensorInfo* tensor) {
    return tensors::family_of(tensor->dtype) == tensors::Family::integer;
  };
  if (is_integer(pair.a) && is_integer(pair.b) && largest < 0x1p64L) {
    return static_cast<std::uint64_t>(largest);
  }
  return std::isinf(largest) ? Json("inf") : Json(static_cast<double>(largest));
}

std::string describe_difference(const TensorPair& pair) {
  if (pair.a == nullptr || pair.b == nullptr) return pair.a != nullptr ? "only in A" : "only in B";
  std::vector<std::string> parts;
  if (type_name(*pair.a) != type_name(*pair.b)) {
    parts.push_back(fmt::format("{} in A, {} in B", type_name(*pair.a), type_name(*pair.b)));
  }
  if (pair.a->shape != pair.b->shape) {
    parts.push_back(fmt::format("{} in A, {} in B", tensors::format_shape(pair.a->shape),
                                tensors::format_shape(pair.b->shape)));
  }
  if (!pair.values) return join(parts, "; ");
  if (pair.values->count == 0) return join(parts, "; ") + "; the values are equal";
  std::string& text = parts.emplace_back(fmt::format(
      "{} of {} differ", pair.values->count, tensors::count_bits(pair.a->shape, 1).value()));
  if (const Json largest = largest_difference(pair); largest.is_number_unsigned()) {
    text += ", by at most " + largest.dump();
  } else if (!largest.is_null()) {
    text += fmt::format(", by at most {:.6g}", static_cast<double>(pair.values->largest));
  }
  if (pair.values->nans > 0) parts.push_back(fmt::format("{} NaN on one side", pair.values->nans));
  return join(parts, "; ");
}

std::string describe_difference(const ValuePair& pair) {
  if (!pair.a || !pair.b) return pair.a ? "only in A" : "only in B";
  // Long values are shown from a little before their first difference.
  constexpr std::size_t longest = 40;
  const auto same =
      static_cast<std::size_t>(std::ranges::mismatch(*pair.a, *pair.b).in1 - pair.a->begin());
  const std::size_t first = same < longest ? 0 : same - (longest / 2);
  const auto excerpt = [&](const std::string& text) {
    return (first > 0 ? "..." : "") + text.substr(first, longest) +
           (text.size() > first + longest ? "..." : "");
  };
  return fmt::format("{} in A, {} in B", excerpt(*pair.a), excerpt(*pair.b));
}

void print_differences(const Differences& found) {
  TextTable table{"<<", {}};
  const auto add_row = [&](const auto& pair) {
    table.rows.push_back({base::printable(pair.name), base::printable(describe_difference(pair))});
  };
  std::ranges::for_each(found.tensors, add_row);
  std::ranges::for_each(found.values, add_row);
  for (const std::string& line : table.lines(2)) fmt::print("{}\n", line);
  const std::string all = format_count(found.tensor_count, "tensor");
  if (found.empty()) return fmt::print("No differences in {}\n", all);
  fmt::print(
      "Differences in {} of {}{}\n", found.tensors.size(), all,
      found.values.empty() ? "" : ", and in " + format_count(found.values.size(), "other value"));
}

void print_differences_as_json(const Differences& found) {
  const auto side = [](const TensorInfo* tensor) {
    return tensor == nullptr ? Json()
                             : Json{{"dtype", type_name(*tensor)}, {"shape", tensor->shape}};
  };
  Json items = Json::array();
  for (const TensorPair& pair : found.tensors) {
    items.push_back({{"name", pair.name},
                     {"a", side(pair.a)},
                     {"b", side(pair.b)},
                     {"count", pair.values ? Json(pair.values->count) : Json()},
                     {"nans", pair.values ? Json(pair.values->nans) : Json()},
                     {"largest", largest_difference(pair)}});
  }
  Json values = Json::array();
  for (const auto& [name, a, b] : found.values) {
    values.push_back({{"name", name}, {"a", a ? Json(*a) : Json()}, {"b", b ? Json(*b) : Json()}});
  }
  print_json({{"equal", found.empty()},
              {"tensors", found.tensor_count},
              {"differences", items},
              {"values", values}});
}

class Diff final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("diff", "Compare two models or checkpoints by value",
               "  headrace diff llama/ llama-tuned/\n"
               "  headrace diff last.ckpt weights.safetensors --prefix state_dict");
    flags.details =
        "A NaN equals a NaN, and 0.0 equals -0.0. Tensors of two types differ, and their values\n"
        "are compared too. So are a checkpoint's plain values, and without --prefix the metadata.\n"
        "A foreign object cannot be compared, which is trouble unless the files are identical.\n"
        "Exit status: 0 if the models are equal, 1 if they are not, 2 on trouble.\n";
    flags.required("A", a_, "A model's file or folder, a diffusers pipeline, or a URL");
    flags.required("B", b_, "Another, of any format");
    flags.option("--prefix", "KEY",
                 "In each model that has this key, take only what is below it, and strip it",
                 [this](const std::string& key) { prefix_ = key; });
    flags.json(json_);
  }

  [[nodiscard]] int run() const override {
    const Input a = open_input(a_, b_);
    const Input b = open_input(b_, a_);
    const ModelPairs all = pair_models(a, b, prefix_);
    for (const auto& [folder, models] : all) require_comparable(models);
    Differences found;
    for (const auto& [folder, models] : all) {
      const std::string start = folder.empty() ? "" : folder + "/";
      std::vector<TensorPair> pairs = pair_tensors(start, models);
      if (models.a && models.b) {
        compare_tensors(models.a->tensors.model(), models.b->tensors.model(), pairs);
      }
      found.tensor_count += pairs.size();
      std::ranges::remove_copy_if(pairs, std::back_inserter(found.tensors), &TensorPair::is_equal);
      add_different_values(start, models, found.values);
    }
    json_ ? print_differences_as_json(found) : print_differences(found);
    return found.empty() ? done : models_differ;
  }

  [[nodiscard]] int status_of_failure() const noexcept override { return trouble; }

 private:
  std::string a_;
  std::string b_;
  std::string prefix_;
  bool json_ = false;
};

}  // namespace
}  // namespace headrace::cli::convert

std::unique_ptr<headrace::cli::Command> headrace::cli::diff_command() {
  return std::make_unique<convert::Diff>();
}
