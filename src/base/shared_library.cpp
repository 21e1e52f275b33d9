#include "base/shared_library.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <optional>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/text.hpp"

namespace headrace::base {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

/// The lists are never freed, so readers need no lock, which a forked child could inherit held.
struct PackageFolders {
  Paths folders;
  const PackageFolders* earlier;
};
std::atomic<const PackageFolders*> package_folders{nullptr};

Paths children_of(const fs::path& folder) {
  Paths children;
  std::error_code error;
  for (fs::directory_iterator at{folder, error}; at != fs::directory_iterator{};
       at.increment(error)) {
    children.push_back(at->path());
  }
  std::ranges::sort(children);
  return children;
}

/// The file that holds this code, which may be a shared library in another's program.
fs::path own_file() {
  Dl_info info{};
  return ::dladdr(&package_folders, &info) != 0 ? info.dli_fname : "";
}

/// Where pip puts packages beside a folder of a Python environment or of a `--target`, and
/// scripts/setup beside one of a build. There are none unless `file` lies in a folder of that name.
Paths packages_beside(const fs::path& file, std::string_view folder_name) {
  std::error_code error;
  const fs::path folder = fs::canonical(file, error).parent_path();
  if (folder.filename() != folder_name) return {};
  const fs::path prefix = folder.parent_path();
  Paths folders{prefix, prefix / "nvidia"};
  for (const fs::path& environment : {prefix, prefix / "venv"}) {
    for (const fs::path& python : children_of(environment / "lib")) {
      if (python.filename().native().starts_with("python3")) {
        folders.push_back(python / "site-packages");
        folders.push_back(python / "dist-packages");  // Debian's name, outside an environment.
      }
    }
  }
  return folders;
}

fs::path toolkit() {
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    const char* const value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return value;
  }
  return "/usr/local/cuda";
}

std::optional<fs::path> load(const fs::path& name, int flags = 0) {
  void* const handle = ::dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL | flags);
  link_map* map = nullptr;
  if (handle == nullptr || ::dlinfo(handle, RTLD_DI_LINKMAP, &map) != 0) return std::nullopt;
  return map->l_name;
}

}  // namespace

SharedLibrary::SharedLibrary(const char* name) : handle_{::dlopen(name, RTLD_LAZY | RTLD_LOCAL)} {
  if (handle_ == nullptr) problem_ = printable(::dlerror());
}

SharedLibrary::Symbol SharedLibrary::required(const char* name) {
  if (problem_.empty() && ::dlsym(handle_, name) == nullptr) {
    problem_ = fmt::format("it lacks {}", name);
  }
  return optional(name);
}

SharedLibrary::Symbol SharedLibrary::optional(const char* name) const noexcept {
  return Symbol{handle_ == nullptr ? nullptr : ::dlsym(handle_, name)};
}

void set_package_folders(Paths folders) {
  package_folders.store(
      new PackageFolders{.folders = std::move(folders), .earlier = package_folders.load()});
}

Paths library_folders() {
  const PackageFolders* const latest = package_folders.load();
  Paths packages = latest != nullptr ? latest->folders : Paths{};
  std::ranges::copy(packages_beside("/proc/self/exe", "bin"), std::back_inserter(packages));
  for (const char* folder_name : {"lib", "share"}) {  // A wheel has the library in `share`.
    std::ranges::copy(packages_beside(own_file(), folder_name), std::back_inserter(packages));
  }

  Paths folders;
  const auto add = [&](const fs::path& folder) {
    std::error_code error;
    if (fs::is_directory(folder, error) && std::ranges::count(folders, folder) == 0) {
      folders.push_back(folder);
    }
  };
  for (const fs::path& folder : packages) {
    for (const fs::path& package : children_of(folder / "nvidia")) add(package / "lib");
    add(folder / "numpy.libs");
    add(folder / "scipy_openblas32/lib");
  }
  add(toolkit() / "lib64");
  add(toolkit() / "lib");
  return folders;
}

fs::path find_library(const WantedLibrary& wanted) {
  for (const int flags : {RTLD_NOLOAD, 0}) {
    for (const std::string& soname : wanted.sonames) {
      if (const auto path = load(soname, flags)) return *path;
    }
  }
  std::string broken;
  std::string names;
  const Paths folders = library_folders();
  for (const std::string& soname : wanted.sonames) {
    names += (names.empty() ? "" : " or ") + soname;
    for (const fs::path& folder : folders) {
      if (std::error_code error; !fs::exists(folder / soname, error)) continue;
      if (const auto path = load(folder / soname)) return *path;
      if (broken.empty()) broken = printable(::dlerror());
    }
  }
  const std::string missing = fmt::format(
      "there is no {} on the library path, among Python's packages or in a CUDA toolkit", names);
  throw Error{{.code = ErrorCode::unsupported,
               .operation = "load " + wanted.name,
               .cause = broken.empty() ? missing : broken,
               .hint = fmt::format("Install it with `{}`", wanted.install)}};
}

void require_complete(const SharedLibrary& library, const WantedLibrary& wanted,
                      const fs::path& path) {
  if (library.problem().empty()) return;
  throw Error{{.code = ErrorCode::unsupported,
               .operation = "load " + wanted.name,
               .path = path,
               .cause = library.problem(),
               .hint = fmt::format("Install it with `{}`", wanted.install)}};
}

}  // namespace headrace::base
