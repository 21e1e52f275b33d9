#include "convert/input.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <string_view>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "base/text.hpp"
#include "base/url.hpp"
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
      contains_any(name, {".safetensors.", ".hrz.", ".bin.index.", ".h5.index.", ".msgpack.index.",
                          ".ckpt.", ".onnx."})) {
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
    if (is_of(stem, {".safetensors", ".hrz", ".bin"})) return stem;
  }
  if (is_of(tensors::transformers_stem, {".safetensors", ".hrz"}) ||
      is_of("pytorch_model", {".bin"})) {
    return tensors::transformers_stem;
  }
  return std::nullopt;
}

Component open_component(const fs::path& path, const fs::path& folder) {
  Model model{path};
  const std::string name = model.files().empty() ? "" : model.files().front().filename();
  const std::string stem{library_stem(name).value_or(tensors::transformers_stem)};
  return {folder / (stem + std::string{tensors::weights_suffix}), std::move(model), path};
}

/// Some formats' weights are folders.
std::optional<fs::path> weights_folder_around(const fs::path& entry) {
  fs::path above;
  for (const fs::path& name : entry.parent_path()) {
    above /= name;
    if (names_weights(name.native())) return above;
  }
  return std::nullopt;
}

/// The locations of one folder's files, by name.
using FolderFiles = std::map<std::string, fs::path>;

/// Sorts the files of a folder into models, other files and old weights.
class InputSorter {
 public:
  explicit InputSorter(FileList list) : input_{.others = std::move(list)} {
    input_.others.empty_folders.clear();
    for (InputFile& file : std::exchange(input_.others.files, {})) {
      if (const auto weights = weights_folder_around(file.entry)) {
        leave_out(*weights);
      } else {
        folders_[file.entry.parent_path()][file.entry.filename()] = std::move(file.location);
      }
    }
  }

  [[nodiscard]] Input run() && {
    const bool is_pipeline = folders_[{}].contains("model_index.json");
    const auto is_of_library = [](const auto& file) {
      return library_stem(file.first).has_value();
    };
    for (const auto& [folder, files] : folders_) {
      const bool has_model =
          folder.empty() ? !is_pipeline : std::ranges::any_of(files, is_of_library);
      if (has_model) add_component(folder, files);
      const bool may_have_extra_adapter =
          has_model && input_.components.back().entry.stem() != tensors::peft_stem;
      for (const auto& [name, location] : files) {
        add_file({folder / name, location}, may_have_extra_adapter);
      }
    }
    if (input_.components.empty()) add_component({}, {});  // This says what the folder lacks.
    return std::move(input_);
  }

 private:
  void add_component(const fs::path& folder, const FolderFiles& files) {
    const fs::path path = folder.empty() ? input_.others.root : input_.others.root / folder;
    input_.components.push_back(open_component(path, folder));
    std::set<std::string> names;
    for (const auto& [name, location] : files) {
      if (!name.starts_with('.')) names.insert(name);
    }
    const bool is_local = !base::is_url(path.native());
    if (const Model& model = input_.components.back().model;
        is_local && model.format() == Format::pytorch) {
      for (const fs::path& file : model.files()) read_.insert(folder / file.filename());
    }
    for (const fs::path& head :
         is_local ? tensors::find_model_files(path) : tensors::find_model_among(path, names)) {
      read_.insert(folder / head.filename());
      if (head.extension() != ".json" || !files.contains(head.filename())) continue;
      for (const std::string& shard : tensors::shards_named_by(files.at(head.filename()))) {
        read_.insert((folder / shard).lexically_normal());
      }
    }
  }

  /// An adapter that lies beside a model is no old copy of it.
  void add_file(InputFile file, bool may_be_extra_adapter) {
    if (read_.contains(file.entry)) return;
    const std::string name = file.entry.filename();
    const bool is_extra_adapter = may_be_extra_adapter && library_stem(name) == tensors::peft_stem;
    if (names_weights(name) && !is_extra_adapter) return leave_out(file.entry);
    require_present(file);
    input_.others.files.push_back(std::move(file));
  }

  void leave_out(const fs::path& entry) {
    std::vector<fs::path>& left_out = input_.others.left_out;
    if (left_out.empty() || left_out.back() != entry) left_out.push_back(entry);
  }

  Input input_;
  std::map<fs::path, FolderFiles> folders_;
  std::set<fs::path> read_;  // The components' own files.
};

/// Hidden files are no part of a model, whatever their names.
std::optional<tensors::ModelName> model_name_of(const fs::path& entry) {
  const auto is_hidden = [](const fs::path& name) {
    return name.native().starts_with('.') && name != ".";
  };
  if (std::ranges::any_of(entry, is_hidden)) return std::nullopt;
  return tensors::parse_model_name(entry.filename().native());
}

Error conversion_refusal(const InputFile& file, std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "convert",
                .path = base::without_secrets(file.location.native()),
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

void require_renamable_shards(const InputFile& index, Format from) {
  for (const std::string& shard : tensors::Listing{index.location}.as_index().shards) {
    if (const auto name = model_name_of(shard); name && name->format == from) continue;
    throw conversion_refusal(index,
                             fmt::format("it names the shard {}, which is hidden or lacks the "
                                         "suffix .{}",
                                         base::quote(shard), to_string(from)),
                             "Give --max-shard-size, to write new shards");
  }
}

/// This is no error, since a download of some files often brings the index of another variant.
void warn_of_missing_shard(const InputFile& index, std::span<const InputFile> files) {
  for (const std::string& shard : tensors::shards_named_by(index.location)) {
    const fs::path entry = (index.entry.parent_path() / shard).lexically_normal();
    const auto is_it = [&](const InputFile& file) {
      return file.entry.lexically_normal() == entry;
    };
    if (std::ranges::any_of(files, is_it)) continue;
    return warn(fmt::format("the model is incomplete: {} is missing, though {} names it",
                            base::quote(entry.native()), base::quote(index.entry.native())));
  }
}

/// A single file and an index stand for the same model, and in one format the former would win.
void require_one_format(std::span<const InputFile> files) {
  std::map<std::tuple<fs::path, std::string, std::uint64_t, std::uint64_t>, Format> formats;
  for (const InputFile& file : files) {
    const auto name = model_name_of(file.entry);
    if (!name) continue;
    const std::tuple part{file.entry.parent_path(), name->model, name->number, name->count};
    if (formats.try_emplace(part, name->format).first->second == name->format) continue;
    throw conversion_refusal(file, "the folder has its model in both formats",
                             "Move the one that is stale away");
  }
}

Component open_file_of(Format from, const InputFile& file, std::size_t file_count) {
  Model model{file.location};
  if (model.format() != from || model.files().size() != 1) {
    throw conversion_refusal(file, fmt::format("it is no {} file", to_string(from)),
                             "Rename it, or move it away");
  }
  tensors::catalog_of(model).sources.front()->set_group_size(file_count);
  return {tensors::name_in(Format::safetensors, file.entry.native()), std::move(model),
          file.location};
}

}  // namespace

void require_all_tensors(const Model& model, std::string_view prefix) {
  const auto is_taken = [&](const tensors::Omission& omission) {
    return tensors::is_reached_by(prefix, omission.name);
  };
  const tensors::Catalog& catalog = tensors::catalog_of(model);
  for (const tensors::Omission& omission : catalog.omissions) {
    if (omission.is_array && is_taken(omission)) throw Error{omission.reason};
  }
  // A foreign object may hold weights in another form.
  if (const auto object = std::ranges::find_if(catalog.objects, is_taken);
      object != catalog.objects.end()) {
    if (catalog.tensors.empty()) throw Error{object->reason};
    warn("foreign objects are left out: " + object->reason.cause);
  }
  warn(tensors::warning_for(catalog, prefix));
}

Input open_input(const fs::path& given, const fs::path& excluded) {
  const fs::path path = storage::without_file_scheme(given);
  // A folder that is no model's is refused before the walk, since it may be huge.
  if (!tensors::has_entry(path, "model_index.json")) std::ignore = tensors::find_model_files(path);
  if (auto list = list_folder(path, excluded, RecordFolders::leave_out)) {
    return InputSorter{std::move(*list)}.run();
  }
  Input input{{open_component(path, {})}};
  if (base::parse_url(path.native())) input.others.caveat = list_model(path).caveat;
  return input;
}

std::optional<Input> open_files_of(Format from, const fs::path& given, const fs::path& excluded) {
  const fs::path path = storage::without_file_scheme(given);
  std::optional<FileList> list = list_folder(path, excluded, RecordFolders::list);
  if (!list) {
    list = list_model(path);
    // A file that is named by itself goes by its content.
    InputFile& head = list->files.front();
    if (list->files.size() == 1) {
      if (Model{head.location}.format() != from) return std::nullopt;
      if (!model_name_of(head.entry)) head.entry = tensors::single_name;
      head.entry = tensors::name_in(from, head.entry.native());
    }
  }
  const Format to = from == Format::hrz ? Format::safetensors : Format::hrz;
  Input input{.others = std::move(*list)};
  const std::vector<InputFile> files = std::exchange(input.others.files, {});
  require_one_format(files);
  for (const InputFile& file : files) {
    require_present(file);
    const auto name = model_name_of(file.entry);
    if (name && name->format == from && name->role != tensors::ModelName::Role::index) {
      input.components.push_back(open_file_of(from, file, files.size()));
    } else if (name && name->format == from) {
      require_renamable_shards(file, from);
      warn_of_missing_shard(file, files);
      input.others.files.push_back({tensors::name_in(to, file.entry.native()), file.location});
    } else if (base::is_hub_url(input.others.root.native()) && !name &&
               (names_weights(file.entry.filename().native()) ||
                weights_folder_around(file.entry))) {
      input.others.left_out.push_back(file.entry);  // Other formats are not worth a download.
    } else {
      if (name && to == Format::hrz) {
        input.others.caveat = base::quote(file.entry.native()) + " was compressed already";
      }
      input.others.files.push_back(file);
    }
  }
  if (input.components.empty()) return std::nullopt;
  return input;
}

}  // namespace headrace::cli::convert
