#include "tensors/load/selection.hpp"

#include <algorithm>
#include <tuple>
#include <unordered_map>
#include <utility>

#include <fmt/core.h>

#include "tensors/catalog/catalog.hpp"
#include "tensors/dtype_table.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/formats/npy_types.hpp"

namespace headrace::tensors {
namespace {

using MapKeys = std::set<std::string, std::less<>>;

Error selection_error(std::string operation, std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = std::move(operation),
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

std::string_view before_last_dot(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

MapKeys::const_iterator longest_key(const MapKeys& keys, std::string_view name) {
  if (keys.size() == 1 && keys.begin()->empty()) return keys.begin();  // As for one device.
  while (!name.empty() && !keys.contains(name)) name = before_last_dot(name);
  return keys.find(name);
}

/// A misspelt key would leave its tensors to a shorter one, unnoticed. Other keys may match
/// nothing, since a module's map also has the parts that store no tensor.
void require_known_keys(const Selection& selection, const MapKeys& keys) {
  std::set<std::string_view> suspects;
  for (const std::string& key : keys) {
    if (!key.empty() && longest_key(keys, before_last_dot(key)) != keys.end()) suspects.insert(key);
  }
  if (suspects.empty()) return;
  for (std::string_view name : selection.names()) {
    for (; !name.empty() && !suspects.empty(); name = before_last_dot(name)) suspects.erase(name);
  }
  if (suspects.empty()) return;
  throw selection_error("load",
                        fmt::format("the device map has {}, but no tensor has that name or prefix",
                                    quote_name(*suspects.begin())),
                        "Correct or remove that key");
}

/// The model's stored names, and then the tied ones that it does not store.
std::vector<std::string_view> names_in(const Model& model) {
  std::vector<std::string_view> names;
  for (const TensorInfo& tensor : model.tensors()) names.emplace_back(tensor.name);
  for (const Tie& tie : model.ties()) {
    if (model.at(tie.name).name != tie.name) names.emplace_back(tie.name);
  }
  return names;
}

/// The keys that are there instead of `prefix`, at the first level where it goes astray.
std::string suggest_prefixes(std::span<const std::string_view> names, std::string_view prefix) {
  constexpr std::size_t most_keys = 5;
  std::set<std::string_view> keys;
  while (keys.empty() && !prefix.empty()) {
    prefix = before_last_dot(prefix);
    const std::string above = prefix.empty() ? "" : fmt::format("{}.", prefix);
    for (const std::string_view name : names) {
      const std::size_t dot = name.find('.', above.size());
      if (name.starts_with(above) && dot != std::string_view::npos)
        keys.insert(name.substr(0, dot));
    }
  }
  if (keys.empty()) return "Its names have no prefixes, so give none";
  std::string hint = "It does have tensors below";
  for (std::size_t listed = 0; const std::string_view key : keys) {
    if (listed == most_keys) return fmt::format("{} and {} more", hint, keys.size() - listed);
    hint.append(listed++ == 0 ? " " : ", ").append(quote_name(key));
  }
  return hint;
}

Error absence_error(const Model& model, std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::no_tensor,
                .operation = "load",
                .path = catalog_of(model).path,
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

constexpr const char* wildcard_hint =
    "Names are exact, and * is no wildcard. To match a pattern, give names= a function";

}  // namespace

/// The model's names are views of its catalog.
struct Selection::Renaming {
  ByName<std::string_view> model_names;
  std::unordered_map<std::string_view, std::string_view> new_names;
};

void Selection::strip_prefix(std::string_view prefix, bool may_keep_none) {
  if (prefix.empty()) return;
  const std::string_view key = prefix.ends_with('.') ? before_last_dot(prefix) : prefix;
  const std::string start = fmt::format("{}.", key);
  const auto is_below = [&](std::string_view name) { return name.starts_with(start); };
  if (const auto all = names(); !may_keep_none && std::ranges::none_of(all, is_below)) {
    require_no_objects(catalog_of(model_), start);  // Such as a whole module that was pickled.
    throw absence_error(model_, "it has no tensor below the prefix " + quote_name(prefix),
                        suggest_prefixes(all, start));
  }
  map_names([&](std::string_view name) -> std::optional<std::string> {
    if (!is_below(name)) return std::nullopt;
    return std::string{name.substr(start.size())};
  });
}

void Selection::rename(const std::function<std::string(std::string_view)>& new_name) {
  map_names(new_name);
}

void Selection::rename(const ByName<std::string>& new_names) {
  for (const auto& [name, new_name] : new_names) {
    if (renaming_ && find(name) == nullptr) {
      throw absence_error(model_, fmt::format("it has no tensor {} to rename", quote_name(name)),
                          "Give the stored name without the prefix");
    }
    std::ignore = at(name);
  }
  map_names([&](std::string_view name) {
    const auto found = new_names.find(name);
    return found == new_names.end() ? std::string{name} : found->second;
  });
}

const SelectedTensor& Selection::add(std::string_view name, Slice slice,
                                     std::optional<DType> dtype) {
  const TensorInfo& stored = at(name);
  SelectedTensor tensor{stored, {.name = stored.name, .slice = std::move(slice), .dtype = dtype}};
  tensor.result.name = name;
  if (dtype || !tensor.read.slice.empty()) update(tensor);
  return tensors_.emplace_back(std::move(tensor));
}

void Selection::add_all(bool in_file_order, const std::function<bool(std::string_view)>& accepts) {
  std::vector<const TensorInfo*> stored;
  for (const TensorInfo& tensor : model_.tensors()) stored.push_back(&tensor);
  if (in_file_order) {
    std::ranges::sort(stored, {}, [](const TensorInfo* tensor) {
      return std::tuple{tensor->file, tensor->offset, tensor->bytes, tensor};
    });
  }
  tensors_.reserve(stored.size());
  for (const TensorInfo* tensor : stored) {
    const auto name = new_name_of(tensor->name);
    if (!name || (accepts && !accepts(*name))) continue;
    tensors_.push_back({*tensor, {.name = tensor->name}});
    if (renaming_) tensors_.back().result.name = *name;
  }
  for (const Tie& tie : model_.ties()) {
    const bool is_stored = model_.at(tie.name).name == tie.name;
    const auto name = new_name_of(tie.name);
    if (!is_stored && name && (!accepts || accepts(*name))) add(*name);
  }
}

void Selection::slice(const ByName<Slice>& slices) {
  for (const auto& [name, slice] : slices) std::ignore = at(name);
  for (SelectedTensor& tensor : tensors_) {
    if (const auto found = slices.find(tensor.result.name); found != slices.end()) {
      tensor.read.slice = found->second;
      update(tensor);
    }
  }
}

void Selection::cast(const ByName<DType>& dtypes) {
  for (const auto& [name, dtype] : dtypes) std::ignore = at(name);
  for (SelectedTensor& tensor : tensors_) {
    if (const auto found = dtypes.find(tensor.result.name); found != dtypes.end()) {
      tensor.read.dtype = found->second;
      update(tensor);
    }
  }
}

void Selection::cast_family(DType dtype) {
  const Family family = family_of(dtype);
  for (SelectedTensor& tensor : tensors_) {
    const TensorInfo& now = tensor.result;
    if (family == Family::floating && is_quantized(now.dtype)) {
      throw selection_error(
          fmt::format("cast all floats to {}", to_string(dtype)),
          fmt::format("{} is {}, and a cast would not apply its scales", quote_name(now.name),
                      to_string(now.dtype)),
          fmt::format("Name the tensors: dtype={{name: '{}'}}", to_string(dtype)));
    }
    // A 0-d tensor is a counter or a scale, which rounding would spoil to save a few bytes.
    const bool is_relative =
        family_of(now.dtype) == family && !model_.at(tensor.read.name).shape.empty();
    // NumPy saves the types that it lacks as void arrays.
    if (!is_relative && !npy::is_void_array_of(now, dtype)) continue;
    tensor.read.dtype = dtype;
    update(tensor);
  }
}

void Selection::place(const MapKeys& keys, const std::function<int(std::string_view)>& place_for) {
  require_known_keys(*this, keys);
  std::unordered_map<const std::string*, int> places;
  for (SelectedTensor& tensor : tensors_) {
    const auto key = longest_key(keys, tensor.result.name);
    if (key == keys.end()) {
      throw selection_error(
          "load", "the device map has no place for " + quote_name(tensor.result.name),
          R"(Add it, a prefix of it that ends before a dot, or "" for all the rest)");
    }
    const auto [place, is_new] = places.try_emplace(&*key);
    if (is_new) place->second = place_for(*key);
    tensor.place = place->second;
  }
}

void Selection::follow_ties() {
  std::unordered_map<std::string_view, std::string_view> stored_names;
  for (const Tie& tie : model_.ties()) stored_names[tie.name] = tie.to;
  for (SelectedTensor& tensor : tensors_) {
    const auto stored = stored_names.find(tensor.read.name);
    if (stored != stored_names.end()) tensor.read.name = stored->second;
  }
}

void Selection::find_aliases() {
  follow_ties();
  std::set<std::string_view> shared;
  for (const Tie& tie : model_.ties()) shared.insert(tie.to);
  std::map<std::tuple<std::string_view, const Slice&, DType, int>, std::size_t> firsts;
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    SelectedTensor& tensor = tensors_[i];
    if (!shared.contains(tensor.read.name)) continue;
    const auto [first, is_first] = firsts.try_emplace(
        {tensor.read.name, tensor.read.slice, tensor.result.dtype, tensor.place}, i);
    if (!is_first) tensor.alias_of = first->second;
  }
}

std::vector<Selection> Selection::split(std::uint64_t limit) const {
  std::vector<std::vector<const SelectedTensor*>> aliases(tensors_.size());
  for (const SelectedTensor& tensor : tensors_) {
    if (tensor.alias_of) aliases[*tensor.alias_of].push_back(&tensor);
  }
  std::vector<Selection> parts;
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    if (tensors_[i].alias_of) continue;
    const std::uint64_t cost = memory_cost(tensors_[i].result);
    bytes += cost;
    if (parts.empty() || bytes > limit) {
      parts.emplace_back(model_).renaming_ = renaming_;
      bytes = cost;
    }
    std::vector<SelectedTensor>& part = parts.back().tensors_;
    const std::size_t first = part.size();
    part.push_back(tensors_[i]);
    for (const SelectedTensor* alias : aliases[i]) part.emplace_back(*alias).alias_of = first;
  }
  return parts;
}

std::vector<std::string_view> Selection::names() const {
  std::vector<std::string_view> all;
  for (const std::string_view name : names_in(model_)) {
    if (const auto new_name = new_name_of(name)) all.push_back(*new_name);
  }
  return all;
}

const TensorInfo* Selection::find(std::string_view name) const noexcept {
  if (!renaming_) return model_.find(name);
  const auto found = renaming_->model_names.find(name);
  return found == renaming_->model_names.end() ? nullptr : model_.find(found->second);
}

const TensorInfo& Selection::at(std::string_view name) const {
  const TensorInfo* const tensor = find(name);
  return tensor != nullptr ? *tensor : model_.at(model_name(name));
}

std::string_view Selection::model_name(std::string_view name) const {
  if (find(name) != nullptr) return renaming_ ? renaming_->model_names.find(name)->second : name;
  const std::string cause = "it has no tensor " + quote_name(name);
  if (name.find('*') != std::string_view::npos) throw absence_error(model_, cause, wildcard_hint);
  if (!renaming_) return model_.at(name).name;  // It throws, and knows why a name was omitted.
  const auto renamed = new_name_of(name);
  throw absence_error(model_, cause + " once the prefix is stripped and the names are mapped",
                      renamed ? fmt::format("Use its new name, {}", quote_name(*renamed))
                              : "Give the name as the result would have it");
}

void Selection::map_names(const NewName& new_name) {
  auto renaming = std::make_shared<Renaming>();
  for (const std::string_view own : names_in(model_)) {
    const auto before = new_name_of(own);
    std::optional<std::string> after = before ? new_name(*before) : std::nullopt;
    if (!before || !after) continue;
    const auto [entry, is_new] = renaming->model_names.try_emplace(std::move(*after), own);
    if (!is_new) {
      throw selection_error("rename the tensors",
                            fmt::format("{} and {} would both be {}", quote_name(entry->second),
                                        quote_name(own), quote_name(entry->first)),
                            "Give each a name of its own");
    }
    renaming->new_names.emplace(own, entry->first);
  }
  renaming_ = std::move(renaming);
}

std::optional<std::string_view> Selection::new_name_of(std::string_view own) const {
  if (!renaming_) return own;
  const auto found = renaming_->new_names.find(own);
  return found == renaming_->new_names.end() ? std::nullopt : std::optional{found->second};
}

void Selection::update(SelectedTensor& tensor) const {
  const TensorInfo& stored = model_.at(tensor.read.name);
  TensorInfo& result = tensor.result;
  result.shape = shape_of(stored, tensor.read.slice);
  result.bytes = bytes_of(stored, tensor.read.slice, tensor.read.dtype);
  result.dtype = tensor.read.dtype.value_or(stored.dtype);
  if (result.dtype != DType::opaque) result.numpy_type.clear();
}

std::uint64_t memory_cost(const TensorInfo& tensor) noexcept {
  return std::max<std::uint64_t>(tensor.bytes, 512);
}

}  // namespace headrace::tensors
