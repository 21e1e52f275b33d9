#include <cstdlib>

#include "base/text.hpp"
#include "command.hpp"
#include "engine_arguments.hpp"
#include "status_line.hpp"
#include "verify/print.hpp"
#include "verify/selftest.hpp"

namespace headrace::cli {
namespace {

std::string temporary_folder() {
  const char* const folder = std::getenv("TMPDIR");
  return folder != nullptr && *folder != '\0' ? folder : "/tmp";
}

class Selftest final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("selftest", "Check this installation on this machine's GPU",
               "  headrace selftest\n  headrace selftest --device cuda:1 --json");
    flags.option("PATH", "", "A folder for scratch files; by default $TMPDIR or /tmp",
                 [this](const std::string& text) { folder_ = text; });
    flags.option("--device", "auto|host|cuda:N",
                 "What to test. auto is cuda:0, or the host if no GPU can be used",
                 [this](const std::string& text) {
                   if (base::lower_case(text) != "auto") device_ = Device::parse(text);
                 });
    flags.json(json_);
  }

  void check() override {
    if (folder_.empty()) throw usage_error("PATH is empty");
  }

  [[nodiscard]] int run() const override { return print_checks(test(), json_); }

 private:
  [[nodiscard]] Checks test() const {
    StatusLine status;
    const Target target = choose_target(device_);
    return {
        .subject = "Headrace " HEADRACE_VERSION,
        .kind = "installation",
        .target = target,
        .results = verify::selftest(folder_, target.device, [&](auto name) { status.show(name); })};
  }

  std::string folder_ = temporary_folder();
  std::optional<Device> device_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> selftest_command() { return std::make_unique<Selftest>(); }

}  // namespace headrace::cli
