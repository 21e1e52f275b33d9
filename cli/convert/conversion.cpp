#include "convert/conversion.hpp"

#include <unistd.h>

#include <algorithm>
#include <optional>
#include <utility>

#include <fmt/core.h>

#include "base/clock.hpp"
#include "base/text.hpp"
#include "base/url.hpp"
#include "convert/input.hpp"
#include "convert/new_folder.hpp"
#include "output.hpp"
#include "platform/mounts.hpp"
#include "storage/local/path.hpp"

namespace headrace::cli::convert {
namespace {

namespace fs = std::filesystem;

Error output_refusal(const fs::path& output, std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = "convert to",
                .path = output,
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

/// Whether OUT is a folder, by the rules of a save.
bool is_folder_output(const fs::path& output) {
  if (std::error_code ignored; fs::is_directory(output, ignored)) return true;
  const fs::path suffix = output.extension();
  if (suffix == tensors::weights_suffix || suffix == tensors::compressed_suffix) return false;
  try {
    if (!output.empty() && tensors::find_save_target(output).is_folder) return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_argument) throw;
  }
  throw output_refusal(output, "it is neither a folder nor named as a safetensors or .hrz file",
                       "End the name in .safetensors or .hrz, or for a folder in a slash");
}

Compression compression_for_file(const fs::path& file, Compression asked) {
  const bool is_compressed = file.extension() == tensors::compressed_suffix;
  if (asked == Compression::none) return is_compressed ? Compression::compress : asked;
  if (is_compressed == (asked == Compression::compress)) return asked;
  throw output_refusal(file, "it is named for the other format",
                       is_compressed ? "End the name in .safetensors" : "End the name in .hrz");
}

/// Whether a save to the target could replace or remove the file.
bool would_replace(const tensors::SaveTarget& target, const fs::path& file) {
  std::error_code ignored;
  if (fs::equivalent(file, target.path, ignored)) return true;
  if (!target.weights) return false;
  const tensors::WeightsPlace& place = *target.weights;
  const auto is_among_weights = [&](const fs::path& path) {
    if (!fs::equivalent(path.parent_path(), place.folder, ignored)) return false;
    const std::string name = path.filename();
    const auto is_shard_of = [&](const tensors::WeightsPlace& each) {
      return std::ranges::count(tensors::shards_named_by(each.folder / each.index_name()), name) >
             0;
    };
    return (name.starts_with(place.stem) && tensors::parse_model_name(name)) ||
           is_shard_of(place) || is_shard_of(place.in_other_format());
  };
  return is_among_weights(fs::absolute(file, ignored)) ||
         is_among_weights(fs::canonical(file, ignored));
}

/// A model in `folder` that a save of the file `name` would leave there, and that would then load
/// in its place or beside it.
std::optional<std::string> rival_of(const std::string& name, const fs::path& folder) {
  if (tensors::find_save_target(folder / name).weights) return std::nullopt;
  std::vector<std::string> rivals{tensors::name_in(Format::safetensors, name),
                                  tensors::name_in(Format::hrz, name)};
  std::erase(rivals, name);
  // An adapter may lie beside the model that it adapts.
  if (fs::path{name}.stem() != tensors::peft_stem) {
    const auto add = [&](std::string_view usual) { rivals.emplace_back(usual); };
    std::ranges::for_each(tensors::usual_names, add);
    std::ranges::for_each(tensors::usual_pytorch_names, add);
  }
  const auto rival = std::ranges::find_if(
      rivals, [&](const std::string& each) { return tensors::has_entry(folder, each); });
  return rival == rivals.end() ? std::nullopt : std::optional{*rival};
}

/// Throws for a broken link, behind which no folder can be made.
fs::path canonical_folder(const fs::path& output) {
  fs::path folder = fs::weakly_canonical(fs::absolute(output));
  if (!folder.has_filename()) folder = folder.parent_path();
  for (fs::path path = folder; path.has_relative_path(); path = path.parent_path()) {
    if (!fs::is_symlink(path)) continue;
    throw output_refusal(output, base::quote(path.native()) + " is a link that leads nowhere",
                         "Make the folder that it names, or remove the link");
  }
  return folder;
}

/// Only a missing or empty folder can be replaced by a rename. A mount point cannot, and the
/// working folder would be left deleted under the user's shell.
bool can_be_renamed_over(const fs::path& folder) {
  if (std::error_code ignored; !fs::exists(folder, ignored)) return true;
  return fs::is_empty(folder) && platform::mount_id(folder) == platform::mount_id(folder / "..") &&
         !fs::equivalent(folder, ".") && ::access(folder.parent_path().c_str(), W_OK) == 0;
}

class Conversion {
 public:
  Conversion(const std::string& input, const std::string& output, const Changes& changes,
             Compression compression)
      : output_{storage::local_path(output)},
        folder_{is_folder_output(output_) ? canonical_folder(output_) : fs::path{}},
        summary_{output_,
                 folder_.empty() ? compression_for_file(output_, compression) : compression},
        format_{summary_.compression == Compression::compress ? Format::hrz : Format::safetensors} {
    open(input, changes);
    for (const Component& component : input_.components) {
      weights_.push_back(keeps_files_ ? NewWeights{component.model}
                                      : NewWeights{component.model, changes});
      for (const TensorInfo& tensor : weights_.back().tensors()) summary_.bytes += tensor.bytes;
      summary_.tensors += weights_.back().tensors().size();
    }
    if (changes.dtype && !folder_.empty() &&
        std::ranges::count(input_.others.files, "config.json", &InputFile::entry) > 0) {
      summary_.notes.emplace_back(
          "config.json is unchanged, so transformers loads in the type named there");
    }
  }

  [[nodiscard]] Summary run() && {
    FileList& others = input_.others;
    const Component& first = input_.components.front();
    const bool has_one_model = input_.components.size() == 1 && !first.entry.has_parent_path();
    if (folder_.empty()) {
      if (!has_one_model) {
        throw output_refusal(output_, "the input has models in subfolders, and this is one file",
                             "Name a folder, or convert the file of one model");
      }
      for (const InputFile& file : others.files) others.left_out.push_back(file.entry);
      replace_weights(output_);
    } else if (can_be_renamed_over(folder_)) {
      write_new_folder();
    } else {
      require_only_weights_to_change(has_one_model);
      replace_weights(output_ / entry_of(first));
    }
    summary_.skipped = {others.left_out.begin(), others.left_out.end()};
    for (const fs::path& entry : others.empty_folders) {
      if (folder_.empty() || !fs::is_directory(folder_ / entry)) summary_.skipped.push_back(entry);
    }
    summary_.seconds = base::seconds_since(start_);
    add_verdict();
    return std::move(summary_);
  }

 private:
  /// Takes the input file by file, if each can come back as it is.
  void open(const fs::path& input, const Changes& changes) {
    if (summary_.compression == Compression::none || changes.any()) {
      input_ = open_input(input, output_);
      difference_ = changes.dtype            ? "--dtype casts the tensors"
                    : changes.max_shard_size ? "--max-shard-size makes new shards"
                                             : "--prefix takes a part of the model";
      return;
    }
    const Format from = format_ == Format::hrz ? Format::safetensors : Format::hrz;
    std::optional<Input> files = open_files_of(from, input, output_);
    keeps_files_ = files && (!folder_.empty() || files->components.size() == 1);
    input_ = keeps_files_ ? std::move(*files) : open_input(input, output_);
    if (files) {
      if (!keeps_files_) difference_ = "the input has several files of weights, and the output one";
      return;
    }
    const Format found = input_.components.front().model.format();
    if (format_ != Format::hrz || found == Format::hrz) {
      throw Error{
          {.code = ErrorCode::invalid_argument,
           .operation = format_ == Format::hrz ? "compress" : "decompress",
           .path = base::without_secrets(input.native()),
           .cause = format_ == Format::hrz ? "it is compressed already" : "it has no .hrz file"}};
    }
    difference_ = fmt::format("the input is of the format {}", to_string(found));
  }

  /// People delete their originals on the strength of this.
  void add_verdict() {
    const std::optional<std::string>& caveat = input_.others.caveat;
    if (summary_.compression == Compression::none) {
      if (caveat) summary_.notes.push_back(*caveat);
      return;
    }
    if (!difference_) difference_ = caveat;
    if (!difference_ && !summary_.skipped.empty()) difference_ = "files were skipped";
    summary_.is_byte_for_byte = !difference_;
    if (!difference_) return;
    summary_.notes.push_back((format_ == Format::hrz
                                  ? "--decompress cannot restore the input byte for byte: "
                                  : "this is not the original byte for byte: ") +
                             *difference_);
  }

  [[nodiscard]] fs::path entry_of(const Component& component) const {
    return tensors::name_in(format_, component.entry.native());
  }

  /// In a folder that stays, only the weights of one model can change in one step.
  void require_only_weights_to_change(bool has_one_model) const {
    const auto refusal = [&](const std::string& what) {
      return output_refusal(
          output_, fmt::format("the folder exists, and {} cannot be put into it in one step", what),
          "Name a new folder");
    };
    if (!has_one_model) {
      throw refusal(keeps_files_ ? "several files of weights" : "the models of subfolders");
    }
    for (const auto& [entry, location] : input_.others.files) {
      if (have_same_content(location, output_ / entry)) continue;
      throw refusal("both the weights and " + base::quote(entry.native()));
    }
    const fs::path name = entry_of(input_.components.front());
    if (const auto rival = rival_of(name, output_)) {
      throw output_refusal(output_,
                           fmt::format("the new {} would not replace the folder's {}",
                                       base::quote(name.native()), base::quote(*rival)),
                           "Name a new folder, or the file to write");
    }
  }

  void replace_weights(const fs::path& path) {
    const tensors::SaveTarget target = tensors::find_save_target(path);
    for (const fs::path& file : input_.components.front().model.files()) {
      if (!would_replace(target, file)) continue;
      throw output_refusal(output_, "that would replace the input " + base::quote(file.native()),
                           "Name a new file or folder");
    }
    save(weights_.front(), target);
  }

  void write_new_folder() {
    const NewFolder folder{folder_};
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      const Component& component = input_.components[i];
      fill(folder, entry_of(component), [&](const fs::path& place) {
        if (!keeps_files_) return save(weights_[i], tensors::find_save_target(place));
        save(weights_[i], {.path = place, .format = format_});
        copy_permissions(component.location, place);
      });
    }
    for (const InputFile& file : input_.others.files) {
      status_.show("Copying " + base::printable(file.entry.native()));
      fill(folder, file.entry, [&](const fs::path& place) {
        copy_content(file.location, place);
        if (keeps_files_ && !have_same_content(file.location, place)) {
          throw mismatch_error(place, "its content");
        }
        copy_permissions(file.location, place);
      });
      summary_.copied.push_back(file.entry);
    }
    for (const fs::path& entry : input_.others.empty_folders)
      fs::create_directory(folder.place_of(entry));
    folder.commit();
  }

  /// An error names the entry's place in the output, since the hidden one would mean nothing.
  void fill(const NewFolder& folder, const fs::path& entry, const auto& write) const {
    const fs::path place = folder.place_of(entry);
    try {
      write(place);
    } catch (const Error& error) {
      ErrorDetails details = error.details();
      if (!lies_in(details.path, place.parent_path())) throw;
      details.path = output_ / (details.path == place ? entry : entry.parent_path());
      throw Error{std::move(details)};
    }
  }

  void save(const NewWeights& weights, const tensors::SaveTarget& target) {
    const std::uint64_t earlier = done_bytes_;
    const NewWeights::Saved saved = weights.save(target, [&](std::uint64_t bytes) {
      done_bytes_ = earlier + bytes;
      status_.show({done_bytes_, summary_.bytes}, base::seconds_since(start_));
    });
    summary_.weight_files += saved.files;
    summary_.stored_bytes += saved.stored_bytes;
  }

  base::Clock::time_point start_ = base::Clock::now();
  fs::path output_;
  fs::path folder_;  // The output, canonical. Empty if that is a file.
  Summary summary_;
  Format format_;
  Input input_;
  bool keeps_files_ = false;
  std::optional<std::string> difference_;  // Why the result is not byte for byte.
  std::vector<NewWeights> weights_;        // For each component.
  std::uint64_t done_bytes_ = 0;
  StatusLine status_;
};

}  // namespace

Summary convert(const std::string& input, const std::string& output, const Changes& changes,
                Compression compression) {
  return Conversion{input, output, changes, compression}.run();
}

}  // namespace headrace::cli::convert
