#include "command.hpp"

#include <algorithm>
#include <filesystem>

#include <fmt/core.h>

#include "base/text.hpp"
#include "output.hpp"
#include "storage/local/path.hpp"
#include "verify/models.hpp"
#include "verify/result.hpp"
#include "verify/routes.hpp"

namespace headrace::cli::verify {
namespace {

constexpr const char* where_checksums_are =
    "Checksums are in what Headrace saved, in .npz files and in PyTorch's zip files";

class Verify final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("verify", "Check a model's checksums, or test reads and writes in a folder",
               "  headrace verify /mnt/nvme\n  headrace verify /mnt/nvme --raw --route gds\n"
               "  headrace verify llama/ --cache bypass");
    flags.details =
        "A tensor or a model without checksums is skipped, and it is an error if\n"
        "everything is. Links are followed, and hidden names are ignored. With --size, no\n"
        "models are looked for below the folder. --route fails if that route cannot be\n"
        "used.\n";
    flags.required("PATH", path_,
                   "A model (file, folder or URL), a folder of models, or a folder to test");
    flags.toggle("--raw", raw_, "Test reads and writes in the folder, even if it holds models");
    flags.size("--size", size_, "The largest test transfer (default: 8MiB)");
    shared_.declare(flags);
  }

  void check() override {
    if (size_ && (*size_ < 4 * base::kib || *size_ > 4 * base::gib)) {
      throw usage_error("--size must be from 4KiB to 4GiB");
    }
    if (path_.empty()) throw usage_error("PATH is empty");
    path_ = storage::without_file_scheme(path_);
    std::error_code ignored;
    if (size_ && is_model() && std::filesystem::exists(path_, ignored)) {
      throw usage_error(
          "--size is for testing a folder, but this is a model; add --raw to test its folder");
    }
  }

  [[nodiscard]] int run() const override { return print_checks(check_path(), shared_.json); }

 private:
  [[nodiscard]] bool is_folder() const {
    std::error_code ignored;
    return std::filesystem::is_directory(path_, ignored);
  }

  [[nodiscard]] bool is_model() const { return !raw_ && (!is_folder() || holds_model(path_)); }

  [[nodiscard]] CheckReport check_path() const {
    if (!raw_ && !size_ && is_folder()) {
      const FoundModels found = find_models_below(path_);
      const bool is_one_model = found.paths.size() + found.findings.size() == 1 && is_model();
      if (found.count() > 0 && !is_one_model) return check_models(found);
    }
    return is_model() ? check_model() : check_folder();
  }

  /// A run that could check nothing must not pass.
  [[nodiscard]] Error nothing_checked(std::string cause, std::string hint) const {
    return Error{{.code = ErrorCode::unsupported,
                  .operation = "verify",
                  .path = path_,
                  .cause = std::move(cause),
                  .hint = std::move(hint)}};
  }

  [[nodiscard]] CheckReport check_folder() const {
    CheckReport checks{.subject = "the routes of " + base::quote(path_),
                       .kind = "directory",
                       .target = choose_target(shared_.device),
                       .results = {}};
    checks.results = check_routes(path_, checks.target.device, size_.value_or(8 * base::mib),
                                  Engine{shared_.engine});
    if (checks.count(Status::skipped) < checks.results.size()) return checks;
    throw nothing_checked(
        fmt::format("the route {} cannot be used: {}", to_string(shared_.engine.route),
                    checks.results.empty() ? "it does not work with this --cache"
                                           : checks.results.front().detail),
        "Leave out --route");
  }

  [[nodiscard]] CheckReport check_model() const {
    const Model model{path_, Engine{shared_.engine}};
    if (std::ranges::none_of(model.tensors(), &TensorInfo::has_checksum)) {
      throw nothing_checked("it has no stored checksums", where_checksums_are);
    }
    CheckReport checks{
        .subject = fmt::format("{} of {}", format_count(model.tensors().size(), "tensor"),
                               base::quote(path_)),
        .kind = "model",
        .target = choose_target(shared_.device),
        .results = {},
        .lists_only_failures = true};
    checks.results = check_checksums(model, checks.target.device, "Checking");
    if (const auto count = std::ranges::count(model.tensors(), false, &TensorInfo::has_checksum)) {
      checks.target.notes.push_back(
          fmt::format("no checksum is stored for {}",
                      format_count(static_cast<std::uint64_t>(count), "tensor")));
    }
    warn(model.warning());
    return checks;
  }

  [[nodiscard]] CheckReport check_models(const FoundModels& found) const {
    CheckReport checks{.subject = fmt::format("{} in {}", format_count(found.count(), "model"),
                                              base::quote(path_)),
                       .kind = "models",
                       .target = choose_target(shared_.device),
                       .results = found.findings};
    checks.target.notes.emplace_back(
        "the folder holds models, so those were checked; add --raw to test reads and writes");
    const Engine engine{shared_.engine};
    for (const std::filesystem::path& path : found.paths) {
      checks.results.push_back(
          verify::check_model(path, engine, checks.target.device, path.lexically_relative(path_)));
    }
    if (checks.count(Status::skipped) < checks.results.size()) return checks;
    throw nothing_checked(
        "no model in it has stored checksums",
        fmt::format("{}. To test reads and writes in the folder, add --raw", where_checksums_are));
  }

  std::string path_;
  std::optional<std::uint64_t> size_;
  bool raw_ = false;
  EngineArguments shared_;
};

}  // namespace

}  // namespace headrace::cli::verify

std::unique_ptr<headrace::cli::Command> headrace::cli::verify_command() {
  return std::make_unique<verify::Verify>();
}
