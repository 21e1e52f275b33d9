#include "convert/input.hpp"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "output.hpp"
#include "storage/local/path.hpp"
#include "tensors/catalog/catalog.hpp"
#include "tensors/save/plan.hpp"

namespace headrace::cli::convert {
namespace {

namespace fs = std::filesystem;
using Words = std::initializer_list<std::string_view>;

bool ends_in_any(std::string_view name, Words suffixes) {
  return std::ranges::any_of(suffixes, [&](auto suffix) { return name.ends_with(suffix); });
}

bool contains_any(std::string_view name, Words words) {
  return std::ranges::any_of(words, [&](auto word) { return name.find(word) != name.npos; });
}

/// Whether it is named as weights of any format, or as their index.
bool names_weights(std::string_view given) {
  const std::string name = base::lower_case(given);
  if (ends_in_any(name, {".safetensors", ".hrz", ".ckpt", ".distcp", ".gguf", ".ggml", ".h5",
                         ".keras", ".tflite", ".msgpack", ".ot", ".onnx", ".onnx_data", ".mlmodel",
                         ".mlpackage", ".nemo", ".pdparams"}) ||
      contains_any(name, {".safetensors.", ".bin.index.", ".h5.index.", ".msgpack.index.", ".ckpt.",
                          ".onnx."})) {
    return true;
  }
  // These suffixes also serve for a trainer's state, a vocabulary and much else.
  return ends_in_any(name, {".bin", ".pt", ".pth", ".pb", ".npz"}) &&
         contains_any(name, {"model", "weights", "consolidated", "checkpoint"});
}

/// The stem under which a library would load this file from a folder, if any would.
std::optional<std::string_view> library_stem(std::string_view name) {
  const auto is_of = [&](std::string_view stem, Words suffixes) {
    const bool has_stem = name.starts_with(stem) && name.find_first_of(".-") == stem.size();
    return has_stem && contains_any(name, suffixes);
  };
  for (const std::string_view stem : {tensors::diffusers_stem, tensors::peft_stem}) {
    if (is_of(stem, {".safetensors", ".bin"})) return stem;
  }
  if (is_of(tensors::transformers_stem, {".safetensors"}) || is_of("pytorch_model", {".bin"})) {
    return tensors::transformers_stem;
  }
  return std::nullopt;
}

Component open_component(const fs::path& path, fs::path folder) {
  Model model{path};
  const std::string name = model.files().empty() ? "" : model.files().front().filename();
  return {std::move(folder), std::move(model),
          std::string{library_stem(name).value_or(tensors::transformers_stem)}};
}

std::set<std::string> all_names(const fs::path& folder) {
  std::error_code error;
  std::set<std::string> names;
  for (fs::directory_iterator entry{folder, error}; !error && entry != end(entry);
       entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  if (error) throw base::system_error(error.value(), "list", folder.native());
  return names;
}

class InputWalk {
 public:
  InputWalk(fs::path root, fs::path excluded) : excluded_{std::move(excluded)} {
    input_.root = std::move(root);
  }

  [[nodiscard]] Input run(bool is_pipeline) && {
    if (!is_pipeline) add_component({});
    walk({});
    if (input_.components.empty()) add_component({});  // This says what the folder lacks.
    return std::move(input_);
  }

 private:
  void add_component(const fs::path& folder) {
    const fs::path path = input_.root / folder;
    const Component& added = input_.components.emplace_back(open_component(path, folder));
    for (const fs::path& file : added.model.files()) read_.insert(file.lexically_normal());
    read_.insert(tensors::find_model_files(path).front().lexically_normal());
  }

  void walk(const fs::path& folder) {
    const std::set<std::string> names = all_names(input_.root / folder);
    if (!folder.empty() &&
        std::ranges::any_of(names, [](auto& name) { return library_stem(name).has_value(); })) {
      add_component(folder);
    }
    ancestors_.push_back(fs::canonical(input_.root / folder));
    for (const std::string& name : names) visit(folder, name);
    ancestors_.pop_back();
  }

  void visit(const fs::path& folder, const std::string& name) {
    const fs::path entry = folder / name;
    const fs::path path = input_.root / entry;
    std::error_code error;
    if (read_.contains(path.lexically_normal()) || name.starts_with(".headrace-") ||
        fs::equivalent(path, excluded_, error)) {
      return;
    }
    // Git and huggingface_hub keep copies of the weights, and records of them, in these folders.
    if (name == ".git" || name == ".cache" || is_old_weights(folder, name)) {
      return input_.left_out.push_back(entry);
    }
    const fs::file_status status = fs::status(path, error);
    if (error && error.value() != ELOOP) {
      throw base::system_error(error.value(), "follow the link", path.native());
    }
    if (fs::is_directory(status) && !leads_back(fs::canonical(path))) return walk(entry);
    (fs::is_regular_file(status) ? input_.other_files : input_.left_out).push_back(entry);
  }

  /// An adapter that lies beside a model is no old copy of it.
  [[nodiscard]] bool is_old_weights(const fs::path& folder, const std::string& name) const {
    const auto own = std::ranges::find(input_.components, folder, &Component::folder);
    const bool is_extra_adapter = library_stem(name) == tensors::peft_stem &&
                                  own != input_.components.end() && own->stem != tensors::peft_stem;
    return names_weights(name) && !is_extra_adapter;
  }

  [[nodiscard]] bool leads_back(const fs::path& folder) const {
    return std::ranges::any_of(ancestors_, [&](auto& above) { return lies_in(above, folder); });
  }

  fs::path excluded_;
  Input input_;
  std::set<fs::path> read_;          // The components' own files.
  std::vector<fs::path> ancestors_;  // The folders that the walk is in.
};

}  // namespace

bool lies_in(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

void require_all_tensors(const Model& model, std::string_view prefix) {
  const std::string key =
      std::string{prefix} + (prefix.empty() || prefix.ends_with('.') ? "" : ".");
  const auto is_taken = [&](const tensors::Omission& omission) {
    const std::string name = omission.name + ".";
    return name.starts_with(key) || key.starts_with(name);
  };
  const tensors::Catalog& catalog = tensors::catalog_of(model);
  for (const tensors::Omission& omission : catalog.omissions) {
    if (omission.is_array && is_taken(omission)) throw Error{omission.reason};
  }
  // A foreign object may hold weights in another form, such as a NumPy array.
  if (const auto object = std::ranges::find_if(catalog.objects, is_taken);
      object != catalog.objects.end()) {
    if (catalog.tensors.empty()) throw Error{object->reason};
    warn("foreign objects are left out: " + object->reason.cause);
  }
  if (prefix.empty() || catalog.omissions.empty()) warn(model.warning());
}

Input open_input(const fs::path& given, const fs::path& excluded) {
  const fs::path path = storage::without_file_scheme(given);
  if (std::error_code ignored; !fs::is_directory(path, ignored)) {
    Input input;
    input.components.push_back(open_component(path, {}));
    return input;
  }
  if (tensors::has_entry(path, "model_index.json")) return InputWalk{path, excluded}.run(true);
  // In a repository of the Hugging Face cache, the model's folder is one of the snapshots.
  return InputWalk{tensors::find_model_files(path).front().parent_path(), excluded}.run(false);
}

}  // namespace headrace::cli::convert
