#include "command.hpp"

#include <fmt/core.h>

#include "base/text.hpp"
#include "doctor/bundle/bundle.hpp"
#include "doctor/print.hpp"
#include "doctor/rules/diagnosis.hpp"

namespace headrace::cli {
namespace {

class Doctor final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("doctor", "Say whether GPUDirect Storage works here, why not, and the fix",
               "  headrace doctor /mnt/nvme\n  headrace doctor /data --require gds\n"
               "  headrace doctor --bundle support.tar.gz");
    flags.repeated("PATH", "", "Files or folders to judge; by default the working folder",
                   [this](const std::string& path) { options_.paths.push_back(path); });
    flags.option(
        "--require", "gds", "Fail unless every path gets GDS to every GPU",
        [this](const std::string& route) {
          if (route != "gds") {
            throw usage_error(fmt::format("--require takes gds, not {}", base::quote(route)));
          }
          requires_gds_ = true;
        });
    flags.option("--sysroot", "DIR", "Judge a saved machine, such as an unpacked bundle",
                 [this](const std::string& folder) { options_.sysroot = folder; });
    flags.option("--bundle", "FILE", "Write a .tar.gz for support, without names or secrets",
                 [this](const std::string& file) { bundle_ = file; });
    flags.option("--log", "FILE", "Explain this cufile.log",
                 [this](const std::string& file) { options_.log = file; });
    flags.number("--timeout", timeout_seconds_, 1, 3600,
                 "Seconds to allow the driver and the trial transfers; 30 by default");
    flags.json(as_json_);
  }

  void check() override { options_.time_limit = std::chrono::seconds{timeout_seconds_}; }

  [[nodiscard]] int run() const override {
    const diagnose::Examination examination = diagnose::examine(options_);
    const diagnose::Diagnosis diagnosis = diagnose::diagnose(examination.facts);
    if (bundle_) write_bundle(examination, *bundle_);
    (as_json_ ? print_diagnosis_json : print_diagnosis)(examination.facts, diagnosis);
    if (bundle_ && !as_json_) fmt::print("\nThe bundle is {}\n", base::quote(*bundle_));
    return diagnosis.has_fault() || (requires_gds_ && !diagnosis.is_all_gds()) ? failed : done;
  }

 private:
  diagnose::ExaminationOptions options_;
  std::optional<std::string> bundle_;
  unsigned timeout_seconds_ = static_cast<unsigned>(options_.time_limit.count());
  bool requires_gds_ = false;
  bool as_json_ = false;
};

}  // namespace

std::unique_ptr<Command> doctor_command() { return std::make_unique<Doctor>(); }

}  // namespace headrace::cli
