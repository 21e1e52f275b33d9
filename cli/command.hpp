#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <headrace/device.hpp>
#include <headrace/engine.hpp>
#include <headrace/error.hpp>

#include "base/size.hpp"

namespace headrace::cli {

/// Exit statuses.
inline constexpr int done = 0;
inline constexpr int failed = 1;
inline constexpr int wrong_usage = 2;

/// A flag, or a positional argument if its name has no dashes.
struct Flag {
  enum class Kind { toggle, optional, required, repeated };
  /// Receives each value that is given. What it throws is wrong usage.
  using Take = std::function<void(const std::string&)>;

  Kind kind;
  const char* name;
  const char* value;  ///< As the help shows it, such as "SIZE" or "auto|keep|bypass".
  const char* help;
  Take take;
};

/// What a command declares about itself. The parser and the shell completion both read it.
struct Flags {
  const char* command = "";
  const char* summary = "";
  const char* examples = "";
  /// Whole lines that the help shows before the examples.
  const char* details = "";
  std::vector<Flag> all{};
  /// Set by a command that parses its own arguments. It receives all of them, "--help" too.
  std::vector<std::string>* unparsed = nullptr;

  void name(const char* command_name, const char* command_summary, const char* command_examples) {
    command = command_name;
    summary = command_summary;
    examples = command_examples;
  }
  void toggle(const char* name, bool& is_given, const char* help) {
    all.push_back({Flag::Kind::toggle, name, "", help, [&is_given](auto&) { is_given = true; }});
  }
  void option(const char* name, const char* value, const char* help, Flag::Take take) {
    all.push_back({Flag::Kind::optional, name, value, help, std::move(take)});
  }
  void required(const char* name, std::string& value, const char* help) {
    all.push_back({Flag::Kind::required, name, "", help, [&value](auto& text) { value = text; }});
  }
  void repeated(const char* name, const char* value, const char* help, Flag::Take take) {
    all.push_back({Flag::Kind::repeated, name, value, help, std::move(take)});
  }
  void number(const char* name, unsigned& value, unsigned least, unsigned most, const char* help);
  void json(bool& as_json) { toggle("--json", as_json, "Print the result as JSON"); }

  template <typename Size>
  void size(const char* name, Size& size, const char* help) {
    option(name, "SIZE", help, [&size](const auto& text) { size = base::parse_size(text); });
  }
};

/// One command of `headrace`. It holds its own arguments.
class Command {
 public:
  Command() = default;
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  virtual ~Command() = default;

  /// Names the command, and binds its flags to its members.
  virtual void declare(Flags& flags) = 0;

  /// Called once the flags are read. What it throws is wrong usage.
  virtual void check() {}

  /// Returns the exit status. What it throws is a failure.
  [[nodiscard]] virtual int run() const = 0;

  /// The exit status if `run` throws.
  [[nodiscard]] virtual int status_of_failure() const noexcept { return failed; }
};

[[nodiscard]] Error usage_error(std::string_view cause, std::string hint = {});

/// These read the value of `flag`, and throw a `usage_error` if it is out of range.
[[nodiscard]] unsigned parse_number(const char* flag, std::string_view text, unsigned least,
                                    unsigned most);
[[nodiscard]] double parse_seconds(const char* flag, std::string_view text, double least);

/// The folder of the command's own file, whatever links it was started through.
[[nodiscard]] std::filesystem::path own_folder();

[[nodiscard]] std::unique_ptr<Command> run_command();
[[nodiscard]] std::unique_ptr<Command> load_command();
[[nodiscard]] std::unique_ptr<Command> inspect_command();
[[nodiscard]] std::unique_ptr<Command> convert_command();
[[nodiscard]] std::unique_ptr<Command> diff_command();
[[nodiscard]] std::unique_ptr<Command> matmul_command();
[[nodiscard]] std::unique_ptr<Command> bench_command();
[[nodiscard]] std::unique_ptr<Command> gdsio_command();
[[nodiscard]] std::unique_ptr<Command> doctor_command();
[[nodiscard]] std::unique_ptr<Command> verify_command();
[[nodiscard]] std::unique_ptr<Command> selftest_command();
[[nodiscard]] std::unique_ptr<Command> stats_command();
[[nodiscard]] std::unique_ptr<Command> config_command();

/// `commands` must outlive it, and may be filled later.
[[nodiscard]] std::unique_ptr<Command> completion_command(const std::vector<Flags>& commands);

/// Declares --device. "auto" leaves `device` empty.
void declare_device(Flags& flags, std::optional<Device>& device);

/// The flags that all commands which move data share.
struct EngineArguments {
  std::optional<Device> device;  ///< Empty for "auto".
  EngineOptions engine;
  bool json = false;

  /// Starts from the environment's settings, which the flags then change.
  void declare(Flags& flags);
};

struct Target {
  Device device;
  std::string description;         ///< "cuda:0 (its name)" or "host memory".
  std::vector<std::string> notes;  ///< Why "auto" fell back to the host, if it did.
};

/// Throws `no_device` if a GPU was named and cannot be used. `instead` tells the note what
/// happens without a GPU.
[[nodiscard]] Target choose_target(std::optional<Device> device,
                                   const char* instead = "host memory was used");

}  // namespace headrace::cli
