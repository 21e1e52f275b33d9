// Parses the command line, runs the command that it names, and returns the exit status.

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <numeric>
#include <utility>

#include <CLI/CLI.hpp>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/url.hpp"
#include "command.hpp"
#include "output.hpp"

namespace headrace::cli {
namespace {

void add_flag(CLI::App& command, const Flag& flag) {
  if (flag.kind == Flag::Kind::toggle) {
    command.add_flag_callback(flag.name, [&flag] { flag.take(""); }, flag.help);
    return;
  }
  const auto take_each = [&flag](const std::vector<std::string>& texts) {
    std::ranges::for_each(texts, flag.take);
    return true;
  };
  CLI::Option* const option = command.add_option(flag.name, take_each, flag.help);
  option->type_name(flag.value)->required(flag.kind == Flag::Kind::required);
  if (flag.kind != Flag::Kind::repeated) return;
  // Each use of an option takes one value, so that it does not swallow positional arguments.
  option->expected(1, -1)->allow_extra_args(flag.name[0] != '-')->take_all();
}

/// The fewest letters to add, remove or replace that turn `from` into `to`.
std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0U);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replacing = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replacing, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

Error unknown_command(std::string_view typed, std::span<const Flags> commands) {
  const std::string lower = base::lower_case(typed);
  const auto distance = [&](const Flags& flags) -> std::size_t {
    const std::string_view name = flags.command;
    const bool shares_start =
        lower.starts_with(name) || (lower.size() > 2 && name.starts_with(lower));
    return shares_start ? 0 : edit_distance(lower, name);
  };
  const Flags& nearest = *std::ranges::min_element(commands, {}, distance);
  // What was typed in place of a command may be a signed URL.
  const std::string cause = "there is no command " + base::quote(base::without_secrets(typed));
  if (distance(nearest) > 2) return usage_error(cause);
  return usage_error(cause,
                     std::string{"The most similar command is `headrace "} + nearest.command + "`");
}

/// The index of the command that `arguments` name. Nothing if there are none, or they ask for help
/// or the version, which this prints. Throws for wrong usage.
std::optional<std::size_t> parse(std::span<char*> arguments, std::span<const Flags> commands) {
  CLI::App program{"Moves data between storage and GPU memory, and reports the route that it took.",
                   "headrace"};
  program.set_version_flag("--version", "headrace " HEADRACE_VERSION);
  program.require_subcommand(0, 1);
  program.footer(
      "Examples:\n  headrace selftest\n  headrace load llama/\n  headrace bench /mnt/data\n"
      "  headrace load --help\n\n"
      "Write sizes like 4096, 4k, 16MiB or 1.5GB.\nExit status: 0 success, 1 failure, 2 wrong "
      "usage.");
  const std::string_view first = arguments.size() > 1 ? arguments[1] : "";
  for (std::size_t i = 0; i < commands.size(); ++i) {
    const Flags& flags = commands[i];
    if (flags.unparsed != nullptr && first == flags.command) {
      flags.unparsed->assign(arguments.begin() + 2, arguments.end());
      return i;
    }
    CLI::App* const command = program.add_subcommand(flags.command, flags.summary);
    const std::string details = flags.details;
    command->footer(details + (details.empty() ? "" : "\n") + "Examples:\n" + flags.examples);
    for (const Flag& flag : flags.all) add_flag(*command, flag);
  }
  if (arguments.size() < 2) {
    std::fputs(program.help().c_str(), stdout);
    return std::nullopt;
  }
  if (!first.starts_with('-') && std::ranges::count(commands, first, &Flags::command) == 0) {
    throw unknown_command(first, commands);
  }
  try {
    program.parse(static_cast<int>(arguments.size()), arguments.data());
  } catch (const CLI::Success& request) {
    program.exit(request);
    return std::nullopt;
  } catch (const CLI::ExtrasError& error) {
    const std::vector<std::string> extras = program.remaining(true);
    const auto flag = std::ranges::find_if(extras, [](auto& it) { return it.starts_with('-'); });
    throw usage_error(flag != extras.end() ? "there is no flag " + *flag : error.what());
  } catch (const CLI::ParseError& error) {
    throw usage_error(error.what());
  }
  for (std::size_t i = 0; i < commands.size(); ++i) {
    if (program.got_subcommand(commands[i].command)) return i;
  }
  throw usage_error("a command is needed, such as load or bench");
}

/// Parses the arguments and lets their command check them. An error without a hint gets one to the
/// help that lists the flags.
const Command* choose(std::span<char*> arguments,
                      std::span<const std::unique_ptr<Command>> commands,
                      std::span<const Flags> declared) try {
  const auto chosen = parse(arguments, declared);
  if (!chosen) return nullptr;
  commands[*chosen]->check();
  return commands[*chosen].get();
} catch (const Error& error) {
  if (!error.details().hint.empty() || arguments.size() < 2) throw;
  const std::string first = arguments[1];
  const bool is_command = std::ranges::count(declared, first, &Flags::command) > 0;
  ErrorDetails details = error.details();
  details.hint = "See `headrace " + (is_command ? first + " " : "") + "--help`";
  throw Error{details};
}

int run(std::span<char*> arguments) {
  // An error may come before the parser has reached this flag.
  const bool as_json = std::ranges::count(arguments, std::string_view{"--json"}) > 0;
  int status_on_error = wrong_usage;
  try {
    std::vector<Flags> declared;
    const std::array commands{run_command(),      load_command(),
                              inspect_command(),  convert_command(),
                              diff_command(),     bench_command(),
                              gdsio_command(),    doctor_command(),
                              verify_command(),   stats_command(),
                              selftest_command(), matmul_command(),
                              config_command(),   completion_command(declared)};
    for (const auto& command : commands) command->declare(declared.emplace_back());
    const Command* const chosen = choose(arguments, commands, declared);
    status_on_error = chosen != nullptr ? chosen->status_of_failure() : failed;
    const int status_of_help = arguments.size() < 2 ? wrong_usage : done;
    const int status = chosen != nullptr ? chosen->run() : status_of_help;
    if (std::fflush(stdout) != 0) throw base::system_error(errno, "write to standard output");
    return status;
  } catch (const std::exception& error) {
    print_error(error, as_json);
    return status_on_error;
  }
}

}  // namespace
}  // namespace headrace::cli

int main(int argc, char** argv) try {
  std::signal(SIGXFSZ, SIG_IGN);  // So a write past `ulimit -f` is an error with a message.
  return headrace::cli::run({argv, static_cast<std::size_t>(argc)});
} catch (...) {
  return headrace::cli::failed;  // Not even the error could be printed.
}
