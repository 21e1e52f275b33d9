// Says where the shared library and its headers are. They are found from the command's own file,
// so an installation may be moved.

#include <algorithm>
#include <array>
#include <filesystem>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "command.hpp"
#include "output.hpp"

namespace headrace::cli {
namespace {

/// The folder that holds `file`: `installed` in an installation, or `built` in a build folder.
/// Both are relative to the command's folder.
std::string folder_of(const char* file, const char* installed, const char* built) {
  for (const char* relative : {installed, built}) {
    const std::filesystem::path folder = own_folder() / relative;
    if (std::error_code error; std::filesystem::exists(folder / file, error)) {
      return std::filesystem::canonical(folder);
    }
  }
  const std::string expected = (own_folder() / installed).lexically_normal();
  throw Error{{.code = ErrorCode::not_found,
               .operation = fmt::format("find {}", file),
               .cause = "it is not in " + base::quote(expected),
               .hint = "Install Headrace with pip or `cmake --install`, and link to the command "
                       "instead of copying it"}};
}

std::string include_folder() {
  return folder_of("headrace/headrace.h", HEADRACE_INSTALLED_INCLUDEDIR, "../include");
}

std::string library_folder() {
  return folder_of("libheadrace.so", HEADRACE_INSTALLED_LIBDIR, "../lib");
}

std::string cmake_folder() {
  return folder_of("headrace-config.cmake", HEADRACE_INSTALLED_LIBDIR "/cmake/headrace",
                   "../lib/cmake/headrace");
}

/// Puts a backslash before each character that a shell would act on, as pkg-config does.
std::string shell_escaped(std::string_view path) {
  constexpr std::string_view special = " \t!\"#$&'()*;<>?[\\]^`{|}";
  std::string escaped;
  for (const char character : path) {
    if (special.find(character) != std::string_view::npos) escaped += '\\';
    escaped += character;
  }
  return escaped;
}

std::string compiler_flags() { return "-I" + shell_escaped(include_folder()); }

std::string linker_flags() {
  // nvcc does not know -Wl, which would also cut a path at a comma.
  return fmt::format("-L{0} -Xlinker -rpath={0} -lheadrace", shell_escaped(library_folder()));
}

struct ConfigItem {
  const char* flag;
  const char* help;
  std::string (*value)();

  [[nodiscard]] std::string name() const { return std::string{flag}.substr(2); }
};

constexpr std::array<ConfigItem, 5> config_items{{
    {"--cflags", "Print the compiler's flags", compiler_flags},
    {"--libs", "Print the linker's flags, with an rpath", linker_flags},
    {"--includedir", "Print the folder of the headers", include_folder},
    {"--libdir", "Print the folder of libheadrace.so", library_folder},
    {"--cmakedir", "Print the folder of the CMake package", cmake_folder},
}};

class Config final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.name("config", "Print where the library and its headers are, to build a program",
               "  cc main.c $(headrace config --cflags --libs)\n"
               "  cmake -B build -Dheadrace_DIR=\"$(headrace config --cmakedir)\"");
    flags.details = "Each flag prints one line, in the order above. With none, all are listed.\n";
    for (std::size_t i = 0; i < config_items.size(); ++i) {
      flags.toggle(config_items[i].flag, is_wanted_[i], config_items[i].help);
    }
    flags.json(as_json_);
  }

  [[nodiscard]] int run() const override {
    const bool wants_all = std::ranges::count(is_wanted_, true) == 0;
    Json values;
    for (std::size_t i = 0; i < config_items.size(); ++i) {
      if (wants_all || is_wanted_[i]) values[config_items[i].name()] = config_items[i].value();
    }
    if (as_json_) {
      print_json(values);
      return done;
    }
    for (const auto& [name, value] : values.items()) {
      if (wants_all) fmt::print("{:12}", name);
      fmt::print("{}\n", value.get<std::string>());
    }
    return done;
  }

 private:
  std::array<bool, config_items.size()> is_wanted_{};
  bool as_json_ = false;
};

}  // namespace

std::unique_ptr<Command> config_command() { return std::make_unique<Config>(); }

}  // namespace headrace::cli
