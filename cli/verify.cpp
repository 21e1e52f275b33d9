#include <algorithm>
#include <filesystem>

#include <fmt/core.h>

#include "base/text.hpp"
#include "command.hpp"
#include "engine_arguments.hpp"
#include "output.hpp"
#include "status_line.hpp"
#include "verify/checksums.hpp"
#include "verify/routes.hpp"
#include "verify_output.hpp"

namespace headrace::cli {
namespace {

using verify::Status;

std::size_t count_skipped(const Checks& checks) {
  return static_cast<std::size_t>(
      std::ranges::count(checks.results, Status::skipped, &verify::Result::status));
}

class Verify final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("verify", "Prove every route in and out of a folder, or check a model's checksums",
               "  headrace verify /mnt/nvme\n  headrace verify /mnt/nvme --route gds\n"
               "  headrace verify llama/ --cache bypass");
    flags.required("PATH", path_, "A folder, or a model's folder, file or URL");
    flags.toggle("--raw", raw_, "Check a folder's routes even if it holds a model");
    flags.size("--size", size_, "The longest transfer in a folder; by default 8MiB");
    shared_.declare(flags);
  }

  void check() override {
    if (size_ && (*size_ < 4 * base::kib || *size_ > 4 * base::gib)) {
      throw usage_error("--size must be from 4KiB to 4GiB");
    }
    std::error_code ignored;
    is_model_ =
        !raw_ && (!std::filesystem::is_directory(path_, ignored) || verify::holds_model(path_));
    if (size_ && is_model_ && std::filesystem::exists(path_, ignored)) {
      throw usage_error("--size is for a folder's routes, and this is a model; see --raw");
    }
    if (path_.empty()) throw usage_error("PATH is empty");
  }

  [[nodiscard]] int run() const override {
    return print_checks(is_model_ ? check_model() : check_folder(), shared_.json);
  }

 private:
  /// To have checked nothing is no success.
  [[nodiscard]] Error nothing_checked(std::string cause, std::string hint) const {
    return Error{{.code = ErrorCode::unsupported,
                  .operation = "verify",
                  .path = path_,
                  .cause = std::move(cause),
                  .hint = std::move(hint)}};
  }

  [[nodiscard]] Checks check_folder() const {
    StatusLine status;
    Checks checks{.subject = "the routes of " + base::quote(path_),
                  .kind = "directory",
                  .target = choose_target(shared_.device),
                  .results = {}};
    checks.results = verify::check_routes({.folder = path_,
                                           .device = checks.target.device,
                                           .longest = size_.value_or(8 * base::mib),
                                           .seed = verify::fresh_seed(),
                                           .announce = [&](auto name) { status.show(name); }},
                                          Engine{shared_.engine});
    if (count_skipped(checks) < checks.results.size()) return checks;
    throw nothing_checked(
        fmt::format(
            "the route {} cannot be used: {}", to_string(shared_.engine.route),
            checks.results.empty() ? "it has no such cache mode" : checks.results.front().detail),
        "Leave the route on auto");
  }

  [[nodiscard]] Checks check_model() const {
    const Model model{path_, Engine{shared_.engine}};
    if (std::ranges::none_of(model.tensors(), &TensorInfo::has_checksum)) {
      throw nothing_checked("it has no stored checksums",
                            "Only .npz files have them, and safetensors as Headrace saved them");
    }
    StatusLine status;
    Checks checks{.subject = fmt::format("{} of {}", format_count(model.tensors().size(), "tensor"),
                                         base::quote(path_)),
                  .kind = "model",
                  .target = choose_target(shared_.device),
                  .results = {},
                  .lists_only_failures = true};
    checks.results = verify::check_checksums(
        model, {.device = checks.target.device, .announce = [&](auto text) { status.show(text); }});
    if (const std::size_t skipped = count_skipped(checks)) {
      checks.target.notes.push_back(
          fmt::format("no checksum is stored for {}", format_count(skipped, "tensor")));
    }
    return checks;
  }

  std::string path_;
  std::optional<std::uint64_t> size_;
  bool raw_ = false;
  bool is_model_ = false;
  EngineArguments shared_;
};

}  // namespace

std::unique_ptr<Command> verify_command() { return std::make_unique<Verify>(); }

}  // namespace headrace::cli
