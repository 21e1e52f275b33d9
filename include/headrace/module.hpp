#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <headrace/argument.hpp>
#include <headrace/device.hpp>
#include <headrace/dtype.hpp>
#include <headrace/error.hpp>
#include <headrace/export.hpp>
#include <headrace/kernel.hpp>

namespace headrace {

struct ModuleOptions {
  /// The GPU that its kernels run on. By default the first, and then it need not exist until one
  /// is launched.
  std::optional<Device> device{};
  /// Such as "sm_90a", or "compute_80" for PTX. By default the GPU's, or without one "sm_80".
  std::string architecture{};
  /// Templates to instantiate with the rest, such as "scale<float>". Only those that use the
  /// module's variables must be named here.
  std::vector<std::string> instances{};
  std::vector<std::filesystem::path> include_folders{};
  /// For NVRTC, such as "-DTILE=32" or "--use_fast_math".
  std::vector<std::string> flags{};
};

/// The source does not compile. The message holds the first error and its line. Its code is
/// `invalid_argument`.
class HEADRACE_API CompileError : public Error {
 public:
  CompileError(ErrorDetails details, std::string log)
      : Error{std::move(details)}, log_{std::make_shared<const std::string>(std::move(log))} {}

  /// The compiler's whole output.
  [[nodiscard]] const std::string& log() const noexcept { return *log_; }

 private:
  std::shared_ptr<const std::string> log_;
};

/// A `__constant__` or `__device__` variable. It lives as long as its module.
struct Variable {
  std::span<std::byte> memory{};  ///< On the GPU.
  DType dtype{};                  ///< Of its elements; `opaque` if that is not known.
};

/// Kernels and their variables, for one GPU. Copies share them. It is thread-safe.
///
/// - Small substitutes are provided for the C headers that kernels use, such as stdio.h, stdint.h,
///   float.h and math.h.
/// - Compiled C++ kernels are checked in full, from their mangled names. For a plain name in
///   compiled code, only the number and the sizes of the parameters are known, so arrays of any
///   type pass.
/// - Code for another GPU, and PTX that is newer than the driver, are errors. A fatbin whose
///   members are all compressed needs driver 550. NVRTC 13 is used only from driver 580 and for
///   Turing or later.
/// - The disk cache holds up to 256 MiB, and honours XDG_CACHE_HOME. A source is not cached if a
///   macro names one of its headers, if it uses `__has_include`, or if `flags` has "-I". Line
///   information is always kept, and a source string is saved in the cache, where Nsight Compute
///   finds it.
class HEADRACE_API Module {
 public:
  /// From CUDA C++, which NVRTC compiles unless the disk cache has it, or from PTX, a cubin or a
  /// fatbin. Throws `CompileError`, `bad_format`, `no_device`, and `unsupported` if NVRTC is
  /// missing or the GPU cannot run the code.
  explicit Module(std::string_view code, const ModuleOptions& options = {});

  /// The same from a file. A source finds the headers beside it.
  [[nodiscard]] static Module from_file(const std::filesystem::path& path,
                                        const ModuleOptions& options = {});

  /// By its name in the source: "scale", "image::blur", "scale<float>", or for one of several
  /// overloads its signature. Throws `invalid_argument`, listing the kernels, and `CompileError`.
  [[nodiscard]] Kernel kernel(std::string_view name) const;

  /// The names of the kernels that need no template arguments, and of the `instances`. Sorted.
  [[nodiscard]] std::vector<std::string> kernels() const;

  /// Finds a variable, or throws `invalid_argument`. It first synchronizes the whole GPU, which
  /// CUDA forbids while any thread is capturing a graph there.
  [[nodiscard]] Variable variable(std::string_view name) const;

  /// Fills the start of a variable with a number, a range or a struct. It first synchronizes as
  /// `variable` does. Throws `SignatureError` for another element type, and `out_of_range`.
  void set(std::string_view name, const Argument& value) const;

  /// The compiled code. A `Module` can be made from it on a machine without NVRTC.
  [[nodiscard]] std::string_view image() const noexcept;

  /// The compiler's warnings.
  [[nodiscard]] const std::string& log() const noexcept;

  [[nodiscard]] Device device() const noexcept;

 private:
  class HEADRACE_HIDDEN State;
  HEADRACE_HIDDEN Module(std::string_view code, const std::filesystem::path& path,
                         const ModuleOptions& options);

  std::shared_ptr<State> state_;
};

}  // namespace headrace
