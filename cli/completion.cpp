// Each shell's script only passes on the words that were typed. What is offered comes from the
// commands' own declarations, so it cannot fall behind them.

#include "completion.hpp"

#include <algorithm>
#include <ranges>
#include <span>

#include <fmt/core.h>

#include "shell_scripts.hpp"

namespace headrace::cli {
namespace {

using Words = std::vector<std::string>;

constexpr const char* completion_help = R"(Usage: headrace completion bash|fish|zsh

Prints the script that completes commands, flags and their values in that shell.

Examples:
  source <(headrace completion bash)
  source <(headrace completion zsh)
  headrace completion fish | source
)";

struct Offer {
  std::string word{};
  std::string help{};
  std::string value{};  ///< What a flag takes, as its help shows it.
};
using Offers = std::vector<Offer>;

Offers parts_of(std::string_view text, char separator) {
  Offers parts;
  for (const auto part : std::views::split(text, separator)) {
    parts.push_back({.word = {part.begin(), part.end()}});
  }
  return parts;
}

/// "auto|cuda:N" gives "auto" and "cuda:0". A placeholder such as "SIZE" gives none.
Offers choices_in(std::string_view value) {
  Offers choices = parts_of(value, '|');
  for (Offer& choice : choices) {
    if (choice.word.ends_with(":N")) choice.word.back() = '0';
  }
  std::erase_if(choices, [](const Offer& choice) {
    return std::ranges::any_of(choice.word, [](char c) { return c >= 'A' && c <= 'Z'; });
  });
  return choices;
}

/// Takes down what a command declares.
class Declaration final : public Flags {
 public:
  explicit Declaration(Command& command) { command.declare(*this); }

  [[nodiscard]] const Offer& command() const { return command_; }
  [[nodiscard]] const Offers& flags() const { return flags_; }

  void name(const char* name, const char* summary, const char* /*examples*/) override {
    command_ = {.word = name, .help = summary};
  }
  void toggle(const char* name, bool& /*is_given*/, const char* text) override {
    add(name, "", text);
  }
  void option(const char* name, const char* value, const char* text, Take /*take*/) override {
    add(name, value, text);
  }
  void required(const char* name, std::string& /*value*/, const char* text) override {
    add(name, "VALUE", text);
  }
  void repeated(const char* name, const char* value, const char* text, Take /*take*/) override {
    add(name, value, text);
  }
  void number(const char* name, unsigned& /*value*/, unsigned /*least*/, unsigned /*most*/,
              const char* text) override {
    add(name, "N", text);
  }
  void all_words(Words& /*words*/) override {}

 private:
  void add(const char* names, const char* value, const char* text) {
    for (const Offer& name : parts_of(names, ',')) {
      if (name.word.starts_with('-')) flags_.push_back({name.word, text, value});
    }
  }

  Offer command_;
  Offers flags_{{.word = "--help", .help = "Print the flags, and examples"}};
};

Offers offers_of(const Declaration& declared, std::string_view previous, bool wants_flag) {
  const auto flag = std::ranges::find(declared.flags(), previous, &Offer::word);
  if (flag != declared.flags().end() && !flag->value.empty()) return choices_in(flag->value);
  if (wants_flag) return declared.flags();
  return previous == "completion" ? choices_in("bash|fish|zsh") : Offers{};
}

/// What may follow the `earlier` words.
Offers offers_after(std::span<const std::string> earlier, bool wants_flag,
                    const Commands& commands) {
  if (earlier.empty() && wants_flag) return choices_in("--help|--version");
  Offers names;
  for (const auto& command : commands) {
    const Declaration declared{*command};
    if (earlier.empty()) {
      names.push_back(declared.command());
    } else if (earlier.front() == declared.command().word) {
      return offers_of(declared, earlier.back(), wants_flag);
    }
  }
  return names;
}

class Completion final : public Command {
 public:
  explicit Completion(const Commands& commands) : commands_{&commands} {}

  void declare(Flags& flags) override {
    flags.name("completion", "Print the script that completes headrace in bash, fish or zsh",
               "  source <(headrace completion bash)");
    flags.all_words(words_);
  }

  void check() override {
    if (!is_query() && text() == nullptr) throw usage_error("name one shell: bash, fish or zsh");
  }

  [[nodiscard]] int run() const override {
    if (is_query()) {
      print_offers();
    } else {
      fmt::print("{}", text());
    }
    return done;
  }

 private:
  /// The scripts ask with `--for`, the words before the cursor, and the start of the one under it.
  [[nodiscard]] bool is_query() const { return words_.size() > 1 && words_.front() == "--for"; }

  [[nodiscard]] const char* text() const {
    if (words_ == Words{"bash"}) return bash_script;
    if (words_ == Words{"fish"}) return fish_script;
    if (words_ == Words{"zsh"}) return zsh_script;
    return words_ == Words{"--help"} || words_ == Words{"-h"} ? completion_help : nullptr;
  }

  void print_offers() const {
    const std::string& start = words_.back();
    Words earlier{words_.begin() + 1, words_.end() - 1};
    std::erase(earlier, "=");  // bash cuts `--cache=keep` in three.
    for (const Offer& offer : offers_after(earlier, start.starts_with('-'), *commands_)) {
      if (!offer.word.starts_with(start)) continue;
      fmt::print("{}{}{}\n", offer.word, offer.help.empty() ? "" : "\t", offer.help);
    }
  }

  const Commands* commands_;
  Words words_;
};

}  // namespace

std::unique_ptr<Command> completion_command(const Commands& commands) {
  return std::make_unique<Completion>(commands);
}

}  // namespace headrace::cli
