#include "command_line.hpp"

#include <deque>

#include <CLI/CLI.hpp>

#include "base/text.hpp"
#include "base/url.hpp"

namespace headrace::cli {
namespace {

class Subcommand final : public Flags {
 public:
  Subcommand(CLI::App& program, Command& command) : program_{&program}, command_{&command} {
    command.declare(*this);
  }

  void name(const char* name, const char* summary, const char* examples) override {
    app_ = program_->add_subcommand(name, summary);
    app_->footer(std::string{"Examples:\n"} + examples);
  }

  void toggle(const char* name, bool& is_given, const char* help) override {
    app_->add_flag(name, is_given, help);
  }

  void option(const char* name, const char* value, const char* help, Take take) override {
    app_->add_option_function<std::string>(name, take, help)->type_name(value);
  }

  void required(const char* name, std::string& value, const char* help) override {
    app_->add_option(name, value, help)->required()->type_name("");
  }

  void repeated(const char* name, const char* value, const char* help, Take take) override {
    const auto take_each = [take = std::move(take)](const std::vector<std::string>& texts) {
      for (const std::string& text : texts) take(text);
      return true;
    };
    // One value for each use of an option, so that it does not swallow the positional words.
    app_->add_option(name, take_each, help)
        ->type_name(value)
        ->expected(1, -1)
        ->allow_extra_args(name[0] != '-')
        ->take_all();
  }

  void number(const char* name, unsigned& value, unsigned least, unsigned most,
              const char* help) override {
    app_->add_option(name, value, help)
        ->check(CLI::Range(least, most).description(""))
        ->type_name("N");
  }

  void all_words(std::vector<std::string>& words) override { words_ = &words; }

  /// Hands over `words` if they are for this command, and it parses them itself.
  [[nodiscard]] bool takes(std::span<char*> words) const {
    if (words_ == nullptr || words.size() < 2 || app_->get_name() != words[1]) return false;
    words_->assign(words.begin() + 2, words.end());
    return true;
  }

  [[nodiscard]] bool was_named() const { return app_->parsed(); }

  [[nodiscard]] Command* checked() const {
    command_->check();
    return command_;
  }

 private:
  CLI::App* program_;
  Command* command_;
  CLI::App* app_ = nullptr;
  std::vector<std::string>* words_ = nullptr;
};

}  // namespace

Command* parse(std::span<char*> words, std::span<const std::unique_ptr<Command>> commands) {
  CLI::App program{"Moves bytes between storage and GPU memory, and says which way they went.",
                   "headrace"};
  program.set_version_flag("--version", "headrace " HEADRACE_VERSION);
  program.require_subcommand(0, 1);
  program.footer(
      "Examples:\n  headrace selftest\n  headrace load llama/\n  headrace bench /mnt/data\n"
      "  headrace load --help\n\n"
      "Sizes read like 4096, 4k, 16MiB or 1.5GB. Exit status: 0 done, 1 failed, 2 wrong usage.");
  std::deque<Subcommand> subcommands;
  for (const auto& command : commands) {
    const Subcommand& added = subcommands.emplace_back(program, *command);
    if (added.takes(words)) return added.checked();
  }
  try {
    program.parse(static_cast<int>(words.size()), words.data());
  } catch (const CLI::Success& request) {
    program.exit(request);
    return nullptr;
  } catch (const CLI::ParseError& error) {
    throw usage_error(error.what());
  }
  for (const Subcommand& subcommand : subcommands) {
    if (subcommand.was_named()) return subcommand.checked();
  }
  throw usage_error("a command is needed, such as load or bench");
}

}  // namespace headrace::cli
