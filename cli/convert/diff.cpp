// `headrace diff`: pairs the tensors of two models by name, and reports those that differ.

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
#include "convert/reader.hpp"
#include "output.hpp"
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

/// The models that the two sides have in one subfolder, or in none.
struct ModelPair {
  std::optional<tensors::Selection> a;
  std::optional<tensors::Selection> b;
};

using ModelPairs = std::map<std::string, ModelPair>;

/// A side with nothing below the prefix is taken whole, as the result of a conversion must be.
ModelPairs pair_models(const Input& a, const Input& b, const std::string& prefix) {
  ModelPairs pairs;
  bool has_prefix = prefix.empty();
  for (const auto& [input, side] : {std::pair{&a, &ModelPair::a}, std::pair{&b, &ModelPair::b}}) {
    for (const Component& component : input->components) {
      tensors::Selection below{component.model};
      below.strip_prefix(prefix, /*may_keep_none=*/true);
      const bool is_found = !below.names().empty();
      pairs[component.folder].*side = is_found ? below : tensors::Selection{component.model};
      require_all_tensors(component.model, is_found ? prefix : "");
      has_prefix |= is_found;
    }
  }
  // This throws, and lists the keys that there are.
  if (!has_prefix) tensors::Selection{a.components.front().model}.strip_prefix(prefix);
  return pairs;
}

std::vector<TensorPair> pair_tensors(const std::string& folder, const ModelPair& models) {
  const std::string start = folder.empty() ? "" : folder + "/";
  std::vector<TensorPair> pairs;
  const auto add = [&](std::string_view name) {
    pairs.push_back({start + std::string{name}, models.a ? models.a->find(name) : nullptr,
                     models.b ? models.b->find(name) : nullptr});
  };
  if (models.a) std::ranges::for_each(models.a->names(), add);
  if (!models.b) return pairs;
  for (const std::string_view name : models.b->names()) {
    if (!models.a || models.a->find(name) == nullptr) add(name);
  }
  return pairs;
}

void compare_values(const Model& a, const Model& b, std::span<TensorPair> pairs) {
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

void print_differences(std::span<const TensorPair> different, std::size_t total) {
  TextTable table{"<<", {}};
  for (const TensorPair& pair : different) {
    table.rows.push_back({base::printable(pair.name), base::printable(describe_difference(pair))});
  }
  for (const std::string& line : table.lines(2)) fmt::print("{}\n", line);
  if (different.empty()) return fmt::print("No differences in {}\n", format_count(total, "tensor"));
  fmt::print("Differences in {} of {}\n", different.size(), format_count(total, "tensor"));
}

void print_differences_as_json(std::span<const TensorPair> different, std::size_t total) {
  const auto side = [](const TensorInfo* tensor) {
    return tensor == nullptr ? Json()
                             : Json{{"dtype", type_name(*tensor)}, {"shape", tensor->shape}};
  };
  Json items = Json::array();
  for (const TensorPair& pair : different) {
    items.push_back({{"name", pair.name},
                     {"a", side(pair.a)},
                     {"b", side(pair.b)},
                     {"count", pair.values ? Json(pair.values->count) : Json()},
                     {"nans", pair.values ? Json(pair.values->nans) : Json()},
                     {"largest", largest_difference(pair)}});
  }
  print_json({{"equal", different.empty()}, {"tensors", total}, {"differences", items}});
}

class Diff final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("diff", "Compare the tensors of two models by value",
               "  headrace diff llama/ llama-tuned/\n"
               "  headrace diff last.ckpt weights.safetensors --prefix state_dict");
    flags.details =
        "A NaN equals a NaN, and 0.0 equals -0.0. Tensors of two types differ, and their values "
        "are\n"
        "compared too. Metadata, and a checkpoint's values that are no tensors, are not compared.\n"
        "Exit status: 0 if the tensors are equal, 1 if they are not, 2 on trouble.\n";
    flags.required("A", a_, "A model's file or folder, a diffusers pipeline, or a URL");
    flags.required("B", b_, "Another, of any format");
    flags.option("--prefix", "KEY",
                 "In each model that has this key, take only the tensors below it, and strip it",
                 [this](const std::string& key) { prefix_ = key; });
    flags.json(json_);
  }

  [[nodiscard]] int run() const override {
    const Input a = open_input(a_, b_);
    const Input b = open_input(b_, a_);
    std::vector<TensorPair> different;
    std::size_t total = 0;
    for (const auto& [folder, models] : pair_models(a, b, prefix_)) {
      std::vector<TensorPair> pairs = pair_tensors(folder, models);
      if (models.a && models.b) compare_values(models.a->model(), models.b->model(), pairs);
      total += pairs.size();
      std::ranges::remove_copy_if(pairs, std::back_inserter(different), &TensorPair::is_equal);
    }
    json_ ? print_differences_as_json(different, total) : print_differences(different, total);
    return different.empty() ? done : models_differ;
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
