// Turns the command line into arguments, runs one command, and turns its end into an exit status.

#include <algorithm>
#include <cstdio>
#include <functional>
#include <span>
#include <string>

#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "bench.hpp"
#include "bench/survey.hpp"
#include "inspect.hpp"
#include "load.hpp"
#include "output.hpp"

namespace headrace::cli {
namespace {

constexpr int done = 0;
constexpr int failed = 1;
constexpr int wrong_usage = 2;

using Command = std::function<void()>;

void add_option(CLI::App& command, const char* name, const char* value, const char* help,
                const std::function<void(const std::string&)>& take) {
  command.add_option_function<std::string>(name, take, help)->type_name(value);
}

template <typename Size>
void add_size(CLI::App& command, const char* name, Size& size, const char* help) {
  add_option(command, name, "SIZE", help,
             [&size](const auto& text) { size = base::parse_size(text); });
}

void add_json(CLI::App& command, EngineArguments& shared) {
  command.add_flag("--json", shared.json, "Print one JSON document");
}

void add_shared(CLI::App& command, EngineArguments& shared) {
  add_option(command, "--device", "auto|host|cuda:N",
             "Where the bytes go. auto is cuda:0, or the host if no GPU can be used",
             [&](const std::string& text) {
               if (base::lower_case(text) != "auto") shared.device = Device::parse(text);
             });
  add_option(command, "--cache", "auto|keep|bypass", "What to do about the page cache",
             [&](const auto& text) { shared.engine.cache = parse_cache(text); });
  add_option(command, "--route", "NAME", "Force host, staged, packed, pinned, gds or cufile-compat",
             [&](const auto& text) { shared.engine.route = parse_route(text); });
  command.add_option("--threads", shared.engine.threads, "By default one per usable CPU, up to 16")
      ->check(CLI::Range(0U, EngineOptions::max_threads).description(""))
      ->type_name("N");
  add_json(command, shared);
}

class CommandLine {
 public:
  CommandLine() {
    shared_.engine = EngineOptions::from_environment();
    app_.set_version_flag("--version", "headrace " HEADRACE_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(
        "Sizes read like 4096, 4k, 16MiB or 1.5GB. Exit status: 0 done, 1 failed, 2 wrong usage.");
    add_load();
    add_inspect();
    add_bench();
  }

  /// Gives what to run. Throws `invalid_argument` for wrong usage.
  Command parse(int count, char** words) {
    try {
      app_.parse(count, words);
    } catch (const CLI::Success& request) {
      app_.exit(request);
      return [] {};
    } catch (const CLI::ParseError& error) {
      throw usage_error(error.what());
    }
    if (!command_) throw usage_error("a command is needed, such as load or bench");
    return command_;
  }

 private:
  static Error usage_error(std::string_view cause) {
    return Error{{.code = ErrorCode::invalid_argument,
                  .operation = "understand the command line",
                  .cause = base::printable(cause),
                  .hint = "See `headrace --help`"}};
  }

  void add_load() {
    CLI::App& command = *app_.add_subcommand(
        "load", "Load a file or a model into GPU memory, and report speed and routes");
    command.add_option("PATH", load_.path, "A file, or a model's folder")
        ->required()
        ->type_name("");
    command.add_flag("--checksum", load_.checksum,
                     "Compute the CRC-32C of the memory that was filled");
    command.add_flag("--raw", load_.raw, "Take the file as plain bytes, whatever it holds");
    command.add_flag("--no-verify", load_.no_verify, "Do not check a model's stored checksums");
    add_size(command, "--offset", load_.offset, "Where to start in the file");
    add_size(command, "--size", load_.size, "The most to load");
    add_shared(command, shared_);
    command.callback([this] {
      if ((load_.offset || load_.size) && load_.names_model()) {
        throw usage_error(
            "--offset and --size count bytes, so a model's file needs --raw with them");
      }
      command_ = [this] { load(load_, shared_); };
    });
  }

  void add_inspect() {
    CLI::App& command =
        *app_.add_subcommand("inspect", "List a model's tensors, types, shapes and metadata");
    command.add_option("PATH", inspected_, "A safetensors, .npy or .npz file, or a model's folder")
        ->required()
        ->type_name("");
    add_json(command, shared_);
    command.callback([this] { command_ = [this] { inspect(inspected_, shared_.json); }; });
  }

  void add_bench() {
    CLI::App& command = *app_.add_subcommand(
        "bench", "Measure the link, the page cache and the disk, and the engine against them");
    command
        .add_option("PATH", bench_.path,
                    "A file to read, or a folder for a scratch file; by default this one")
        ->type_name("");
    add_size(command, "--size", bench_.size, "How much to read; by default 2GiB");
    add_shared(command, shared_);
    command.callback([this] {
      if (bench_.size < bench::smallest_survey) throw usage_error("--size must be at least 1MiB");
      command_ = [this] { run_bench(bench_, shared_); };
    });
  }

  CLI::App app_{"Moves bytes between storage and GPU memory, and says which way they went.",
                "headrace"};
  EngineArguments shared_;
  LoadArguments load_;
  std::string inspected_;
  BenchArguments bench_;
  Command command_;
};

int run(std::span<char*> words) {
  // Looked for here, since an error may come before the parser has reached it.
  const bool as_json = std::ranges::count(words, std::string_view{"--json"}) > 0;
  int status_on_error = wrong_usage;
  try {
    CommandLine command_line;
    const Command command = command_line.parse(static_cast<int>(words.size()), words.data());
    status_on_error = failed;
    command();
    if (std::fflush(stdout) != 0) throw base::system_error(errno, "write to standard output");
    return done;
  } catch (const std::exception& error) {
    print_error(error, as_json);
    return status_on_error;
  }
}

}  // namespace
}  // namespace headrace::cli

// Ctrl-C needs no handler: no command has anything to clean up, so it just ends the process.
int main(int argc, char** argv) try {
  return headrace::cli::run({argv, static_cast<std::size_t>(argc)});
} catch (...) {
  return headrace::cli::failed;  // Not even the error could be printed.
}
