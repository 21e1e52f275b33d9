// Each shell's script only passes on what was typed. The completions come from the commands' own
// declarations, so they are never out of date.

#include <fmt/core.h>

#include "base/text.hpp"
#include "command.hpp"
#include "shell_scripts.hpp"

namespace headrace::cli {
namespace {

using Arguments = std::vector<std::string>;

constexpr const char* completion_help = R"(Usage: headrace completion bash|fish|zsh

Prints a script that lets that shell complete commands, flags and their values with Tab.

Examples:
  source <(headrace completion bash)
  source <(headrace completion zsh)
  headrace completion fish | source
)";

struct Candidate {
  std::string word{};
  std::string help{};
};
using Candidates = std::vector<Candidate>;

/// "auto|cuda:N" gives "auto" and "cuda:0". A placeholder such as "SIZE" gives none.
Candidates choices_in(std::string_view value) {
  Candidates choices;
  for (const std::string_view part : base::split(value, '|')) {
    std::string choice{part};
    if (choice.ends_with(":N")) choice.back() = '0';
    if (choice == base::lower_case(choice)) choices.push_back({choice});
  }
  return choices;
}

Candidates candidates_of(const Flags& command, std::string_view previous, bool wants_flag) {
  Candidates flags{{"--help", "Print the flags, and examples"}};
  for (const Flag& flag : command.all) {
    for (const std::string_view name : base::split(flag.name, ',')) {
      if (!name.starts_with('-')) continue;
      if (name == previous && flag.kind != Flag::Kind::toggle) return choices_in(flag.value);
      flags.push_back({std::string{name}, flag.help});
    }
  }
  if (wants_flag) return flags;
  return previous == "completion" ? choices_in("bash|fish|zsh") : Candidates{};
}

/// What may follow the `earlier` words.
Candidates candidates_after(std::span<const std::string> earlier, bool wants_flag,
                            const std::vector<Flags>& commands) {
  if (earlier.empty() && wants_flag) return choices_in("--help|--version");
  Candidates names;
  for (const Flags& command : commands) {
    if (earlier.empty()) {
      names.push_back({command.command, command.summary});
    } else if (earlier.front() == command.command) {
      return candidates_of(command, earlier.back(), wants_flag);
    }
  }
  return names;
}

class Completion final : public Command {
 public:
  explicit Completion(const std::vector<Flags>& commands) : commands_{&commands} {}

  void declare(Flags& flags) override {
    flags.name("completion", "Print a tab-completion script for bash, fish or zsh",
               "  source <(headrace completion bash)");
    flags.unparsed = &arguments_;
  }

  void check() override {
    if (!is_query() && text() == nullptr) throw usage_error("name one shell: bash, fish or zsh");
  }

  [[nodiscard]] int run() const override {
    if (is_query()) {
      print_candidates();
    } else {
      fmt::print("{}", text());
    }
    return done;
  }

 private:
  /// The scripts ask with `--for`, the words before the cursor, and the start of the one under it.
  [[nodiscard]] bool is_query() const {
    return arguments_.size() > 1 && arguments_.front() == "--for";
  }

  [[nodiscard]] const char* text() const {
    if (arguments_ == Arguments{"bash"}) return bash_script;
    if (arguments_ == Arguments{"fish"}) return fish_script;
    if (arguments_ == Arguments{"zsh"}) return zsh_script;
    return arguments_ == Arguments{"--help"} || arguments_ == Arguments{"-h"} ? completion_help
                                                                              : nullptr;
  }

  void print_candidates() const {
    const std::string& start = arguments_.back();
    Arguments earlier{arguments_.begin() + 1, arguments_.end() - 1};
    std::erase(earlier, "=");  // bash cuts `--cache=keep` in three.
    for (const Candidate& candidate :
         candidates_after(earlier, start.starts_with('-'), *commands_)) {
      if (!candidate.word.starts_with(start)) continue;
      fmt::print("{}{}{}\n", candidate.word, candidate.help.empty() ? "" : "\t", candidate.help);
    }
  }

  const std::vector<Flags>* commands_;
  Arguments arguments_;
};

}  // namespace

std::unique_ptr<Command> completion_command(const std::vector<Flags>& commands) {
  return std::make_unique<Completion>(commands);
}

}  // namespace headrace::cli
