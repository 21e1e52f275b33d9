#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace headrace::base {

/// A library loaded at run time. It is never unloaded, since its threads may outlive any owner.
class SharedLibrary {
 public:
  /// An address that converts to the function pointer that it is assigned to.
  class Symbol {
   public:
    explicit Symbol(void* address) noexcept : address_{address} {}

    template <typename Function>
    operator Function*() const noexcept {  // NOLINT(*-explicit-*)
      return reinterpret_cast<Function*>(address_);
    }

   private:
    void* address_;
  };

  explicit SharedLibrary(const char* name);

  [[nodiscard]] bool is_loaded() const noexcept { return handle_ != nullptr; }

  /// Why the library did not load, or the first required symbol that it lacks. Empty if all is
  /// well.
  [[nodiscard]] const std::string& problem() const noexcept { return problem_; }

  [[nodiscard]] Symbol required(const char* name);
  [[nodiscard]] Symbol optional(const char* name) const noexcept;

 private:
  void* handle_;
  std::string problem_;
};

/// A library that only some features need.
struct WantedLibrary {
  std::string name;                  ///< As people call it: "NVRTC".
  std::vector<std::string> sonames;  ///< The best first.
  std::string install;               ///< The command that installs it.
};

/// Loads the library for good, and gives its path for a `SharedLibrary`. It takes the first of: a
/// copy that the process has loaded, one on the loader's path, one in `library_folders`.
/// Throws `unsupported`, with the command that installs it.
[[nodiscard]] std::filesystem::path find_library(const WantedLibrary& wanted);

/// Throws `unsupported`, with that command, if the library from `path` has a `problem`.
void require_complete(const SharedLibrary& library, const WantedLibrary& wanted,
                      const std::filesystem::path& path);

/// Names the folders that hold Python's packages, in place of those named before.
void set_package_folders(std::vector<std::filesystem::path> folders);

/// NVIDIA's and OpenBLAS's folders among Python's packages, and then the CUDA toolkit's. The
/// packages are those of `set_package_folders`, and those beside the program's `bin` folder or the
/// shared library's own. The toolkit is at CUDA_HOME, or else CUDA_PATH, or else /usr/local/cuda.
[[nodiscard]] std::vector<std::filesystem::path> library_folders();

}  // namespace headrace::base
