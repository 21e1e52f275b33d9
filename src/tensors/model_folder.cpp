#include "tensors/model_folder.hpp"

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <set>
#include <string>

#include <fmt/core.h>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/url.hpp"
#include "tensors/formats/entry.hpp"
#include "tensors/formats/identify.hpp"

namespace headrace::tensors {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr std::string_view index_suffix = ".safetensors.index.json";

Names visible_names(const fs::path& folder) {
  std::error_code error;
  Names names;
  for (fs::directory_iterator entry{folder, error}; !error && entry != end(entry);
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with('.')) names.insert(name);
  }
  if (error) throw base::system_error(error.value(), "list", folder.native());
  return names;
}

/// Whether a stem ends like "model-00001-of-00004".
bool is_of_shard(std::string_view stem) {
  const std::size_t at = stem.rfind("-of-");
  const auto is_digit = [](char letter) { return letter >= '0' && letter <= '9'; };
  return at != std::string_view::npos && at > 0 && at + 4 < stem.size() && is_digit(stem[at - 1]) &&
         is_digit(stem[at + 4]);
}

/// The stems of the models among some names. A variant such as "model.fp16" yields to its "model".
Names model_stems(const Names& names) {
  Names stems;
  for (const std::string& name : names) {
    for (const std::string_view suffix : {weights_suffix, index_suffix}) {
      if (!name.ends_with(suffix)) continue;
      const std::string stem = name.substr(0, name.size() - suffix.size());
      if (!is_of_shard(stem)) stems.insert(stem);
    }
  }
  std::erase_if(stems, [&](const std::string& stem) {
    return stem.find('.') != std::string::npos && stems.contains(stem.substr(0, stem.rfind('.')));
  });
  return stems;
}

/// In a repository's folder of the Hugging Face cache: the snapshot of its main branch.
std::optional<fs::path> main_snapshot(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_regular_file(folder / "refs/main", ignored)) return std::nullopt;
  std::string revision;
  std::ifstream reference{folder / "refs/main"};
  reference.width(256);
  reference >> revision;
  const fs::path snapshot = folder / "snapshots" / revision;
  const bool is_name = !revision.empty() && revision.find_first_of("/.") == std::string::npos;
  return is_name && fs::is_directory(snapshot, ignored) ? std::optional{snapshot} : std::nullopt;
}

Error no_model(const fs::path& folder, const Names& names) {
  const auto first_with = [&](std::initializer_list<std::string_view> suffixes) {
    return std::ranges::find_if(names, [&](const std::string& name) {
      return std::ranges::any_of(suffixes, [&](auto suffix) { return name.ends_with(suffix); });
    });
  };
  ErrorDetails details{.code = ErrorCode::not_found,
                       .operation = "load",
                       .path = folder,
                       .cause = "the folder holds no safetensors model",
                       .hint = "Name a model's folder, or a .safetensors, .npy or .npz file",
                       .system_error = ENOENT};
  if (const auto shard = first_with({weights_suffix}); shard != names.end()) {
    details.cause =
        fmt::format("it holds shards such as {}, but no {}", base::quote(*shard), index_name);
    details.hint = "Download the index too";
  } else if (const auto pickle =
                 first_with({"model.bin", ".bin.index.json", ".pt", ".pth", ".ckpt"});
             pickle != names.end()) {
    return format_error(
        folder.native(),
        fmt::format("its weights, in {}, are {}", base::quote(*pickle), pickle_danger),
        pickle_hint);
  }
  return Error{std::move(details)};
}

fs::path find_in_folder(const fs::path& folder) {
  for (const std::string_view name : {single_name, index_name}) {
    if (has_entry(folder, name)) return folder / name;
  }
  if (const auto snapshot = main_snapshot(folder)) return find_in_folder(*snapshot);
  const Names names = visible_names(folder);
  const Names stems = model_stems(names);
  if (stems.empty()) throw no_model(folder, names);
  if (stems.size() > 1) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "load",
                 .path = folder,
                 .cause = fmt::format("it holds {} models, such as {} and {}", stems.size(),
                                      base::quote(*stems.begin()), base::quote(*stems.rbegin())),
                 .hint = "Name the file or the index that you mean"}};
  }
  const std::string single = *stems.begin() + std::string{weights_suffix};
  return folder / (names.contains(single) ? single : *stems.begin() + std::string{index_suffix});
}

}  // namespace

bool has_entry(const fs::path& folder, std::string_view name) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(folder / name, ignored));
}

fs::path find_model(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return find_in_folder(path);
  // A save to this path may have made shards instead.
  const fs::path index = path.native() + ".index.json";
  return !fs::exists(path, ignored) && fs::exists(index, ignored) ? index : path;
}

bool names_model(const std::filesystem::path& path) {
  constexpr std::array suffixes{".safetensors", ".index.json", ".npy", ".npz"};
  const auto url = base::parse_url(path.native());
  const std::string name = base::lower_case(url ? url->path : path.native());
  std::error_code ignored;
  return (url ? url->is_folder() : std::filesystem::is_directory(path, ignored)) ||
         std::ranges::any_of(suffixes, [&](auto suffix) { return name.ends_with(suffix); });
}

}  // namespace headrace::tensors
