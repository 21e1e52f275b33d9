// Replaces this process with the user's program, so that its signals, terminal and exit status need
// no forwarding. startup/sitecustomize.py then patches each Python that inherits the environment.

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include <fmt/core.h>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "command.hpp"

namespace headrace::cli {
namespace {

constexpr const char* run_help = R"(Usage: headrace run SCRIPT|-m MODULE|PROGRAM [ARG...]

Runs a Python program under hr.patch(), so that it loads its models through Headrace. Its Python
children are patched too, unless they ignore PYTHONPATH or cannot import Headrace.

SCRIPT and MODULE run on the Python beside this command, or else on the python3 of PATH. PROGRAM is
a console script such as torchrun, or any other program, from the same two places or by its path.

If standard error is a terminal, a Python program ends with a line that says what was sped up, and
what was not and why. The exit status is the program's own.

Examples:
  headrace run app.py --model llama/
  headrace run -m my_package.train
  headrace run torchrun --nproc-per-node 8 train.py
  headrace run python -u app.py
)";

/// The program of this command's own environment, or else the bare name, for a search of PATH.
std::string own_program(const std::string& name) {
  const std::filesystem::path path = own_folder() / name;
  return ::access(path.c_str(), X_OK) == 0 ? path.string() : name;
}

/// Whether the file is a binary, or a script for another interpreter than Python.
bool is_foreign_program(const std::string& path) {
  std::array<char, 256> start{};
  std::ifstream{path}.getline(start.data(), start.size());
  const std::string_view line = start.data();
  return line.starts_with("\177ELF") ||
         (line.starts_with("#!") && line.find("python") == std::string_view::npos);
}

/// The program to start, and its arguments.
std::vector<std::string> command_line(std::vector<std::string> words) {
  const std::string first = words.front();
  const bool is_path = first.find('/') != std::string::npos;
  std::error_code error;
  const bool is_file = std::filesystem::is_regular_file(first, error);
  if (is_file && !first.ends_with(".py") && is_foreign_program(first)) {
    if (!is_path) words.front() = "./" + first;
  } else if (is_file || is_path || first.starts_with("-m") || first.ends_with(".py") ||
             std::filesystem::exists(first + "/__main__.py", error)) {
    words.insert(words.begin(), own_program("python3"));
  } else {
    // A folder that only shares a program's name, such as a clone of accelerate, ends up here.
    words.front() = own_program(first);
  }
  return words;
}

void set_variable(const char* name, const std::string& value) {
  if (::setenv(name, value.c_str(), 1) != 0) throw base::system_error(errno, "set a variable");
}

void put_startup_on_python_path() {
  const std::string folder = own_folder().parent_path() / "share/headrace/startup";
  const std::string file = folder + "/sitecustomize.py";
  if (::access(file.c_str(), R_OK) != 0) throw base::system_error(errno, "open", file);
  const char* const others = std::getenv("PYTHONPATH");
  // An empty entry would stand for the current folder.
  set_variable("PYTHONPATH", others != nullptr && *others != '\0' ? folder + ":" + others : folder);
}

/// Makes the file in which the program's processes say what they sped up. It has no name, so it
/// goes away however they end. headrace/_patch/closing_line.py reads the variable.
void open_shared_tally() {
  const int descriptor = ::memfd_create("headrace-run", 0);
  struct stat status{};
  if (descriptor < 0 || ::fstat(descriptor, &status) != 0) {
    throw base::system_error(errno, "create the tally for the closing line");
  }
  set_variable("HEADRACE_RUN_TALLY",
               fmt::format("{} {} {} {}", ::getpid(), descriptor, status.st_dev, status.st_ino));
}

class Run final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("run", "Run a Python program so that it loads its models through Headrace",
               "  headrace run app.py");
    flags.option("-m", "MODULE", "Run a module, as python -m does", {});  // For the completion.
    flags.unparsed = &arguments_;
  }

  void check() override {
    if (arguments_.empty() || (arguments_.size() == 1 && arguments_.front() == "-m")) {
      throw usage_error("name a script, a module after -m, or a program");
    }
    const std::string& first = arguments_.front();
    if (first.starts_with('-') && !first.starts_with("-m") && !wants_help()) {
      throw usage_error("there is no flag " + first,
                        "Python's own flags go after its name: `headrace run python -u app.py`");
    }
  }

  [[nodiscard]] int run() const override {
    if (wants_help()) {
      fmt::print("{}", run_help);
      return done;
    }
    std::vector<std::string> words = command_line(arguments_);
    std::vector<char*> pointers(words.size() + 1);
    std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });

    put_startup_on_python_path();
    if (::isatty(STDERR_FILENO) != 0) open_shared_tally();
    std::signal(SIGXFSZ, SIG_DFL);  // `main` ignores it, which the program would inherit.
    ::execvp(pointers.front(), pointers.data());
    if (errno != ENOENT) throw base::system_error(errno, "run", words.front());
    throw Error{{.code = ErrorCode::not_found,
                 .operation = "run " + base::quote(words.front()),
                 .cause = "there is no such script or program",
                 .hint = "Check its name, and that it is installed in Headrace's environment"}};
  }

 private:
  [[nodiscard]] bool wants_help() const {
    return arguments_.front() == "--help" || arguments_.front() == "-h";
  }

  std::vector<std::string> arguments_;
};

}  // namespace

std::unique_ptr<Command> run_command() { return std::make_unique<Run>(); }

}  // namespace headrace::cli
