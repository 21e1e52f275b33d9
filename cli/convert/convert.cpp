// `headrace convert`: decides where the new weights and the other files go, and reports.

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/clock.hpp"
#include "base/text.hpp"
#include "command.hpp"
#include "convert/input.hpp"
#include "convert/new_folder.hpp"
#include "convert/weights.hpp"
#include "output.hpp"
#include "storage/local/path.hpp"
#include "tensors/dtype_table.hpp"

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
  if (output.extension() == tensors::weights_suffix) return false;
  try {
    if (!output.empty() && tensors::find_save_target(output).is_folder) return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_argument) throw;
  }
  throw output_refusal(output, "it is neither a folder nor named as a safetensors file",
                       "End the name in .safetensors, or for a folder in a slash");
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
    return (name.starts_with(place.stem) && name.ends_with(tensors::weights_suffix)) ||
           std::ranges::count(tensors::shards_named_by(place.folder / place.index_name()), name) >
               0;
  };
  return is_among_weights(fs::absolute(file, ignored)) ||
         is_among_weights(fs::canonical(file, ignored));
}

bool have_same_content(const fs::path& one, const fs::path& other) {
  std::error_code error;
  if (fs::equivalent(one, other, error)) return true;
  if (fs::file_size(one, error) != fs::file_size(other, error) || error) return false;
  std::ifstream first{one, std::ios::binary};
  std::ifstream second{other, std::ios::binary};
  using Bytes = std::istreambuf_iterator<char>;
  return first && second && std::equal(Bytes{first}, Bytes{}, Bytes{second}, Bytes{});
}

/// Only a missing or empty folder can be replaced by a rename. A mount point cannot, and the
/// working folder would be left deleted under the user's shell.
bool can_be_renamed_over(const fs::path& folder) {
  struct statx status{};
  if (::statx(AT_FDCWD, folder.c_str(), 0, STATX_TYPE, &status) != 0) return true;
  return fs::is_empty(folder) && (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) == 0 &&
         !fs::equivalent(folder, ".") && ::access(folder.parent_path().c_str(), W_OK) == 0;
}

std::vector<std::string> as_strings(const std::vector<fs::path>& paths) {
  return {paths.begin(), paths.end()};
}

/// One run of the command.
class Conversion {
 public:
  Conversion(const std::string& input, const std::string& output, const Changes& changes)
      : output_{storage::local_path(output)},
        is_folder_{is_folder_output(output_)},
        input_{open_input(input, output_)} {
    for (const Component& component : input_.components) {
      for (const TensorInfo& tensor : weights_.emplace_back(component.model, changes).tensors()) {
        total_bytes_ += tensor.bytes;
        ++tensor_count_;
      }
    }
    if (changes.dtype && std::ranges::count(input_.other_files, "config.json") > 0 && is_folder_) {
      notes_.emplace_back(
          "config.json is unchanged, so transformers loads in the type named there");
    }
    if (input_.root.empty() &&
        storage::without_file_scheme(input).native().find("://") != std::string::npos) {
      notes_.emplace_back("only the weights were fetched, and no files beside them");
    }
  }

  void run() {
    StatusLine status;
    const bool has_one_model =
        input_.components.size() == 1 && input_.components.front().folder.empty();
    if (!is_folder_) {
      if (!has_one_model) {
        throw output_refusal(output_, "the input has models in subfolders, and this is one file",
                             "Name a folder, or convert the file of one model");
      }
      std::ranges::move(input_.other_files, std::back_inserter(input_.left_out));
      input_.other_files.clear();
      replace_weights(output_, status);
    } else if (const fs::path folder = canonical_output(); can_be_renamed_over(folder)) {
      write_new_folder(folder, status);
    } else {
      require_only_weights_to_change(has_one_model);
      input_.other_files.clear();
      replace_weights(output_ / weights_entry(input_.components.front()), status);
    }
    seconds_ = base::seconds_since(start_);
  }

  void print_for_people() const {
    fmt::print("Wrote {} in {} and {} to {}\n", base::format_size(total_bytes_),
               format_count(tensor_count_, "tensor"), format_count(file_count_, "file"),
               base::quote(output_.native()));
    fmt::print("  speed   {} ({})\n", format_speed(static_cast<double>(total_bytes_) / seconds_),
               base::format_time(seconds_));
    if (!input_.other_files.empty()) {
      fmt::print("  copied  {}\n", format_count(input_.other_files.size(), "other file"));
    }
    for (const fs::path& path : input_.left_out) {
      fmt::print("  skipped {}\n", base::printable(path.native()));
    }
    print_notes(notes_);
  }

  void print_for_programs() const {
    print_json({{"bytes", total_bytes_},
                {"seconds", seconds_},
                {"tensors", tensor_count_},
                {"weight_files", file_count_},
                {"copied", as_strings(input_.other_files)},
                {"skipped", as_strings(input_.left_out)},
                {"notes", notes_}});
  }

 private:
  [[nodiscard]] static fs::path weights_entry(const Component& component) {
    return component.folder / (component.stem + std::string{tensors::weights_suffix});
  }

  [[nodiscard]] fs::path canonical_output() const {
    const fs::path folder = fs::weakly_canonical(fs::absolute(output_));
    return folder.has_filename() ? folder : folder.parent_path();
  }

  /// In a folder that stays, only the weights of one model can change in one step.
  void require_only_weights_to_change(bool has_one_model) const {
    const auto is_there = [&](const fs::path& entry) {
      return have_same_content(input_.root / entry, output_ / entry);
    };
    const auto missing = std::ranges::find_if_not(input_.other_files, is_there);
    if (has_one_model && missing == input_.other_files.end()) return;
    throw output_refusal(
        output_,
        fmt::format("the folder exists, and {} cannot be put into it in one step",
                    has_one_model ? "both the weights and " + base::quote(missing->native())
                                  : "the models of subfolders"),
        "Name a new folder");
  }

  void replace_weights(const fs::path& path, StatusLine& status) {
    const tensors::SaveTarget target = tensors::find_save_target(path);
    for (const fs::path& file : input_.components.front().model.files()) {
      if (!would_replace(target, file)) continue;
      throw output_refusal(output_, "that would replace the input " + base::quote(file.native()),
                           "Name a new file or folder");
    }
    save(weights_.front(), target, status);
  }

  void write_new_folder(const fs::path& path, StatusLine& status) {
    const NewFolder folder{path};
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      const fs::path entry = weights_entry(input_.components[i]);
      const fs::path place = folder.place_of(entry);
      try {
        save(weights_[i], tensors::find_save_target(place), status);
      } catch (const Error& error) {
        ErrorDetails details = error.details();
        if (!lies_in(details.path, place.parent_path())) throw;
        details.path = output_ / entry.parent_path();  // The hidden place would mean nothing.
        throw Error{std::move(details)};
      }
    }
    for (const fs::path& entry : input_.other_files) {
      status.show("Copying " + base::printable(entry.native()));
      folder.copy(input_.root / entry, entry);
    }
    folder.commit();
  }

  void save(const NewWeights& weights, const tensors::SaveTarget& target, StatusLine& status) {
    const std::uint64_t earlier = written_bytes_;
    file_count_ += weights.save(target, [&](Progress progress) {
      written_bytes_ = earlier + progress.bytes;
      status.show({written_bytes_, total_bytes_}, base::seconds_since(start_));
    });
  }

  base::Clock::time_point start_ = base::Clock::now();
  fs::path output_;
  bool is_folder_;
  Input input_;
  std::vector<NewWeights> weights_;  // For each component.
  std::uint64_t total_bytes_ = 0;
  std::uint64_t written_bytes_ = 0;
  std::size_t tensor_count_ = 0;
  std::size_t file_count_ = 0;
  double seconds_ = 0;
  std::vector<std::string> notes_;
};

class Convert final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("convert", "Rewrite a model as safetensors, resharded or cast",
               "  headrace convert llama/ llama-bf16/ --dtype bfloat16 --max-shard-size 5GB\n"
               "  headrace convert last.ckpt weights.safetensors --prefix state_dict");
    flags.details =
        "From a folder, the models in subfolders are converted too, and all other files are "
        "copied,\n"
        "except other weights, .git and .cache. Links are followed.\n"
        "OUT changes in one step or not at all. In a folder that has files, only the weights are\n"
        "replaced, and it must hold the other files already. The input is never replaced.\n";
    flags.required("IN", input_, "A model's file or folder, a diffusers pipeline, or a URL");
    flags.required("OUT", output_, "A folder, or a .safetensors file");
    flags.option("--dtype", "TYPE",
                 "Cast the floats, or for an integer type the integers. An overflow is an error",
                 [this](const std::string& name) { changes_.dtype = parse_dtype(name); });
    flags.size("--max-shard-size", changes_.max_shard_size,
               "The most bytes of tensors in one file (default: no limit)");
    flags.option("--prefix", "KEY", "Take only the tensors below this key, and strip it",
                 [this](const std::string& key) { changes_.prefix = key; });
    flags.json(json_);
  }

  void check() override {
    if (changes_.max_shard_size == 0U) throw usage_error("--max-shard-size must be more than 0");
    if (changes_.dtype && tensors::family_of(*changes_.dtype) == tensors::Family::none) {
      throw usage_error(
          fmt::format("--dtype cannot cast a model to {}", to_string(*changes_.dtype)));
    }
  }

  [[nodiscard]] int run() const override {
    Conversion conversion{input_, output_, changes_};
    conversion.run();
    json_ ? conversion.print_for_programs() : conversion.print_for_people();
    return done;
  }

 private:
  std::string input_;
  std::string output_;
  Changes changes_;
  bool json_ = false;
};

}  // namespace
}  // namespace headrace::cli::convert

std::unique_ptr<headrace::cli::Command> headrace::cli::convert_command() {
  return std::make_unique<convert::Convert>();
}
